//! One process on one GPU, as far as its trace has been read.

use std::collections::BTreeSet;

use gpuwatch_trace::{Context, GpuTotals, Nvml, Peak, Refusal, Steps};

use super::spans::Spans;
use super::tables::Rows;
use super::{Progress, RowKey, Timeline};
use crate::Basis;
use crate::words::GIB;

/// No context is known to cost more than this.
pub(crate) const LARGEST_CONTEXT: u64 = 2 * GIB;

#[derive(Clone, Debug, Default)]
pub(crate) struct Usage {
    pub totals: GpuTotals,
    pub rows: Rows,
    pub timeline: Timeline,
    pub spans: Spans,
    pub contexts_opened: u64,
    pub contexts_open: u64,
    /// The first context that opened.
    pub opening: Option<Box<Context>>,
    /// When the last one closed, if none is open.
    pub closed_at: Option<u64>,
    /// The latest context that did not open, and how far the process had come.
    pub failed_opening: Option<Box<(Context, Progress)>>,
    pub context_cost: Option<(u64, Basis)>,
    /// The number that `nvidia-smi` shows.
    pub index: Option<u32>,
    /// When, and on which thread, the GPU was last made current from a new site.
    pub selected: Option<(u64, u32)>,
    /// How many samples showed new work here.
    pub active_samples: u64,
    /// Frees that further allocations followed: the mark of a loop, not of set-up or tear-down.
    pub loop_frees: u64,
    /// How far the process had come when it last worked here.
    pub last_work: Progress,
    /// Whether it exported memory from its context here, or imported memory into it.
    pub exports: bool,
    pub imports_in_context: bool,
    /// The driver's rows in which tensors have been seen to lie.
    pub hold_tensors: BTreeSet<RowKey>,
    /// What the driver keeps of the GPU for itself, and the GPU's size with that.
    pub reserved: Option<(u64, u64)>,
    pub driver_peak: Option<Peak>,
    pub tensor_peak: Option<Peak>,
    /// The latest few.
    pub refusals: Vec<Refused>,
    pub refusal_count: u64,
    /// The most that it had needed when the history stopped.
    pub peak_at_gap: Option<u64>,
    /// What it held when it was last seen idle.
    pub resting: Option<Resting>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Resting {
    pub held: u64,
    /// The part of that which PyTorch's allocator had unused.
    pub cache: u64,
}

/// A refusal, and the process's state on that GPU at the time.
#[derive(Clone, Debug, Default)]
pub(crate) struct Refused {
    /// For a tensor, `bytes` is the figure in PyTorch's message: see `tensor_bytes`.
    pub record: Box<Refusal>,
    /// The tensor's own size, which the allocator rounded up to make the request. After a refused
    /// `cuMemCreate`, the size of the tensor that came next.
    pub tensor_bytes: Option<u64>,
    pub when: Progress,
    pub totals: GpuTotals,
    /// The rows that held memory.
    pub rows: Vec<(RowKey, u64)>,
    /// What a library's exception then said of it.
    pub pool: Option<Box<gpuwatch_trace::PoolRefusal>>,
    /// For a tensor or a library's pool: whether the driver had refused it just before.
    pub driver_refused: bool,
    pub steps: Option<Steps>,
}

impl Usage {
    /// Whether the process had a context or memory here.
    pub fn used(&self) -> bool {
        self.is_present() || self.totals.imports > 0
    }

    /// The same, but for memory that it only maps from a context on another GPU.
    pub fn is_present(&self) -> bool {
        self.contexts_opened > 0 || self.activity() > 0
    }

    /// Allocations, of tensors if they were seen.
    pub fn allocations(&self) -> u64 {
        let tensors = self
            .totals
            .tensors
            .as_ref()
            .map_or(0, |tensors| tensors.allocations);
        tensors.max(self.totals.allocations)
    }

    pub fn activity(&self) -> u64 {
        self.allocations() + self.totals.launches
    }

    /// The peak of tensors if they were seen, or else the driver's.
    pub fn working_peak(&self) -> u64 {
        self.totals
            .tensors
            .as_ref()
            .map_or(self.totals.peak, |tensors| tensors.peak)
    }

    /// When its first context opened.
    pub fn opened_at(&self) -> Option<u64> {
        self.opening.as_ref().map(|opening| opening.t)
    }

    pub fn context_bytes(&self) -> Option<u64> {
        self.context_cost.map(|(bytes, _)| bytes)
    }

    /// Learns the GPU's number and the context's cost.
    pub(super) fn read_nvml(&mut self, nvml: &Nvml, pid: u32) {
        self.index = nvml.index.or(self.index);
        self.reserved = nvml.reserved_bytes.zip(nvml.total_bytes).or(self.reserved);
        let (Some(held), Some(processes)) = (nvml.held_bytes, &nvml.processes) else {
            return;
        };
        if self.contexts_open == 0 {
            return;
        }
        let beyond = |bytes: Option<u64>| bytes?.checked_sub(held);
        if let Some(own) = processes.iter().find(|process| process.pid == pid) {
            // With a renderer in the process, the difference is not the context alone.
            if let Some(cost) = beyond(own.bytes).filter(|_| !own.graphics) {
                self.context_cost = Some((cost, Basis::Estimated));
            }
            return;
        }
        // The pids are foreign. Any entry of the right size may be ours, so they must agree.
        let costs = processes.iter().filter(|process| process.compute);
        let costs = costs.filter_map(|process| beyond(process.bytes));
        let costs: Vec<u64> = costs
            .filter(|cost| (1..=LARGEST_CONTEXT).contains(cost))
            .collect();
        if let (Some(&least), Some(&most)) = (costs.iter().min(), costs.iter().max())
            && most - least <= least / 4
        {
            self.context_cost = Some((least.midpoint(most), Basis::Inferred));
        }
    }
}
