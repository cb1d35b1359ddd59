//! Status codes, and the message that explains the latest failure.

use crate::lock;
use sim_core::ffi::Error;
use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;

/// Any failure of CUDA's, lack of memory included.
pub const CUDA_FAILED: Error = 1;
pub const SYSTEM_ERROR: Error = 2;
pub const INVALID_ARGUMENT: Error = 4;
pub const INVALID_USAGE: Error = 5;
pub const REMOTE_ERROR: Error = 6;

static LAST: Mutex<&CStr> = Mutex::new(c"");

/// Keeps the message for `ncclGetLastError`. It is never freed, as a caller may still be reading it.
pub fn fail(code: Error, message: impl ToString) -> Error {
    let message = CString::new(message.to_string()).unwrap_or_default();
    *lock(&LAST) = Box::leak(message.into_boxed_c_str());
    code
}

pub fn system(error: std::io::Error) -> Error {
    fail(SYSTEM_ERROR, error)
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError() -> *const c_char {
    lock(&LAST).as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: Error) -> *const c_char {
    match code {
        0 => c"no error",
        CUDA_FAILED => c"unhandled cuda error",
        SYSTEM_ERROR => c"unhandled system error",
        INVALID_ARGUMENT => c"invalid argument",
        INVALID_USAGE => c"invalid usage, or a call that is not simulated",
        REMOTE_ERROR => c"remote process exited",
        _ => c"unknown result code",
    }
    .as_ptr()
}
