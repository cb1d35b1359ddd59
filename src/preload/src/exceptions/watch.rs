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

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::api::{Gil, Object, call, export};
use super::{Moment, look};
use crate::recorder::contain;
use crate::stack::python;

type Vectorcall = unsafe extern "C-unwind" fn(Object, *const Object, usize, Object) -> Object;
type Getter = unsafe extern "C-unwind" fn(Object, *mut c_void) -> Object;

/// Words after an object's header: `PyCFunctionObject`'s and `PyGetSetDescrObject`'s.
const FUNCTION_DEFINITION: usize = 0;
const FUNCTION_VECTORCALL: usize = 4;
const DESCRIPTOR_DEFINITION: usize = 3;

/// A `PyGetSetDef`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Definition {
    name: *const c_char,
    get: *mut c_void,
    rest: [usize; 3],
}

/// A function of the interpreter's that one of ours stands in front of.
struct Original(AtomicPtr<c_void>);

static EXCEPTHOOK: Original = Original::new();
static EXIT: Original = Original::new();
static TB_NEXT: Original = Original::new();
static CLOSED: Original = Original::new();

/// Has the main thread install the watchers, once. The calling thread need not hold the GIL.
#[inline]
pub fn watch() {
    static ASKED: AtomicBool = AtomicBool::new(false);
    if !ASKED.load(Relaxed) && python::knows_this_thread() && !ASKED.swap(true, Relaxed) {
        type Pending = extern "C" fn(*mut c_void) -> c_int;
        // SAFETY: the interpreter is running, and this call is documented to need no GIL.
        let status = unsafe {
            call!(c"Py_AddPendingCall"(install => Pending, ptr::null_mut() => *mut c_void) -> c_int)
        };
        // Its queue may be full.
        ASKED.store(status != Some(-1), Relaxed);
    }
}

extern "C" fn install(_: *mut c_void) -> c_int {
    // SAFETY: Python holds the GIL for a pending call.
    let Some(gil) = unsafe { Gil::assume() }.filter(|gil| !gil.has_error()) else {
        return 0;
    };
    contain(|| {
        EXCEPTHOOK.wrap_function(gil, c"__excepthook__", c"excepthook", excepthook);
        EXIT.wrap_function(gil, c"exit", c"exit", exit);
        TB_NEXT.wrap_getter(gil, export!(c"PyTraceBack_Type"), c"tb_next", tb_next);
        CLOSED.wrap_getter(gil, text_file_type(gil), c"closed", closed);
    });
    // A job that failed at once comes here only as it shuts down.
    look(gil, Moment::Ending);
    0
}

fn text_file_type(gil: Gil) -> Option<Object> {
    let streams = [c"__stdout__", c"__stderr__"].into_iter();
    // SAFETY: each is an object, and every type's name is a C string, after its size.
    unsafe {
        let mut types = streams.filter_map(|name| Some(gil.type_of(gil.sys(name)?)));
        types.find(|&class| CStr::from_ptr((*gil.field(class, 1)).cast()) == c"_io.TextIOWrapper")
    }
}

impl Original {
    const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// Leaves alone a variable that the job has set to anything but the built-in of that name.
    fn wrap_function(&self, gil: Gil, variable: &CStr, name: &CStr, own: Vectorcall) -> Option<()> {
        // SAFETY: the type is checked. A built-in's definition starts with its name, and the object
        // is on the heap. Callers read the pointer whole, and find the original stored by then.
        unsafe {
            let function = gil.sys(variable)?;
            gil.is(function, export!(c"PyCFunction_Type"))
                .then_some(())?;
            let definition = *gil.field(function, FUNCTION_DEFINITION);
            let slot = AtomicPtr::from_ptr(gil.field(function, FUNCTION_VECTORCALL));
            let original = slot.load(Relaxed);
            (CStr::from_ptr(*definition.cast()) == name && !original.is_null()).then(|| {
                self.0.store(original, Release);
                slot.store(own as *mut c_void, Release);
            })
        }
    }

    /// Gives the descriptor a copy of its definition, with our getter.
    fn wrap_getter(&self, gil: Gil, class: Option<Object>, name: &CStr, own: Getter) -> Option<()> {
        // SAFETY: the class is the interpreter's own, and the descriptor's type is checked. It is
        // on the heap. Callers read the pointer whole, and the copy is kept for good.
        unsafe {
            let descriptor = gil.attribute(class?, name)?;
            gil.is(descriptor.get(), export!(c"PyGetSetDescr_Type"))
                .then_some(())?;
            let slot = AtomicPtr::from_ptr(gil.field(descriptor.get(), DESCRIPTOR_DEFINITION));
            let original = *slot.load(Relaxed).cast::<Definition>();
            (CStr::from_ptr(original.name) == name && !original.get.is_null()).then(|| {
                self.0.store(original.get, Release);
                let get = own as *mut c_void;
                let copy = Box::new(Definition { get, ..original });
                slot.store(Box::into_raw(copy).cast(), Release);
            })
        }
    }

    /// # Safety
    /// `F` must be the type of the function that was wrapped.
    unsafe fn get<F: Copy>(&self) -> F {
        // SAFETY: a watcher is reachable only once its original is stored.
        unsafe { std::mem::transmute_copy(&self.0.load(Acquire)) }
    }
}

unsafe extern "C-unwind" fn excepthook(
    function: Object,
    arguments: *const Object,
    count: usize,
    names: Object,
) -> Object {
    // SAFETY: Python holds the GIL for a call, and the arguments are its own.
    unsafe {
        Gil::assume().inspect(|&gil| look(gil, Moment::Ending));
        EXCEPTHOOK.get::<Vectorcall>()(function, arguments, count, names)
    }
}

unsafe extern "C-unwind" fn exit(
    function: Object,
    arguments: *const Object,
    count: usize,
    names: Object,
) -> Object {
    // SAFETY: Python holds the GIL for a call. The count's highest bit is a flag, and the rest
    // says how many arguments there are.
    unsafe {
        if count << 1 != 0 {
            Gil::assume().inspect(|&gil| look(gil, Moment::Exiting(*arguments)));
        }
        EXIT.get::<Vectorcall>()(function, arguments, count, names)
    }
}

unsafe extern "C-unwind" fn tb_next(traceback: Object, closure: *mut c_void) -> Object {
    // SAFETY: Python holds the GIL for a getter, and the arguments are its own.
    unsafe {
        Gil::assume().inspect(|&gil| look(gil, Moment::Formatting(traceback)));
        TB_NEXT.get::<Getter>()(traceback, closure)
    }
}

unsafe extern "C-unwind" fn closed(file: Object, closure: *mut c_void) -> Object {
    // SAFETY: Python holds the GIL for a getter, and the arguments are its own.
    unsafe {
        if !python::is_usable() {
            Gil::assume().inspect(|&gil| look(gil, Moment::Ending));
        }
        CLOSED.get::<Getter>()(file, closure)
    }
}
