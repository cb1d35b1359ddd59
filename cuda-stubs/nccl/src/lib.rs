//! A simulated `libnccl.so.2` for the GPUs of one process, which `DataParallel` needs.
//!
//! A communicator holds a buffer on its GPU and a collective is a launch there; no data moves.
//! Both go through the simulated runtime, which must be loaded too. Communicators between
//! processes are refused.

#![allow(non_snake_case)]

use sim_core::ffi::{In, Out, Status, fetch, finish};
use std::ffi::c_char;

const CUDA_FAILED: i32 = 1;
const INVALID_USAGE: i32 = 5;
const BUFFER_BYTES: u64 = 32 * sim_core::MIB;

#[repr(C)]
struct Dim3(u32, u32, u32);

unsafe extern "C" {
    safe fn cudaGetDevice(out: Out<i32>) -> i32;
    safe fn cudaSetDevice(device: i32) -> i32;
    safe fn cudaMalloc(out: Out<u64>, bytes: u64) -> i32;
    safe fn cudaFree(address: u64) -> i32;
    safe fn cudaLaunchKernel(
        function: u64,
        grid: Dim3,
        block: Dim3,
        parameters: u64,
        shared: u64,
        stream: u64,
    ) -> i32;
}

fn check(code: i32) -> Status {
    if code == 0 { Ok(()) } else { Err(CUDA_FAILED) }
}

/// A communicator's handle is the address of its buffer.
fn init_all(communicators: Out<u64>, count: i32, devices: In<i32>) -> Status {
    let before = fetch(|out| check(cudaGetDevice(out)))?;
    for rank in 0..count {
        // With no list, the devices are the first `count`.
        check(cudaSetDevice(devices.get_at(rank as usize).unwrap_or(rank)))?;
        communicators.set_at(
            rank as usize,
            fetch(|out| check(cudaMalloc(out, BUFFER_BYTES)))?,
        )?;
    }
    check(cudaSetDevice(before))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitAll(communicators: Out<u64>, count: i32, devices: In<i32>) -> i32 {
    finish("ncclCommInitAll", init_all(communicators, count, devices))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(communicator: u64) -> i32 {
    finish("ncclCommDestroy", check(cudaFree(communicator)))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(_communicator: u64, out: Out<i32>) -> i32 {
    finish("ncclCommGetAsyncError", out.set(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(out: Out<i32>) -> i32 {
    finish("ncclGetVersion", out.set(23203))
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: i32) -> *const c_char {
    match code {
        0 => c"no error".as_ptr(),
        CUDA_FAILED => c"unhandled cuda error".as_ptr(),
        _ => c"NCCL between processes is not simulated; use the gloo backend".as_ptr(),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError() -> *const c_char {
    c"".as_ptr()
}

macro_rules! collectives {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> i32 {
            finish(stringify!($name), check(cudaLaunchKernel(1, Dim3(1, 1, 1), Dim3(1, 1, 1), 0, 0, 0)))
        }
    )*};
}

collectives! { ncclBcast ncclBroadcast ncclReduce ncclAllReduce ncclAllGather ncclReduceScatter }

sim_core::fixed_status! { 0 => ncclGroupStart ncclGroupEnd }

// The rest of what PyTorch imports.
sim_core::fixed_status! { INVALID_USAGE =>
    ncclAllGatherConfig ncclAllReduceConfig ncclAlltoAll ncclAlltoAllConfig ncclBroadcastConfig
    ncclCommAbort ncclCommCount ncclCommDeregister ncclCommFinalize ncclCommGetUniqueId
    ncclCommGrow ncclCommInitRank ncclCommInitRankConfig ncclCommInitRankScalable
    ncclCommMemStats ncclCommRegister ncclCommResume ncclCommRevoke ncclCommShrink ncclCommSplit
    ncclCommSuspend ncclCommUserRank ncclCommWindowDeregister ncclCommWindowRegister
    ncclDevCommCreate ncclDevCommDestroy ncclGather ncclGatherConfig
    ncclGetLsaMultimemDevicePointer ncclGetMultimemDeviceLeInfo ncclGetPeerDeviceLeInfo
    ncclGetPeerDevicePointer ncclGetUniqueId ncclGroupSimulateEnd ncclMemAlloc ncclMemFree
    ncclPutSignal ncclRecv ncclRedOpCreatePreMulSum ncclRedOpDestroy ncclReduceConfig
    ncclReduceScatterConfig ncclSend ncclSetEncryption ncclSignal ncclWaitSignal
    ncclWinGetUserPtr
}
