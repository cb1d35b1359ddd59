//! When a census is due, and how far the one in progress has come.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use gpuwatch_trace::{SiteId, Trigger};

use crate::stack::installed::Installed;
use crate::sys::{self, lock};

/// A census goes through these in order. One that is not at a refusal waits for a launch first.
#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Idle,
    Peak,
    Requested,
    AwaitingGil,
    /// The job has stopped waiting, and the census will end as soon as it has the GIL.
    Abandoned,
    Walking,
}

const PHASES: [Phase; 6] = [
    Phase::Idle,
    Phase::Peak,
    Phase::Requested,
    Phase::AwaitingGil,
    Phase::Abandoned,
    Phase::Walking,
];

const MOST_PEAKS: u32 = 64;
const LEAST_PEAK: u64 = 8 << 20;

/// PyTorch's out-of-memory error, between its allocator's report and its being thrown.
#[derive(Clone, Copy)]
pub struct Raised {
    pub site: Option<SiteId>,
    pub allocated: u64,
}

thread_local! {
    pub static RAISED: Cell<Option<Raised>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Peaks {
    tensors: u64,
    high: u64,
    /// The tensors so far and the bytes at the latest census, and the count of censuses.
    counted: (u64, u64),
    taken: u32,
}

#[derive(Default)]
pub struct Censuses {
    phase: AtomicU32,
    /// Counts the censuses that have begun.
    number: AtomicU32,
    /// When the phase began, on the boot clock.
    since: AtomicU64,
    /// The latest refusal got no census, and the trace has said why.
    pub was_declined: AtomicBool,
    /// The packages in the folders of `sys.path`, and the folders that are still to be read.
    pub packages: Mutex<(Installed, Vec<PathBuf>)>,
    peaks: Mutex<Peaks>,
    last_refusal: Mutex<Option<Raised>>,
}

impl Censuses {
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.phase.load(Relaxed) == Phase::Idle as u32
    }

    /// The phase, and for how long it has lasted.
    pub fn phase(&self) -> (Phase, u64) {
        let phase = PHASES[self.phase.load(SeqCst) as usize];
        (phase, sys::now().saturating_sub(self.since.load(SeqCst)))
    }

    pub fn number(&self) -> u32 {
        self.number.load(SeqCst)
    }

    /// Says whether the phase was `from`.
    pub fn advance(&self, from: Phase, to: Phase) -> bool {
        if self.phase.load(SeqCst) != from as u32 {
            return false;
        }
        self.since.store(sys::now(), SeqCst);
        let advanced = self
            .phase
            .compare_exchange(from as u32, to as u32, SeqCst, SeqCst);
        if advanced.is_ok() && to == Phase::AwaitingGil {
            self.number.fetch_add(1, SeqCst);
        }
        sys::wake_all(&self.phase);
        advanced.is_ok()
    }

    pub fn wait_while(&self, phase: Phase, micros: u64) {
        sys::wait_while(&self.phase, phase as u32, micros);
    }

    /// Takes on the census that is due, if there is one.
    pub fn begin_due(&self) -> Option<Trigger> {
        let due = [
            (Phase::Peak, Trigger::Peak),
            (Phase::Requested, Trigger::Request),
        ];
        let mut begun = due
            .into_iter()
            .filter(|&(phase, _)| self.advance(phase, Phase::AwaitingGil));
        begun.next().map(|(_, trigger)| trigger)
    }

    /// Takes in PyTorch's total after an allocation, and says whether a census has come due.
    ///
    /// One is due near the high-water mark: at once if that has grown by half, and for a smaller
    /// rise only after a quarter more tensors, so that it falls on a later step's top.
    pub fn tensor_allocated(&self, allocated: u64) -> bool {
        let Some(mut peaks) = sys::try_lock(&self.peaks) else {
            return false;
        };
        peaks.tensors += 1;
        peaks.high = peaks.high.max(allocated);
        let (tensors, bytes) = peaks.counted;
        let rise = if peaks.tensors > tensors + tensors / 4 {
            bytes / 50
        } else {
            bytes / 2
        };
        let due = allocated >= (peaks.high - peaks.high / 200).max(LEAST_PEAK)
            && allocated > bytes + rise
            && peaks.taken < MOST_PEAKS
            && self.advance(Phase::Idle, Phase::Peak);
        if due {
            (peaks.counted, peaks.taken) = ((peaks.tensors, allocated), peaks.taken + 1);
        }
        due
    }

    /// A job that retries in the same state would get the same answer.
    pub fn is_repeat(&self, raised: Raised) -> bool {
        lock(&self.last_refusal).is_some_and(|last| {
            last.site == raised.site
                && last.allocated.abs_diff(raised.allocated) <= raised.allocated / 200
        })
    }

    pub fn note_refusal(&self, raised: Raised) {
        *lock(&self.last_refusal) = Some(raised);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn peaks(totals: impl Iterator<Item = u64>) -> usize {
        let censuses = Censuses::default();
        let is_due = |&total: &u64| {
            censuses.tensor_allocated(total) && censuses.advance(Phase::Peak, Phase::Idle)
        };
        totals.filter(is_due).count()
    }

    #[test]
    fn a_steady_job_has_one_peak_and_a_leak_a_bounded_number() {
        assert_eq!(peaks((0..100_000).map(|tensor| (tensor % 2) << 30)), 1);
        assert_eq!(peaks((0..50_000_000).map(|tensor| tensor << 23)), 64);
    }
}
