//! Streams and events. Work is finished the moment that it is queued. Graphs are not simulated.

use crate::devices::in_context;
use crate::driver::{IpcHandle, driver};
use crate::errors::{INVALID_VALUE, NOT_SUPPORTED};
use sim_core::ffi::Out;

api! {
    fn cudaStreamCreate | cudaStreamCreateWithFlags | cudaStreamCreateWithPriority(out: Out<u64>) {
        in_context()?.cuStreamCreateWithPriority(out, 0, 0)
    }

    fn cudaStreamDestroy(stream: u64) {
        driver()?.cuStreamDestroy(stream)
    }

    fn cudaStreamSynchronize(stream: u64) {
        in_context()?.cuStreamSynchronize(stream)
    }

    fn cudaStreamQuery | cudaStreamWaitEvent(stream: u64) {
        in_context()?.cuStreamQuery(stream)
    }

    fn cudaStreamGetPriority(_stream: u64, out: Out<i32>) {
        out.set(0)
    }

    fn cudaDeviceGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        least.set_optional(0);
        greatest.set_optional(-5);
        Ok(())
    }

    fn cudaStreamIsCapturing | cudaStreamGetCaptureInfo(stream: u64, out: Out<i32>) {
        in_context()?.cuStreamIsCapturing(stream, out)
    }

    fn cudaThreadExchangeStreamCaptureMode(mode: Out<i32>) {
        driver()?.cuThreadExchangeStreamCaptureMode(mode)
    }

    fn cudaLaunchHostFunc(stream: u64, function: Option<extern "C" fn(u64)>, data: u64) {
        in_context()?.cuStreamQuery(stream)?;
        function.ok_or(INVALID_VALUE)?(data);
        Ok(())
    }

    fn cudaStreamAddCallback(stream: u64, function: Option<extern "C" fn(u64, i32, u64)>, data: u64) {
        in_context()?.cuStreamQuery(stream)?;
        function.ok_or(INVALID_VALUE)?(stream, 0, data);
        Ok(())
    }

    fn cudaEventCreate | cudaEventCreateWithFlags | cudaIpcOpenEventHandle(out: Out<u64>) {
        in_context()?.cuEventCreate(out, 0)
    }

    fn cudaEventRecord | cudaEventRecordWithFlags(_event: u64, stream: u64) {
        in_context()?.cuStreamQuery(stream)
    }

    fn cudaEventElapsedTime(milliseconds: Out<f32>) {
        milliseconds.set(0.0)
    }

    fn cudaIpcGetEventHandle(out: Out<IpcHandle>) {
        out.cast().set([0u8; size_of::<IpcHandle>()])
    }

    /// The pool allocator's statistics ask for this, graphs or not.
    fn cudaDeviceGetGraphMemAttribute(_device: i32, _which: i32, out: Out<u64>) {
        out.set(0)
    }

    fn cudaStreamBeginCapture | cudaStreamBeginCaptureToGraph | cudaStreamEndCapture
        | cudaStreamUpdateCaptureDependencies | cudaGraphAddNode | cudaGraphConditionalHandleCreate
        | cudaGraphDestroy | cudaGraphExecDestroy | cudaGraphGetNodes | cudaGraphInstantiate
        | cudaGraphInstantiateWithFlags | cudaGraphLaunch | cudaGraphNodeGetDependencies
        | cudaGraphRetainUserObject | cudaUserObjectCreate | cudaUserObjectRelease() {
        Err(NOT_SUPPORTED)
    }
}

sim_core::fixed_status! { 0 =>
    cudaEventQuery cudaEventSynchronize cudaEventDestroy cudaDeviceSetGraphMemAttribute
    cudaProfilerStart cudaProfilerStop
}
