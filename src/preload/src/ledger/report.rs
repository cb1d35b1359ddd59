//! The ledger as trace records. Making one changes nothing: the ledger is told afterwards if
//! the record was written, so a line that is dropped never takes a change with it.

use std::cmp::Reverse;

use gpuwatch_trace::{self as trace, Kind, Micros, Peak, Sample, SiteBytes};

use super::{Block, Ledger, Row, level_of};

const ROWS_IN_PARTIAL_SAMPLE: usize = 32;
const ROWS_IN_PEAK: usize = 512;
const LARGE_MOVE: u64 = 64 << 20;

/// Which of the changed rows a sample has.
#[derive(Clone, Copy, PartialEq)]
pub enum Detail {
    Complete,
    Partial,
}

impl Row {
    /// How much a partial sample needs this row. Tensors and pool blocks swing all the time, so
    /// theirs matter only at a new peak, which is how growth shows, or after a large move.
    fn urgency(&self) -> u64 {
        let moved = self.totals.live.abs_diff(self.written_live);
        let swings = matches!(self.totals.kind, Kind::Tensor | Kind::Pool);
        if swings && self.totals.peak == self.written_peak && moved < LARGE_MOVE {
            0
        } else {
            moved
        }
    }
}

impl Ledger {
    /// The line for a block that has just been allocated or released.
    pub fn line(&self, t: Micros, block: Block) -> trace::Block {
        let row = &self.rows[block.row as usize];
        let trace::SiteTotals {
            gpu,
            kind,
            site,
            live: site_live,
            ..
        } = row.totals;
        let totals = self
            .accounts
            .get(row.account)
            .map(|account| &account.totals);
        let (live, allocations, frees) = match totals {
            None => (self.pinned, 0, 0),
            Some(totals) if kind == Kind::Imported => (totals.imported, 0, 0),
            Some(totals) => (totals.live, totals.allocations, totals.frees),
        };
        trace::Block {
            t,
            gpu,
            kind,
            bytes: block.bytes,
            site,
            live,
            site_live,
            allocations,
            frees,
            launches: 0,
        }
    }

    pub fn line_written(&mut self, block: Block) {
        let row = &mut self.rows[block.row as usize];
        row.written_live = row.totals.live;
    }

    /// `launches` gives a GPU's count of launches, which is kept outside the ledger's lock.
    pub fn sample(
        &self,
        t: Micros,
        detail: Detail,
        launches: impl Fn(trace::Ordinal) -> u64,
    ) -> Sample {
        let (mut rows, mut sites): (Vec<&Row>, _) = (Vec::new(), Vec::new());
        let room = rows.try_reserve_exact(self.dirty.len()).is_ok()
            && (detail == Detail::Partial || sites.try_reserve_exact(self.dirty.len()).is_ok());
        if room {
            let dirty = self.dirty.iter().map(|&row| &self.rows[row as usize]);
            rows.extend(dirty.filter(|row| detail == Detail::Complete || row.urgency() > 0));
        }
        if detail == Detail::Partial && rows.len() > ROWS_IN_PARTIAL_SAMPLE {
            rows.select_nth_unstable_by_key(ROWS_IN_PARTIAL_SAMPLE, |row| Reverse(row.urgency()));
            rows.truncate(ROWS_IN_PARTIAL_SAMPLE);
        }
        sites.extend(rows.iter().map(|row| row.totals.clone()));
        let totals = |account: &super::Account| trace::GpuTotals {
            launches: account.totals.gpu.map_or(0, &launches),
            ..account.totals.clone()
        };
        Sample {
            t,
            gpus: self.accounts.iter().map(totals).collect(),
            pinned: self.pinned,
            pinned_peak: self.pinned_peak,
            complete: sites.len() == self.dirty.len(),
            sites,
            steps: (self.steps.number + self.steps.counts.errors > 0)
                .then(|| self.steps.counts.clone()),
            last_site: self
                .latest
                .and_then(|(row, _)| self.rows[row as usize].totals.site),
        }
    }

    /// Starts a new interval. The ledger must not have changed since `sample` was made.
    pub fn sample_written(&mut self, sample: &Sample) {
        for written in &sample.sites {
            let row =
                &mut self.rows[self.row_ids[&(written.gpu, written.kind, written.site)] as usize];
            (row.dirty, row.totals.low) = (false, written.live);
            (row.written_live, row.written_peak) = (written.live, written.peak);
        }
        self.dirty.retain(|&row| self.rows[row as usize].dirty);
        for account in &mut self.accounts {
            account.totals.high = account.totals.live;
            if let Some(tensors) = &mut account.totals.tensors {
                (tensors.high, tensors.low) = (tensors.allocated, tensors.allocated);
            }
        }
        self.sampled_at = sample.t;
        self.forget_drift();
    }

    /// Offers `write` each peak that has risen by more than `percent` since it was last written.
    pub fn write_peaks(&mut self, t: Micros, percent: u64, mut write: impl FnMut(Peak) -> bool) {
        for (index, account) in self.accounts.iter_mut().enumerate() {
            for (which, level) in account.levels.iter_mut().enumerate() {
                if level.peak - level.written_peak <= level.written_peak / 100 * percent {
                    continue;
                }
                let share = |row: &Row| SiteBytes {
                    kind: row.totals.kind,
                    site: row.totals.site,
                    bytes: if row.epoch == level.epoch {
                        row.at_peak
                    } else {
                        row.totals.live
                    },
                };
                let rows = self
                    .rows
                    .iter()
                    .filter(|row| row.account == index && level_of(row.totals.kind) == Some(which));
                let mut sites: Vec<SiteBytes> =
                    rows.map(share).filter(|share| share.bytes > 0).collect();
                sites.sort_unstable_by_key(|share| (Reverse(share.bytes), share.site));
                sites.truncate(ROWS_IN_PEAK);
                let gpu = account.totals.gpu;
                if write(Peak {
                    t,
                    at: level.peak_after,
                    gpu,
                    tensors: which == 1,
                    bytes: level.peak,
                    sites,
                }) {
                    level.written_peak = level.peak;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::super::{Release, Space};
    use super::*;
    use crate::hash::mix;

    /// Replays random events beside a plain model that copies every row at each new peak. Half of
    /// the samples are dropped, as at a size limit.
    #[test]
    fn peaks_and_samples_agree_with_a_plain_model() {
        for seed in 0..50 {
            let mut ledger = Ledger::default();
            let mut live: Vec<(u64, u32, u64)> = Vec::new();
            let (mut at_peak, mut peak, mut read) = (BTreeMap::new(), 0, BTreeMap::new());
            let by_site = |live: &[(u64, u32, u64)]| {
                let mut sums = BTreeMap::new();
                live.iter()
                    .for_each(|&(_, site, bytes)| *sums.entry(Some(site)).or_insert(0) += bytes);
                sums
            };
            for step in 1..=400 {
                let random = |what: u64, below: u64| mix(mix(seed, step), what) % below;
                if live.is_empty() || random(0, 2) == 0 {
                    let (site, bytes) = (random(1, 40) as u32, 1 + random(2, 1000));
                    let row = ledger
                        .row(Some(0), Kind::Plain, Some(site), Default::default())
                        .unwrap();
                    assert!(ledger.allocate(
                        Space::Device,
                        step,
                        Block::new(bytes, row, None),
                        false
                    ));
                    live.push((step, site, bytes));
                } else {
                    let (key, ..) = live.swap_remove(random(3, live.len() as u64) as usize);
                    let block = ledger.take(Space::Device, key).unwrap();
                    ledger.release(block, Release::Freed);
                }
                let total: u64 = live.iter().map(|block| block.2).sum();
                if total > peak {
                    (peak, at_peak) = (total, by_site(&live));
                }
                if step % 50 == 0 {
                    let sample = ledger.sample(
                        step,
                        if step == 400 {
                            Detail::Complete
                        } else {
                            Detail::Partial
                        },
                        |_| 0,
                    );
                    assert_eq!((sample.gpus[0].live, sample.gpus[0].peak), (total, peak));
                    if step % 100 == 0 {
                        read.extend(sample.sites.iter().map(|row| (row.site, row.live)));
                        ledger.sample_written(&sample);
                    }
                }
            }
            read.retain(|_, live| *live > 0);
            assert_eq!(read, by_site(&live), "seed {seed}");
            let mut shares = BTreeMap::new();
            ledger.write_peaks(0, 0, |line| {
                shares.extend(line.sites.iter().map(|share| (share.site, share.bytes)));
                true
            });
            assert_eq!(shares, at_peak, "seed {seed}");
        }
    }
}
