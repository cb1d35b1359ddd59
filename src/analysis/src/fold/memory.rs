//! The records that move memory.

use gpuwatch_trace::{
    Block, Failure, GpuTotals, Granted, Idle, Kind, Ordinal, Peak, Refusal, Sample, StepSize,
};

use super::{Progress, Refused, Resting, RowKey, Trace};
use crate::frameworks::pytorch::segment_for;
use crate::words::SECOND;
use crate::{MarkKind, Point};

const MOST_REFUSALS: usize = 4;
const MOST_FITTED: usize = 32;

fn allocations(totals: &GpuTotals) -> u64 {
    let tensors = totals
        .tensors
        .as_ref()
        .map_or(0, |tensors| tensors.allocations);
    totals.allocations + totals.imports + tensors
}

impl Trace {
    fn advance(&mut self, allocations: u64, launches: u64) {
        if allocations + launches > 0 {
            self.progress.allocations = self.progress.allocations.saturating_add(allocations);
            self.progress.launches = self.progress.launches.saturating_add(launches);
            self.last_work_t = self.progress.t;
            self.idle = None;
        }
    }

    /// A row is about to hold `live` bytes.
    fn follow_library(&mut self, gpu: Option<Ordinal>, key: RowKey, live: u64) {
        if key.0.is_device() && self.stack(key.1).is_some_and(|stack| stack.is_librarys()) {
            let usage = self.usage(gpu);
            let before = usage.rows.entry(key).live;
            usage.spans.library_moved(before, live);
        }
    }

    pub(super) fn block(&mut self, block: &Block, allocated: bool) {
        let limit = self.shared.timeline_points;
        let at_us = self.progress.t;
        if block.kind == Kind::Pinned {
            self.pinned_peak = self.pinned_peak.max(block.live);
        }
        let usage = self.usage(block.gpu);
        let before = allocations(&usage.totals);
        let totals = &mut usage.totals;
        if block.kind.is_device() {
            totals.live = block.live;
            totals.peak = totals.peak.max(block.live);
            totals.allocations = totals.allocations.max(block.allocations);
            totals.frees = totals.frees.max(block.frees);
            let tensors = totals
                .tensors
                .as_ref()
                .map_or(0, |t| t.allocated.min(block.live));
            usage.timeline.push(
                Point {
                    at_us,
                    live: block.live,
                    high: 0,
                    tensors,
                },
                limit,
            );
        } else if block.kind == Kind::Imported {
            totals.imported = block.live;
            totals.imports += u64::from(allocated);
        }
        let gained = allocations(&usage.totals) - before;
        self.advance(gained, 0);
        self.follow_library(block.gpu, (block.kind, block.site), block.site_live);
        let when = self.progress;
        let usage = self.usage(block.gpu);
        let row = usage.rows.entry((block.kind, block.site));
        let low = block
            .site_live
            .saturating_sub(if allocated { block.bytes } else { 0 });
        let count = row.allocations + u64::from(allocated);
        if allocated {
            row.count_burst(block.launches.max(when.launches));
        }
        row.update(when, block.site_live, low, block.site_live, count);
        row.count_blocks(
            row.blocks()
                .saturating_add_signed(if allocated { 1 } else { -1 }),
        );
        if allocated {
            usage.last_work = when;
            usage.loop_frees = usage.loop_frees.max(block.frees);
            let python = |site| {
                self.stack(site)
                    .is_some_and(|stack| !stack.python.is_empty())
            };
            if python(block.site) || !python(self.last_site) {
                self.last_site = block.site.or(self.last_site);
            }
        }
    }

    pub(super) fn sample(&mut self, sample: Sample) {
        let (limit, at_us) = (self.shared.timeline_points, self.progress.t);
        let (mut new_allocations, mut new_launches) = (0u64, 0u64);
        for totals in &sample.gpus {
            let old = &self.usage(totals.gpu).totals;
            new_allocations += allocations(totals).saturating_sub(allocations(old));
            new_launches += totals.launches.saturating_sub(old.launches);
        }
        self.advance(new_allocations, new_launches);
        let when = self.progress;
        for totals in sample.sites {
            self.follow_library(totals.gpu, (totals.kind, totals.site), totals.live);
            let rows = &mut self.usage(totals.gpu).rows;
            let row = rows.entry((totals.kind, totals.site));
            // A sample's `low` reaches back past the lines since the last one. If it is only the
            // level of that time, the row has not fallen from what those lines showed.
            let stale = totals.kind != Kind::Tensor && totals.low >= row.sampled;
            let low = match stale {
                true => totals.low.max(row.live.min(totals.live)),
                false => totals.low,
            };
            if totals.allocations > row.allocations {
                row.count_burst(when.launches);
            }
            (row.steps, row.kept) = (totals.steps, totals.kept);
            row.update(when, totals.live, low, totals.peak, totals.allocations);
            row.sampled = totals.live;
            row.count_blocks(totals.blocks);
            row.backward_frees = totals.backward_frees;
        }
        for totals in sample.gpus {
            let usage = self.usage(totals.gpu);
            let old = &usage.totals;
            if totals.allocations > old.allocations {
                usage.loop_frees = usage.loop_frees.max(old.frees);
            }
            if allocations(&totals) > allocations(old) || totals.launches > old.launches {
                usage.active_samples += 1;
                usage.last_work = when;
            }
            let tensors = totals
                .tensors
                .as_ref()
                .map_or(0, |t| t.high.max(t.allocated));
            // A high that the lines since the last sample have shown is not shown again, later.
            let lines_complete = (totals.allocations, totals.frees) == (old.allocations, old.frees);
            let high = if lines_complete { 0 } else { totals.high };
            usage.timeline.push(
                Point {
                    at_us,
                    live: totals.live,
                    high,
                    tensors,
                },
                limit,
            );
            usage.spans.sample(at_us, &totals, limit);
            usage.totals = GpuTotals {
                peak: totals.peak.max(old.peak),
                ..totals
            };
        }
        self.pinned_peak = self.pinned_peak.max(sample.pinned_peak).max(sample.pinned);
        self.last_site = sample.last_site.or(self.last_site);
        self.steps = sample.steps.or(self.steps.take());
    }

    pub(super) fn fitted(&mut self, size: StepSize) {
        self.fitted
            .retain(|old| (old.site, old.model) != (size.site, size.model));
        if self.fitted.len() == MOST_FITTED {
            self.fitted.remove(0);
        }
        self.fitted.reserve_exact(1);
        self.fitted.push(size);
    }

    /// A line with no site, after one with, is of Python's shutting down and freeing its tensors.
    pub(super) fn went_idle(&mut self, idle: Idle) {
        for usage in self.gpus.values_mut() {
            let held = usage.totals.live;
            let tensors = usage
                .totals
                .tensors
                .as_ref()
                .filter(|_| idle.site.is_some());
            let cache = tensors.map(|it| it.reserved.min(held).saturating_sub(it.allocated));
            let earlier = usage.resting.filter(|_| self.idle.is_some());
            usage.resting = cache.map(|cache| Resting { held, cache }).or(earlier);
        }
        self.idle = Some(idle);
    }

    pub(super) fn peak(&mut self, peak: Peak) {
        let usage = self.usage(peak.gpu);
        let slot = if peak.tensors {
            &mut usage.tensor_peak
        } else {
            &mut usage.driver_peak
        };
        *slot = Some(peak);
    }

    pub(super) fn granted(&mut self, granted: &Granted) {
        let latest = self.usage(Some(granted.gpu)).refusals.last_mut();
        if let Some(refused) = latest.filter(|refused| refused.record.t == granted.refused_at) {
            refused.tensor_bytes = Some(granted.bytes);
        }
    }

    /// Older recorders wrote a refused launch or mapping as a `failure`, which names no GPU.
    pub(super) fn refusal_as_failure(&mut self, Failure { t, call, site, .. }: Failure) {
        self.refusal(Box::new(Refusal {
            t,
            kind: Kind::Driver,
            call,
            site,
            ..Refusal::default()
        }));
    }

    pub(super) fn refusal(&mut self, mut record: Box<Refusal>) {
        record.t = record.t.min(self.progress.t);
        let tensor_bytes = (record.kind == Kind::Tensor).then_some(record.bytes);
        record.bytes = tensor_bytes.map_or(record.bytes, segment_for);
        let (pid, when) = (
            self.header.pid,
            Progress {
                t: record.t,
                ..self.progress
            },
        );
        self.nvml_answered |= record.nvml.is_some();
        self.event(
            record.t,
            MarkKind::Refusal,
            record.gpu,
            Some(record.bytes).filter(|&bytes| bytes > 0),
            record.site,
        );
        let steps = self.steps.clone();
        let usage = self.usage(record.gpu);
        if let Some(nvml) = &record.nvml {
            usage.read_nvml(nvml, pid);
        }
        let within = record.backing.iter().flat_map(|backing| &backing.within);
        usage
            .hold_tensors
            .extend(within.map(|share| (share.kind, share.site)));
        usage.refusal_count = usage
            .refusal_count
            .saturating_add(record.skipped)
            .saturating_add(1);
        let recent = |earlier: &&Refused| record.t.abs_diff(earlier.record.t) < 5 * SECOND;
        let recent: Vec<&Refused> = usage.refusals.iter().rev().filter(recent).collect();
        let driver_refused = record.kind == Kind::Tensor
            && (record.skipped > 0 || recent.first().is_some_and(|r| r.record.kind.is_device()));
        if record.nvml.is_none() {
            // NVML is asked at a limited rate. Its last answer still shows the other processes.
            let earlier = recent
                .iter()
                .find_map(|earlier| earlier.record.nvml.clone());
            record.nvml = earlier.map(|nvml| gpuwatch_trace::Nvml {
                held_bytes: None,
                ..nvml
            });
        }
        if usage.refusals.len() == MOST_REFUSALS {
            // The allocator's later retries must not push out PyTorch's last error.
            let raised = |refused: &Refused| refused.record.kind == Kind::Tensor;
            let is_last = usage.refusals.iter().rposition(raised) == Some(0);
            usage.refusals.remove(usize::from(is_last));
        }
        let rows = usage.rows.iter().filter(|(_, row)| row.live > 0);
        usage.refusals.push(Refused {
            rows: rows.map(|(&key, row)| (key, row.live)).collect(),
            totals: usage.totals.clone(),
            record,
            tensor_bytes,
            when,
            pool: None,
            driver_refused,
            steps,
        });
    }
}
