//! Pointer arguments of the exported functions.
//!
//! Apart from `fetch` and `Out::null`, only a C caller can make these types, and the API obliges it to pass null or a
//! valid pointer. That one promise is what makes the methods here safe.

use std::ffi::{CStr, c_char};

/// A status code other than success.
pub type Error = i32;
pub type Status<T = ()> = Result<T, Error>;

/// The driver's and the runtime's "invalid value".
const INVALID_VALUE: Error = 1;

/// Where a function stores a result.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Out<T> {
    /// For a result that is not wanted.
    pub fn null() -> Self {
        Self(std::ptr::null_mut())
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Fails on null. Call it before a side effect that could not be reported.
    pub fn check(&self) -> Status {
        if self.is_null() {
            Err(INVALID_VALUE)
        } else {
            Ok(())
        }
    }

    pub fn set(&self, value: T) -> Status {
        self.set_at(0, value)
    }

    /// For results that the caller may decline with null.
    pub fn set_optional(&self, value: T) {
        let _ = self.set(value);
    }

    /// Stores element `index` of an array whose length the caller stated.
    pub fn set_at(&self, index: usize, value: T) -> Status {
        self.check()?;
        // SAFETY: not null, so the caller provided room for the result.
        unsafe { self.0.add(index).write_unaligned(value) };
        Ok(())
    }

    /// The value that an in-out argument came with.
    pub fn get(&self) -> Status<T>
    where
        T: Copy,
    {
        self.get_at(0)
    }

    /// The same for element `index` of an array whose length the caller stated.
    pub fn get_at(&self, index: usize) -> Status<T>
    where
        T: Copy,
    {
        In(self.0).get_at(index)
    }

    /// For a `void *` whose type depends on another argument.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl Out<c_char> {
    /// Stores as much of `text` as fits in `capacity` bytes with its terminator.
    pub fn set_text(&self, text: &str, capacity: usize) -> Status {
        let room = capacity.checked_sub(1).ok_or(INVALID_VALUE)?;
        let bytes = text.bytes().take(room).chain([0]);
        bytes
            .enumerate()
            .try_for_each(|(i, byte)| self.set_at(i, byte as c_char))
    }
}

/// An argument passed by address.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub fn get(&self) -> Status<T> {
        self.get_at(0)
    }

    /// Element `index` of an array whose length the caller stated.
    pub fn get_at(&self, index: usize) -> Status<T> {
        if self.0.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: not null, so it points at the caller's value.
        Ok(unsafe { self.0.add(index).read_unaligned() })
    }
}

impl<T> In<T> {
    /// For a `void *` whose type depends on another argument.
    pub fn cast<U>(&self) -> In<U> {
        In(self.0.cast())
    }
}

impl In<c_char> {
    pub fn text(&self) -> Status<&str> {
        self.get()?;
        // SAFETY: not null, so it is the caller's terminated string.
        unsafe { CStr::from_ptr(self.0) }
            .to_str()
            .map_err(|_| INVALID_VALUE)
    }
}

/// Exports functions that ignore their arguments and return a fixed status.
#[macro_export]
macro_rules! fixed_status {
    ($status:expr => $($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> i32 {
            $crate::ffi::finish(stringify!($name), match $status {
                0 => Ok(()),
                error => Err(error),
            })
        }
    )*};
}

/// Turns a result into a status code, and logs a failure if `GPUSIM_LOG` is set.
///
/// Taking the name also keeps the compiler from folding two exports into one address, which
/// would hide mistakes in code that tells functions apart by pointer.
#[inline(never)]
pub fn finish(name: &'static str, result: Status) -> i32 {
    let Err(error) = result else { return 0 };
    // SAFETY: a terminated name. Unlike `std::env`, this takes no lock that a fork could strand.
    if !unsafe { libc::getenv(c"GPUSIM_LOG".as_ptr()) }.is_null() {
        eprintln!("gpusim: {name} returned {error}");
    }
    error
}

/// Makes a call that stores one result, and returns that result.
pub fn fetch<T: Default>(call: impl FnOnce(Out<T>) -> Status) -> Status<T> {
    let mut value = T::default();
    call(Out(&raw mut value))?;
    Ok(value)
}
