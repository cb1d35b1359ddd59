//! `cuGetProcAddress`: from a plain name, a CUDA version and a flag to one of the exports.

use crate::errors::*;
use crate::{arrays::*, contexts::*, devices::*, host::*, init::*, ipc::*, memory::*};
use crate::{graphs::*, modules::*, multicast::*, sharing::*};
use crate::{pools::*, streams::*, virtual_memory::*, work::*};
use sim_core::config::driver_version;
use sim_core::ffi::{In, Out, Status, finish};
use std::ffi::c_char;

const PER_THREAD_STREAM: u64 = 2;

const FOUND: i32 = 0;
const NO_SUCH_NAME: i32 = 1;
const VERSION_TOO_OLD: i32 = 2;

// Nothing is ever logged, and no kernel reads a tensor map.
sim_core::fixed_status! { 0 => cuLogsRegisterCallback cuLogsUnregisterCallback cuTensorMapEncodeTiled }

// Clients insist that these exist. The bare memory calls are the obsolete 32-bit forms.
sim_core::not_simulated! { NOT_SUPPORTED =>
    cuGetExportTable cuMemAlloc cuMemFree cuMemsetD32Async cuStreamWriteValue32
    cuStreamWriteValue32_v2
    cuDeviceGetDevResource cuDevSmResourceSplitByCount cuDevResourceGenerateDesc
    cuLinkCreate_v2 cuLinkAddData_v2 cuLinkComplete
    cuCtxGetStreamPriorityRange cuGraphNodeSetParams cuIpcOpenEventHandle
    cuMemPoolImportFromShareableHandle cuMemPoolImportPointer
    cuGraphExecUpdate cuUserObjectCreate cuUserObjectRelease cuGraphRetainUserObject
    cuGraphReleaseUserObject cuGraphNodeFindInClone cuGraphChildGraphNodeGetGraph cuLinkDestroy
    cuGraphicsUnmapResources cuGraphicsUnregisterResource cuMipmappedArrayGetLevel cuTexObjectCreate
    cuTexObjectDestroy cuSurfObjectCreate cuSurfObjectDestroy cuLaunchHostFunc
}

/// Each line is a name, then its forms, oldest first: the first version that gets the form, its
/// export if that is not the name itself, and after `/` the export for per-thread streams.
macro_rules! table {
    ($($name:ident: $($version:literal $($export:ident)? $(/ $per_thread:ident)?),+;)*) => {
        fn find(name: &str, version: i32, per_thread: bool) -> Result<*const (), i32> {
            let mut found = Err(VERSION_TOO_OLD);
            match name {
                $(stringify!($name) => {$(
                    if version >= $version {
                        found = Ok(table!(@first $($export)? $name) as *const ());
                        $(if per_thread {
                            found = Ok($per_thread as *const ());
                        })?
                    }
                )+})*
                _ => return Err(NO_SUCH_NAME),
            }
            found
        }
    };
    (@first $first:ident $($rest:ident)?) => { $first };
}

table! {
    cuGetProcAddress: 11030, 12000 cuGetProcAddress_v2;
    cuGetExportTable: 3000;
    cuGetErrorName: 6000;
    cuGetErrorString: 6000;
    cuInit: 2000;
    cuDriverGetVersion: 2020;

    cuDeviceGet: 2000;
    cuDeviceGetCount: 2000;
    cuDeviceGetName: 2000;
    cuDeviceGetAttribute: 2000;
    cuDeviceTotalMem: 3020 cuDeviceTotalMem_v2;
    cuDeviceGetPCIBusId: 4010;
    cuDeviceGetUuid: 9020, 11040 cuDeviceGetUuid_v2;
    cuDeviceCanAccessPeer: 4000;

    cuCtxCreate: 3020 cuCtxCreate_v2, 11040 cuCtxCreate_v3, 12050 cuCtxCreate_v4;
    cuCtxDestroy: 4000 cuCtxDestroy_v2;
    cuCtxDetach: 2000;
    cuGreenCtxCreate: 12040;
    cuGreenCtxDestroy: 12040;
    cuCtxFromGreenCtx: 12040;
    cuDevicePrimaryCtxRetain: 7000;
    cuDevicePrimaryCtxRelease: 7000, 11000 cuDevicePrimaryCtxRelease_v2;
    cuDevicePrimaryCtxReset: 7000, 11000 cuDevicePrimaryCtxReset_v2;
    cuDevicePrimaryCtxGetState: 7000;
    cuCtxSetCurrent: 4000;
    cuCtxGetCurrent: 4000;
    cuCtxPushCurrent: 4000 cuCtxPushCurrent_v2;
    cuCtxPopCurrent: 4000 cuCtxPopCurrent_v2;
    cuCtxGetDevice: 2000, 13000 cuCtxGetDevice_v2;
    cuCtxGetApiVersion: 3020;
    cuCtxEnablePeerAccess: 4000;
    cuCtxSynchronize: 2000;
    cuCtxGetLimit: 3010;
    cuCtxSetLimit: 3010;

    cuMemAlloc: 2000, 3020 cuMemAlloc_v2;
    cuMemFree: 2000, 3020 cuMemFree_v2;
    cuMemAllocPitch: 3020 cuMemAllocPitch_v2;
    cuMemAllocManaged: 6000;
    cuMemGetInfo: 3020 cuMemGetInfo_v2;
    cuMemGetAddressRange: 3020 cuMemGetAddressRange_v2;
    cuPointerGetAttribute: 4000;
    cuPointerGetAttributes: 7000;
    cuArrayCreate: 3020 cuArrayCreate_v2;
    cuArray3DCreate: 3020 cuArray3DCreate_v2;
    cuArrayDestroy: 2000;
    cuMipmappedArrayCreate: 5000;
    cuMipmappedArrayDestroy: 5000;

    cuMemAllocAsync: 11020 / cuMemAllocAsync_ptsz;
    cuMemAllocFromPoolAsync: 11020 / cuMemAllocFromPoolAsync_ptsz;
    cuMemFreeAsync: 11020 / cuMemFreeAsync_ptsz;
    cuMemPoolCreate: 11020;
    cuMemPoolDestroy: 11020;
    cuMemPoolTrimTo: 11020;
    cuMemPoolGetAttribute: 11020;
    cuMemPoolSetAttribute: 11020;
    cuMemPoolSetAccess: 11020;
    cuDeviceGetDefaultMemPool: 11020;
    cuDeviceGetMemPool: 11020;
    cuDeviceSetMemPool: 11020;

    cuMemGetAllocationGranularity: 10020;
    cuMemAddressReserve: 10020;
    cuMemAddressFree: 10020;
    cuMemCreate: 10020;
    cuMemRelease: 10020;
    cuMemMap: 10020;
    cuMemUnmap: 10020;
    cuMemSetAccess: 10020;
    cuMemRetainAllocationHandle: 11000;
    cuMemGetAllocationPropertiesFromHandle: 10020;
    cuMemExportToShareableHandle: 10020;
    cuMemImportFromShareableHandle: 10020;
    cuMulticastGetGranularity: 12010;
    cuMulticastCreate: 12010;
    cuMulticastAddDevice: 12010;
    cuMulticastBindMem: 12010;
    cuMulticastUnbind: 12010;

    cuMemAllocHost: 3020 cuMemAllocHost_v2;
    cuMemHostAlloc: 2020;
    cuMemFreeHost: 2000;
    cuMemHostRegister: 4000, 6050 cuMemHostRegister_v2;
    cuMemHostUnregister: 4000;
    cuMemHostGetDevicePointer: 3020 cuMemHostGetDevicePointer_v2;

    cuIpcGetMemHandle: 4010;
    cuIpcOpenMemHandle: 4010, 11000 cuIpcOpenMemHandle_v2;
    cuIpcCloseMemHandle: 4010;

    cuStreamCreate: 2000;
    cuStreamCreateWithPriority: 5050;
    cuGreenCtxStreamCreate: 12050;
    cuStreamDestroy: 4000 cuStreamDestroy_v2;
    cuStreamGetCtx: 9020 / cuStreamGetCtx_ptsz;
    cuStreamGetDevice: 12080 / cuStreamGetDevice_ptsz;
    cuStreamSynchronize: 2000, 7000 / cuStreamSynchronize_ptsz;
    cuStreamQuery: 2000;
    cuStreamWaitEvent: 3020;
    cuThreadExchangeStreamCaptureMode: 10010;
    cuStreamBeginCapture: 10010 cuStreamBeginCapture_v2;
    cuStreamEndCapture: 10000;
    cuStreamIsCapturing: 10000;
    cuStreamGetCaptureInfo: 12030 cuStreamGetCaptureInfo_v3;
    cuEventCreate: 2000;
    cuEventElapsedTime: 2000;
    cuEventRecord: 2000;
    cuEventQuery: 2000;
    cuEventSynchronize: 2000;
    cuEventDestroy: 4000 cuEventDestroy_v2;
    cuGraphInstantiateWithFlags: 11040;
    cuGraphInstantiateWithParams: 12000;
    cuGraphUpload: 11010;
    cuGraphGetNodes: 10000;
    cuGraphDestroy: 10000;
    cuGraphExecDestroy: 10000;

    cuModuleLoad: 2000;
    cuModuleLoadData: 2000;
    cuModuleLoadDataEx: 2010;
    cuModuleLoadFatBinary: 2000;
    cuModuleUnload: 2000;
    cuModuleGetFunction: 2000;
    cuLibraryLoadFromFile: 12000;
    cuLibraryLoadData: 12000;
    cuLibraryUnload: 12000;
    cuLibraryGetKernel: 12000;
    cuKernelGetFunction: 12000;
    cuFuncGetAttribute: 2020;
    cuFuncSetAttribute: 9000;
    cuFuncSetCacheConfig: 3000;
    cuOccupancyMaxActiveBlocksPerMultiprocessor: 6050;
    cuOccupancyMaxActiveClusters: 11070;

    cuLaunchKernel: 4000, 7000 / cuLaunchKernel_ptsz;
    cuLaunchKernelEx: 11060 / cuLaunchKernelEx_ptsz;
    cuLaunchCooperativeKernel: 9000 / cuLaunchCooperativeKernel_ptsz;
    cuGraphLaunch: 10000 / cuGraphLaunch_ptsz;
    cuMemcpy: 4000;
    cuMemcpyAsync: 4000;
    cuMemcpyHtoD: 3020 cuMemcpyHtoD_v2;
    cuMemcpyDtoH: 3020 cuMemcpyDtoH_v2;
    cuMemcpyDtoD: 3020 cuMemcpyDtoD_v2;
    cuMemcpyHtoDAsync: 3020 cuMemcpyHtoDAsync_v2;
    cuMemcpyDtoHAsync: 3020 cuMemcpyDtoHAsync_v2;
    cuMemcpyDtoDAsync: 3020 cuMemcpyDtoDAsync_v2;
    cuMemsetD8: 3020 cuMemsetD8_v2;
    cuMemsetD8Async: 3020;

    cuMemsetD32Async: 3020;
    cuStreamWriteValue32: 11070 cuStreamWriteValue32_v2;
    cuDeviceGetDevResource: 12040;
    cuDevSmResourceSplitByCount: 12040;
    cuDevResourceGenerateDesc: 12040;
    cuLogsRegisterCallback: 12090;
    cuLogsUnregisterCallback: 12090;
    cuCtxGetStreamPriorityRange: 5050;
    cuGraphNodeSetParams: 12020;
    cuIpcOpenEventHandle: 4010;
    cuMemPoolImportFromShareableHandle: 11020;
    cuMemPoolImportPointer: 11020;
    cuGraphExecUpdate: 12000;
    cuUserObjectCreate: 11030;
    cuUserObjectRelease: 11030;
    cuGraphRetainUserObject: 11030;
    cuGraphReleaseUserObject: 11030;
    cuGraphNodeFindInClone: 10000;
    cuGraphChildGraphNodeGetGraph: 10000;
    cuLinkDestroy: 5050;
    cuGraphicsUnmapResources: 3000;
    cuGraphicsUnregisterResource: 3000;
    cuMipmappedArrayGetLevel: 5000;
    cuTexObjectCreate: 5000;
    cuTexObjectDestroy: 5000;
    cuSurfObjectCreate: 5000;
    cuSurfObjectDestroy: 5000;
    cuLaunchHostFunc: 10000;
}

/// Stores the function or null, and returns how the search went. It needs no `cuInit`.
fn look_up(name: In<c_char>, out: Out<*const ()>, version: i32, flags: u64) -> Status<i32> {
    if version > driver_version() || flags > PER_THREAD_STREAM {
        return Err(INVALID_VALUE);
    }
    let found = find(name.text()?, version, flags == PER_THREAD_STREAM);
    out.set(found.unwrap_or(std::ptr::null()))?;
    Ok(found.err().unwrap_or(FOUND))
}

/// The first form has no status argument, so it reports a missing function as an error.
#[unsafe(no_mangle)]
pub extern "C" fn cuGetProcAddress(
    name: In<c_char>,
    out: Out<*const ()>,
    version: i32,
    flags: u64,
) -> i32 {
    let outcome = look_up(name, out, version, flags);
    finish(
        "cuGetProcAddress",
        outcome.and_then(|found| {
            if found == FOUND {
                Ok(())
            } else {
                Err(NOT_FOUND)
            }
        }),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetProcAddress_v2(
    name: In<c_char>,
    out: Out<*const ()>,
    version: i32,
    flags: u64,
    status: Out<i32>,
) -> i32 {
    finish(
        "cuGetProcAddress_v2",
        look_up(name, out, version, flags).map(|found| status.set_optional(found)),
    )
}
