//! Hooks on contexts, and on the launches that show where a process works.

use gpuwatch_trace::Ordinal;

use super::{Outcome, Pointer, on_release, on_success, on_use};
use crate::driver::{self, Handle};
use crate::recorder::{self, Call};

fn opening(
    out: Pointer<Handle>,
    device: i32,
    primary: bool,
    opened: impl FnOnce(&Call, Handle, Ordinal),
) -> impl FnOnce(Outcome) {
    on_use(
        move |call| match (out.result(call.status), Ordinal::try_from(device)) {
            (Some(handle), Ok(gpu)) => opened(call, handle, gpu),
            (None, Ok(gpu)) => call.context_failed(gpu, primary),
            (_, Err(_)) => drop(call.succeeded()),
        },
    )
}

pub fn create(out: Pointer<Handle>, device: i32) -> impl FnOnce(Outcome) {
    opening(out, device, false, |call, handle, gpu| {
        call.thread.contexts.push(handle);
        call.context_created(handle, gpu);
    })
}

pub fn retain(out: Pointer<Handle>, device: i32) -> impl FnOnce(Outcome) {
    opening(out, device, true, |call, handle, gpu| {
        call.primary_retained(handle, gpu, false)
    })
}

pub fn create_green(out: Pointer<Handle>, device: i32) -> impl FnOnce(Outcome) {
    opening(out, device, true, |call, handle, gpu| {
        call.primary_retained(handle, gpu, true)
    })
}

/// The context is looked up before the call: afterwards its handle may be another's already.
fn ending(handle: Handle, ended: impl FnOnce(&Call, recorder::Context)) -> impl FnOnce(Outcome) {
    let context = recorder::current().and_then(|recorder| recorder.context_by_handle(handle));
    on_release(move |call| {
        if let Some(context) = context.filter(|_| call.succeeded()) {
            ended(call, context);
        }
    })
}

pub fn destroy(handle: Handle) -> impl FnOnce(Outcome) {
    ending(handle, move |call, context| {
        call.thread.contexts.pop_if_current(handle);
        call.context_ended(context);
    })
}

pub fn attach(out: Pointer<Handle>) -> impl FnOnce(Outcome) {
    on_success(move |call| {
        if let Some(handle) = out.result(call.status) {
            call.context_attached(handle);
        }
    })
}

pub fn detach(handle: Handle) -> impl FnOnce(Outcome) {
    ending(handle, move |call, context| {
        call.context_detached(handle, context)
    })
}

pub fn destroy_green(handle: Handle) -> impl FnOnce(Outcome) {
    let gpu = recorder::current().and_then(|recorder| recorder.gpu_of_green(handle));
    on_release(move |call| {
        if let Some(gpu) = gpu.filter(|_| call.succeeded()) {
            call.green_destroyed(handle, gpu);
        }
    })
}

pub fn release(device: i32) -> impl FnOnce(Outcome) {
    on_release(move |call| {
        if call.succeeded() {
            call.primary_released(device as Ordinal);
        }
    })
}

pub fn reset(device: i32) -> impl FnOnce(Outcome) {
    on_release(move |call| {
        if call.succeeded() {
            call.primary_reset(device as Ordinal);
        }
    })
}

pub fn set_current(handle: Handle) -> impl FnOnce(Outcome) {
    move |outcome: Outcome| {
        let selected = |call: &Call| {
            if call.succeeded() {
                call.thread.contexts.set(handle);
                call.selected(handle);
            }
        };
        // Unbinding is a part of tearing down.
        if handle == 0 {
            on_release(selected)(outcome)
        } else {
            on_use(selected)(outcome)
        }
    }
}

pub fn push(handle: Handle) -> impl FnOnce(Outcome) {
    on_success(move |call| {
        call.thread.contexts.push(handle);
        call.selected(handle);
    })
}

pub fn pop() -> impl FnOnce(Outcome) {
    on_release(|call| {
        if call.status == driver::SUCCESS {
            call.thread.contexts.pop();
        }
    })
}
