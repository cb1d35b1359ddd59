//! Status codes and their names.

use sim_core::ffi::{Error, Out, finish};
use std::ffi::{c_char, c_int};

macro_rules! errors {
    ($($name:ident = $code:literal, $text:literal;)*) => {
        $(pub const $name: Error = $code;)*

        /// The name and the description, both terminated.
        fn describe(code: c_int) -> Option<(&'static str, &'static str)> {
            match code {
                0 => Some(("CUDA_SUCCESS\0", "no error\0")),
                $($name => Some((concat!("CUDA_ERROR_", stringify!($name), "\0"), concat!($text, "\0"))),)*
                _ => None,
            }
        }
    };
}

errors! {
    INVALID_VALUE = 1, "invalid argument";
    OUT_OF_MEMORY = 2, "out of memory";
    NOT_INITIALIZED = 3, "initialization error";
    NO_DEVICE = 100, "no CUDA-capable device is detected";
    INVALID_DEVICE = 101, "invalid device ordinal";
    INVALID_CONTEXT = 201, "invalid device context";
    OPERATING_SYSTEM = 304, "OS call failed or operation not supported on this OS";
    INVALID_HANDLE = 400, "invalid resource handle";
    ILLEGAL_STATE = 401, "the operation cannot be performed in the present state";
    NOT_FOUND = 500, "named symbol not found";
    CONTEXT_IS_DESTROYED = 709, "context is destroyed";
    HOST_MEMORY_ALREADY_REGISTERED = 712, "part or all of the requested memory range is already mapped";
    HOST_MEMORY_NOT_REGISTERED = 713, "pointer does not correspond to a registered memory region";
    NOT_SUPPORTED = 801, "operation not supported";
    STREAM_CAPTURE_UNSUPPORTED = 900, "operation not permitted when stream is capturing";
    STREAM_CAPTURE_INVALIDATED = 901, "operation failed due to a previous error during capture";
}

fn answer(call: &'static str, out: Out<*const c_char>, text: Option<&'static str>) -> c_int {
    let stored = out.set(text.map_or(std::ptr::null(), |text| text.as_ptr().cast()));
    finish(call, text.ok_or(INVALID_VALUE).and(stored))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: c_int, out: Out<*const c_char>) -> c_int {
    answer("cuGetErrorName", out, describe(code).map(|(name, _)| name))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(code: c_int, out: Out<*const c_char>) -> c_int {
    answer(
        "cuGetErrorString",
        out,
        describe(code).map(|(_, text)| text),
    )
}
