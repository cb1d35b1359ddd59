//! The calls that the simulated cuBLAS and cuDNN make to the simulated runtime.
//!
//! Each turns a failure into the library's own `error`. They are inlined, so that only a library
//! which calls them needs the runtime.

use crate::ffi::{Error, Out, Status, fetch};

#[repr(C)]
struct Dim3(u32, u32, u32);

unsafe extern "C" {
    safe fn cudaMalloc(out: Out<u64>, bytes: u64) -> i32;
    safe fn cudaFree(address: u64) -> i32;
    safe fn cudaGetLastError() -> i32;
    safe fn cudaLaunchKernel(
        function: u64,
        grid: Dim3,
        block: Dim3,
        parameters: u64,
        shared: u64,
        stream: u64,
    ) -> i32;
}

/// A real library has a runtime of its own, so the program's last error must not keep a failure.
#[inline]
fn check(code: i32, error: Error) -> Status {
    if code == 0 {
        return Ok(());
    }
    cudaGetLastError();
    Err(error)
}

#[inline]
pub fn allocate(bytes: u64, error: Error) -> Status<u64> {
    fetch(|out| check(cudaMalloc(out, bytes), error))
}

#[inline]
pub fn free(address: u64, error: Error) -> Status {
    check(cudaFree(address), error)
}

/// `kernel` is any number that stands for the library's code.
#[inline]
pub fn launch(kernel: u64, stream: u64, error: Error) -> Status {
    check(
        cudaLaunchKernel(kernel, Dim3(1, 1, 1), Dim3(1, 1, 1), 0, 0, stream),
        error,
    )
}
