//! Has CPython call us at the moments that show an exception, with nothing that a program can see.
//!
//! A hook in `sys` or `atexit` could be seen and replaced, and an audit hook would slow the job.
//! So four of the interpreter's own objects get another C function pointer, which looks and then
//! calls the original. Their identities, hashes, names and results stay as they were.
//!
//! | Object | Is called when |
//! |---|---|
//! | `sys.__excepthook__` | Python prints an uncaught exception |
//! | the getter of a traceback's `tb_next` | `multiprocessing` or the job's own hook prints one |
//! | the getter of a text file's `closed` | Python flushes stdout as it shuts down, whatever the hook did |
//! | `sys.exit` | a wrapper such as `torch.multiprocessing.spawn` has caught one, and gives up |
//!
//! The originals may end a daemon thread, so the frames that call them hold nothing to drop.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::read::sys;
use super::{Moment, has_error, look};
use crate::census::python::{Object, call, gil::Gil};
use crate::elf::{Scope, Symbol};
use crate::recorder::contain;
use crate::stack::python;

type Vectorcall = unsafe extern "C-unwind" fn(usize, *const usize, usize, usize) -> usize;
type Getter = unsafe extern "C-unwind" fn(usize, usize) -> usize;

/// Words after an object's header: `PyCFunctionObject`'s and `PyGetSetDescrObject`'s.
const FUNCTION_DEFINITION: usize = 0;
const FUNCTION_VECTORCALL: usize = 4;
const DESCRIPTOR_DEFINITION: usize = 3;

/// A `PyGetSetDef`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Definition {
    name: *const c_char,
    get: usize,
    rest: [usize; 3],
}

/// A function of the interpreter's that one of ours stands in front of.
struct Original(AtomicUsize);

static EXCEPTHOOK: Original = Original::new();
static EXIT: Original = Original::new();
static TB_NEXT: Original = Original::new();
static CLOSED: Original = Original::new();

/// Has the main thread install the watchers, once. The calling thread need not hold the GIL.
#[inline]
pub fn watch() {
    static ASKED: AtomicBool = AtomicBool::new(false);
    if !ASKED.load(Relaxed) && python::knows_this_thread() && !ASKED.swap(true, Relaxed) {
        type Pending = extern "C" fn(usize) -> c_int;
        // SAFETY: the interpreter is running, and this call is documented to need no GIL.
        let status =
            unsafe { call!(c"Py_AddPendingCall"(install => Pending, 0 => usize) -> c_int) };
        // Its queue may be full.
        ASKED.store(status != Some(-1), Relaxed);
    }
}

extern "C" fn install(_: usize) -> c_int {
    static TRACEBACK: Symbol = Symbol::new(c"PyTraceBack_Type", Scope::Optional);
    // SAFETY: Python holds the GIL for a pending call.
    let gil = unsafe { Gil::assume() };
    contain(|| {
        python::version().filter(|_| !has_error(gil))?;
        // SAFETY: it is a static type.
        let traceback = TRACEBACK.address().and_then(|it| unsafe { Object::at(it) });
        let streams = [c"__stdout__", c"__stderr__"].map(|name| sys(gil, name));
        let mut classes = streams.into_iter().flatten().map(Object::class);
        let text_file = classes.find(|class| class.full_name() == c"_io.TextIOWrapper");
        let descriptor = traceback.and_then(|class| class.builtin_attribute(c"tb_next"));

        EXCEPTHOOK.wrap_function(sys(gil, c"__excepthook__"), c"excepthook", excepthook);
        EXIT.wrap_function(sys(gil, c"exit"), c"exit", exit);
        TB_NEXT.wrap_getter(descriptor.as_ref().map(|it| it.get()), c"tb_next", tb_next);
        CLOSED.wrap_getter(
            text_file.and_then(|class| class.lookup("closed")),
            c"closed",
            closed,
        );
        // A job that failed at once comes here only as it shuts down.
        look(gil, Moment::Ending);
        Some(())
    });
    0
}

/// # Safety
/// The object must have a pointer at that place after its header.
unsafe fn slot(object: Object<'_>, place: usize) -> &AtomicUsize {
    // SAFETY: the caller vouches for it. Python reads such a pointer whole.
    unsafe { AtomicUsize::from_ptr((object.body() + 8 * place) as *mut usize) }
}

impl Original {
    const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// Leaves alone anything but the built-in of that name: the job may have put its own there.
    fn wrap_function(&self, function: Option<Object>, name: &CStr, own: Vectorcall) -> Option<()> {
        let function = function.filter(|it| it.is_exactly(c"builtin_function_or_method"))?;
        // SAFETY: its type has these fields, and its definition starts with its name.
        let (found, pointer) = unsafe {
            let definition = slot(function, FUNCTION_DEFINITION).load(Relaxed);
            let found = CStr::from_ptr(*(definition as *const *const c_char));
            (found, slot(function, FUNCTION_VECTORCALL))
        };
        let original = Some(pointer.load(Relaxed)).filter(|&it| it != 0 && found == name)?;
        self.0.store(original, Release);
        pointer.store(own as usize, Release);
        Some(())
    }

    /// Gives the descriptor a copy of its definition, with our getter. The copy is kept for good.
    fn wrap_getter(&self, descriptor: Option<Object>, name: &CStr, own: Getter) -> Option<()> {
        let descriptor = descriptor.filter(|it| it.is_exactly(c"getset_descriptor"))?;
        // SAFETY: its type has that field, which points to a definition with a name.
        let (pointer, original, found) = unsafe {
            let pointer = slot(descriptor, DESCRIPTOR_DEFINITION);
            let original = *(pointer.load(Relaxed) as *const Definition);
            (pointer, original, CStr::from_ptr(original.name))
        };
        self.0.store(
            Some(original.get).filter(|&it| it != 0 && found == name)?,
            Release,
        );
        let get = own as usize;
        pointer.store(
            Box::into_raw(Box::new(Definition { get, ..original })) as usize,
            Release,
        );
        Some(())
    }

    /// # Safety
    /// `F` must be the type of the function that was wrapped.
    unsafe fn get<F: Copy>(&self) -> F {
        // SAFETY: a watcher is reachable only once its original is stored.
        unsafe { std::mem::transmute_copy(&self.0.load(Acquire)) }
    }
}

unsafe extern "C-unwind" fn excepthook(
    function: usize,
    arguments: *const usize,
    count: usize,
    names: usize,
) -> usize {
    // SAFETY: Python holds the GIL for a call, and the arguments are its own.
    unsafe {
        look(Gil::assume(), Moment::Ending);
        EXCEPTHOOK.get::<Vectorcall>()(function, arguments, count, names)
    }
}

unsafe extern "C-unwind" fn exit(
    function: usize,
    arguments: *const usize,
    count: usize,
    names: usize,
) -> usize {
    // SAFETY: Python holds the GIL for a call, and the caller keeps the arguments. The count's
    // highest bit is a flag, and the rest says how many there are.
    unsafe {
        if let Some(code) = (count << 1 != 0).then(|| Object::at(*arguments)).flatten() {
            look(Gil::assume(), Moment::Exiting(code));
        }
        EXIT.get::<Vectorcall>()(function, arguments, count, names)
    }
}

unsafe extern "C-unwind" fn tb_next(traceback: usize, closure: usize) -> usize {
    // SAFETY: Python holds the GIL for a getter, and the arguments are its own.
    unsafe {
        look(Gil::assume(), Moment::Formatting(traceback));
        TB_NEXT.get::<Getter>()(traceback, closure)
    }
}

unsafe extern "C-unwind" fn closed(file: usize, closure: usize) -> usize {
    // SAFETY: Python holds the GIL for a getter, and the arguments are its own.
    unsafe {
        if !python::is_usable() {
            look(Gil::assume(), Moment::Ending);
        }
        CLOSED.get::<Getter>()(file, closure)
    }
}
