//! Streams and events. Work is finished the moment that it is queued.

use crate::devices::in_context;
use crate::driver::{IpcHandle, driver};
use crate::errors::INVALID_VALUE;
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

    fn cudaStreamQuery(stream: u64) {
        in_context()?.cuStreamQuery(stream)
    }

    fn cudaStreamWaitEvent(stream: u64, event: u64, flags: u32) {
        in_context()?.cuStreamWaitEvent(stream, event, flags)
    }

    fn cudaStreamGetPriority(_stream: u64, out: Out<i32>) {
        out.set(0)
    }

    fn cudaDeviceGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        least.set_optional(0);
        greatest.set_optional(-5);
        Ok(())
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

    fn cudaEventRecord | cudaEventRecordWithFlags(event: u64, stream: u64) {
        in_context()?.cuEventRecord(event, stream)
    }

    fn cudaEventElapsedTime(milliseconds: Out<f32>, start: u64, end: u64) {
        driver()?.cuEventElapsedTime(milliseconds, start, end)
    }

    fn cudaEventDestroy(event: u64) {
        driver()?.cuEventDestroy(event)
    }

    fn cudaIpcGetEventHandle(out: Out<IpcHandle>) {
        out.cast().set([0u8; size_of::<IpcHandle>()])
    }
}

sim_core::fixed_status! { 0 => cudaEventQuery cudaEventSynchronize cudaProfilerStart cudaProfilerStop }
