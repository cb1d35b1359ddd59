//! Reads an exception's type, traceback and messages, from fields that no class can override.
//!
//! There is no pause here. An [`Object`] lives because a [`Raised`] keeps it, or the call that is
//! being watched does, and because the thread holds the GIL and runs no bytecode meanwhile.

use std::ffi::{CStr, c_char};

use gpuwatch_trace::Frame;

use crate::census::python::{Object, Owned, call, gil::Gil};
use crate::stack::python::Frames;

/// Of a longer traceback, the innermost frames are kept, and the one that caught it.
const MOST_FRAMES: usize = 512;
const MOST_CAUSES: usize = 8;
/// The place of an exception's `args`, after its header.
const ARGUMENTS: usize = 1;

/// A variable of `sys`.
pub fn sys<'a>(_: Gil, name: &CStr) -> Option<Object<'a>> {
    // SAFETY: the GIL is held, and `sys` keeps the object.
    unsafe { Object::at(call!(c"PySys_GetObject"(name.as_ptr() => *const c_char) -> usize)?) }
}

/// An exception with a traceback.
pub struct Raised {
    value: Owned<'static>,
    /// Its first link, which is of the outermost frame that it has reached.
    traceback: Owned<'static>,
}

impl Raised {
    fn new(value: Owned<'static>) -> Option<Self> {
        let error = value
            .get()
            .class()
            .is_exception()
            .then_some(value.get().address())?;
        // SAFETY: the GIL is held, and the call gives null or a new reference.
        let traceback =
            unsafe { Owned::new(call!(c"PyException_GetTraceback"(error => usize) -> usize)) }?;
        traceback
            .get()
            .is_exactly(c"traceback")
            .then_some(Self { value, traceback })
    }

    /// The one that this thread is handling.
    pub fn handled(_: Gil) -> Option<Self> {
        let mut parts = [0usize; 3];
        let [class, value, traceback] = parts.each_mut();
        // SAFETY: the GIL is held, and the call leaves null or a new reference in each place.
        let [_, value, _] = unsafe {
            call!(c"PyErr_GetExcInfo"(class => &mut usize, value => &mut usize, traceback => &mut usize) -> ());
            parts.map(|part| Owned::new(Some(part)))
        };
        Self::new(value?)
    }

    /// The latest that was reported as uncaught: by Python, but also by a test runner or a shell.
    pub fn last(gil: Gil) -> Option<Self> {
        let value = sys(gil, c"last_value")?.address();
        // SAFETY: the GIL is held, and the borrowed reference is made our own.
        Self::new(unsafe {
            call!(c"Py_IncRef"(value => usize) -> ())?;
            Owned::new(Some(value))?
        })
    }

    /// Whether it has passed the outermost frame, and no prompt follows.
    pub fn is_uncaught(&self, gil: Gil) -> bool {
        let caller = self.traceback.get().traceback().next().map(|(_, frame)| {
            // SAFETY: the GIL is held, and the call gives null or a new reference.
            unsafe { Owned::new(call!(c"PyFrame_GetBack"(frame.address() => usize) -> usize)) }
        });
        matches!(caller, Some(None)) && sys(gil, c"ps1").is_none()
    }

    /// The address of its traceback.
    pub fn traceback(&self) -> usize {
        self.traceback.get().address()
    }

    /// Whether it was caught in a function of this name, in a file whose path ends so.
    pub fn was_caught_in(&self, (file, function): (&str, &str)) -> bool {
        let handler = self.traceback.get().traceback().next();
        let code = handler.and_then(|(_, frame)| frame.frame_code());
        code.is_some_and(|code| code.name() == function && code.file().ends_with(file))
    }

    /// The class's name, without its module.
    pub fn type_name(&self) -> String {
        self.value.get().class().name().chars().take(100).collect()
    }

    /// From the frame that raised it to the outermost that it has reached.
    pub fn frames(&self) -> Frames {
        let describe = |(link, frame): (Object, Object)| {
            let (code, line) = (frame.frame_code()?, link.builtin_attribute(c"tb_lineno"));
            Some(Frame {
                function: Some(code.name().chars().take(1024).collect()),
                file: Some(code.recorded_file()),
                line: line.and_then(|line| line.get().number()?.try_into().ok()),
                ..Frame::default()
            })
        };
        let links = || self.traceback.get().traceback();
        let left_out = links().count().saturating_sub(MOST_FRAMES);
        let kept = links().take(1).chain(links().skip(1 + left_out));
        let mut stack = Frames::default();
        stack.frames = kept.filter_map(describe).collect();
        stack.frames.reverse();
        stack.truncated = left_out > 0;
        stack
    }

    /// The first answer of `find` for its type and message, or those of an exception which led to it.
    pub fn find_in_messages<T>(&self, find: impl Fn(&str, &str) -> Option<T>) -> Option<T> {
        let mut chain =
            std::iter::successors(Some(self.value.get()), |&it| earlier(it)).take(MOST_CAUSES);
        chain.find_map(|error| find(error.class().name(), message_of(error)?))
    }
}

/// An exception's cause, or else the one that was being handled when it was raised.
fn earlier(later: Object<'_>) -> Option<Object<'_>> {
    let later = later.address();
    // SAFETY: the GIL is held, and the exception keeps both.
    unsafe {
        let cause = Owned::new(call!(c"PyException_GetCause"(later => usize) -> usize));
        let context = || Owned::new(call!(c"PyException_GetContext"(later => usize) -> usize));
        Object::at(cause.or_else(context)?.get().address()).filter(|it| it.class().is_exception())
    }
}

/// Its first argument, or TensorFlow's `_message`. Calling `str` could run the job's code.
fn message_of(error: Object<'_>) -> Option<&str> {
    // SAFETY: it is an exception, whose arguments are null or a reference.
    let first = unsafe { error.reference(ARGUMENTS) }.and_then(|all| all.elements().next());
    first
        .and_then(Object::text)
        .or_else(|| error.field("_message")?.text())
}

/// The status with which `sys.exit(code)` ends a process.
pub fn exit_status(code: Object) -> i32 {
    // SAFETY: the GIL is held. For an `int` the call reads digits, and cannot fail.
    let low_bits =
        || unsafe { call!(c"PyLong_AsUnsignedLongMask"(code.address() => usize) -> u64) };
    match code.class().is_integer().then(low_bits).flatten() {
        Some(number) => (number & 0xff) as i32,
        None => (!code.is_none()).into(),
    }
}
