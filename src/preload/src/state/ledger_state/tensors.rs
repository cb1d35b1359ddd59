//! PyTorch's tensors, which wait in a queue or in a cycle, and reach the ledger in batches.
//!
//! Between two tensors PyTorch runs so much code that the ledger's has left the processor's caches
//! and its branch predictor. A batch pays for that once. Whoever reads or changes the ledger
//! brings it up to date first, so the order of events and every total stay as they would be.

use gpuwatch_trace::{CensusMode, Granted, Kind, Micros, Ordinal, Record, Refusal};

use super::{Caller, Decoded, SharedLedger, State};
use crate::journal::Priority;
use crate::ledger::{
    Callee, Cycle, Expected, Origin, Release, RowId, Tensor, TensorEvent, TensorReport,
};
use crate::stack::{self, Label, Place, python};
use crate::sys;

const BATCH: usize = 256;

/// Apart from the recorder, so that a hook needs no pointer to reach it.
pub static EXPECTED: Expected = Expected::new();

#[repr(C)]
pub struct Queue {
    /// A batch, and the tensor that ends it. It is empty while a cycle is followed.
    events: Vec<TensorEvent>,
    /// Less than a batch if a sample is due sooner.
    room: usize,
    /// The caller of the latest tensor's pass, or 0.
    caller: u32,
    cycle: Cycle,
    /// The time, thread and GPU of a refused `cuMemCreate`, until PyTorch's next report.
    refused: Option<(Micros, u32, Option<Ordinal>)>,
}

impl Queue {
    pub fn new(census: CensusMode) -> Self {
        let mut cycle = Cycle::new(&EXPECTED);
        // Those censuses are timed by every tensor.
        if census == CensusMode::Peaks {
            cycle.give_up();
        }
        Self {
            events: Vec::with_capacity(BATCH + 1),
            room: 0,
            caller: 0,
            cycle,
            refused: None,
        }
    }

    #[inline(always)]
    fn made(&mut self, hash: u64, row: RowId, from_python: bool, caller: u32) -> Origin {
        let may_begin_pass = std::mem::replace(&mut self.caller, caller) != caller && caller != 0;
        Origin::Made {
            row,
            from_python,
            stack: short(hash),
            model: may_begin_pass.then(python::module).flatten().unwrap_or(0),
        }
    }

    /// Tensors may now pass unseen, so the next that is seen may have any caller.
    #[inline(always)]
    fn defer(&mut self, event: &TensorEvent) -> bool {
        let is_deferred = self.cycle.defer(event);
        if is_deferred {
            self.caller = 0;
        }
        is_deferred
    }

    /// The events that the ledger has yet to hear of.
    #[inline(always)]
    pub fn waiting(&self) -> u64 {
        self.events.len() as u64 + self.cycle.deferred()
    }
}

#[inline(always)]
fn address_hash(label: &Label, gpu: Ordinal) -> u64 {
    stack::address_hash(label) ^ u64::from(gpu)
}

#[inline(always)]
fn short(hash: u64) -> u32 {
    hash as u32 | 1
}

#[inline(always)]
fn passes_with_stack(report: &TensorReport, hash: u64) -> bool {
    let passes = |model: u32| EXPECTED.pass(report, short(hash) ^ model);
    EXPECTED.place().is_some() && (passes(0) || python::module().is_some_and(passes))
}

impl SharedLedger {
    /// Queues a tensor, or returns `None` if it needs [`Self::enter_tensor`]. It cannot allocate,
    /// panic or set `errno`, and so needs no guard around it.
    #[inline(always)]
    pub fn queue_tensor(&self, label: &Label, report: TensorReport) -> Option<()> {
        let hash = (report.bytes > 0).then(|| address_hash(label, report.gpu));
        if hash.is_some_and(|hash| passes_with_stack(&report, hash)) {
            return Some(());
        }
        let state = &mut *sys::try_lock(&self.0)?;
        let queue = &mut state.tensors;
        let room = queue.room.checked_sub(1)?;
        let origin = match hash {
            Some(_) if queue.cycle.is_checking() => return None,
            Some(hash) => {
                let (row, from_python, caller) = state.site_cache.row(hash, report.bytes as u64)?;
                queue.made(hash, row, from_python, caller)
            }
            None => Origin::Freed(Release::by(label.autograd)),
        };
        let event = TensorEvent { report, origin };
        if !queue.defer(&event) {
            queue.room = room;
            queue.events.push(event);
            // Unlocking waits for that store, so a later one must find its line in the cache.
            sys::prefetch(queue.events.as_ptr_range().end.wrapping_add(2));
        }
        Some(())
    }

    /// Takes a tensor by its whole stack.
    pub fn enter_tensor<F: FnOnce() -> Decoded>(
        &self,
        label: &Label,
        caller: impl FnOnce() -> Caller<F>,
        report: TensorReport,
    ) {
        if report.bytes <= 0 {
            let origin = Origin::Freed(Release::by(label.autograd));
            return sys::lock(&self.0).enter_tensor(TensorEvent { report, origin });
        }
        let (hash, caller) = (address_hash(label, report.gpu), caller());
        let from_python = caller.from_python;
        let (mut state, row) = self.row(caller, Kind::Tensor, Some(report.gpu));
        let Some(row) = row else {
            state.leave_cycle();
            state.ledger.enter_totals(&report);
            return state.note_full();
        };
        let caller = state.ledger.place_of(row).caller;
        state.site_cache.checked(hash, row, from_python, caller);
        if state.site_cache.misled {
            state.tensors.cycle.give_up();
        }
        let origin = state.tensors.made(hash, row, from_python, caller);
        state.enter_tensor(TensorEvent { report, origin });
    }

    /// Gives PyTorch's own error its step.
    pub fn note_error(&self, refusal: &mut Refusal, place: Place, label: &Label) {
        let (mut state, gpu) = (self.lock_out_of_cycle(), refusal.gpu.unwrap_or(0));
        let tensor = Tensor {
            place,
            site: refusal.site,
            gpu,
            bytes: refusal.bytes,
            level: state.ledger.tensor_level(gpu),
        };
        let (model, tid) = (python::module().unwrap_or(0), label.tid);
        refusal.step = state.ledger.steps.raise(&tensor, Callee { model, tid });
        state.tensors.caller = 0;
    }

    /// Sends the next report past the queue, to see whether it is what the refusal was about.
    pub fn watch_for_grant(&self, refusal: &Refusal) {
        let Refusal { t, tid, gpu, .. } = *refusal;
        let queue = &mut self.lock_out_of_cycle().tensors;
        queue.refused = (refusal.kind == Kind::Virtual).then_some((t, tid, gpu));
        queue.room = 0;
    }

    fn lock_out_of_cycle(&self) -> std::sync::MutexGuard<'_, State> {
        let mut state = sys::lock(&self.0);
        state.leave_cycle();
        state
    }
}

impl State {
    fn leave_cycle(&mut self) {
        // Events in the queue can be the ones that start a cycle.
        self.catch_up();
        self.tensors.cycle.stop();
        self.catch_up();
    }

    fn enter_tensor(&mut self, event: TensorEvent) {
        if !self.tensors.defer(&event) {
            self.tensors.events.push(event);
            self.catch_up();
        }
        let report = event.report;
        if let Some((refused_at, tid, refused_on)) = self.tensors.refused.take()
            && (tid, refused_on) == (report.tid, Some(report.gpu))
            && let Ok(bytes @ 1..) = u64::try_from(report.bytes)
        {
            let granted = Granted {
                t: self.journal.now(),
                gpu: report.gpu,
                refused_at,
                bytes,
            };
            self.journal
                .push(Priority::History, &Record::Granted(granted));
        }

        let room = self.next_sample_event.saturating_sub(self.events + 1);
        self.tensors.room = BATCH.min(room as usize);
    }

    /// Tells the ledger of every tensor so far.
    #[inline(always)]
    pub(super) fn catch_up(&mut self) {
        if self.tensors.waiting() > 0 {
            self.enter_waiting();
        }
    }

    #[inline(never)]
    fn enter_waiting(&mut self) {
        let (Queue { events, cycle, .. }, ledger) = (&mut self.tensors, &mut self.ledger);
        let deferred = cycle.deferred();
        self.events += deferred + events.len() as u64 - 1;
        let mut had_room = cycle.enter_deferred(ledger, deferred);
        events.iter().for_each(|event| ledger.expect_tensor(event));
        for event in events.iter() {
            had_room &= cycle.enter(ledger, event);
        }
        events.clear();
        if !had_room {
            self.note_full();
        }
        self.after_event(false);
    }
}
