//! The ledger together with what decides when it is written. One lock covers both, so lines
//! reach the journal in the order of the ledger's changes.

mod samples;
mod site_cache;
mod tensors;

use std::sync::{Mutex, MutexGuard};

use gpuwatch_trace::{
    self as trace, Gap, GpuTotals, Kind, Ordinal, Record, Refusal, Sample, SiteId,
};

use super::launches::Launches;
use crate::hash::{Map, cache};
use crate::journal::{Journal, Priority};
use crate::ledger::{Block, ContextId, Detail, Ledger, Release, RowId, Space};
use crate::stack::Place;
use crate::sys;
use site_cache::SiteCache;
pub use tensors::EXPECTED;

/// What was asked for.
#[derive(Clone, Copy)]
pub struct Request {
    pub kind: Kind,
    pub gpu: Option<Ordinal>,
    pub bytes: u64,
    pub owner: Option<ContextId>,
}

impl Request {
    /// For memory that outlives every context.
    #[inline(always)]
    pub fn new(kind: Kind, gpu: Option<Ordinal>, bytes: u64) -> Self {
        let owner = None;
        Self {
            kind,
            gpu,
            bytes,
            owner,
        }
    }
}

pub type Decoded = (Option<SiteId>, Place);

/// Who asked. `site` decodes the stack, and is called only if the fingerprint is new.
pub struct Caller<F> {
    pub fingerprint: u64,
    pub from_python: bool,
    pub site: F,
}

pub struct SharedLedger(Mutex<State>);

/// What every tensor touches comes first, to share cache lines with the lock.
#[repr(C)]
struct State {
    site_cache: SiteCache,
    tensors: tensors::Queue,
    /// From a stack's fingerprint, a GPU and a kind straight to their row.
    rows: Map<u64, RowId>,
    ledger: Ledger,
    /// Further references to an IPC mapping, by its address.
    import_shares: Map<u64, u64>,
    /// Allocations and frees of every kind so far.
    events: u64,
    next_sample_event: u64,
    /// The latest refusal that had no line, and the ledger at that moment.
    held: Option<(Sample, Refusal)>,
    skipped_refusals: u64,
    journal: &'static Journal,
    launches: &'static Launches,
}

impl SharedLedger {
    pub fn new(journal: &'static Journal, launches: &'static Launches) -> Self {
        Self(Mutex::new(State {
            site_cache: SiteCache::default(),
            tensors: tensors::Queue::new(journal.config.census),
            rows: Map::default(),
            ledger: Ledger::default(),
            import_shares: Map::default(),
            events: 0,
            next_sample_event: 0,
            held: None,
            skipped_refusals: 0,
            journal,
            launches,
        }))
    }

    /// Locks the ledger, and brings it up to date.
    #[inline(always)]
    fn lock(&self) -> MutexGuard<'_, State> {
        let mut state = sys::lock(&self.0);
        state.catch_up();
        state
    }

    pub fn read<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.lock().ledger)
    }

    /// From now on, samples list the GPU.
    pub fn totals(&self, gpu: Ordinal) -> GpuTotals {
        self.lock().ledger.totals(gpu).clone()
    }

    /// Locks the ledger, and finds a caller's row. The queue of tensors is left as it is.
    #[inline(always)]
    fn row(
        &self,
        caller: Caller<impl FnOnce() -> Decoded>,
        kind: Kind,
        gpu: Option<Ordinal>,
    ) -> (MutexGuard<'_, State>, Option<RowId>) {
        let key = caller.fingerprint ^ ((kind as u64) << 40 | gpu.map_or(1 << 32, u64::from));
        let state = sys::lock(&self.0);
        if let Some(&row) = state.rows.get(&key) {
            return (state, Some(row));
        }
        // Decoding a stack is slow, and other threads need not wait for it.
        drop(state);
        let (site, place) = (caller.site)();
        let mut state = self.lock();
        let row = state.ledger.row(gpu, kind, site, place);
        if let Some(row) = row {
            cache(&mut state.rows, key, row);
        }
        (state, row)
    }

    #[inline(always)]
    pub fn allocated(
        &self,
        (space, key): (Space, u64),
        request: Request,
        caller: Caller<impl FnOnce() -> Decoded>,
        has_line: bool,
    ) {
        let (Request { bytes, owner, .. }, from_python) = (request, caller.from_python);
        let (mut state, row) = self.row(caller, request.kind, request.gpu);
        state.catch_up();
        let block = row.map(|row| Block::new(bytes, row, owner));
        let block = block.filter(|&block| state.ledger.allocate(space, key, block, from_python));
        if block.is_none() {
            state.note_full();
        }
        if let Some(block) = block.filter(|_| has_line) {
            let launches = state.launches.total();
            state.write_block(block, |line| {
                Record::Alloc(trace::Block { launches, ..line })
            });
        }
        end_driver_event(state);
    }

    /// The block still counts until it is [`Self::freed`], or put back.
    #[inline(always)]
    pub fn take(&self, space: Space, key: u64) -> Option<Block> {
        self.lock().ledger.take(space, key)
    }

    pub fn put_back(&self, space: Space, key: u64, block: Block) {
        self.lock().ledger.put_back(space, key, block);
    }

    #[inline]
    pub fn freed(&self, block: Block, how: Release) {
        let mut state = self.lock();
        state.ledger.release(block, how);
        if state.journal.budgets.lines.take() {
            state.write_block(block, Record::Free);
        }
        end_driver_event(state);
    }

    /// Adds a reference to an IPC mapping; false if there is none at this address yet.
    pub fn share_import(&self, address: u64) -> bool {
        let mut state = self.lock();
        let known = state.ledger.has(Space::Import, address);
        if known {
            *state.import_shares.entry(address).or_default() += 1;
        } else {
            state.import_shares.remove(&address);
        }
        known
    }

    /// Drops a reference to an IPC mapping; false if only the last is left.
    pub fn unshare_import(&self, address: u64) -> bool {
        let mut state = self.lock();
        let shares = state.import_shares.remove(&address);
        if let Some(shares @ 2..) = shares {
            state.import_shares.insert(address, shares - 1);
        }
        shares.is_some()
    }

    pub fn pools_trimmed(&self, gpu: Ordinal) {
        let mut state = self.lock();
        state.ledger.pools_trimmed(gpu);
        end_driver_event(state);
    }

    pub fn context_closed(&self, id: ContextId, line: trace::Context) {
        let mut state = self.lock();
        state.journal.push(Priority::Event, &Record::Context(line));
        state.ledger.lose(Some(id));
        state.sample(Priority::Event, Detail::Complete);
    }

    pub fn lose_all(&self) {
        self.lock().ledger.lose(None);
    }
}

/// The wait for a forced sample is outside the lock.
#[inline(always)]
fn end_driver_event(mut state: MutexGuard<'_, State>) {
    let (forced, journal) = (state.after_event(true), state.journal);
    drop(state);
    if forced {
        journal.flush_within(&journal.budgets.sample_waits);
    }
}

impl State {
    #[cold]
    fn note_full(&self) {
        let detail = "too many live blocks; further ones are left out of every figure";
        self.journal.note(Gap::Capacity, detail);
    }
}
