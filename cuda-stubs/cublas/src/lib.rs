//! A simulated `libcublas.so.13`, with what PyTorch imports. It computes nothing.
//!
//! As in the real one, a handle holds a little GPU memory and a matrix product is a launch. Both
//! go through the simulated runtime, which must be loaded too.

#![allow(non_snake_case)]

use sim_core::ffi::{Out, finish};
use sim_core::runtime_calls;

const ALLOC_FAILED: i32 = 3;
const EXECUTION_FAILED: i32 = 13;
const HANDLE_BYTES: u64 = 8 * sim_core::MIB;

#[unsafe(no_mangle)]
pub extern "C" fn cublasCreate_v2(out: Out<u64>) -> i32 {
    let memory = runtime_calls::allocate(HANDLE_BYTES, ALLOC_FAILED);
    finish(
        "cublasCreate_v2",
        memory.and_then(|address| out.set(address)),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cublasDestroy_v2(handle: u64) -> i32 {
    finish(
        "cublasDestroy_v2",
        runtime_calls::free(handle, EXECUTION_FAILED),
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
            finish(stringify!($name), runtime_calls::launch(1, 0, EXECUTION_FAILED))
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
