//! Reads an exception's type, traceback and messages, from fields that no class can override.

use std::ffi::{CStr, c_char};
use std::ptr;

use gpuwatch_trace::Frame;

use super::api::{Gil, Object, Owned, call, export};
use crate::stack::python::Frames;

const IS_EXCEPTION: u64 = 1 << 30;
/// Of a longer traceback, the innermost frames are kept, and the one that caught it.
const MOST_FRAMES: usize = 512;
/// Python lets no traceback be a loop, but one can be made as long as memory allows.
const MOST_LINKS: usize = 1 << 20;
const MOST_CAUSES: usize = 8;

/// Words after an object's header.
const EXCEPTION_DICT: usize = 0;
const EXCEPTION_ARGS: usize = 1;
const TRACEBACK_NEXT: usize = 0;
const TRACEBACK_FRAME: usize = 1;
const TYPE_NAME: usize = 1;

/// An exception with a traceback.
pub struct Raised {
    gil: Gil,
    value: Owned,
    /// Its first link, which is of the outermost frame that it has reached.
    traceback: Owned,
}

impl Raised {
    fn new(gil: Gil, value: Owned) -> Option<Self> {
        // SAFETY: the GIL is held, and the call gives a new reference for an exception.
        let traceback = unsafe {
            let object = Some(value.get()).filter(|&it| gil.has_flag(it, IS_EXCEPTION))?;
            Owned::new(call!(c"PyException_GetTraceback"(object => Object) -> Object))
                .filter(|link| gil.is(link.get(), export!(c"PyTraceBack_Type")))?
        };
        Some(Self {
            gil,
            value,
            traceback,
        })
    }

    /// The one that this thread is handling.
    pub fn handled(gil: Gil) -> Option<Self> {
        let mut parts: [Object; 3] = [ptr::null_mut(); 3];
        let [class, value, traceback] = parts.each_mut().map(ptr::from_mut);
        // SAFETY: the GIL is held, and the call leaves null or a new reference in each place.
        let [_, value, _] = unsafe {
            call!(c"PyErr_GetExcInfo"(class => *mut Object, value => *mut Object, traceback => *mut Object) -> ());
            parts.map(|part| Owned::new(Some(part)))
        };
        Self::new(gil, value?)
    }

    /// The latest that was reported as uncaught: by Python, but also by a test runner or a shell.
    pub fn last(gil: Gil) -> Option<Self> {
        let value = gil.sys(c"last_value")?;
        // SAFETY: the GIL is held, and the borrowed reference is made our own.
        let value = unsafe {
            call!(c"Py_IncRef"(value => Object) -> ())?;
            Owned::new(Some(value))?
        };
        Self::new(gil, value)
    }

    pub fn uncaught(gil: Gil) -> Option<Self> {
        Self::last(gil)?.if_uncaught()
    }

    /// Keeps it if it has passed the outermost frame, and no prompt follows.
    pub fn if_uncaught(self) -> Option<Self> {
        let frame = self.frame_of(self.traceback.get());
        // SAFETY: the GIL is held, and the call gives null or a new reference.
        let caller = unsafe { Owned::new(call!(c"PyFrame_GetBack"(frame => Object) -> Object)) };
        self.gil.clear_error();
        (caller.is_none() && self.gil.sys(c"ps1").is_none()).then_some(self)
    }

    pub fn id(&self) -> usize {
        self.value.get().addr() ^ self.traceback.get().addr().rotate_left(32)
    }

    pub fn starts_at(&self, traceback: Object) -> bool {
        self.traceback.get() == traceback
    }

    /// Whether it was caught in a function of this name, in a file whose path ends so.
    pub fn was_caught_in(&self, (file, function): (&str, &str)) -> bool {
        self.describe(self.traceback.get()).is_some_and(|frame| {
            frame.function.as_deref() == Some(function)
                && frame.file.is_some_and(|path| path.ends_with(file))
        })
    }

    /// The class's name, without its module.
    pub fn type_name(&self) -> String {
        // SAFETY: the value is an object, and every type's name is a C string.
        let name = unsafe {
            let class = self.gil.type_of(self.value.get());
            CStr::from_ptr((*self.gil.field(class, TYPE_NAME)).cast())
        };
        let name = name.to_string_lossy();
        let last = name.rsplit('.').next().unwrap_or_default();
        last.chars().take(100).collect()
    }

    /// Reading `tb_frame` as an attribute would call the job's audit hooks.
    fn frame_of(&self, link: Object) -> Object {
        // SAFETY: `link` is one of this traceback's, and each has a frame.
        unsafe { *self.gil.field(link, TRACEBACK_FRAME) }
    }

    fn describe(&self, link: Object) -> Option<Frame> {
        let (gil, frame) = (self.gil, self.frame_of(link));
        // SAFETY: the GIL is held. Tracebacks, frames and code are the interpreter's own types,
        // and each text is copied while its object lives.
        unsafe {
            let code = Owned::new(call!(c"PyFrame_GetCode"(frame => Object) -> Object))?;
            let text = |name| {
                let object = gil.attribute(code.get(), name)?;
                Some(gil.text(object.get())?.chars().take(1024).collect())
            };
            let line = gil.attribute(link, c"tb_lineno");
            Some(Frame {
                function: text(c"co_name"),
                file: text(c"co_filename").or_else(|| Some("<unreadable>".to_owned())),
                line: line.and_then(|line| gil.integer(line.get())?.try_into().ok()),
                ..Frame::default()
            })
        }
    }

    /// From the frame that raised it to the outermost that it has reached.
    pub fn frames(&self) -> Frames {
        let next = |&link: &Object| {
            // SAFETY: the field is null or the next link, which this one keeps alive.
            Some(unsafe { *self.gil.field(link, TRACEBACK_NEXT) }).filter(|next| !next.is_null())
        };
        let links = || std::iter::successors(Some(self.traceback.get()), next).take(MOST_LINKS);
        let left_out = links().count().saturating_sub(MOST_FRAMES);
        let kept = links().take(1).chain(links().skip(1 + left_out));
        let mut stack = Frames::default();
        stack.frames = kept.filter_map(|link| self.describe(link)).collect();
        stack.frames.reverse();
        stack.truncated = left_out > 0;
        stack
    }

    /// The first answer of `find` for its message, or for that of an exception which led to it.
    pub fn find_in_messages<T>(&self, find: impl Fn(&str) -> Option<T>) -> Option<T> {
        let earlier = |&later: &Object| {
            // SAFETY: the GIL is held, and `later` is an exception that keeps the results alive.
            unsafe {
                let cause = Owned::new(call!(c"PyException_GetCause"(later => Object) -> Object));
                let context =
                    Owned::new(call!(c"PyException_GetContext"(later => Object) -> Object));
                let mut both = [cause, context].into_iter().flatten().map(|it| it.get());
                both.find(|&earlier| self.gil.has_flag(earlier, IS_EXCEPTION))
            }
        };
        let mut chain = std::iter::successors(Some(self.value.get()), earlier).take(MOST_CAUSES);
        chain.find_map(|exception| find(self.message_of(exception)?))
    }

    /// Its first argument, or TensorFlow's `_message`. Calling `str` could run the job's code.
    fn message_of(&self, exception: Object) -> Option<&str> {
        let gil = self.gil;
        // SAFETY: the GIL is held, and `exception` is one of the chain that `self` keeps alive.
        // The types of its two fields are checked.
        unsafe {
            let (fields, arguments) = (
                *gil.field(exception, EXCEPTION_DICT),
                *gil.field(exception, EXCEPTION_ARGS),
            );
            let message = if gil.is(arguments, export!(c"PyTuple_Type"))
                && call!(c"PyTuple_Size"(arguments => Object) -> isize)? > 0
            {
                call!(c"PyTuple_GetItem"(arguments => Object, 0 => isize) -> Object)?
            } else if gil.is(fields, export!(c"PyDict_Type")) {
                let key = c"_message".as_ptr();
                call!(c"PyDict_GetItemString"(fields => Object, key => *const c_char) -> Object)?
            } else {
                return None;
            };
            gil.text(message)
        }
    }
}

/// The status with which `sys.exit(code)` ends a process.
pub fn exit_status(gil: Gil, code: Object) -> i32 {
    // SAFETY: `code` is null or the call's argument.
    match unsafe { gil.integer(code) } {
        Some(number) => (number & 0xff) as i32,
        None => (!code.is_null() && Some(code) != export!(c"_Py_NoneStruct")).into(),
    }
}
