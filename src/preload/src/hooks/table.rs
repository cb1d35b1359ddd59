//! Every hooked driver call: its exported name, its signature and its handler.

use std::ffi::c_char;

use gpuwatch_trace::Kind;

use super::arrays::{Array2d, Array3d};
use super::memory::IpcHandle;
use super::*;
use crate::driver::{Handle, Placement};
use crate::ledger::Space;
use crate::link::Scope;

/// For calls that change nothing in the ledger, and whose failures are worth a line.
fn only_failures() -> impl FnOnce(Outcome) {
    on_success(|_| {})
}

hooks! {
    cuGetProcAddress(name: *const c_char, out: Pointer<*mut c_void>, version: i32, flags: u64) => lookup::answer(name, out);
    cuGetProcAddress_v2(name: *const c_char, out: Pointer<*mut c_void>, version: i32, flags: u64, found: *mut i32) => lookup::answer(name, out);
    cuInit(flags: u32) => on_use(|call| call.initialised());

    cuCtxCreate_v2(out: Pointer<Handle>, flags: u32, device: i32) => contexts::create(out, device);
    cuCtxCreate_v3(out: Pointer<Handle>, affinity: Handle, count: i32, flags: u32, device: i32) => contexts::create(out, device);
    cuCtxCreate_v4(out: Pointer<Handle>, parameters: Handle, flags: u32, device: i32) => contexts::create(out, device);
    cuCtxDestroy(context: Handle) => contexts::destroy(context);
    cuCtxDestroy_v2(context: Handle) => contexts::destroy(context);
    cuCtxAttach(out: Pointer<Handle>, flags: u32) => contexts::attach(out);
    cuCtxDetach(context: Handle) => contexts::detach(context);
    cuGreenCtxCreate(out: Pointer<Handle>, resources: Handle, device: i32, flags: u32) => contexts::create_green(out, device);
    cuGreenCtxDestroy(green: Handle) => contexts::destroy_green(green);

    cuDevicePrimaryCtxRetain(out: Pointer<Handle>, device: i32) => contexts::retain(out, device);
    cuDevicePrimaryCtxRelease(device: i32) => contexts::release(device);
    cuDevicePrimaryCtxRelease_v2(device: i32) => contexts::release(device);
    cuDevicePrimaryCtxReset(device: i32) => contexts::reset(device);
    cuDevicePrimaryCtxReset_v2(device: i32) => contexts::reset(device);

    cuCtxSetCurrent(context: Handle) => contexts::set_current(context);
    cuCtxPushCurrent(context: Handle) => contexts::push(context);
    cuCtxPushCurrent_v2(context: Handle) => contexts::push(context);
    cuCtxPopCurrent(out: Pointer<Handle>) => contexts::pop();
    cuCtxPopCurrent_v2(out: Pointer<Handle>) => contexts::pop();

    cuMemAlloc_v2(out: Pointer<u64>, bytes: u64) => memory::device(Kind::Plain, out, bytes);
    cuMemAllocManaged(out: Pointer<u64>, bytes: u64, flags: u32) => memory::device(Kind::Managed, out, bytes);
    cuMemAllocPitch_v2(out: Pointer<u64>, pitch: Pointer<u64>, width: u64, height: u64, element: u32) => memory::pitched(out, pitch, width, height);
    cuMemFree_v2(address: u64) => memory::free(Space::Device, address);

    cuArrayCreate_v2(out: Pointer<u64>, shape: Pointer<Array2d>) => arrays::create(out, shape, 1);
    cuArray3DCreate_v2(out: Pointer<u64>, shape: Pointer<Array3d>) => arrays::create(out, shape, 1);
    cuMipmappedArrayCreate(out: Pointer<u64>, shape: Pointer<Array3d>, levels: u32) => arrays::create(out, shape, levels);
    cuArrayDestroy(array: u64) => memory::free(Space::Array, array);
    cuMipmappedArrayDestroy(array: u64) => memory::free(Space::Array, array);

    cuMemAllocAsync(out: Pointer<u64>, bytes: u64, stream: Handle) => pools::allocate(out, bytes, None, stream);
    cuMemAllocAsync_ptsz(out: Pointer<u64>, bytes: u64, stream: Handle) => pools::allocate(out, bytes, None, stream);
    cuMemAllocFromPoolAsync(out: Pointer<u64>, bytes: u64, pool: Handle, stream: Handle) => pools::allocate(out, bytes, Some(pool), stream);
    cuMemAllocFromPoolAsync_ptsz(out: Pointer<u64>, bytes: u64, pool: Handle, stream: Handle) => pools::allocate(out, bytes, Some(pool), stream);
    cuMemFreeAsync(address: u64, stream: Handle) => memory::free(Space::Device, address);
    cuMemFreeAsync_ptsz(address: u64, stream: Handle) => memory::free(Space::Device, address);
    cuMemPoolCreate(out: Pointer<Handle>, properties: Pointer<Placement>) => pools::create(out, properties);
    cuMemPoolTrimTo(pool: Handle, keep: u64) => pools::trim(pool);
    cuMemPoolDestroy(pool: Handle) => pools::destroy(pool);

    cuMemCreate(out: Pointer<u64>, bytes: u64, properties: Pointer<Placement>, flags: u64) => virtual_memory::create(out, bytes, properties);
    cuMemRelease(allocation: u64) => virtual_memory::release(allocation);
    cuMemMap(address: u64, bytes: u64, offset: u64, allocation: u64, flags: u64) => virtual_memory::map(address, bytes, allocation);
    cuMemUnmap(address: u64, bytes: u64) => virtual_memory::unmap(address, bytes);
    cuMemRetainAllocationHandle(out: Pointer<u64>, address: u64) => virtual_memory::retain(out, address);
    cuMemImportFromShareableHandle(out: Pointer<u64>, shared: Handle, sort: i32) => virtual_memory::import(out);
    cuMemExportToShareableHandle(out: Handle, allocation: u64, sort: i32, flags: u64) => only_failures();

    cuMemAllocHost_v2(out: Pointer<u64>, bytes: u64) => memory::pinned(out, bytes);
    cuMemHostAlloc(out: Pointer<u64>, bytes: u64, flags: u32) => memory::pinned(out, bytes);
    cuMemFreeHost(address: u64) => memory::free(Space::Host, address);
    cuMemHostRegister(address: u64, bytes: u64, flags: u32) => memory::register(address, bytes);
    cuMemHostRegister_v2(address: u64, bytes: u64, flags: u32) => memory::register(address, bytes);
    cuMemHostUnregister(address: u64) => memory::free(Space::Host, address);

    cuIpcGetMemHandle(out: Handle, address: u64) => only_failures();
    cuIpcOpenMemHandle(out: Pointer<u64>, handle: IpcHandle, flags: u32) => memory::import(out);
    cuIpcOpenMemHandle_v2(out: Pointer<u64>, handle: IpcHandle, flags: u32) => memory::import(out);
    cuIpcCloseMemHandle(address: u64) => memory::close_import(address);

    [".hot_code", ".hot_data"]
    cuLaunchKernel(kernel: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Handle, arguments: Handle, extra: Handle) => Launch;
    cuLaunchKernel_ptsz(kernel: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Handle, arguments: Handle, extra: Handle) => Launch;
    cuLaunchCooperativeKernel(kernel: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Handle, arguments: Handle) => Launch;
    cuLaunchCooperativeKernel_ptsz(kernel: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, shared: u32, stream: Handle, arguments: Handle) => Launch;
    [".hot_code", ".hot_data"]
    cuLaunchKernelEx(configuration: Handle, kernel: Handle, arguments: Handle, extra: Handle) => Launch;
    cuLaunchKernelEx_ptsz(configuration: Handle, kernel: Handle, arguments: Handle, extra: Handle) => Launch;
    cuGraphLaunch(graph: Handle, stream: Handle) => Launch;
    cuGraphLaunch_ptsz(graph: Handle, stream: Handle) => Launch;
}
