//! A simulated `libcublas.so.13`, with what PyTorch imports. It computes nothing.
//!
//! As in the real one, a handle holds a little GPU memory and a matrix product is a launch. Both
//! go through the simulated runtime, which must be loaded too.

#![allow(non_snake_case)]

use sim_core::ffi::{Out, fetch, finish};

const ALLOC_FAILED: i32 = 3;
const EXECUTION_FAILED: i32 = 13;
const HANDLE_BYTES: u64 = 8 * sim_core::MIB;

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

/// Turns a failure of the runtime into `error`. The real library has a runtime of its own, so the
/// program's last error must not keep it.
fn check(code: i32, error: i32) -> Result<(), i32> {
    if code == 0 {
        return Ok(());
    }
    cudaGetLastError();
    Err(error)
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasCreate_v2(out: Out<u64>) -> i32 {
    let memory = fetch(|address| check(cudaMalloc(address, HANDLE_BYTES), ALLOC_FAILED));
    finish(
        "cublasCreate_v2",
        memory.and_then(|address| out.set(address)),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasDestroy_v2(handle: u64) -> i32 {
    finish(
        "cublasDestroy_v2",
        check(cudaFree(handle), EXECUTION_FAILED),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasGetMathMode(_handle: u64, out: Out<i32>) -> i32 {
    finish("cublasGetMathMode", out.set(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasGetPointerMode_v2(_handle: u64, out: Out<i32>) -> i32 {
    finish("cublasGetPointerMode_v2", out.set(0))
}

sim_core::fixed_status! { 0 =>
    cublasSetMathMode cublasSetPointerMode_v2 cublasSetSmCountTarget cublasSetStream_v2 cublasSetWorkspace_v2
}

macro_rules! launches {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> i32 {
            let code = cudaLaunchKernel(1, Dim3(1, 1, 1), Dim3(1, 1, 1), 0, 0, 0);
            finish(stringify!($name), check(code, EXECUTION_FAILED))
        }
    )*};
}

launches! {
    cublasGemmEx cublasGemmStridedBatchedEx cublasSgemmEx cublasDotEx
    cublasSgemm_v2 cublasDgemm_v2 cublasCgemm_v2 cublasZgemm_v2
    cublasSgemmStridedBatched cublasDgemmStridedBatched cublasCgemmStridedBatched cublasZgemmStridedBatched
    cublasSgemv_v2 cublasDgemv_v2 cublasCgemv_v2 cublasZgemv_v2
    cublasSdot_v2 cublasDdot_v2 cublasCdotc_v2 cublasCdotu_v2 cublasZdotc_v2 cublasZdotu_v2
    cublasStrsm_v2 cublasDtrsm_v2 cublasCtrsm_v2 cublasZtrsm_v2
    cublasStrsmBatched cublasDtrsmBatched cublasCtrsmBatched cublasZtrsmBatched
    cublasSgelsBatched cublasDgelsBatched cublasCgelsBatched cublasZgelsBatched
    cublasSgeqrfBatched cublasDgeqrfBatched cublasCgeqrfBatched cublasZgeqrfBatched
    cublasSgetrfBatched cublasDgetrfBatched cublasCgetrfBatched cublasZgetrfBatched
    cublasSgetrsBatched cublasDgetrsBatched cublasCgetrsBatched cublasZgetrsBatched
}
