//! Hooks on the two functions to which PyTorch's caching allocator reports each tensor and each
//! out-of-memory error. They run under the allocator's lock, and never call back into it. The
//! constructors of its errors come after it has let go of that lock, and before anything is thrown.

use gpuwatch_trace::{CensusMode, Kind, Ordinal};

use super::{Outcome, guarded};
use crate::census;
use crate::elf::{Scope, Symbol, trampoline};
use crate::ledger::TensorReport;
use crate::recorder::{self, Call};
use crate::sources::cuda;
use crate::state::ledger_state::{EXPECTED, Request};
use crate::state::thread::Thread;

/// The register that holds a `c10::Device`: its type, its ordinal, and six bytes of anything. As a
/// `u16`, the compiler would take those for zeros.
type Device = u64;

fn cuda_ordinal(device: Device) -> Option<Ordinal> {
    const CUDA: u8 = 1;
    let [sort, index, ..] = device.to_le_bytes();
    (sort == CUDA).then(|| Ordinal::try_from(index as i8).ok())?
}

/// A forked child that drops its parent's tensors does not use CUDA, so this starts no recorder.
#[inline(always)]
fn record(status: cuda::Status, handle: impl FnOnce(&Call)) {
    let (name, thread) = ("c10::cuda::CUDACachingAllocator", Thread::current());
    if !thread.inside.replace(true) {
        let outcome = Outcome {
            thread,
            name,
            status,
        };
        outcome.tell(recorder::current(), handle);
        thread.inside.set(false);
    }
}

/// Not inlined: the frame that calls PyTorch must hold nothing to drop.
#[inline(never)]
fn record_tensor(mut report: TensorReport) {
    record(cuda::SUCCESS, |call| {
        let label = call.thread.known_label();
        if label.is_none_or(|label| call.ledger.queue_tensor(&label, report).is_none()) {
            guarded(|| {
                report.tid = call.thread.label().tid;
                call.tensor(report);
            });
        }
        if call.journal.config.census == CensusMode::Peaks && report.bytes > 0 {
            guarded(|| census::at_tensor(call.recorder, report.allocated));
        }
    });
}

type ReportUsage = unsafe extern "C-unwind" fn(u64, i64, u64, u64, Device);

static REPORT_USAGE: Symbol = Symbol::new(
    c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
    Scope::Next,
);

#[inline(always)]
fn tensor_report(
    address: u64,
    bytes: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) -> Option<TensorReport> {
    Some(TensorReport {
        address,
        bytes,
        allocated,
        reserved,
        gpu: cuda_ordinal(device)?,
        tid: Thread::current().known_tid(),
    })
}

/// PyTorch runs so much code between two reports that each cache line of this is a miss. So it
/// calls nothing, and ends in a jump either way.
#[cfg_attr(
    not(test),
    unsafe(export_name = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE")
)]
unsafe extern "C-unwind" fn report_usage(
    address: u64,
    bytes: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) {
    let report = tensor_report(address, bytes, allocated, reserved, device);
    // SAFETY: the mangled name spells this signature, and the arguments are PyTorch's own.
    unsafe {
        match REPORT_USAGE.known() {
            Some(next) if report.is_some_and(|report| EXPECTED.pass(&report, 0)) => {
                let next = std::mem::transmute::<usize, ReportUsage>(next);
                next(address, bytes, allocated, reserved, device);
            }
            _ => report_unexpected(address, bytes, allocated, reserved, device),
        }
    }
}

/// A report that is not the next of a cycle, or needs its stack.
#[inline(never)]
unsafe extern "C-unwind" fn report_unexpected(
    address: u64,
    bytes: i64,
    allocated: u64,
    reserved: u64,
    device: Device,
) {
    if let Some(report) = tensor_report(address, bytes, allocated, reserved, device) {
        record_tensor(report);
    }
    // SAFETY: the mangled name spells this signature, and the arguments are PyTorch's own.
    unsafe {
        if let Some(next) = REPORT_USAGE.function::<ReportUsage>() {
            next(address, bytes, allocated, reserved, device);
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
    if let Some(gpu) = cuda_ordinal(device) {
        let request = Request::new(Kind::Tensor, Some(gpu), bytes);
        record(cuda::OUT_OF_MEMORY, |call| {
            guarded(|| call.refused(request, Some((allocated, reserved))));
        });
    }
    // SAFETY: the mangled name spells this signature, and the arguments are PyTorch's own.
    unsafe {
        if let Some(next) = NEXT.function::<unsafe extern "C-unwind" fn(u64, u64, u64, Device)>() {
            next(bytes, allocated, reserved, device);
        }
    }
}

macro_rules! constructors {
    ($($name:ident)*) => {$(
        #[allow(non_snake_case)]
        mod $name {
            use super::*;

            extern "C-unwind" fn route() -> usize {
                static NEXT: Symbol = Symbol::named(concat!(stringify!($name), "\0"), Scope::Next);
                census::at_error();
                // Only a program that has the real one calls this.
                NEXT.address().unwrap_or(libc::abort as *const () as usize)
            }

            trampoline!($name => route, pass_caller: false);
        }
    )*};
}

// `c10::OutOfMemoryError` where it has a constructor of its own, and else `c10::Error`'s with each
// of the two ABIs of `std::string`.
constructors! {
    _ZN3c1016OutOfMemoryErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE
    _ZN3c105ErrorC2ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE
    _ZN3c105ErrorC2ENS_14SourceLocationESs
}
