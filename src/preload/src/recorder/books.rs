//! The ledger together with what decides when it is written. One lock covers both, so lines
//! reach the journal in the order of the ledger's changes.

use gpuwatch_trace::{Gap, Micros, Record, Refusal, Sample};

use super::familiar::Familiar;
use super::{Recorder, tensors};
use crate::hash::Map;
use crate::journal::Tier;
use crate::ledger::{Block, Detail, Ledger, RowId, Space};
use crate::system::latch::Held;

/// A larger change in what the process holds from the driver is written before the call returns.
const MOST_DRIFT: u64 = 64 << 20;
/// Keeps a sample's line far below the reader's limit.
const ROWS_IN_LINE: usize = 4096;

/// What every tensor needs comes first, beside the lock.
#[derive(Default)]
#[repr(C)]
pub struct Books {
    pub familiar: Familiar,
    pub tensors: tensors::Queue,
    /// From a stack's fingerprint, a GPU and a kind straight to their row.
    pub shortcuts: Map<u64, RowId>,
    pub ledger: Ledger,
    /// Further references to an IPC mapping, by its address.
    pub import_shares: Map<u64, u64>,
    /// Allocations and frees of every kind so far.
    pub events: u64,
    next_sample_event: u64,
    /// The latest refusal that had no line, and the ledger at that moment.
    held: Option<(Sample, Refusal)>,
    pub skipped_refusals: u64,
}

impl Recorder {
    /// Locks the books, and brings them up to date.
    #[inline(always)]
    pub(super) fn books(&self) -> Held<'_, Books> {
        let mut books = self.books.lock();
        books.catch_up(self);
        books
    }
}

impl Books {
    /// Enters a block in the ledger, and returns it if there was room for it and for its row.
    #[inline(always)]
    pub fn enter(
        &mut self,
        recorder: &Recorder,
        space: Space,
        key: u64,
        block: Option<Block>,
        from_python: bool,
    ) -> Option<Block> {
        if let Some(block) = block
            && self.ledger.allocate(space, key, block, from_python)
        {
            return Some(block);
        }
        recorder.note(
            Gap::Capacity,
            "too many live blocks; further ones are left out of every figure",
        );
        None
    }

    pub fn events_until_sample(&self) -> u64 {
        self.next_sample_event.saturating_sub(self.events)
    }

    /// Counts an event. Says whether a sample was forced, which the caller must wait for.
    #[inline(always)]
    pub fn after_event(&mut self, recorder: &Recorder, at_driver: bool) -> bool {
        self.events += 1;
        // This bound is the last thing to give way as the trace fills.
        let most = MOST_DRIFT * recorder.journal.coarseness().div_ceil(16);
        let forced = at_driver && self.ledger.has_drifted(most);
        let due = forced || self.events >= self.next_sample_event;
        let sampled = due && self.sample_for_event(recorder);
        sampled && forced
    }

    /// Sampling by the count of events follows a job that is over in less than a tick.
    #[cold]
    fn sample_for_event(&mut self, recorder: &Recorder) -> bool {
        let by_count = self.events >= self.next_sample_event;
        if by_count {
            let stride = if self.events < 50_000 {
                self.events / 8
            } else {
                self.events / 2
            };
            self.next_sample_event = self.events + stride.max(16);
        }
        // An eighth at most, so that the budget is spread over the job's first steps.
        let affordable = by_count && self.ledger.dirty_rows() <= recorder.budgets.rows.left() / 8;
        self.sample(
            recorder,
            Tier::History,
            if affordable {
                Detail::Complete
            } else {
                Detail::Partial
            },
        )
    }

    #[cold]
    pub fn write_block(
        &mut self,
        recorder: &Recorder,
        block: Block,
        record: impl FnOnce(gpuwatch_trace::Block) -> Record,
    ) {
        self.write_held(recorder, Tier::Event);
        if recorder.journal.push(
            Tier::History,
            &record(self.ledger.line(recorder.now(), block)),
        ) {
            self.ledger.line_written(block);
        }
    }

    fn snapshot(&self, t: Micros, recorder: &Recorder, detail: Detail) -> Sample {
        self.ledger
            .sample(t, detail, |gpu| recorder.launches.on(gpu))
    }

    /// Says whether the sample was queued.
    pub fn sample(&mut self, recorder: &Recorder, tier: Tier, detail: Detail) -> bool {
        self.sample_as_of(recorder.now(), recorder, tier, detail)
    }

    /// A refusal's sample bears the refusal's time, though gathering its evidence took a while.
    pub fn sample_as_of(
        &mut self,
        t: Micros,
        recorder: &Recorder,
        tier: Tier,
        detail: Detail,
    ) -> bool {
        self.write_held(
            recorder,
            if tier == Tier::Last {
                tier
            } else {
                Tier::Event
            },
        );
        let wanted = tier != Tier::History || !recorder.journal.history_stopped();
        let Some(sample) = wanted
            .then(|| write_sample(recorder, tier, self.snapshot(t, recorder, detail)))
            .flatten()
        else {
            self.ledger.forget_drift();
            return false;
        };
        self.ledger.sample_written(&sample);
        if detail == Detail::Complete {
            recorder.budgets.rows.spend(sample.sites.len() as u64);
            let (percent, tier) = if tier == Tier::History {
                (5, tier)
            } else {
                (0, Tier::Event)
            };
            self.ledger.write_peaks(sample.t, percent, |peak| {
                recorder.budgets.rows.spend(peak.sites.len() as u64 / 2);
                recorder.journal.push(tier, &Record::Peak(peak))
            });
        }
        true
    }

    /// Keeps a refusal that gets no line now. If it turns out to be the last, it gets one later.
    pub fn hold(&mut self, recorder: &Recorder, refusal: Refusal) {
        self.drop_held();
        self.held = Some((
            self.snapshot(refusal.t, recorder, Detail::Complete),
            refusal,
        ));
    }

    pub fn drop_held(&mut self) {
        self.skipped_refusals += u64::from(self.held.take().is_some());
    }

    /// Comes before any newer state of the ledger, which its own would otherwise undo.
    pub fn write_held(&mut self, recorder: &Recorder, tier: Tier) {
        let Some((sample, refusal)) = &self.held else {
            return;
        };
        let refusal = Refusal {
            skipped: self.skipped_refusals,
            ..refusal.clone()
        };
        if write_sample(recorder, tier, sample.clone()).is_some()
            && recorder
                .journal
                .push(tier, &Record::Refusal(Box::new(refusal)))
        {
            (self.held, self.skipped_refusals) = (None, 0);
        }
    }
}

/// Queues as much of a sample as there is room for, and returns that much.
fn write_sample(recorder: &Recorder, tier: Tier, mut sample: Sample) -> Option<Sample> {
    let push = |tier, sample| recorder.journal.push(tier, &Record::Sample(sample));
    let (mut rows, complete) = (
        std::mem::take(&mut sample.sites),
        std::mem::take(&mut sample.complete),
    );
    // Rows may not use up the room that refusals and the end need.
    let rows_tier = if tier == Tier::History {
        tier
    } else {
        Tier::Event
    };
    let mut written = 0;
    for part in rows.chunks(ROWS_IN_LINE) {
        let complete = complete && written + part.len() == rows.len();
        if !push(
            rows_tier,
            Sample {
                sites: part.to_vec(),
                complete,
                ..sample.clone()
            },
        ) {
            break;
        }
        written += part.len();
    }
    if written == 0
        && !push(
            tier,
            Sample {
                complete: complete && rows.is_empty(),
                ..sample.clone()
            },
        )
    {
        return None;
    }
    rows.truncate(written);
    Some(Sample {
        sites: rows,
        ..sample
    })
}
