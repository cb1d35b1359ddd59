//! Calls of getters and functions, made only if they are written in C.

use std::ffi::{CStr, c_char, c_int};

use super::{Object, Owned};

impl<'p> Object<'p> {
    /// An attribute of one of the interpreter's own objects, which no class of the job's can change.
    pub fn builtin_attribute(self, name: &CStr) -> Option<Owned<'p>> {
        let object = (!self.class().is_heap_type()).then_some(self.address())?;
        // SAFETY: the GIL is held, and that is its signature.
        unsafe {
            Owned::new(
                call!(c"PyObject_GetAttrString"(object => usize, name.as_ptr() => *const c_char) -> usize),
            )
        }
    }

    /// Reads an object's attribute through this descriptor, if that is written in C.
    pub fn get_from(self, object: Object) -> Option<Owned<'p>> {
        let is_native =
            self.is_exactly(c"getset_descriptor") || self.is_exactly(c"member_descriptor");
        let get = self.class().descriptor_get().filter(|_| is_native)?;
        // SAFETY: the GIL is held, and the descriptor checks the object's type.
        unsafe { Owned::new(Some(get(self.address(), object.address(), 0))) }
    }

    /// Whether it is a function that is written in C. The job may have replaced one with its own.
    pub fn is_native_function(self) -> bool {
        let kinds = [
            c"builtin_function_or_method",
            c"method_descriptor",
            c"method-wrapper",
        ];
        kinds.into_iter().any(|kind| self.is_exactly(kind))
            || self.class().full_name() == c"nanobind.nb_method"
    }

    /// Calls it with one argument, if it is written in C.
    pub fn call(self, argument: Object) -> Option<Owned<'p>> {
        let (function, argument) = (
            self.is_native_function().then_some(self)?,
            argument.address(),
        );
        // SAFETY: the GIL is held, and the tuple is filled before anything else sees it.
        unsafe {
            let tuple = Owned::new(call!(c"PyTuple_New"(1 => usize) -> usize))?;
            let tuple = tuple.get().address();
            call!(c"Py_IncRef"(argument => usize) -> ())?;
            call!(c"PyTuple_SetItem"(tuple => usize, 0 => usize, argument => usize) -> c_int);
            Owned::new(
                call!(c"PyObject_CallObject"(function.address() => usize, tuple => usize) -> usize),
            )
        }
    }

    /// The same with an `int`.
    pub fn call_with_number(self, number: u64) -> Option<Owned<'p>> {
        // SAFETY: the GIL is held, and that is its signature.
        let argument =
            unsafe { Owned::new(call!(c"PyLong_FromUnsignedLongLong"(number => u64) -> usize)) }?;
        self.call(argument.get())
    }

    /// The same with a capsule, which pybind11 passes on as a `void*`.
    pub fn call_with_pointer(self, pointer: usize) -> Option<Owned<'p>> {
        // SAFETY: the GIL is held, and a capsule needs neither a name nor a destructor.
        let capsule = unsafe {
            Owned::new(call!(c"PyCapsule_New"(pointer => usize, 0 => usize, 0 => usize) -> usize))
        }?;
        self.call(capsule.get())
    }

    /// `str()` of an object whose class is written in C. `PyObject_Str` could start a collection.
    pub fn describe(self) -> Option<String> {
        let describe = self.class().describer()?;
        // SAFETY: the GIL is held, and this is its class's function.
        let text = unsafe { Owned::new(Some(describe(self.address()))) }?;
        text.get().text().map(str::to_owned)
    }
}
