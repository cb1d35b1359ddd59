//! The dynamic loader, as the probes use it. Libraries are never closed.

use std::error::Error;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};

use libloading::os::unix;

#[derive(Clone, Copy)]
pub struct Library(&'static unix::Library);

impl Library {
    /// The error is the loader's own message.
    pub fn open(name: impl AsRef<OsStr>, flags: c_int) -> Result<Self, String> {
        // SAFETY: what a library does as it loads is what this child process is for.
        match unsafe { unix::Library::open(Some(name.as_ref()), libc::RTLD_LAZY | flags) } {
            Ok(library) => Ok(Self(Box::leak(Box::new(library)))),
            Err(error) => Err(error.source().unwrap_or(&error).to_string()),
        }
    }

    /// Null if the library lacks it.
    pub fn symbol(self, name: &CStr) -> *mut c_void {
        // SAFETY: any symbol's address can be held as an untyped pointer.
        let symbol = unsafe { self.0.get::<*mut c_void>(name) };
        symbol.map_or(std::ptr::null_mut(), unix::Symbol::into_raw)
    }
}

/// What the loader would bind a linked call to: the first export in the global scope. The C
/// library's own `dlsym` is asked, so that no interposed one has a say.
pub fn linked(name: &CStr) -> *mut c_void {
    type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
    let version = match cfg!(target_arch = "x86_64") {
        true => c"GLIBC_2.2.5",
        false => c"GLIBC_2.17",
    };
    // SAFETY: all are C strings, and what is found under the name `dlsym` has its type.
    unsafe {
        let real = libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), version.as_ptr());
        match std::mem::transmute::<*mut c_void, Option<Dlsym>>(real) {
            Some(real) => real(libc::RTLD_DEFAULT, name.as_ptr()),
            None => std::ptr::null_mut(),
        }
    }
}

pub fn why_not_preloaded(entry: &OsStr) -> Option<String> {
    Library::open(entry, libc::RTLD_NOLOAD).err()?;
    let ignored = || "the loader ignored it in LD_PRELOAD".to_owned();
    Some(Library::open(entry, 0).err().unwrap_or_else(ignored))
}
