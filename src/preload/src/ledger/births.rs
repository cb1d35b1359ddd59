//! The steps in which live tensors were made. A census tells growth from these.

use gpuwatch_trace::{Born, Ordinal, SiteId};

use super::{Ledger, Space};

/// What a site has carried from one step into another.
#[derive(Clone, Copy, Default)]
pub(super) struct Carried {
    most: u64,
    /// How often that has risen, and the step in which it last did.
    gains: u32,
    gained_in: u32,
}

impl Carried {
    /// The site holds `live` bytes as it first allocates in a step.
    #[inline(always)]
    pub fn note(&mut self, live: u64, step: u32) {
        if live > self.most {
            (self.most, self.gains, self.gained_in) = (live, self.gains.saturating_add(1), step);
        }
    }
}

/// When a tensor was made, and how its site has gone. Ages are in steps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Birth {
    age: u32,
    gains: u32,
    since_gain: u32,
}

impl Birth {
    /// For the tensors that one holder has from one site. `None` if their site has carried nothing
    /// from one step to another.
    pub fn of_all(births: impl IntoIterator<Item = Self>) -> Option<Born> {
        let mut births = Vec::from_iter(births);
        births.sort_unstable_by_key(|birth| birth.age);
        births.dedup_by_key(|birth| birth.age);
        let (newest, oldest) = (births.first()?, births.last()?);
        (newest.gains > 0).then_some(Born {
            steps: births.len() as u32,
            newest: newest.age,
            oldest: oldest.age,
            gains: newest.gains,
            since_gain: newest.since_gain,
        })
    }
}

pub struct LiveTensor {
    pub address: u64,
    pub bytes: u64,
    pub gpu: Ordinal,
    pub site: Option<SiteId>,
    pub birth: Birth,
}

impl Ledger {
    /// The live tensors. `None` if there is no memory for the list.
    pub fn tensors(&self) -> Option<Vec<LiveTensor>> {
        let (table, mut all) = (&self.blocks[Space::Tensor as usize], Vec::new());
        if all.try_reserve_exact(table.iter().count()).is_err() {
            return None;
        }
        let now = self.steps.number as u32;
        all.extend(table.iter().map(|(address, block)| {
            let row = &self.rows[block.row as usize];
            LiveTensor {
                address,
                bytes: block.bytes,
                gpu: row.totals.gpu.unwrap_or(0),
                site: row.totals.site,
                birth: Birth {
                    age: now.wrapping_sub(block.origin),
                    gains: row.carried.gains,
                    since_gain: now.wrapping_sub(row.carried.gained_in),
                },
            }
        }));
        Some(all)
    }
}
