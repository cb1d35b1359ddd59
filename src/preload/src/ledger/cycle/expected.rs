//! The reports of a lap, and how many the job has made. A hook takes no lock to pass one.
//! Everything else here is done under the ledger's lock.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{MOST_EVENTS, UNCHECKED_LAPS};
use crate::hash::mix;
use crate::ledger::TensorReport;
use crate::sys::prefetch;

/// The cursor has a place in its low 16 bits, and in the next 16 the laps since one was checked.
/// The rest count the openings, so that a thread which slept through one cannot move it.
const LAP: u64 = 1 << 16;
const CLOSED: u64 = u32::MAX as u64;

/// It does not start as zeros, which would cost every process another `mmap` as it starts.
#[repr(C)]
pub struct Expected {
    cursor: AtomicU64,
    length: AtomicU64,
    signatures: [AtomicU64; MOST_EVENTS],
}

/// `stack` is 0 for a report that passes without one. At a pass's first, it has the module too.
#[inline(always)]
fn signature(report: &TensorReport, stack: u32) -> u64 {
    let thread = u64::from(report.tid) << 32 | u64::from(report.gpu);
    let block = mix(report.address, report.bytes as u64) ^ thread;
    mix(block, mix(report.allocated, report.reserved)) ^ u64::from(stack)
}

impl Expected {
    pub const fn new() -> Self {
        Self {
            cursor: AtomicU64::new(CLOSED),
            length: AtomicU64::new(0),
            signatures: [const { AtomicU64::new(0) }; MOST_EVENTS],
        }
    }

    /// Moves on by one report, if this is the next. It cannot allocate or panic.
    #[inline(always)]
    pub fn pass(&self, report: &TensorReport, stack: u32) -> bool {
        let cursor = self.cursor.load(Acquire);
        let place = cursor % LAP;
        let is_last = place + 1 == self.length.load(Relaxed);
        let next = if is_last {
            cursor - place + LAP
        } else {
            cursor.wrapping_add(1)
        };
        cursor & CLOSED < UNCHECKED_LAPS * LAP
            && self.is_at(place as usize, report, stack)
            && (self.cursor)
                .compare_exchange(cursor, next, Relaxed, Relaxed)
                .is_ok()
    }

    #[inline(always)]
    pub(super) fn is_at(&self, place: usize, report: &TensorReport, stack: u32) -> bool {
        self.signatures.get(place).is_some_and(|expected| {
            prefetch(expected.as_ptr().wrapping_add(8));
            expected.load(Relaxed) == signature(report, stack)
        })
    }

    fn count_of(&self, cursor: u64) -> Option<u64> {
        let low = Some(cursor & CLOSED).filter(|&low| low != CLOSED)?;
        Some(low / LAP * self.length.load(Relaxed) + low % LAP)
    }

    /// The reports since the last lap that was checked. `None` while it is closed.
    #[inline(always)]
    pub fn count(&self) -> Option<u64> {
        self.count_of(self.cursor.load(Relaxed))
    }

    /// No report passes from now on. Returns the count, if it was open.
    pub(super) fn close(&self) -> Option<u64> {
        self.count()?;
        self.count_of(self.cursor.fetch_or(CLOSED, Relaxed))
    }

    /// It must be closed.
    pub(super) fn open(&self, count: u64) {
        let next = self.cursor.load(Relaxed).wrapping_add(1);
        let length = self.length.load(Relaxed).max(1);
        (self.cursor).store(next + count / length * LAP + count % length, Release);
    }

    /// It must be closed.
    pub(super) fn set<'a>(&self, lap: impl ExactSizeIterator<Item = (&'a TensorReport, u32)>) {
        self.length.store(lap.len() as u64, Relaxed);
        for (slot, (report, stack)) in self.signatures.iter().zip(lap) {
            slot.store(signature(report, stack), Relaxed);
        }
    }
}
