//! What the making or freeing of a tensor does to the ledger.

use gpuwatch_trace::Ordinal;

use super::{Block, Callee, Ledger, Release, Row, RowId, Space, Tensor};
use crate::sys::prefetch;

/// What PyTorch says of a tensor, and on which thread.
#[derive(Clone, Copy, PartialEq)]
pub struct TensorReport {
    pub address: u64,
    /// Negative if it was freed.
    pub bytes: i64,
    /// The allocator's totals afterwards.
    pub allocated: u64,
    pub reserved: u64,
    pub gpu: Ordinal,
    pub tid: u32,
}

/// What the thread's stack adds to a report.
#[derive(Clone, Copy)]
pub enum Origin {
    Made {
        row: RowId,
        from_python: bool,
        /// From its address hash, and never 0.
        stack: u32,
        /// It is asked for only where the caller may differ from the last tensor's.
        model: u32,
    },
    Freed(Release),
}

impl Origin {
    #[inline(always)]
    pub fn row(self) -> Option<RowId> {
        match self {
            Self::Made { row, .. } => Some(row),
            Self::Freed(_) => None,
        }
    }

    /// 0 if it was not asked for.
    #[inline(always)]
    pub fn model(self) -> u32 {
        match self {
            Self::Made { model, .. } => model,
            Self::Freed(_) => 0,
        }
    }
}

#[derive(Clone, Copy)]
pub struct TensorEvent {
    pub report: TensorReport,
    pub origin: Origin,
}

impl Ledger {
    /// The bytes in a GPU's tensors.
    pub fn tensor_level(&self, gpu: Ordinal) -> u64 {
        self.account(gpu)
            .map_or(0, |account| account.levels[1].live)
    }

    /// Starts loading what an event will need. The cache misses of a whole batch then overlap.
    #[inline(always)]
    pub fn expect_tensor(&self, event: &TensorEvent) {
        self.blocks[Space::Tensor as usize].expect(event.report.address);
        if let Some(row) = event.origin.row() {
            let row = self.rows.as_ptr().wrapping_add(row as usize);
            for offset in (0..size_of::<Row>()).step_by(64) {
                prefetch(row.wrapping_byte_add(offset));
            }
        }
    }

    #[inline(always)]
    pub fn enter_totals(&mut self, report: &TensorReport) {
        let totals = self.totals(report.gpu).tensors.get_or_insert_default();
        (totals.allocated, totals.reserved) = (report.allocated, report.reserved);
        totals.peak = totals.peak.max(report.allocated);
        totals.high = totals.high.max(report.allocated);
        totals.low = totals.low.min(report.allocated);
    }

    /// False if there is no room to remember the tensor.
    #[inline(always)]
    pub fn enter_tensor(&mut self, TensorEvent { report, origin }: &TensorEvent) -> bool {
        self.enter_totals(report);
        match *origin {
            Origin::Made {
                row,
                from_python,
                model,
                ..
            } => {
                let tid = report.tid;
                let block = self.new_tensor(report.bytes as u64, row, Callee { model, tid });
                self.allocate(Space::Tensor, report.address, block, from_python)
            }
            Origin::Freed(how) => {
                self.free(Space::Tensor, report.address, how);
                true
            }
        }
    }

    /// The block for a tensor that is about to be allocated, which is given its step.
    #[inline(always)]
    fn new_tensor(&mut self, bytes: u64, id: RowId, callee: Callee) -> Block {
        let row = &mut self.rows[id as usize];
        let tensor = Tensor {
            place: row.place,
            site: row.totals.site,
            gpu: row.totals.gpu.unwrap_or(0),
            bytes,
            level: self.accounts[row.account].levels[1].live,
        };
        self.steps.allocate(&tensor, callee);
        let is_new = std::mem::replace(&mut row.step, self.steps.number) != self.steps.number;
        row.totals.steps += u64::from(is_new);
        if is_new || row.totals.steps <= 1 {
            row.totals.kept = row.totals.live;
        }
        let origin = self.steps.number as u32;
        if is_new {
            row.carried.note(row.totals.live, origin);
        }
        Block {
            bytes,
            row: id,
            origin,
        }
    }

    /// The figures that go on rising while the same steps are repeated.
    pub(super) fn counters(&mut self) -> impl Iterator<Item = &mut u64> {
        let of_rows = self.rows.iter_mut().flat_map(|Row { totals, step, .. }| {
            [
                &mut totals.allocations,
                &mut totals.backward_frees,
                &mut totals.steps,
                step,
            ]
        });
        let of_gpus = self.accounts.iter_mut();
        let of_gpus = of_gpus.filter_map(|it| Some(&mut it.totals.tensors.as_mut()?.allocations));
        of_rows.chain(of_gpus).chain(self.steps.counters())
    }
}
