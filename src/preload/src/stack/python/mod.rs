//! The Python stack, read from CPython's own structures without the GIL.
//!
//! Taking the GIL would deadlock: PyTorch lets go of it for operators, and calls the hooks under
//! its allocator's lock. Nor is it needed, as a thread's frames stand still while it is in a hook.

mod inspect;
mod layout;
mod lines;
mod memory;
mod walk;

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, fence};

use gpuwatch_trace::{Frame, Python};

use crate::elf::objects;
pub use inspect::*;
use layout::Layout;
use memory::{Checked, Direct};

/// A decoded Python stack, innermost frame first.
#[derive(Default, PartialEq)]
pub struct Frames {
    pub frames: Vec<Frame>,
    pub truncated: bool,
    /// The index that `torch.multiprocessing.spawn` passed, if its wrapper is on the stack.
    pub spawn_index: Option<u32>,
    /// The code object of the outermost call of a module.
    module_call: Option<usize>,
}

struct Interpreter {
    version: String,
    /// `None` for a version or a build whose structures are not known.
    reader: Option<Reader>,
}

/// What it takes to read one interpreter's stacks.
struct Reader {
    this_thread: unsafe extern "C" fn() -> usize,
    /// What `Py_IsFinalizing` reads. A call for each frame would cost as much as the walk.
    finalizing: *const AtomicUsize,
    layout: Layout,
    code_type: usize,
    integer_type: usize,
}

static INTERPRETER: AtomicPtr<Interpreter> = AtomicPtr::new(ptr::null_mut());
static SEARCHED: AtomicBool = AtomicBool::new(false);
/// The main thread's `PyThreadState`, as of its latest decoded stack.
static MAIN_THREAD: AtomicUsize = AtomicUsize::new(0);
/// The code object by which PyTorch calls a module, whose first variable is that module.
static MODULE_CALL: AtomicUsize = AtomicUsize::new(0);

#[inline]
fn found() -> Option<&'static Interpreter> {
    // SAFETY: the pointer is null or to a value that is kept for good.
    unsafe { INTERPRETER.load(Acquire).as_ref() }
}

#[inline]
fn interpreter() -> Option<&'static Interpreter> {
    found().or_else(|| (!SEARCHED.load(Relaxed)).then(search)?)
}

#[cold]
fn search() -> Option<&'static Interpreter> {
    let found = Interpreter::find().map(|found| &*Box::leak(Box::new(found)));
    match found {
        Some(found) => INTERPRETER.store(ptr::from_ref(found).cast_mut(), Release),
        None => SEARCHED.store(true, Relaxed),
    }
    found
}

pub fn look_again() {
    SEARCHED.store(false, Relaxed);
}

/// Forgets an embedded interpreter that has been unloaded.
pub fn forget_if_unloaded() {
    if reader().is_some_and(|reader| objects::at(reader.this_thread as usize, |_| ()).is_none()) {
        MAIN_THREAD.store(0, Relaxed);
        INTERPRETER.store(ptr::null_mut(), Release);
    }
}

impl Interpreter {
    fn find() -> Option<Self> {
        // In load order, as the loader binds them: an executable can hold copies of variables.
        let export = |name: &CStr| objects::find(|object| object.export(name));
        // SAFETY: `Py_GetVersion` takes nothing, needs no GIL, and returns a static C string.
        let banner = unsafe {
            let get_version: unsafe extern "C" fn() -> *const c_char =
                std::mem::transmute(export(c"Py_GetVersion")?);
            CStr::from_ptr(get_version()).to_string_lossy()
        };
        let number = banner.split(' ').next()?;
        let reader = || {
            let runtime = export(c"_PyRuntime")?;
            // Reference tracing puts two more pointers at the start of every object.
            let layout = Layout::of(number, runtime, export(c"_Py_ForgetReference").is_some())?;
            let this_thread = export(c"PyGILState_GetThisThreadState")?;
            Some(Reader {
                layout,
                // SAFETY: that is the function's signature.
                this_thread: unsafe {
                    std::mem::transmute::<usize, unsafe extern "C" fn() -> usize>(this_thread)
                },
                finalizing: (runtime + layout.finalizing) as *const AtomicUsize,
                code_type: export(c"PyCode_Type")?,
                integer_type: export(c"PyLong_Type")?,
            })
        };
        let suffix = if banner.contains("free-threading") {
            "t"
        } else {
            ""
        };
        Some(Self {
            version: format!("{number}{suffix}"),
            reader: reader(),
        })
    }
}

#[inline]
fn reader() -> Option<&'static Reader> {
    interpreter()?.reader.as_ref()
}

impl Reader {
    #[inline]
    fn running(&self) -> bool {
        // Keeps the loads that came before this check from being made after it.
        fence(Acquire);
        // SAFETY: it is an aligned word in a static of the interpreter's, which writes it whole.
        unsafe { (*self.finalizing).load(Relaxed) == 0 }
    }

    /// The calling thread's state, and leave to read it.
    #[inline]
    fn own_thread(&self) -> Option<(usize, Direct)> {
        // SAFETY: it reads a thread-local, and may be called at any time without the GIL.
        let thread = self
            .running()
            .then(|| unsafe { (self.this_thread)() })
            .filter(|&thread| thread != 0)?;
        // SAFETY: the walk reads only this thread's frames, and stops when finalisation starts.
        Some((thread, unsafe { Direct::new() }))
    }
}

pub fn describe() -> Option<Python> {
    interpreter().map(|python| Python {
        version: python.version.clone(),
        stacks: python.reader.is_some(),
    })
}

/// A hash of this thread's stack; `None` if it has no Python frames.
#[inline]
pub fn fingerprint() -> Option<u64> {
    let reader = reader()?;
    let (thread, memory) = reader.own_thread()?;
    walk::fingerprint(reader, &memory, thread)
}

/// A cheaper hash, which new code at a freed code object's address can share with the old.
/// It does not look for an interpreter, and allocates nothing.
#[inline(always)]
pub fn address_hash() -> Option<u64> {
    let reader = found()?.reader.as_ref()?;
    let (thread, memory) = reader.own_thread()?;
    walk::address_hash(reader, &memory, thread)
}

/// This thread's stack.
pub fn frames(is_main: bool) -> Frames {
    let read = || {
        let reader = reader()?;
        let (thread, memory) = reader.own_thread()?;
        if is_main {
            MAIN_THREAD.store(thread, Relaxed);
        }
        walk::decode(reader, &memory, thread)
    };
    let frames = read().unwrap_or_default();
    if let Some(code) = frames.module_call.filter(|_| !frames.truncated) {
        MODULE_CALL.store(code, Relaxed);
    }
    frames
}

/// A number for the outermost module that this thread is calling. It allocates nothing.
pub fn module() -> Option<u32> {
    let reader = found()?.reader.as_ref()?;
    let (thread, memory) = reader.own_thread()?;
    let call = Some(MODULE_CALL.load(Relaxed)).filter(|&code| code != 0)?;
    Some((walk::module(reader, &memory, thread, call)? >> 4) as u32)
}

/// The main thread's stack, read from another thread. It may be running, so every read is
/// checked, and the stack counts only if it reads the same twice.
pub fn main_thread_frames() -> Option<Frames> {
    let thread = Some(MAIN_THREAD.load(Relaxed)).filter(|&thread| thread != 0)?;
    let (reader, memory) = (reader()?, Checked::open()?);
    let read = || walk::decode(reader, &memory, thread).filter(|stack| !stack.frames.is_empty());
    read().filter(|first| read().as_ref() == Some(first))
}

/// Whether the interpreter is usable, and has a state for this thread.
pub fn knows_this_thread() -> bool {
    reader().and_then(Reader::own_thread).is_some()
}

/// Whether the interpreter is one that is known, and has not begun to shut down.
pub fn is_usable() -> bool {
    reader().is_some_and(Reader::running)
}
