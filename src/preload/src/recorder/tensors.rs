//! PyTorch's tensors, which wait in a queue and reach the ledger in batches.
//!
//! Between two tensors PyTorch runs so much code that the ledger's has left the processor's caches
//! and its branch predictor. A batch pays for that once. Whoever reads or changes the ledger
//! empties the queue first, so the order of events and every total stay as they would be.

use gpuwatch_trace::{Kind, Ordinal};

use super::blocks::release;
use super::books::Books;
use super::{Call, Recorder};
use crate::ledger::{Block, Release, RowId, Space};
use crate::stack;
use crate::system::thread::{Label, Thread};
use crate::system::{lock, prefetch};

const BATCH: usize = 1024;

/// What PyTorch says of a tensor.
#[derive(Clone, Copy, Default)]
pub struct Report {
    pub address: u64,
    /// Negative if it was freed.
    pub bytes: i64,
    /// The allocator's totals afterwards.
    pub allocated: u64,
    pub reserved: u64,
}

#[derive(Clone, Copy, Default)]
enum Change {
    /// Its row, and whether its thread runs Python.
    Allocated(RowId, bool),
    Freed(Release),
    /// Allocated when the heap had no room for its row.
    #[default]
    Unplaced,
}

#[derive(Default)]
pub struct Queue {
    /// Empty until the first tensor.
    events: Box<[(Report, Ordinal, Change)]>,
    length: usize,
    /// Less than a batch if a sample is due sooner.
    room: usize,
}

#[inline(always)]
fn outline(label: &Label, gpu: Ordinal) -> u64 {
    stack::outline(label) ^ u64::from(gpu)
}

impl Recorder {
    /// Queues a tensor, or returns `None` if it needs [`Call::tensor`]. It cannot allocate, panic
    /// or set `errno`, and so needs no guard around it.
    #[inline(always)]
    pub fn queue_tensor(&self, thread: &Thread, gpu: Ordinal, report: Report) -> Option<()> {
        let label = thread.known_label()?;
        let outline = (report.bytes > 0).then(|| outline(&label, gpu));
        match self.books.try_lock() {
            Ok(mut books) => books.queue_tensor(outline, release(&label), gpu, report),
            Err(other) => {
                drop_elsewhere(other);
                None
            }
        }
    }
}

/// A second place that unlocks would keep the compiler from inlining the first.
#[cold]
#[inline(never)]
fn drop_elsewhere<T>(_: T) {}

impl Call {
    /// Enters a tensor in the ledger, after those in the queue.
    pub fn tensor(&self, gpu: Ordinal, report: Report) {
        let (recorder, label) = (self.recorder, self.thread.label());
        let (mut books, change) = if report.bytes > 0 {
            let outline = outline(&label, gpu);
            let (mut books, row, from_python) = self.row(&label, &[], Kind::Tensor, Some(gpu));
            let change = row.map_or(Change::Unplaced, |row| {
                books.familiar.checked(outline, row, from_python);
                Change::Allocated(row, from_python)
            });
            (books, change)
        } else {
            (lock(&recorder.books), Change::Freed(release(&label)))
        };
        books.catch_up(recorder);
        books.enter_tensor(recorder, report, gpu, change);
        let room = BATCH.min(books.events_until_sample().saturating_sub(1) as usize);
        let queue = &mut books.tensors;
        if queue.events.is_empty() {
            queue.events = vec![Default::default(); BATCH].into();
        }
        queue.room = room;
    }
}

impl Books {
    #[inline(always)]
    fn queue_tensor(
        &mut self,
        outline: Option<u64>,
        how: Release,
        gpu: Ordinal,
        report: Report,
    ) -> Option<()> {
        let change = match outline {
            Some(outline) => {
                let (row, from_python) = self.familiar.row(outline, report.bytes as u64)?;
                Change::Allocated(row, from_python)
            }
            None => Change::Freed(how),
        };
        let queue = &mut self.tensors;
        let place = queue.events.get_mut(..queue.room)?.get_mut(queue.length)?;
        *place = (report, gpu, change);
        // Unlocking waits for the store, which must not miss the cache.
        prefetch(std::ptr::from_ref(place).wrapping_add(3));
        queue.length += 1;
        Some(())
    }

    /// Empties the queue into the ledger.
    #[inline(always)]
    pub fn catch_up(&mut self, recorder: &Recorder) {
        if self.tensors.length > 0 {
            self.enter_queued(recorder);
        }
    }

    #[inline(never)]
    fn enter_queued(&mut self, recorder: &Recorder) {
        let length = std::mem::take(&mut self.tensors.length);
        for (report, ..) in &self.tensors.events[..length] {
            self.ledger.expect(Space::Tensor, report.address);
        }
        for index in 0..length {
            let (report, gpu, change) = self.tensors.events[index];
            self.enter_tensor(recorder, report, gpu, change);
        }
        self.tensors.room -= length;
    }

    #[inline(always)]
    fn enter_tensor(&mut self, recorder: &Recorder, report: Report, gpu: Ordinal, change: Change) {
        let (space, address) = (Space::Tensor, report.address);
        match change {
            Change::Allocated(row, from_python) => {
                let (bytes, owner) = (report.bytes as u64, None);
                let block = Block { bytes, row, owner };
                self.enter(recorder, space, address, Some(block), from_python);
            }
            Change::Freed(how) => {
                if let Some(block) = self.ledger.take(space, address) {
                    self.ledger.release(block, how);
                }
            }
            Change::Unplaced => {
                self.enter(recorder, space, address, None, false);
            }
        }
        self.ledger
            .tensor_totals(gpu, report.allocated, report.reserved);
        self.after_event(recorder, false);
    }
}
