//! What PyTorch's caching allocator really holds at a refusal, and which requests it can serve.
//!
//! Its own totals include memory that a pluggable pool has unmapped, as vLLM's sleep mode does,
//! and they lump the free blocks of private pools with the cache that any tensor can use.

use gpuwatch_trace::{Kind, SiteBytes};

use crate::fold::{Refused, RowKey, Usage};
use crate::frameworks::libraries::PYTORCH;
use crate::memory::holders::is_segment;
use crate::memory::refusals::is_chunk;
use crate::{Stack, Trace};

#[derive(Clone, Copy, Default)]
pub(crate) struct Allocator {
    pub tensors: u64,
    /// Tensors that PyTorch still counts, though their memory has gone back to the driver.
    pub unmapped: u64,
    /// Unused memory: that which any tensor can have, that of CUDA graphs' private pools, and that
    /// of pluggable pools.
    pub cache: u64,
    pub graph_cache: u64,
    pub pluggable_cache: u64,
    /// The chunks that an expandable segment had taken for the refused request so far.
    pub pending: u64,
}

fn sum(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}

impl Allocator {
    /// `None` if PyTorch's allocator had not reported.
    pub fn at(trace: &Trace, usage: &Usage, refused: &Refused) -> Option<Self> {
        let (record, totals) = (&refused.record, &refused.totals);
        let tensors = totals.tensors.as_ref();
        let raised = record.kind == Kind::Tensor;
        let allocated = record
            .allocated
            .or(tensors.map(|tensors| tensors.allocated))
            .filter(|_| raised || tensors.is_some())?;
        let told = record
            .reserved
            .or(tensors.map(|tensors| tensors.reserved))
            .unwrap_or(allocated);

        let resident =
            |&&((kind, _), _): &&(RowKey, u64)| kind.is_device() && kind != Kind::Managed;
        let libraries = refused
            .rows
            .iter()
            .filter(resident)
            .filter(|row| !is_segment(trace, usage, row.0));
        let segments = totals
            .live
            .saturating_sub(totals.managed)
            .saturating_sub(sum(libraries.map(|row| row.1)));
        // The allocator does not report when it empties its cache, so only at its own error is its
        // figure sure to be fresh.
        let claimed = if raised { told } else { told.min(segments) }.max(allocated);
        let has_freed = totals.frees > 0 || totals.managed > 0;
        let missing = if has_freed {
            claimed.saturating_sub(segments)
        } else {
            0
        };
        let bytes = |shares: &[SiteBytes]| sum(shares.iter().map(|share| share.bytes));
        let outside = record
            .backing
            .as_ref()
            .map_or(0, |backing| bytes(&backing.outside));
        let reserved = claimed - missing;
        let unmapped = allocated
            .saturating_sub(reserved)
            .max(outside.min(told.saturating_sub(reserved)))
            .min(allocated);
        let unused = reserved - (allocated - unmapped);

        let unused_in = |is_pool: &dyn Fn(&Stack) -> bool| {
            let Some(backing) = &record.backing else {
                return 0;
            };
            let of_pool = |key: RowKey| {
                is_segment(trace, usage, key)
                    && trace.stack(key.1).is_some_and(|stack| is_pool(stack))
            };
            let held = refused
                .rows
                .iter()
                .filter(resident)
                .filter(|row| of_pool(row.0));
            let used = backing
                .within
                .iter()
                .filter(|share| of_pool((share.kind, share.site)));
            sum(held.map(|row| row.1)).saturating_sub(sum(used.map(|share| share.bytes)))
        };
        let is_pluggable = |stack: &Stack| {
            stack.library().is_some_and(|library| library != PYTORCH)
                && stack.traits.caching_allocator
        };
        let graph_cache = unused_in(&|stack| stack.traits.graph_pool).min(unused);
        let pluggable_cache = unused_in(&|stack| !stack.traits.graph_pool && is_pluggable(stack))
            .min(unused - graph_cache);
        Some(Self {
            tensors: allocated - unmapped,
            unmapped,
            cache: unused - graph_cache - pluggable_cache,
            graph_cache,
            pluggable_cache,
            pending: if is_chunk(trace, usage, refused) {
                segments.saturating_sub(reserved)
            } else {
                0
            },
        })
    }

    pub fn total(&self) -> u64 {
        self.tensors + self.cache + self.graph_cache + self.pluggable_cache + self.pending
    }
}
