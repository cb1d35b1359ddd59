//! The dynamic loader, as the probes use it. Libraries are never closed.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;

/// A handle from `dlopen`.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

impl Library {
    /// The error is the loader's own message.
    pub fn open(name: &CStr, flags: c_int) -> Result<Self, String> {
        // SAFETY: the name is a C string, and `dlerror` returns null or another. What a library
        // does as it loads is what this child process is for.
        unsafe {
            let handle = libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | flags);
            if !handle.is_null() {
                return Ok(Self(handle));
            }
            let message = libc::dlerror().as_ref().map(|text| CStr::from_ptr(text));
            Err(message.unwrap_or_default().to_string_lossy().into_owned())
        }
    }

    /// Null if the library lacks it.
    pub fn symbol(self, name: &CStr) -> *mut c_void {
        // SAFETY: the handle is open, and the name is a C string.
        unsafe { libc::dlsym(self.0, name.as_ptr()) }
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
    let name = CString::new(entry.as_bytes()).ok()?;
    Library::open(&name, libc::RTLD_NOLOAD).err()?;
    let ignored = || "the loader ignored it in LD_PRELOAD".to_owned();
    Some(Library::open(&name, 0).err().unwrap_or_else(ignored))
}
