//! The ledger: every live block, and totals by GPU, kind and call site. Each allocation and free
//! takes constant time. It does no I/O and knows no clock.

mod backing;
mod births;
mod blocks;
mod cycle;
mod drift;
mod report;
mod steps;
mod tensors;

use gpuwatch_trace::{GpuTotals, Kind, Micros, Ordinal, SiteId, SiteTotals};

use crate::hash::Map;
use crate::stack::Place;

pub use backing::Mapping;
use births::Carried;
pub use births::{Birth, LiveTensor};
use blocks::Blocks;
pub use cycle::{Cycle, Expected};
pub use drift::Drift;
use drift::Watch;
pub use report::Detail;
pub use steps::{Callee, Tensor};
pub use tensors::{Origin, TensorEvent, TensorReport};

/// Keys are unique only within a space.
#[derive(Clone, Copy)]
pub enum Space {
    Device,
    Host,
    Array,
    Virtual,
    Import,
    Tensor,
}

/// The recorder's own number for a context, from 1. Unlike a handle, it is never reused.
pub type ContextId = std::num::NonZeroU32;
pub type RowId = u32;

#[derive(Clone, Copy, Default)]
pub struct Block {
    pub bytes: u64,
    pub row: RowId,
    /// For a tensor, the step in which it was made. For any other block, the context that takes it
    /// along as it ends, or 0. One field has both, so that a block fills 16 bytes.
    origin: u32,
}

impl Block {
    pub fn new(bytes: u64, row: RowId, owner: Option<ContextId>) -> Self {
        let origin = owner.map_or(0, ContextId::get);
        Self { bytes, row, origin }
    }
}

/// How a block went.
#[derive(Clone, Copy, PartialEq)]
pub enum Release {
    Freed,
    FreedByAutograd,
    /// With its context, or by a call that was not seen.
    Lost,
}

impl Release {
    /// How a block goes when a thread frees it.
    #[inline(always)]
    pub fn by(autograd: bool) -> Self {
        if autograd {
            Self::FreedByAutograd
        } else {
            Self::Freed
        }
    }
}

struct Row {
    totals: SiteTotals,
    account: usize,
    dirty: bool,
    /// What the trace last said.
    written_live: u64,
    written_peak: u64,
    /// `live` at the peak numbered `epoch`. A row that has not changed since a peak still has
    /// that peak's value in `live`, so a new peak never has to visit the rows.
    at_peak: u64,
    epoch: u64,
    place: Place,
    /// The number of the latest step in which it allocated.
    step: u64,
    carried: Carried,
}

/// The height of the driver's bytes, or of tensors, on one GPU.
#[derive(Default)]
struct Level {
    live: u64,
    peak: u64,
    /// Counts the peaks.
    epoch: u64,
    /// The time of the last sample before the peak.
    peak_after: Micros,
    written_peak: u64,
}

/// One GPU.
struct Account {
    totals: GpuTotals,
    /// The driver's, then tensors'.
    levels: [Level; 2],
    /// Of [`Account::watched`].
    watch: Watch,
    uses_pools: bool,
}

impl Account {
    /// What the process holds from the driver, with pools at their high-water mark.
    fn watched(&self) -> u64 {
        let totals = &self.totals;
        (totals.live - totals.pool)
            .saturating_add(totals.pool_high)
            .saturating_add(totals.imported)
    }
}

fn level_of(kind: Kind) -> Option<usize> {
    if kind == Kind::Tensor {
        Some(1)
    } else {
        kind.is_device().then_some(0)
    }
}

#[derive(Default)]
pub struct Ledger {
    blocks: [Blocks; 6],
    rows: Vec<Row>,
    row_ids: Map<(Option<Ordinal>, Kind, Option<SiteId>), RowId>,
    /// The rows that have changed since a sample had them.
    dirty: Vec<RowId>,
    accounts: Vec<Account>,
    pinned: u64,
    pinned_peak: u64,
    pinned_watch: Watch,
    sampled_at: Micros,
    /// Bytes allocated and freed at the driver since the last sample: the drift is no larger.
    turnover: u64,
    /// The latest allocation's row, and whether its thread runs Python.
    latest: Option<(RowId, bool)>,
    pub steps: steps::Tracker,
}

impl Ledger {
    fn account(&self, gpu: Ordinal) -> Option<&Account> {
        self.accounts
            .iter()
            .find(|account| account.totals.gpu == Some(gpu))
    }

    fn account_index(&mut self, gpu: Option<Ordinal>) -> usize {
        self.accounts
            .iter()
            .position(|account| account.totals.gpu == gpu)
            .unwrap_or_else(|| {
                let totals = GpuTotals {
                    gpu,
                    ..GpuTotals::default()
                };
                self.accounts.push(Account {
                    totals,
                    levels: Default::default(),
                    watch: Watch::default(),
                    uses_pools: false,
                });
                self.accounts.len() - 1
            })
    }

    /// A GPU's totals. From now on, samples list it.
    #[inline]
    pub fn totals(&mut self, gpu: Ordinal) -> &mut GpuTotals {
        let index = self.account_index(Some(gpu));
        &mut self.accounts[index].totals
    }

    /// `None` if the heap has no room for another row.
    pub fn row(
        &mut self,
        gpu: Option<Ordinal>,
        kind: Kind,
        site: Option<SiteId>,
        place: Place,
    ) -> Option<RowId> {
        if let Some(&row) = self.row_ids.get(&(gpu, kind, site)) {
            return Some(row);
        }
        self.row_ids.try_reserve(1).ok()?;
        self.rows.try_reserve(1).ok()?;
        self.dirty
            .try_reserve(self.rows.len() + 1 - self.dirty.len())
            .ok()?;
        let account = if kind == Kind::Pinned {
            usize::MAX
        } else {
            self.account_index(gpu)
        };
        if kind == Kind::Pool {
            self.accounts[account].uses_pools = true;
        }
        let totals = SiteTotals {
            gpu,
            kind,
            site,
            ..SiteTotals::default()
        };
        let id = self.rows.len() as RowId;
        self.rows.push(Row {
            totals,
            account,
            dirty: false,
            written_live: 0,
            written_peak: 0,
            at_peak: 0,
            epoch: 0,
            place,
            step: 0,
            carried: Carried::default(),
        });
        self.row_ids.insert((gpu, kind, site), id);
        Some(id)
    }

    pub fn place_of(&self, row: RowId) -> Place {
        self.rows[row as usize].place
    }

    /// False if there is no room to remember the block. It is then left out altogether.
    #[inline(always)]
    pub fn allocate(&mut self, space: Space, key: u64, block: Block, from_python: bool) -> bool {
        match self.blocks[space as usize].insert(key, block) {
            Ok(None) => {}
            Ok(Some(stale)) => self.lost(stale),
            Err(blocks::Full) => return false,
        }
        if from_python || !matches!(self.latest, Some((_, true))) {
            self.latest = Some((block.row, from_python));
        }
        self.change(block, None, matches!(space, Space::Tensor));
        true
    }

    /// Takes a block out of the table. It still counts until it is released, or put back.
    #[inline(always)]
    pub fn take(&mut self, space: Space, key: u64) -> Option<Block> {
        self.blocks[space as usize].remove(key)
    }

    pub fn has(&self, space: Space, key: u64) -> bool {
        self.blocks[space as usize].get(key).is_some()
    }

    pub fn put_back(&mut self, space: Space, key: u64, block: Block) {
        match self.blocks[space as usize].insert(key, block) {
            Ok(None) => {}
            Ok(Some(stale)) => self.lost(stale),
            Err(blocks::Full) => self.lost(block),
        }
    }

    #[cold]
    fn lost(&mut self, block: Block) {
        self.release(block, Release::Lost);
    }

    #[inline(always)]
    pub fn release(&mut self, block: Block, how: Release) {
        self.change(block, Some(how), false);
    }

    /// Takes a block and releases it, if it is there.
    #[inline(always)]
    pub fn free(&mut self, space: Space, key: u64, how: Release) {
        if let Some(block) = self.take(space, key) {
            self.change(block, Some(how), matches!(space, Space::Tensor));
        }
    }

    /// Releases the blocks that go with a context or, given none, with the whole driver.
    pub fn lose(&mut self, context: Option<ContextId>) {
        let mut spaces = std::mem::take(&mut self.blocks);
        for (space, blocks) in spaces.iter_mut().enumerate() {
            let has_owners = space != Space::Tensor as usize;
            blocks.retain(|block| {
                let lost = context.is_none_or(|id| has_owners && block.origin == id.get());
                if lost {
                    self.lost(block);
                }
                !lost
            });
        }
        self.blocks = spaces;
    }

    /// Adds a block to every figure that it is part of, or takes it out. A caller that knows it
    /// for a tensor gets no code for the other kinds.
    #[inline(always)]
    fn change(&mut self, block: Block, release: Option<Release>, known_tensor: bool) {
        let added = u64::from(release.is_none());
        let apply = |figure: &mut u64, by: u64| {
            *figure = if release.is_none() {
                figure.wrapping_add(by)
            } else {
                figure.wrapping_sub(by)
            };
        };
        let row = &mut self.rows[block.row as usize];
        let kind = if known_tensor {
            Kind::Tensor
        } else {
            row.totals.kind
        };
        let bytes = block.bytes;
        if !std::mem::replace(&mut row.dirty, true) {
            self.dirty.push(block.row);
        }

        if kind != Kind::Tensor {
            self.turnover = self.turnover.saturating_add(bytes);
        }
        if kind == Kind::Pinned {
            apply(&mut self.pinned, bytes);
            self.pinned_peak = self.pinned_peak.max(self.pinned);
        } else {
            let Account { totals, levels, .. } = &mut self.accounts[row.account];
            if let Some(level) = level_of(kind).map(|level| &mut levels[level]) {
                if row.epoch != level.epoch {
                    (row.at_peak, row.epoch) = (row.totals.live, level.epoch);
                }
                apply(&mut level.live, bytes);
                if level.live > level.peak {
                    (level.peak, level.peak_after) = (level.live, self.sampled_at);
                    level.epoch += 1;
                }
            }
            match kind {
                Kind::Tensor => totals.tensors.get_or_insert_default().allocations += added,
                Kind::Imported => {
                    apply(&mut totals.imported, bytes);
                    totals.imports += added;
                }
                _ => {
                    (totals.live, totals.peak) = (levels[0].live, levels[0].peak);
                    totals.high = totals.high.max(totals.live);
                    totals.allocations += added;
                    totals.frees += u64::from(release.is_some_and(|how| how != Release::Lost));
                    if kind == Kind::Managed {
                        apply(&mut totals.managed, bytes);
                    } else if kind == Kind::Pool {
                        apply(&mut totals.pool, bytes);
                        totals.pool_high = totals.pool_high.max(totals.pool);
                    }
                }
            }
        }

        let totals = &mut row.totals;
        apply(&mut totals.live, bytes);
        apply(&mut totals.blocks, 1);
        totals.allocations += added;
        totals.peak = totals.peak.max(totals.live);
        totals.low = totals.low.min(totals.live);
        totals.backward_frees += u64::from(release == Some(Release::FreedByAutograd));
    }

    fn watches(&mut self) -> impl Iterator<Item = (u64, &mut Watch)> {
        let on_gpus = self
            .accounts
            .iter_mut()
            .map(|it| (it.watched(), &mut it.watch));
        on_gpus.chain([(self.pinned, &mut self.pinned_watch)])
    }

    /// Whether what the process holds from the driver has moved by more than `most` since the last
    /// sample.
    #[inline(always)]
    pub fn drift(&mut self, most: u64) -> Drift {
        if self.turnover <= most {
            return Drift::Slight;
        }
        let (mut moved, mut worst) = (0u64, Drift::Slight);
        for (level, watch) in self.watches() {
            moved = moved.saturating_add(watch.distance(level));
            worst = worst.max(watch.judge(level, most));
        }
        self.turnover = moved;
        match worst {
            Drift::Slight if moved > most => Drift::Repeated,
            _ => worst,
        }
    }

    pub fn forget_drift(&mut self) {
        self.watches()
            .for_each(|(level, watch)| watch.sampled_at(level));
    }

    pub fn narrow_ranges(&mut self) {
        self.watches().for_each(|(_, watch)| watch.narrow());
    }

    /// After a trim, the pools' old high-water mark says nothing of what they hold.
    pub fn pools_trimmed(&mut self, gpu: Ordinal) {
        let totals = self.totals(gpu);
        totals.pool_high = totals.pool;
        self.turnover = u64::MAX;
    }

    /// What NVML should count for this process on a GPU apart from its context, and a number that
    /// changes whenever that may have. Only the driver knows what pools hold.
    pub fn held(&self, gpu: Ordinal, pool_reserved: Option<u64>) -> (Option<u64>, u64) {
        let Some(account) = self.account(gpu) else {
            return (Some(0), 0);
        };
        let totals = &account.totals;
        let pools = pool_reserved.or((!account.uses_pools).then_some(0));
        let others = totals.live - totals.managed - totals.pool;
        (
            pools.map(|pools| others.saturating_add(pools)),
            totals.allocations + totals.frees,
        )
    }

    pub fn uses_pools(&self, gpu: Ordinal) -> bool {
        self.account(gpu).is_some_and(|account| account.uses_pools)
    }

    pub fn dirty_rows(&self) -> u64 {
        self.dirty.len() as u64
    }
}
