//! Which of the driver's blocks hold the tensors.
//!
//! PyTorch's totals cannot say: it counts memory from other libraries' pools as its own, goes on
//! counting what they unmap, and keeps the free blocks of graphs' pools with the rest of its cache.

use std::collections::BTreeMap;

use gpuwatch_trace::{Backing, Ordinal, SiteBytes};

use super::{Block, Ledger, RowId, Space};

/// It is worked out at every refusal, and going through this many blocks takes a few milliseconds.
const MOST_BLOCKS: usize = 1 << 18;

/// Virtual memory at an address, with its key in the ledger.
#[derive(Clone, Copy)]
pub struct Mapping {
    pub address: u64,
    pub bytes: u64,
    pub key: u64,
}

impl Ledger {
    pub fn has_seen_tensors(&self) -> bool {
        let mut accounts = self.accounts.iter();
        accounts.any(|account| account.totals.tensors.is_some())
    }

    /// `None` if the GPU has no tensors, or the tables are too large.
    pub fn backing(&self, gpu: Ordinal, mappings: &[Mapping]) -> Option<Backing> {
        let table = |space: Space| &self.blocks[space as usize];
        let (device, tensors) = (table(Space::Device), table(Space::Tensor));
        self.account(gpu)?.totals.tensors.as_ref()?;
        let mut ranges = Vec::new();
        if device.extent() + tensors.extent() + mappings.len() > MOST_BLOCKS
            || ranges
                .try_reserve_exact(device.iter().count() + mappings.len())
                .is_err()
        {
            return None;
        }
        let here =
            |(_, block): &(u64, Block)| self.rows[block.row as usize].totals.gpu == Some(gpu);
        let mapped =
            |mapping: &Mapping| Some((mapping.address, table(Space::Virtual).get(mapping.key)?));
        ranges.extend(
            device
                .iter()
                .chain(mappings.iter().filter_map(mapped))
                .filter(here),
        );
        ranges.sort_unstable_by_key(|range| range.0);

        let (mut within, mut outside) = (BTreeMap::new(), BTreeMap::new());
        for (address, tensor) in tensors.iter().filter(here) {
            let below = ranges[..ranges.partition_point(|range| range.0 <= address)].last();
            let sum: &mut u64 = match below.filter(|(start, block)| address - start < block.bytes) {
                Some((_, block)) => within.entry(block.row).or_default(),
                None => outside.entry(tensor.row).or_default(),
            };
            *sum = sum.saturating_add(tensor.bytes);
        }
        let shares = |sums: BTreeMap<RowId, u64>| {
            let share = |(row, bytes)| {
                let totals = &self.rows[row as usize].totals;
                SiteBytes {
                    kind: totals.kind,
                    site: totals.site,
                    bytes,
                }
            };
            sums.into_iter().map(share).collect()
        };
        Some(Backing {
            within: shares(within),
            outside: shares(outside),
        })
    }
}
