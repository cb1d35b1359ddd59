//! When the ledger gets a sample in the trace, and the refusals that come with one.

use std::cmp::Reverse;
use std::sync::MutexGuard;

use gpuwatch_trace::{self as trace, Fitted, Micros, Record, Refusal, Sample};

use super::{SharedLedger, State};
use crate::journal::{Journal, Priority};
use crate::ledger::{Block, Detail, Drift};
use crate::sys::{self, MILLISECOND};

/// A larger change in what the process holds from the driver is written before the call returns.
const MOST_DRIFT: u64 = 64 << 20;
/// Keeps a sample's line far below the reader's limit.
const ROWS_IN_LINE: usize = 4096;
/// No row is longer, at any size that a GPU has.
const ROW_BYTES: u64 = 220;

impl SharedLedger {
    /// For the writer thread, which gives up in the end: a signal handler may be ending the
    /// process on the thread that has the lock.
    fn lock_for_writer(&self) -> Option<MutexGuard<'_, State>> {
        let mut state = None;
        sys::poll_for(500 * MILLISECOND, || {
            state = sys::try_lock(&self.0);
            state.is_some()
        });
        state
    }

    fn try_for_a_while<T>(&self, work: impl FnOnce(&mut State) -> T) -> Option<T> {
        let mut state = self.lock_for_writer()?;
        state.catch_up();
        Some(work(&mut state))
    }

    /// Allocations and frees so far. With `write_held`, a refusal that waits gets its line.
    pub fn poll_events(&self, write_held: bool) -> Option<u64> {
        let mut state = self.lock_for_writer()?;
        if write_held {
            state.write_held(Priority::Event);
        }
        Some(state.events + state.tensors.waiting())
    }

    pub fn dirty_rows(&self) -> Option<u64> {
        self.try_for_a_while(|state| state.ledger.dirty_rows())
    }

    /// The sample is complete if that takes no more than `most_rows`. Says whether it was queued.
    pub fn sample(&self, priority: Priority, most_rows: Option<u64>) -> bool {
        let sample = |state: &mut State| state.sample(priority, state.detail_within(most_rows));
        self.try_for_a_while(sample) == Some(true)
    }

    pub fn narrow_ranges(&self) {
        self.try_for_a_while(|state| state.ledger.narrow_ranges());
    }

    /// The refusal that waits for a line, and the state now, in about so many bytes. The ledger is
    /// not told, as these lines will be replaced.
    pub fn provisional(&self, room: u64) -> Option<Vec<Record>> {
        let (held, now) = self.try_for_a_while(|state| {
            let now = state.snapshot(state.journal.now(), Detail::Complete);
            (state.held_with_count(), now)
        })?;
        let (then, refusal) = held.unzip();
        let refusal = refusal.map(|refusal| Record::Refusal(Box::new(refusal)));
        let mut line = Vec::new();
        refusal.iter().for_each(|it| trace::encode(it, &mut line));
        let for_totals = 1024 * now.gpus.len() as u64;
        let for_rows = room.saturating_sub(line.len() as u64 + for_totals + 512);
        let cut = |sample| Record::Sample(largest_rows(sample, for_rows / 2));
        Some(Vec::from_iter(
            then.map(cut).into_iter().chain(refusal).chain([cut(now)]),
        ))
    }

    /// Keeps a refusal that gets no line now. If it turns out to be the last, it gets one later.
    pub fn hold_refusal(&self, refusal: Refusal) {
        self.lock().hold(refusal);
    }

    /// The sample bears the refusal's time, though gathering the evidence took a while.
    pub fn write_refusal(&self, mut refusal: Refusal) {
        let mut state = self.lock();
        state.drop_held();
        if !has_room_for_rows(state.journal, state.ledger.dirty_rows()) {
            return state.hold(refusal);
        }
        let sampled = state.sample_as_of(refusal.t, Priority::Vital, Detail::Complete);
        refusal.skipped = state.skipped_refusals;
        let line = Record::Refusal(Box::new(refusal.clone()));
        if sampled && state.journal.push(Priority::Vital, &line) {
            state.skipped_refusals = 0;
        } else {
            state.hold(refusal);
        }
    }
}

impl State {
    fn detail_within(&self, most_rows: Option<u64>) -> Detail {
        match most_rows {
            Some(most) if self.ledger.dirty_rows() <= most => Detail::Complete,
            _ => Detail::Partial,
        }
    }

    /// Counts an event. Says whether a sample was forced, which the caller must wait for.
    #[inline(always)]
    pub(super) fn after_event(&mut self, at_driver: bool) -> bool {
        self.events += 1;
        // This bound is the last thing to give way as the trace fills.
        let forced = at_driver && {
            let most = MOST_DRIFT * self.journal.coarseness().div_ceil(16);
            match self.ledger.drift(most) {
                Drift::Slight => false,
                Drift::Repeated => self.journal.budgets.repeated_moves.take(),
                Drift::New => true,
            }
        };
        let due = forced || self.events >= self.next_sample_event;
        due && self.sample_for_event() && forced
    }

    /// Sampling by the count of events follows a job that is over in less than a tick.
    #[cold]
    fn sample_for_event(&mut self) -> bool {
        let by_count = self.events >= self.next_sample_event;
        if by_count {
            let divisor = if self.events < 50_000 { 8 } else { 2 };
            self.next_sample_event = self.events + (self.events / divisor).max(16);
        }
        // An eighth at most, so that the budget is spread over the job's first steps.
        let most_rows = by_count.then(|| self.journal.budgets.rows.left() / 8);
        self.sample(Priority::History, self.detail_within(most_rows))
    }

    #[cold]
    pub(super) fn write_block(
        &mut self,
        block: Block,
        record: impl FnOnce(trace::Block) -> Record,
    ) {
        self.write_held(Priority::Event);
        let line = record(self.ledger.line(self.journal.now(), block));
        if self.journal.push(Priority::History, &line) {
            self.ledger.line_written(block);
        }
    }

    fn snapshot(&self, t: Micros, detail: Detail) -> Sample {
        self.ledger.sample(t, detail, |gpu| self.launches.on(gpu))
    }

    /// Says whether the sample was queued.
    pub(super) fn sample(&mut self, priority: Priority, detail: Detail) -> bool {
        self.sample_as_of(self.journal.now(), priority, detail)
    }

    fn sample_as_of(&mut self, t: Micros, priority: Priority, detail: Detail) -> bool {
        let (journal, is_history) = (self.journal, priority == Priority::History);
        self.write_held(match priority {
            Priority::Last => priority,
            _ => Priority::Event,
        });
        let wanted = !(is_history && journal.history_stopped());
        let written = wanted.then(|| write_sample(journal, priority, self.snapshot(t, detail)));
        let Some(sample) = written.flatten() else {
            self.ledger.forget_drift();
            return false;
        };
        self.ledger.sample_written(&sample);
        self.ledger.steps.write_fitted(|size| {
            let fitted = Record::Fitted(Fitted { t: sample.t, size });
            journal.push(priority.min(Priority::Event), &fitted)
        });
        if detail == Detail::Complete {
            journal.budgets.rows.spend(sample.sites.len() as u64);
            let percent = if is_history { 5 } else { 0 };
            self.ledger.write_peaks(sample.t, percent, |peak| {
                journal.budgets.rows.spend(peak.sites.len() as u64 / 2);
                journal.push(priority.min(Priority::Event), &Record::Peak(peak))
            });
        }
        true
    }

    fn hold(&mut self, refusal: Refusal) {
        self.drop_held();
        self.held = Some((self.snapshot(refusal.t, Detail::Complete), refusal));
    }

    fn drop_held(&mut self) {
        self.skipped_refusals += u64::from(self.held.take().is_some());
    }

    fn held_with_count(&self) -> Option<(Sample, Refusal)> {
        let (sample, mut refusal) = self.held.clone()?;
        refusal.skipped = self.skipped_refusals;
        Some((sample, refusal))
    }

    /// Comes before any newer state of the ledger, which its own would otherwise undo.
    fn write_held(&mut self, priority: Priority) {
        let has_room = |(sample, _): &(Sample, _)| {
            priority == Priority::Last || has_room_for_rows(self.journal, sample.sites.len() as u64)
        };
        if !self.held.as_ref().is_some_and(has_room) {
            return;
        }
        let Some((sample, refusal)) = self.held_with_count() else {
            return;
        };
        let line = Record::Refusal(Box::new(refusal));
        if write_sample(self.journal, priority, sample).is_some()
            && self.journal.push(priority, &line)
        {
            (self.held, self.skipped_refusals) = (None, 0);
        }
    }
}

/// A refusal is explained by its rows, so in a full trace it waits among the provisional lines.
fn has_room_for_rows(journal: &Journal, rows: u64) -> bool {
    journal.has_room(Priority::Event, rows * ROW_BYTES + 2048)
}

/// A sample with no more rows than fit in so many bytes.
fn largest_rows(mut sample: Sample, bytes: u64) -> Sample {
    let most = (bytes / ROW_BYTES) as usize;
    if sample.sites.len() > most {
        sample
            .sites
            .sort_by_key(|row| Reverse((row.live, row.peak)));
        sample.sites.truncate(most);
        sample.complete = false;
    }
    sample
}

/// Queues as much of a sample as there is room for, and returns that much.
fn write_sample(journal: &Journal, priority: Priority, mut sample: Sample) -> Option<Sample> {
    // Rows may not use up the room that refusals and the end need.
    let of_rows = match priority {
        Priority::Last => Priority::LastRows,
        _ => priority.min(Priority::Event),
    };
    if !journal.has_room(of_rows, sample.sites.len() as u64 * ROW_BYTES)
        && priority == Priority::Last
    {
        sample = largest_rows(sample, journal.provisional_room() / 4);
    }
    let mut rows = std::mem::take(&mut sample.sites);
    let complete = std::mem::take(&mut sample.complete);
    let push = |priority, rows: &[trace::SiteTotals], is_last: bool| {
        let part = Sample {
            sites: rows.to_vec(),
            complete: complete && is_last,
            ..sample.clone()
        };
        journal.push(priority, &Record::Sample(part))
    };
    let mut written = 0;
    for part in rows.chunks(ROWS_IN_LINE) {
        let is_last = written + part.len() == rows.len();
        if !push(of_rows, part, is_last) {
            break;
        }
        written += part.len();
    }
    if written == 0 && !push(priority, &[], rows.is_empty()) {
        return None;
    }
    rows.truncate(written);
    sample.sites = rows;
    Some(sample)
}
