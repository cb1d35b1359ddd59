//! The parts of CPython's C API that read an exception. None runs Python code or an audit hook.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::stack::python;

/// A `PyObject`.
pub type Object = *mut c_void;

/// The address of one of the interpreter's exports.
macro_rules! export {
    ($name:literal) => {{
        static SYMBOL: $crate::elf::Symbol =
            $crate::elf::Symbol::new($name, $crate::elf::Scope::Optional);
        SYMBOL.address().map(|address| address as Object)
    }};
}

/// Calls a function, declared by its arguments' types. `None` if this Python lacks it.
macro_rules! call {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {{
        static SYMBOL: $crate::elf::Symbol =
            $crate::elf::Symbol::new($name, $crate::elf::Scope::Optional);
        match SYMBOL.function::<unsafe extern "C-unwind" fn($($type),*) -> $result>() {
            Some(function) => Some(function($($argument),*)),
            None => None,
        }
    }};
}

pub(super) use {call, export};

/// Proof that the thread holds the GIL of an interpreter whose structures are known.
#[derive(Clone, Copy)]
pub struct Gil {
    /// The size of `PyObject`, with which every object starts.
    header: usize,
}

/// A reference that is given back when it is dropped.
pub struct Owned(Object);

impl Owned {
    /// # Safety
    /// `object` must be null or a new reference, and the GIL must be held while the result lives.
    pub unsafe fn new(object: Option<Object>) -> Option<Self> {
        object.filter(|object| !object.is_null()).map(Self)
    }

    pub fn get(&self) -> Object {
        self.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the reference is ours, and the GIL is held.
        unsafe { call!(c"Py_DecRef"(self.0 => Object) -> ()) };
    }
}

impl Gil {
    /// # Safety
    /// The thread must hold the GIL for as long as the result is used.
    pub unsafe fn assume() -> Option<Self> {
        python::header_size().map(|header| Self { header })
    }

    /// The place of one of the words that follow an object's header.
    pub fn field(self, object: Object, word: usize) -> *mut Object {
        object.wrapping_byte_add(self.header + 8 * word).cast()
    }

    /// # Safety
    /// `object` must be an object.
    pub unsafe fn type_of(self, object: Object) -> Object {
        // SAFETY: the type is the last word of the header.
        unsafe { *self.field(object, 0).sub(1) }
    }

    /// Whether there is an object, and of exactly that type.
    ///
    /// # Safety
    /// `object` must be null or an object.
    pub unsafe fn is(self, object: Object, class: Option<Object>) -> bool {
        // SAFETY: the caller vouches for it.
        !object.is_null() && Some(unsafe { self.type_of(object) }) == class
    }

    pub fn has_error(self) -> bool {
        // SAFETY: the GIL is held.
        unsafe { call!(c"PyErr_Occurred"() -> Object) }.is_none_or(|error| !error.is_null())
    }

    pub fn clear_error(self) {
        // SAFETY: the GIL is held.
        unsafe { call!(c"PyErr_Clear"() -> ()) };
    }

    /// A variable of `sys`, borrowed.
    pub fn sys(self, name: &CStr) -> Option<Object> {
        // SAFETY: the GIL is held, and the name is a C string.
        unsafe { call!(c"PySys_GetObject"(name.as_ptr() => *const c_char) -> Object) }
            .filter(|object| !object.is_null())
    }

    /// # Safety
    /// `object` must be of one of the interpreter's own types, or be such a type.
    pub unsafe fn attribute(self, object: Object, name: &CStr) -> Option<Owned> {
        // SAFETY: the GIL is held, and the caller vouches for the object.
        let found = unsafe {
            Owned::new(
                call!(c"PyObject_GetAttrString"(object => Object, name.as_ptr() => *const c_char) -> Object),
            )
        };
        if found.is_none() {
            self.clear_error();
        }
        found
    }

    /// The characters of a `str`, which live as long as it does.
    ///
    /// # Safety
    /// `object` must be null or an object.
    pub unsafe fn text<'a>(self, object: Object) -> Option<&'a str> {
        let mut length = 0usize;
        // SAFETY: the GIL is held, and the call checks the type. It gives so many bytes of UTF-8.
        unsafe {
            let object = Some(object).filter(|&it| self.is(it, export!(c"PyUnicode_Type")))?;
            let start = call!(c"PyUnicode_AsUTF8AndSize"(object => Object, &mut length => *mut usize) -> *const u8)?;
            if start.is_null() {
                self.clear_error();
                return None;
            }
            std::str::from_utf8(std::slice::from_raw_parts(start, length)).ok()
        }
    }

    /// The value of an `int` or a `bool`.
    ///
    /// # Safety
    /// `object` must be null or an object.
    pub unsafe fn integer(self, object: Object) -> Option<i64> {
        const IS_INT: u64 = 1 << 24;
        let mut overflow = 0;
        // SAFETY: the GIL is held. For an `int` the call reads digits, and cannot fail.
        unsafe {
            let object = Some(object).filter(|&it| self.has_flag(it, IS_INT))?;
            call!(c"PyLong_AsLongAndOverflow"(object => Object, &mut overflow => *mut c_int) -> i64)
        }
    }

    /// Whether there is an object, and its type has one of the `Py_TPFLAGS`.
    ///
    /// # Safety
    /// `object` must be null or an object.
    pub unsafe fn has_flag(self, object: Object, flag: u64) -> bool {
        // SAFETY: the GIL is held, and the caller vouches for the object.
        !object.is_null()
            && unsafe { call!(c"PyType_GetFlags"(self.type_of(object) => Object) -> u64) }
                .is_some_and(|flags| flags & flag != 0)
    }
}
