//! PyTorch's tensors, which wait in a queue and reach the ledger in batches.
//!
//! Between two tensors PyTorch runs so much code that the ledger's has left the processor's caches
//! and its branch predictor. A batch pays for that once. Whoever reads or changes the ledger
//! empties the queue first, so the order of events and every total stay as they would be.

use gpuwatch_trace::{Granted, Kind, Micros, Ordinal, Record, Refusal};

use super::{Caller, Decoded, SharedLedger, State};
use crate::journal::Priority;
use crate::ledger::{Callee, Release, Reported, RowId, Space, Tensor};
use crate::stack::{self, Label, Place, python};
use crate::sys;

const BATCH: usize = 1024;

/// What PyTorch says of a tensor.
#[derive(Clone, Copy)]
pub struct TensorReport {
    pub address: u64,
    /// Negative if it was freed.
    pub bytes: i64,
    /// The allocator's totals afterwards.
    pub allocated: u64,
    pub reserved: u64,
}

/// A tensor in the queue. It is small, as each cache line of the queue displaces one of the job's.
#[derive(Clone, Copy)]
struct Event {
    address: u64,
    /// Zero if it was freed.
    bytes: u32,
    /// Its row, and in the lowest bit whether its thread runs Python; if freed, is autograd's.
    origin: u32,
}

#[repr(C)]
pub struct Queue {
    /// There is no capacity until the first tensor.
    events: Vec<Event>,
    /// Less than a batch if a sample is due sooner.
    room: usize,
    /// What the ledger has yet to hear of the latest tensor's GPU, which it lists.
    totals: Reported,
    /// The caller of the latest tensor's pass, or 0. A pass's first tensor goes past the queue.
    caller: u32,
    /// The time, thread and GPU of a refused `cuMemCreate`, until PyTorch's next report.
    refused: Option<(Micros, u32, Option<Ordinal>)>,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            events: Vec::new(),
            room: 0,
            totals: Reported::none(0),
            caller: 0,
            refused: None,
        }
    }
}

#[inline(always)]
fn address_hash(label: &Label, gpu: Ordinal) -> u64 {
    stack::address_hash(label) ^ u64::from(gpu)
}

fn callee(label: &Label) -> Callee {
    Callee {
        model: python::module().unwrap_or(0),
        tid: label.tid,
    }
}

impl SharedLedger {
    /// Queues a tensor, or returns `None` if it needs [`Self::enter_tensor`]. It cannot allocate,
    /// panic or set `errno`, and so needs no guard around it.
    #[inline(always)]
    pub fn queue_tensor(&self, label: &Label, gpu: Ordinal, report: TensorReport) -> Option<()> {
        let bytes = u32::try_from(report.bytes.max(0)).ok()?;
        let hash = (bytes > 0).then(|| address_hash(label, gpu));
        let mut state = sys::try_lock(&self.0)?;
        let origin = match hash {
            Some(hash) => {
                let (row, from_python, caller) = state.site_cache.row(hash, bytes.into())?;
                if caller != 0 && caller != state.tensors.caller {
                    return None;
                }
                state.tensors.caller = caller;
                row << 1 | u32::from(from_python)
            }
            None => label.autograd.into(),
        };
        let address = report.address;
        state.queue_tensor(
            Event {
                address,
                bytes,
                origin,
            },
            gpu,
            report,
        )
    }

    /// Enters a tensor in the ledger, after those in the queue.
    pub fn enter_tensor<F: FnOnce() -> Decoded>(
        &self,
        label: &Label,
        caller: impl FnOnce() -> Caller<F>,
        gpu: Ordinal,
        report: TensorReport,
    ) {
        let mut state = if report.bytes > 0 {
            let (hash, caller) = (address_hash(label, gpu), caller());
            let from_python = caller.from_python;
            let (mut state, row) = self.row(caller, Kind::Tensor, Some(gpu));
            let caller = row.map_or(0, |row| state.ledger.caller_of(row));
            if let Some(row) = row {
                state.site_cache.checked(hash, row, from_python, caller);
            }
            state.catch_up();
            state.tensors.caller = caller;
            let callee = (caller != 0).then(|| callee(label));
            state.enter_tensor(
                report.address,
                report.bytes as u64,
                row,
                from_python,
                callee,
            );
            state
        } else {
            let (mut state, how) = (self.lock(), Release::by(label.autograd));
            state.ledger.free(Space::Tensor, report.address, how);
            state
        };
        state.tensors.totals = Reported::none(gpu);
        state.tensors.totals.add(report.allocated, report.reserved);
        state.enter_totals(gpu);
        state.after_event(false);
        if let Some((refused_at, tid, refused_on)) = state.tensors.refused.take()
            && (tid, refused_on) == (label.tid, Some(gpu))
            && let Ok(bytes @ 1..) = u64::try_from(report.bytes)
        {
            let granted = Granted {
                t: state.journal.now(),
                gpu,
                refused_at,
                bytes,
            };
            state
                .journal
                .push(Priority::History, &Record::Granted(granted));
        }

        let room = state.next_sample_event.saturating_sub(state.events + 1);
        state.tensors.events.reserve(BATCH);
        state.tensors.room = BATCH.min(room as usize);
    }

    /// Gives PyTorch's own error its step.
    pub fn note_error(&self, refusal: &mut Refusal, place: Place, label: &Label) {
        let (mut state, gpu) = (self.lock(), refusal.gpu.unwrap_or(0));
        let tensor = Tensor {
            place,
            site: refusal.site,
            gpu,
            bytes: refusal.bytes,
            level: state.ledger.tensor_level(gpu),
        };
        refusal.step = state.ledger.steps.raise(&tensor, callee(label));
        state.tensors.caller = 0;
    }

    /// Sends the next report past the queue, to see whether it is what the refusal was about.
    pub fn watch_for_grant(&self, refusal: &Refusal) {
        let Refusal { t, tid, gpu, .. } = *refusal;
        let queue = &mut self.lock().tensors;
        queue.refused = (refusal.kind == Kind::Virtual).then_some((t, tid, gpu));
        queue.room = 0;
    }
}

impl State {
    #[inline(always)]
    fn queue_tensor(&mut self, event: Event, gpu: Ordinal, report: TensorReport) -> Option<()> {
        if self.tensors.totals.gpu != gpu {
            self.turn_to(gpu)?;
        }
        let queue = &mut self.tensors;
        queue.room = queue.room.checked_sub(1)?;
        queue.events.push(event);
        // Unlocking waits for that store, so a later one must find its line in the cache.
        sys::prefetch(queue.events.as_ptr_range().end.wrapping_add(8));
        queue.totals.add(report.allocated, report.reserved);
        Some(())
    }

    #[inline(never)]
    fn turn_to(&mut self, gpu: Ordinal) -> Option<()> {
        self.ledger.lists(gpu).then(|| self.enter_totals(gpu))
    }

    /// Hands PyTorch's totals to the ledger, and starts on those of the `next` GPU.
    fn enter_totals(&mut self, next: Ordinal) {
        let totals = std::mem::replace(&mut self.tensors.totals, Reported::none(next));
        self.ledger.tensor_totals(totals);
    }

    /// Empties the queue into the ledger.
    #[inline(always)]
    pub(super) fn catch_up(&mut self) {
        if !self.tensors.events.is_empty() {
            self.enter_queued();
        }
    }

    #[inline(never)]
    fn enter_queued(&mut self) {
        let mut events = std::mem::take(&mut self.tensors.events);
        self.events += events.len() as u64 - 1;
        for event in &events {
            self.ledger.expect_tensor(event.address, event.origin >> 1);
        }
        for Event {
            address,
            bytes,
            origin,
        } in events.drain(..)
        {
            let (row, flag) = (origin >> 1, origin & 1 == 1);
            match bytes {
                0 => self.ledger.free(Space::Tensor, address, Release::by(flag)),
                _ => self.enter_tensor(address, bytes.into(), Some(row), flag, None),
            }
        }
        self.tensors.events = events;
        self.enter_totals(self.tensors.totals.gpu);
        self.after_event(false);
    }

    /// A tensor has no row if the heap had no room for one.
    #[inline(always)]
    fn enter_tensor(
        &mut self,
        address: u64,
        bytes: u64,
        row: Option<RowId>,
        from_python: bool,
        callee: Option<Callee>,
    ) {
        let block = row.map(|row| self.ledger.new_tensor(bytes, row, callee));
        self.enter(Space::Tensor, address, block, from_python);
    }
}
