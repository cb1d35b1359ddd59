//! Hooks on the two functions to which PyTorch's caching allocator reports each tensor and each
//! out-of-memory error. They run under the allocator's lock, and never call back into it.

use gpuwatch_trace::{Kind, Ordinal};

use super::guarded;
use crate::driver;
use crate::link::{Scope, Symbol};
use crate::recorder::{self, Call, Report, Request};
use crate::system::hot::rarely;
use crate::system::thread::Thread;

/// The register that holds a `c10::Device`: its type, its ordinal, and six bytes of anything. As a
/// `u16`, the compiler would take those for zeros.
type Device = u64;

fn cuda_ordinal(device: Device) -> Option<Ordinal> {
    const CUDA: u8 = 1;
    let [sort, index, ..] = device.to_le_bytes();
    (sort == CUDA).then(|| Ordinal::try_from(index as i8).ok())?
}

/// A forked child that drops its parent's tensors does not use CUDA, so this starts no recorder.
#[cold]
#[inline(never)]
fn record(device: Device, status: driver::Status, handle: impl FnOnce(&Call, Ordinal)) {
    let (Some(gpu), Some(recorder)) = (cuda_ordinal(device), recorder::current()) else {
        return;
    };
    let thread = Thread::current();
    if !thread.inside.replace(true) {
        guarded(|| {
            handle(
                &Call {
                    recorder,
                    thread,
                    name: "c10::cuda::CUDACachingAllocator",
                    status,
                },
                gpu,
            )
        });
        thread.inside.set(false);
    }
}

#[cold]
#[inline(never)]
fn enter(address: u64, bytes: i64, allocated: u64, reserved: u64, device: Device) {
    let report = Report {
        address,
        bytes,
        allocated,
        reserved,
    };
    record(device, driver::SUCCESS, |call, gpu| {
        call.tensor(gpu, report)
    });
}

/// Not inlined: the frame that calls PyTorch must hold nothing to drop. With the arguments in
/// registers it holds nothing at all, and the hook ends in a jump.
#[inline(never)]
#[unsafe(link_section = ".hot_code")]
fn queue(address: u64, bytes: i64, allocated: u64, reserved: u64, device: Device) -> Option<()> {
    let gpu = cuda_ordinal(device)?;
    let Some(recorder) = recorder::current() else {
        rarely();
        return None;
    };
    let thread = Thread::current();
    if thread.inside.replace(true) {
        rarely();
        return None;
    }
    let report = Report {
        address,
        bytes,
        allocated,
        reserved,
    };
    let queued = recorder.queue_tensor(thread, gpu, report);
    thread.inside.set(false);
    queued
}

#[cfg_attr(
    not(test),
    unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")
)]
#[unsafe(link_section = ".hot_code")]
unsafe extern "C-unwind" fn report_usage(
    address: u64,
    change: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) {
    #[unsafe(link_section = ".hot_data")]
    static NEXT: Symbol = Symbol::new(
        c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
        Scope::Next,
    );
    if queue(address, change, allocated, reserved, device).is_none() {
        enter(address, change, allocated, reserved, device);
    }
    // SAFETY: the mangled name spells this signature, and the arguments are PyTorch's own.
    unsafe {
        if let Some(next) =
            NEXT.function::<unsafe extern "C-unwind" fn(u64, i64, u64, u64, Device)>()
        {
            next(address, change, allocated, reserved, device);
        }
    }
}

#[cfg_attr(
    not(test),
    unsafe(export_name = "_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE")
)]
unsafe extern "C-unwind" fn report_out_of_memory(
    bytes: u64,
    allocated: u64,
    reserved: u64,
    device: Device,
) {
    static NEXT: Symbol = Symbol::new(
        c"_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE",
        Scope::Next,
    );
    record(device, driver::OUT_OF_MEMORY, |call, gpu| {
        call.refused(
            Request {
                kind: Kind::Tensor,
                gpu: Some(gpu),
                bytes,
                owner: None,
            },
            Some((allocated, reserved)),
        );
    });
    // SAFETY: the mangled name spells this signature, and the arguments are PyTorch's own.
    unsafe {
        if let Some(next) = NEXT.function::<unsafe extern "C-unwind" fn(u64, u64, u64, Device)>() {
            next(bytes, allocated, reserved, device);
        }
    }
}
