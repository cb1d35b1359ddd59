//! The road to CUDA: the runtime's exports, and the driver's functions by the runtime's lookup.

use crate::errors::{CUDA_FAILED, fail};
use sim_core::ffi::{Out, Status, fetch};
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

/// `CUmemAllocationProp` and `CUmemPoolProps`, with room for the longer.
pub type Properties = [i32; 22];

/// The 64 opaque bytes of a legacy IPC handle.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct IpcHandle(pub [u64; 8]);

const POSIX_DESCRIPTOR: i32 = 1;

pub fn on_device(device: i32) -> Properties {
    let mut properties = Properties::default();
    properties[..4].copy_from_slice(&[1, POSIX_DESCRIPTOR, 1, device]);
    properties
}

pub fn on_host() -> Properties {
    const HOST_NUMA: i32 = 3;
    let mut properties = on_device(0);
    properties[2] = HOST_NUMA;
    properties
}

unsafe extern "C" {
    safe fn cudaGetLastError() -> i32;
    safe fn cudaGetErrorString(code: i32) -> *const c_char;
    fn cudaGetDriverEntryPointByVersion(
        name: *const c_char,
        out: Out<usize>,
        version: i32,
        flags: u64,
        found: Out<i32>,
    ) -> i32;
}

/// The real library has a runtime of its own, so the program's last error must not keep a failure.
fn check(code: i32) -> Status {
    if code == 0 {
        return Ok(());
    }
    cudaGetLastError();
    // SAFETY: the runtime answers with a constant string.
    let text = unsafe { CStr::from_ptr(cudaGetErrorString(code)) };
    Err(fail(
        CUDA_FAILED,
        format!("Cuda failure {code} '{}'", text.to_string_lossy()),
    ))
}

macro_rules! runtime {
    ($($name:ident($($arg:ident: $type:ty),*);)*) => {$(
        pub fn $name($($arg: $type),*) -> Status {
            unsafe extern "C" {
                safe fn $name($($arg: $type),*) -> i32;
            }
            check($name($($arg),*))
        }
    )*};
}

macro_rules! driver {
    ($($version:literal $name:ident($($arg:ident: $type:ty),*);)*) => {$(
        pub fn $name($($arg: $type),*) -> Status {
            static ADDRESS: OnceLock<Status<usize>> = OnceLock::new();
            let address = (*ADDRESS.get_or_init(|| look_up(concat!(stringify!($name), "\0"), $version)))?;
            // SAFETY: this is the function's signature at the version asked for.
            let function = unsafe { std::mem::transmute::<usize, extern "C" fn($($type),*) -> i32>(address) };
            check(function($($arg),*))
        }
    )*};
}

/// `name` ends with a terminator.
fn look_up(name: &str, version: i32) -> Status<usize> {
    // SAFETY: a terminated name.
    let ask = |out| unsafe {
        cudaGetDriverEntryPointByVersion(name.as_ptr().cast(), out, version, 0, Out::null())
    };
    match fetch(|out| check(ask(out)))? {
        0 => Err(fail(CUDA_FAILED, "the driver lacks a function")),
        address => Ok(address),
    }
}

runtime! {
    cudaGetDevice(out: Out<i32>);
    cudaSetDevice(device: i32);
    cudaDeviceGetAttribute(out: Out<i32>, which: i32, device: i32);
    cudaDeviceEnablePeerAccess(peer: i32, flags: u32);
    cudaFuncGetAttributes(out: Out<[u64; 32]>, kernel: u64);
    cudaThreadExchangeStreamCaptureMode(mode: &mut i32);
    cudaMalloc(out: Out<u64>, bytes: u64);
    cudaFree(address: u64);
    cudaHostAlloc(out: Out<u64>, bytes: u64, flags: u32);
    cudaFreeHost(address: u64);
    cudaIpcGetMemHandle(out: Out<IpcHandle>, address: u64);
    cudaIpcOpenMemHandle(out: Out<u64>, handle: IpcHandle, flags: u32);
    cudaIpcCloseMemHandle(address: u64);
    cudaStreamCreateWithFlags(out: Out<u64>, flags: u32);
    cudaStreamDestroy(stream: u64);
    cudaMemPoolCreate(out: Out<u64>, properties: &Properties);
    cudaMemPoolDestroy(pool: u64);
}

driver! {
    11040 cuDeviceGetUuid(out: Out<[u64; 2]>, device: i32);
    10020 cuMemGetAllocationGranularity(out: Out<u64>, properties: &Properties, option: u32);
    10020 cuMemCreate(out: Out<u64>, bytes: u64, properties: &Properties, flags: u64);
    10020 cuMemRelease(handle: u64);
    10020 cuMemAddressReserve(out: Out<u64>, bytes: u64, alignment: u64, hint: u64, flags: u64);
    10020 cuMemAddressFree(address: u64, bytes: u64);
    10020 cuMemMap(address: u64, bytes: u64, offset: u64, handle: u64, flags: u64);
    10020 cuMemUnmap(address: u64, bytes: u64);
    10020 cuMemSetAccess(address: u64, bytes: u64, access: &[i32; 3], count: u64);
    11000 cuMemRetainAllocationHandle(out: Out<u64>, address: u64);
    10020 cuMemExportToShareableHandle(out: Out<i32>, handle: u64, kind: u32, flags: u64);
    10020 cuMemImportFromShareableHandle(out: Out<u64>, descriptor: u64, kind: u32);
    12010 cuMulticastCreate(out: Out<u64>, properties: &[u64; 4]);
    12010 cuMulticastAddDevice(object: u64, device: i32);
    12010 cuMulticastBindMem(object: u64, offset: u64, memory: u64, memory_offset: u64, bytes: u64, flags: u64);
    12010 cuMulticastUnbind(object: u64, device: i32, offset: u64, bytes: u64);
    11060 cuLaunchKernelEx(configuration: &[u64; 7], kernel: u64, parameters: u64, extra: u64);
}

/// Stands for every kernel of NCCL's.
pub const KERNEL: u64 = 3;

pub fn launch(stream: u64) -> Status {
    // A grid and a block of one each, no shared memory, the stream, and no attributes.
    const ONES: u64 = 1 << 32 | 1;
    cuLaunchKernelEx(&[ONES, ONES, ONES, 0, stream, 0, 0], KERNEL, 0, 0)
}

pub fn device() -> Status<i32> {
    fetch(cudaGetDevice)
}

/// Works on a device for a while.
pub fn with_device<T>(device: i32, work: impl FnOnce() -> Status<T>) -> Status<T> {
    let before = self::device()?;
    cudaSetDevice(device)?;
    let result = work();
    cudaSetDevice(before)?;
    result
}

/// Makes calls that would otherwise spoil a graph's capture.
pub fn relaxed<T>(work: impl FnOnce() -> Status<T>) -> Status<T> {
    const RELAXED: i32 = 2;
    let mut mode = RELAXED;
    cudaThreadExchangeStreamCaptureMode(&mut mode)?;
    let result = work();
    cudaThreadExchangeStreamCaptureMode(&mut mode)?;
    result
}
