//! Streams, events and graph capture. All work is finished the moment that it is queued.

use crate::contexts::{self, Place};
use crate::driver::Driver;
use crate::errors::*;
use sim_core::ffi::{Out, Status};
use std::cell::Cell;

/// Null, `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD` all belong to the current context.
const LAST_SPECIAL_STREAM: u64 = 2;

const GLOBAL: i32 = 0;
const RELAXED: i32 = 2;

/// Events and graphs have no state, so one handle serves for all.
const STATELESS_HANDLE: u64 = 0x5b00_0000_0000;

thread_local! {
    static CAPTURE_MODE: Cell<i32> = const { Cell::new(GLOBAL) };
}

struct Capture {
    mode: i32,
    thread: libc::pthread_t,
    invalidated: bool,
}

pub struct Stream {
    pub context: u64,
    capture: Option<Capture>,
}

fn this_thread() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}

impl Driver {
    fn context_of_stream(&self, stream: u64) -> Status<u64> {
        match stream {
            ..=LAST_SPECIAL_STREAM => Ok(contexts::current()),
            _ => Ok(self.streams.get(stream).ok_or(INVALID_HANDLE)?.context),
        }
    }

    pub fn place_of_stream(&self, stream: u64) -> Status<Place> {
        self.place(self.context_of_stream(stream)?)
    }

    fn create_stream(&mut self, out: Out<u64>, context: u64) -> Status {
        self.place(context)?;
        out.check()?;
        out.set(self.streams.insert(Stream {
            context,
            capture: None,
        }))
    }

    /// For calls that are unsafe during a capture: outside relaxed mode they fail, and spoil it.
    pub fn forbid_during_capture(&mut self) -> Status {
        let mode = CAPTURE_MODE.get();
        let mut result = Ok(());
        for capture in self
            .streams
            .values_mut()
            .filter_map(|stream| stream.capture.as_mut())
        {
            let own = capture.thread == this_thread() && capture.mode != RELAXED;
            if (own && mode != RELAXED) || (capture.mode == GLOBAL && mode == GLOBAL) {
                capture.invalidated = true;
                result = Err(STREAM_CAPTURE_UNSUPPORTED);
            }
        }
        result
    }

    fn synchronise(&mut self, stream: u64) -> Status {
        self.place_of_stream(stream)?;
        self.release_above_thresholds();
        Ok(())
    }
}

api! {
    fn cuStreamCreate(out: Out<u64>, _flags: u32) |d| {
        d.create_stream(out, contexts::current())
    }

    fn cuStreamCreateWithPriority(out: Out<u64>, _flags: u32, _priority: i32) |d| {
        d.create_stream(out, contexts::current())
    }

    fn cuGreenCtxStreamCreate(out: Out<u64>, green: u64, _flags: u32, _priority: i32) |d| {
        d.create_stream(out, d.green_view(green)?)
    }

    fn cuStreamDestroy_v2(stream: u64) |d| {
        d.streams.remove(stream).map(drop).ok_or(INVALID_HANDLE)
    }

    fn cuStreamGetCtx | cuStreamGetCtx_ptsz(stream: u64, out: Out<u64>) |d| {
        d.place_of_stream(stream)?;
        out.set(d.context_of_stream(stream)?)
    }

    fn cuStreamGetDevice | cuStreamGetDevice_ptsz(stream: u64, out: Out<i32>) |d| {
        out.set(d.place_of_stream(stream)?.ordinal as i32)
    }

    fn cuStreamSynchronize | cuStreamSynchronize_ptsz(stream: u64) |d| {
        d.synchronise(stream)
    }

    fn cuCtxSynchronize() |d| {
        d.synchronise(0)
    }

    fn cuStreamQuery | cuStreamWaitEvent(stream: u64) |d| {
        d.place_of_stream(stream).map(drop)
    }

    fn cuThreadExchangeStreamCaptureMode(mode: Out<i32>) |_| {
        match mode.get()? {
            new @ GLOBAL..=RELAXED => mode.set(CAPTURE_MODE.replace(new)),
            _ => Err(INVALID_VALUE),
        }
    }

    fn cuStreamBeginCapture_v2(stream: u64, mode: i32) |d| {
        let stream = d.streams.get_mut(stream).ok_or(STREAM_CAPTURE_UNSUPPORTED)?;
        if stream.capture.is_some() {
            return Err(ILLEGAL_STATE);
        }
        stream.capture = Some(Capture { mode, thread: this_thread(), invalidated: false });
        Ok(())
    }

    fn cuStreamEndCapture(stream: u64, graph: Out<u64>) |d| {
        let capture = d.streams.get_mut(stream).and_then(|s| s.capture.take()).ok_or(ILLEGAL_STATE)?;
        if capture.invalidated { Err(STREAM_CAPTURE_INVALIDATED) } else { graph.set(STATELESS_HANDLE) }
    }

    fn cuStreamIsCapturing(stream: u64, out: Out<i32>) |d| {
        d.place_of_stream(stream)?;
        let capture = d.streams.get(stream).and_then(|stream| stream.capture.as_ref());
        out.set(capture.map_or(0, |capture| 1 + i32::from(capture.invalidated)))
    }

    fn cuEventCreate | cuGraphInstantiateWithFlags(out: Out<u64>) |d| {
        d.here()?;
        out.set(STATELESS_HANDLE)
    }

    fn cuEventRecord | cuEventQuery | cuEventSynchronize | cuEventDestroy_v2 | cuGraphDestroy | cuGraphExecDestroy(handle: u64) |_| {
        if handle == STATELESS_HANDLE { Ok(()) } else { Err(INVALID_HANDLE) }
    }
}
