//! The driver's allocations and frees.

use gpuwatch_trace::{Kind, Ordinal, Record};

use super::books::Books;
use super::{Call, Recorder, call_sites};
use crate::driver;
use crate::ledger::{Block, ContextId, Release, RowId, Space};
use crate::stack::{self, Rarity, native};
use crate::system::latch::Held;
use crate::system::thread::Label;

const LARGE_BLOCK: u64 = 2 << 20;

/// What was asked for.
#[derive(Clone, Copy)]
pub struct Request {
    pub kind: Kind,
    pub gpu: Option<Ordinal>,
    pub bytes: u64,
    pub owner: Option<ContextId>,
}

impl Call {
    /// Records a request to the driver. `key` names the block, if the request succeeded.
    #[inline]
    pub fn requested(&self, request: Request, space: Space, key: Option<u64>) {
        if self.status == driver::OUT_OF_MEMORY {
            return self.refused(request, None);
        }
        // A request for no bytes can succeed with a null address, and is no block.
        let (true, Some(key @ 1..)) = (self.succeeded(), key) else {
            return;
        };
        let budgets = &self.recorder.budgets;
        let has_line = budgets.lines.take();
        let unwinds = if request.bytes < LARGE_BLOCK {
            &budgets.small_unwinds
        } else {
            &budgets.large_unwinds
        };
        let unwind = has_line
            || match request.kind {
                // These come at the rate of tensors, and are the framework's own.
                Kind::Pool => false,
                // NCCL's buffers must be told from PyTorch's chunks, of which there are thousands.
                Kind::Virtual => true,
                _ => unwinds.take(),
            };
        let native = if unwind { native::unwind() } else { Vec::new() };
        let mut label = if has_line {
            self.thread.fresh_label()
        } else {
            self.thread.label()
        };
        if self.recorder.captures.any() {
            label = label.while_capturing();
        }
        if has_line && label.main {
            self.recorder.notice_environment(None);
        }
        let (mut books, row, from_python) = self.row(&label, &native, request.kind, request.gpu);
        books.catch_up(self.recorder);
        let Request { bytes, owner, .. } = request;
        let block = row.map(|row| Block { bytes, row, owner });
        let block = books.enter(self.recorder, space, key, block, from_python);
        if let Some(block) = block.filter(|_| has_line) {
            let launches = self.recorder.launches.total();
            books.write_block(self.recorder, block, |line| {
                Record::Alloc(gpuwatch_trace::Block { launches, ..line })
            });
        }
        self.recorder.settle(books);
    }

    /// The row for a request from the calling thread's site, and whether the thread runs Python.
    /// It keeps the lock, and leaves the queue of tensors as it is.
    #[inline(always)]
    pub(super) fn row(
        &self,
        label: &Label,
        native: &[usize],
        kind: Kind,
        gpu: Option<Ordinal>,
    ) -> (Held<'_, Books>, Option<RowId>, bool) {
        let (fingerprint, from_python) = stack::fingerprint(label, native);
        let shortcut = fingerprint ^ ((kind as u64) << 40 | gpu.map_or(1 << 32, u64::from));
        let mut books = self.recorder.books.lock();
        let mut row = books.shortcuts.get(&shortcut).copied();
        if row.is_none() {
            // Decoding a stack is slow, and other threads need not wait for it.
            drop(books);
            (books, row) =
                self.recorder
                    .new_shortcut(label, native, fingerprint, shortcut, (kind, gpu));
        }
        (books, row, from_python)
    }

    /// Records the outcome of freeing a block that [`Recorder::take_block`] gave.
    #[inline]
    pub fn freed(&self, space: Space, key: u64, block: Option<Block>) {
        let succeeded = self.succeeded();
        let Some(block) = block else { return };
        let how = Release::by(self.thread.label().autograd);
        let mut books = self.recorder.books();
        if !succeeded {
            return books.ledger.put_back(space, key, block);
        }
        books.ledger.release(block, how);
        if self.recorder.budgets.lines.take() {
            books.write_block(self.recorder, block, Record::Free);
        }
        self.recorder.settle(books);
    }
}

impl Recorder {
    #[cold]
    fn new_shortcut(
        &self,
        label: &Label,
        native: &[usize],
        fingerprint: u64,
        shortcut: u64,
        (kind, gpu): (Kind, Option<Ordinal>),
    ) -> (Held<'_, Books>, Option<RowId>) {
        let site = self.site(label, fingerprint, native, Rarity::Ordinary);
        let mut books = self.books();
        let row = books.ledger.row(gpu, kind, site);
        if let Some(row) = row {
            call_sites::cache(&mut books.shortcuts, shortcut, row);
        }
        (books, row)
    }

    /// Ends an event at the driver. The wait for a forced sample is outside the lock.
    #[inline(always)]
    fn settle(&self, mut books: Held<'_, Books>) {
        let forced = books.after_event(self, true);
        drop(books);
        if forced {
            self.flush(&self.budgets.sample_waits);
        }
    }

    #[inline(always)]
    pub fn take_block(&self, space: Space, key: u64) -> Option<Block> {
        self.books().ledger.take(space, key)
    }

    /// Adds a reference to an IPC mapping; false if there is none at this address yet.
    pub fn share_import(&self, address: u64) -> bool {
        let mut books = self.books();
        let known = books.ledger.has(Space::Import, address);
        if known {
            *books.import_shares.entry(address).or_default() += 1;
        } else {
            books.import_shares.remove(&address);
        }
        known
    }

    /// Drops a reference to an IPC mapping; false if only the last is left.
    pub fn unshare_import(&self, address: u64) -> bool {
        let mut books = self.books();
        let shares = books.import_shares.remove(&address);
        if let Some(shares @ 2..) = shares {
            books.import_shares.insert(address, shares - 1);
        }
        shares.is_some()
    }

    pub fn pool_trimmed(&self, gpu: Ordinal) {
        let mut books = self.books();
        books.ledger.pools_trimmed(gpu);
        self.settle(books);
    }
}
