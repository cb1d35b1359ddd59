//! PyTorch's tensors, which wait in a queue and reach the ledger in batches.
//!
//! Between two tensors PyTorch runs so much code that the ledger's has left the processor's caches
//! and its branch predictor. A batch pays for that once. Whoever reads or changes the ledger
//! empties the queue first, so the order of events and every total stay as they would be.

use gpuwatch_trace::{Granted, Kind, Micros, Ordinal, Record, Refusal};

use super::books::Books;
use super::{Call, Recorder};
use crate::journal::Tier;
use crate::ledger::{Block, Release, Reported, RowId, Space};
use crate::stack;
use crate::system::hot::rarely;
use crate::system::prefetch;
use crate::system::thread::{Label, Thread};

const BATCH: usize = 1024;

/// What PyTorch says of a tensor.
#[derive(Clone, Copy)]
pub struct Report {
    pub address: u64,
    /// Negative if it was freed.
    pub bytes: i64,
    /// The allocator's totals afterwards.
    pub allocated: u64,
    pub reserved: u64,
}

/// A tensor in the queue. It is small, since each line of the queue displaces one of the job's.
#[derive(Clone, Copy, Default)]
struct Event {
    address: u64,
    /// Zero if it was freed.
    bytes: u32,
    /// Its row, and in the lowest bit whether its thread runs Python, or is autograd's if it frees.
    origin: u32,
}

impl Event {
    /// `None` for a tensor of 4 GiB or more.
    #[inline(always)]
    fn allocated(report: Report, (row, from_python): (RowId, bool)) -> Option<Self> {
        if report.bytes > u32::MAX.into() {
            rarely();
            return None;
        }
        Some(Self {
            address: report.address,
            bytes: report.bytes as u32,
            origin: row << 1 | u32::from(from_python),
        })
    }

    #[inline(always)]
    fn freed(report: Report, by_autograd: bool) -> Self {
        Self {
            address: report.address,
            bytes: 0,
            origin: by_autograd.into(),
        }
    }

    #[inline(always)]
    fn origin(self) -> (RowId, bool) {
        (self.origin >> 1, self.origin & 1 == 1)
    }
}

pub struct Queue {
    /// Empty until the first tensor.
    events: Box<[Event]>,
    length: usize,
    /// Less than a batch if a sample is due sooner.
    room: usize,
    /// What the ledger has yet to hear of the latest tensor's GPU, which it lists.
    totals: Reported,
    /// The time, thread and GPU of a refused `cuMemCreate`, until PyTorch's next report.
    refused: Option<(Micros, u32, Option<Ordinal>)>,
}

impl Queue {
    /// Sends the next report past the queue, to see whether it is what the refusal was about.
    /// The queue must be empty.
    pub fn watch_for_grant(&mut self, refusal: &Refusal) {
        self.refused =
            (refusal.kind == Kind::Virtual).then_some((refusal.t, refusal.tid, refusal.gpu));
        self.room = 0;
    }
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            events: Box::default(),
            length: 0,
            room: 0,
            totals: Reported::none(0),
            refused: None,
        }
    }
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
        if report.bytes > 0 {
            let outline = outline(&label, gpu);
            let mut books = self.books.try_lock()?;
            let origin = books.familiar.row(outline, report.bytes as u64)?;
            books.queue_tensor(Event::allocated(report, origin)?, gpu, report)
        } else {
            let event = Event::freed(report, label.autograd);
            self.books.try_lock()?.queue_tensor(event, gpu, report)
        }
    }
}

impl Call {
    /// Enters a tensor in the ledger, after those in the queue.
    pub fn tensor(&self, gpu: Ordinal, report: Report) {
        let (recorder, mut label, address) = (self.recorder, self.thread.label(), report.address);
        let mut books = if report.bytes > 0 {
            if stack::is_unnamed_autograd(&label) {
                label = self.thread.mark_as_autograd();
            }
            let outline = outline(&label, gpu);
            let (mut books, row, from_python) = self.row(&label, &[], Kind::Tensor, Some(gpu));
            if let Some(row) = row {
                books.familiar.checked(outline, row, from_python);
            }
            books.catch_up(recorder);
            books.enter_tensor(recorder, address, report.bytes as u64, row, from_python);
            books
        } else {
            let mut books = recorder.books();
            books
                .ledger
                .free(Space::Tensor, address, Release::by(label.autograd));
            books
        };
        books.tensors.totals = Reported::none(gpu);
        books.tensors.totals.add(report.allocated, report.reserved);
        books.enter_totals(gpu);
        books.after_event(recorder, false);
        if let Some((refused_at, tid, refused_on)) = books.tensors.refused.take()
            && (tid, refused_on) == (label.tid, Some(gpu))
            && let Ok(bytes @ 1..) = u64::try_from(report.bytes)
        {
            let granted = Granted {
                t: recorder.now(),
                gpu,
                refused_at,
                bytes,
            };
            recorder
                .journal
                .push(Tier::History, &Record::Granted(granted));
        }

        let room = BATCH.min(books.events_until_sample().saturating_sub(1) as usize);
        let queue = &mut books.tensors;
        if queue.events.is_empty() {
            queue.events = vec![Event::default(); BATCH].into();
        }
        queue.room = room;
    }
}

impl Books {
    #[inline(always)]
    fn queue_tensor(&mut self, event: Event, gpu: Ordinal, report: Report) -> Option<()> {
        if self.tensors.totals.gpu != gpu {
            rarely();
            self.turn_to(gpu)?;
        }
        let queue = &mut self.tensors;
        let events = queue.events.get_mut(..queue.room)?;
        let place = events.get_mut(queue.length)?;
        *place = event;
        // PyTorch's own unlocking will wait for such a store, which must not miss the cache.
        prefetch(std::ptr::from_ref(place).wrapping_add(8));
        queue.length += 1;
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
    pub fn catch_up(&mut self, recorder: &Recorder) {
        if self.tensors.length > 0 {
            self.enter_queued(recorder);
        }
    }

    #[inline(never)]
    fn enter_queued(&mut self, recorder: &Recorder) {
        let length = std::mem::take(&mut self.tensors.length);
        for event in &self.tensors.events[..length] {
            self.ledger.expect(Space::Tensor, event.address);
            self.ledger.expect_row(event.origin().0);
        }
        for index in 0..length {
            let event = self.tensors.events[index];
            match (event.bytes, event.origin()) {
                (0, (_, autograd)) => {
                    self.ledger
                        .free(Space::Tensor, event.address, Release::by(autograd))
                }
                (bytes, (row, from_python)) => self.enter_tensor(
                    recorder,
                    event.address,
                    bytes.into(),
                    Some(row),
                    from_python,
                ),
            }
        }
        self.enter_totals(self.tensors.totals.gpu);
        self.tensors.room -= length;
        self.events += length as u64 - 1;
        self.after_event(recorder, false);
    }

    /// A tensor has no row if the heap had no room for one.
    #[inline(always)]
    fn enter_tensor(
        &mut self,
        recorder: &Recorder,
        address: u64,
        bytes: u64,
        row: Option<RowId>,
        from_python: bool,
    ) {
        let owner = None;
        let block = row.map(|row| Block { bytes, row, owner });
        self.enter(recorder, Space::Tensor, address, block, from_python);
    }
}
