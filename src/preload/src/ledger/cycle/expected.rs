//! The reports of a lap that need no stack, and the job's place among them. A hook takes no lock
//! to pass one. Everything else here is done under the ledger's lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::MOST_EVENTS;
use crate::hash::mix;
use crate::ledger::TensorReport;
use crate::sys::prefetch;

/// The cursor's low bits are a place plus one, or 0 while it is closed. The rest count the
/// openings, so that a thread which slept through one cannot move it.
const PLACE: u64 = u32::MAX as u64;
/// No report has this signature.
const NEEDS_STACK: u64 = 0;

/// It starts as zeros, so it takes no memory until there is a cycle.
#[repr(C)]
pub struct Expected {
    cursor: AtomicU64,
    /// One for each event of the lap, and [`NEEDS_STACK`] after them.
    signatures: [AtomicU64; MOST_EVENTS + 1],
}

#[inline(always)]
fn signature(report: &TensorReport) -> u64 {
    let thread = u64::from(report.tid) << 32 | u64::from(report.gpu);
    let block = mix(report.address, report.bytes as u64);
    mix(block ^ thread, mix(report.allocated, report.reserved)) | 1
}

fn place_of(cursor: u64) -> Option<usize> {
    ((cursor & PLACE) as usize).checked_sub(1)
}

impl Expected {
    pub const fn new() -> Self {
        Self {
            cursor: AtomicU64::new(0),
            signatures: [const { AtomicU64::new(NEEDS_STACK) }; MOST_EVENTS + 1],
        }
    }

    /// Moves on by one report, if this is the next. It cannot allocate or panic.
    #[inline(always)]
    pub fn pass(&self, report: &TensorReport) -> bool {
        let cursor = self.cursor.load(Acquire);
        place_of(cursor).is_some_and(|place| self.would_pass(place, report))
            && (self.cursor)
                .compare_exchange(cursor, cursor + 1, Relaxed, Relaxed)
                .is_ok()
    }

    #[inline(always)]
    pub(super) fn would_pass(&self, place: usize, report: &TensorReport) -> bool {
        self.signatures.get(place).is_some_and(|expected| {
            prefetch(expected.as_ptr().wrapping_add(8));
            expected.load(Relaxed) == signature(report)
        })
    }

    /// `None` while it is closed.
    #[inline(always)]
    pub(super) fn place(&self) -> Option<usize> {
        place_of(self.cursor.load(Relaxed))
    }

    /// No report passes from now on. Returns the place, if it was open.
    pub(super) fn close(&self) -> Option<usize> {
        self.place()?;
        place_of(self.cursor.fetch_and(!PLACE, Relaxed))
    }

    /// It must be closed.
    pub(super) fn open(&self, place: usize) {
        let next = self.cursor.load(Relaxed).wrapping_add(PLACE + 1);
        self.cursor.store(next + place as u64 + 1, Release);
    }

    /// It must be closed. `None` stands for an event that needs its stack.
    pub(super) fn set<'a>(&self, lap: impl Iterator<Item = Option<&'a TensorReport>>) {
        for (slot, report) in self.signatures.iter().zip(lap.chain([None])) {
            slot.store(report.map_or(NEEDS_STACK, signature), Relaxed);
        }
    }
}
