//! Hooks on the two functions to which PyTorch's caching allocator reports each tensor and each
//! out-of-memory error. They run under the allocator's lock, and never call back into it. The
//! constructors of its errors come after it has let go of that lock, and before anything is thrown.

use gpuwatch_trace::{CensusMode, Kind, Ordinal};

use super::{Outcome, guarded};
use crate::census;
use crate::elf::{Scope, Symbol, trampoline};
use crate::ledger::TensorReport;
use crate::recorder::{self, Call, EXPECTED};
use crate::sources::cuda;
use crate::stack::Label;
use crate::state::ledger_state::Request;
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
/// Not inlined: the frame that calls PyTorch must hold nothing to drop.
#[inline(never)]
fn record(device: Device, status: cuda::Status, handle: impl FnOnce(&Call, Ordinal)) {
    let (name, thread) = ("c10::cuda::CUDACachingAllocator", Thread::current());
    if let Some(gpu) = cuda_ordinal(device)
        && !thread.inside.replace(true)
    {
        let outcome = Outcome {
            thread,
            name,
            status,
        };
        outcome.tell(recorder::current(), |call| handle(call, gpu));
        thread.inside.set(false);
    }
}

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
    static NEXT: Symbol = Symbol::new(
        c"_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE",
        Scope::Next,
    );
    let report = move |gpu, tid| TensorReport {
        address,
        bytes,
        allocated,
        reserved,
        gpu,
        tid,
    };
    let is_expected = |gpu| EXPECTED.pass(&report(gpu, Thread::current().known_tid()));
    if !cuda_ordinal(device).is_some_and(is_expected) {
        record(device, cuda::SUCCESS, move |call, gpu| {
            let queue = |label: Label| call.ledger.queue_tensor(&label, report(gpu, label.tid));
            if call.thread.known_label().and_then(queue).is_none() {
                guarded(|| call.tensor(report(gpu, call.thread.label().tid)));
            }
            if call.journal.config.census == CensusMode::Peaks && bytes > 0 {
                guarded(|| census::at_tensor(call.recorder, allocated));
            }
        });
    }
    // SAFETY: the mangled name spells this signature, and the arguments are PyTorch's own.
    unsafe {
        if let Some(next) =
            NEXT.function::<unsafe extern "C-unwind" fn(u64, i64, u64, u64, Device)>()
        {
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
    record(device, cuda::OUT_OF_MEMORY, |call, gpu| {
        let request = Request::new(Kind::Tensor, Some(gpu), bytes);
        guarded(|| call.refused(request, Some((allocated, reserved))));
    });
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
