//! The reports of a lap, and which is next. A hook takes no lock to pass one. Everything else here
//! is done under the ledger's lock, which the job therefore takes once in each lap.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::ledger::TensorReport;
use crate::sys::prefetch;

const SLOTS: u64 = 1 << 15;
pub const MOST_EVENTS: usize = SLOTS as usize - 2;

/// It does not start as zeros, which would cost every process another `mmap` as it starts.
#[repr(C)]
pub struct Expected {
    /// Its low bits are the next slot. The rest count the openings, so that a thread which slept
    /// through one cannot move it.
    cursor: AtomicU64,
    /// A lap lies between two slots that no report matches. At the first, it is closed.
    slots: [AtomicU64; SLOTS as usize],
}

/// `stack` is 0 for a report that passes without one. At a pass's first, it has the module too.
#[inline(always)]
fn signature(report: &TensorReport, stack: u32) -> u64 {
    // Each round is one to one, so reports that differ in one field are always told apart.
    let round = |hash: u64, field| hash.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(26) ^ field;
    // A thread's id has at most 22 bits, and PyTorch's ordinal 7.
    let source = u64::from(report.tid) << 40 | u64::from(report.gpu) << 32 | u64::from(stack);
    let fields = [
        report.bytes as u64,
        report.allocated,
        report.reserved,
        source,
    ];
    fields.into_iter().fold(report.address, round)
}

impl Expected {
    pub const fn new() -> Self {
        Self {
            cursor: AtomicU64::new(SLOTS),
            slots: [const { AtomicU64::new(0) }; SLOTS as usize],
        }
    }

    /// Moves on by one report, if this is the next. It cannot allocate or panic.
    #[inline(always)]
    pub fn pass(&self, report: &TensorReport, stack: u32) -> bool {
        let cursor = self.cursor.load(Acquire);
        let slot = &self.slots[(cursor % SLOTS) as usize];
        prefetch(slot.as_ptr().wrapping_add(8));
        let expected = slot.load(Relaxed);
        expected != 0
            && expected == signature(report, stack)
            && (self.cursor)
                .compare_exchange(cursor, cursor.wrapping_add(1), Relaxed, Relaxed)
                .is_ok()
    }

    /// Whether a report would pass at that place without its stack.
    pub(super) fn is_at(&self, place: usize, report: &TensorReport) -> bool {
        let slot = self.slots.get(place + 1);
        slot.is_some_and(|slot| slot.load(Relaxed) == signature(report, 0))
    }

    /// How many of the lap's reports there have been. `None` while it is closed.
    #[inline(always)]
    pub fn place(&self) -> Option<u64> {
        (self.cursor.load(Relaxed) % SLOTS).checked_sub(1)
    }

    /// No report passes from now on. Returns the place, or 0 if it was closed.
    pub(super) fn close(&self) -> u64 {
        (self.cursor.fetch_and(!(SLOTS - 1), Relaxed) % SLOTS).saturating_sub(1)
    }

    /// It must be closed.
    pub(super) fn open(&self, place: u64) {
        self.cursor.fetch_add(SLOTS + 1 + place, Release);
    }

    /// It must be closed.
    pub(super) fn set<'a>(&self, lap: impl Iterator<Item = (&'a TensorReport, u32)>) {
        let signatures = lap.map(|(report, stack)| signature(report, stack));
        for (slot, signature) in self.slots[1..].iter().zip(signatures.chain([0])) {
            slot.store(signature, Relaxed);
        }
    }
}
