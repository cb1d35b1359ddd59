//! A GPU's memory over time: its processes' timelines on one axis.

use gpuwatch_analysis::words::distinct;
use gpuwatch_analysis::{End, Mark, MarkKind, Process, ProcessGpu, Report, Span};

/// From this time on, this many bytes.
pub type Step = (u64, u64);

/// For each of the report's GPUs: who used it, as an index into the report's processes.
pub fn users(report: &Report) -> Vec<Vec<(usize, &ProcessGpu)>> {
    let mut users = vec![Vec::new(); report.gpus.len()];
    for (index, process) in report.processes.iter().enumerate() {
        for used in &process.gpus {
            users[used.gpu].push((index, used));
        }
    }
    users
}

/// For each of the report's GPUs: its marks, and those without a GPU of the processes that used it.
pub fn marks(report: &Report) -> Vec<Vec<&Mark>> {
    let mut marks = vec![Vec::new(); report.gpus.len()];
    for mark in &report.marks {
        match mark.gpu {
            Some(gpu) => marks[gpu].push(mark),
            None => report.processes[mark.process]
                .gpus
                .iter()
                .for_each(|used| marks[used.gpu].push(mark)),
        }
    }
    marks
}

/// When a process's memory is gone. A mark on its last line still sees it.
fn gone_at(process: &Process) -> Option<Step> {
    (process.end != End::Running).then_some((process.end_us + 1, 0))
}

/// What a process held from the driver. A peak between two points is a spike just before the later.
pub fn allocated(process: &Process, used: &ProcessGpu) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::with_capacity(used.timeline.len() + 1);
    let mut level = 0;
    for point in &used.timeline {
        steps.extend((point.high > level.max(point.live)).then_some((point.at_us, point.high)));
        steps.push((point.at_us, point.live));
        level = point.live;
    }
    steps.extend(gone_at(process));
    // Of two steps at one time, the later would hide the earlier.
    let mut latest = u64::MAX;
    for (at, _) in steps.iter_mut().rev() {
        *at = latest.min(*at);
        latest = at.saturating_sub(1);
    }
    steps
}

/// The same in three parts: outside PyTorch's allocator, in tensors, and in its unused cache.
pub fn divided(process: &Process, used: &ProcessGpu) -> [Vec<Step>; 3] {
    let held = allocated(process, used);
    let borders = used
        .spans
        .iter()
        .filter_map(|span| span.until_us.checked_add(1))
        .chain([process.end_us]);
    let mut parts: [Vec<Step>; 3] = Default::default();
    for at in distinct(held.iter().map(|step| step.0).chain(borders)) {
        let before = &held[..held.partition_point(|step| step.0 <= at)];
        let live = before.last().map_or(0, |step| step.1);
        // A span has its highest figure, but the last line shows what was held then.
        let is_over = |span: &Span| span.until_us < at + u64::from(at == process.end_us);
        let span = used.spans.get(used.spans.partition_point(is_over));
        let (tensors, other) = span.map_or((0, live), |span| (span.tensors, span.other.min(live)));
        let tensors = tensors.min(live - other);
        for (part, bytes) in parts
            .iter_mut()
            .zip([other, tensors, live - other - tensors])
        {
            if part.last().map_or(0, |step| step.1) != bytes {
                part.push((at, bytes));
            }
        }
    }
    parts
}

/// The estimated cost of a process's context, while one is open. `marks` are its own on that GPU.
pub fn context<'a>(
    process: &Process,
    used: &ProcessGpu,
    marks: impl Iterator<Item = &'a Mark>,
) -> Vec<Step> {
    let Some(bytes) = used.context_bytes else {
        return Vec::new();
    };
    let mut open = 0u32;
    let step = |mark: &Mark| {
        open = match mark.kind {
            MarkKind::Context | MarkKind::StrayContext => open + 1,
            MarkKind::ContextClosed => open.saturating_sub(1),
            _ => return None,
        };
        Some((mark.at_us, if open > 0 { bytes } else { 0 }))
    };
    marks.filter_map(step).chain(gone_at(process)).collect()
}

/// Several series on one axis of time. Every row is a state that the series were in together.
pub struct Stacked {
    pub times: Vec<u64>,
    /// For each band, its bytes at each time.
    pub bands: Vec<Vec<u64>>,
}

impl Stacked {
    /// Adds up each `(band, steps)` in its band.
    pub fn new(bands: usize, series: &[(usize, Vec<Step>)]) -> Self {
        let mut changes: Vec<_> = series
            .iter()
            .enumerate()
            .flat_map(|(which, (_, steps))| {
                steps.iter().map(move |&(at, bytes)| (at, which, bytes))
            })
            .collect();
        changes.sort_by_key(|change| change.0);
        let mut stacked = Self {
            times: Vec::new(),
            bands: vec![Vec::new(); bands],
        };
        let (mut levels, mut sums) = (vec![0; series.len()], vec![0; bands]);
        for together in changes.chunk_by(|a, b| a.0 == b.0) {
            for &(_, which, bytes) in together {
                let sum = &mut sums[series[which].0];
                *sum = *sum - std::mem::replace(&mut levels[which], bytes) + bytes;
            }
            if stacked
                .bands
                .iter()
                .zip(&sums)
                .any(|(band, sum)| band.last() != Some(sum))
            {
                stacked.times.push(together[0].0);
                stacked
                    .bands
                    .iter_mut()
                    .zip(&sums)
                    .for_each(|(band, &sum)| band.push(sum));
            }
        }
        stacked
    }

    /// Keeps about `most` rows: the highest and the last of each stretch of time, each band's own
    /// highest, and those that hold at `moments`.
    pub fn thin(&mut self, most: usize, moments: impl IntoIterator<Item = u64>) {
        let count = self.times.len();
        if count <= most {
            return;
        }
        let total = |row: usize| self.bands.iter().map(|band| band[row]).sum::<u64>();
        let width = (self.times[count - 1] - self.times[0]) / (most as u64 / 3).max(1) + 1;
        let rows: Vec<usize> = (0..count).collect();
        let mut highs: Vec<usize> = Vec::new();
        let mut kept = vec![0];
        for stretch in rows.chunk_by(|&a, &b| self.times[a] / width == self.times[b] / width) {
            highs.extend(stretch.iter().max_by_key(|&&row| total(row)));
            kept.extend(stretch.last());
        }
        highs.extend(
            self.bands
                .iter()
                .filter_map(|band| (0..count).max_by_key(|&row| band[row])),
        );
        // The row after a peak keeps it from seeming to last.
        kept.extend(
            highs
                .into_iter()
                .flat_map(|row| [row, (row + 1).min(count - 1)]),
        );
        let row_at = |moment| {
            self.times
                .partition_point(|&at| at <= moment)
                .checked_sub(1)
        };
        kept.extend(moments.into_iter().filter_map(row_at));
        kept.sort_unstable();
        kept.dedup();
        for column in self.bands.iter_mut().chain([&mut self.times]) {
            *column = kept.iter().map(|&row| column[row]).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_every_peak_and_adds_up_none_that_were_apart() {
        let series = |peak_at: u64, peak: u64| -> Vec<Step> {
            let level = |at| if at == peak_at { peak } else { at % 5 };
            (0..50_000).map(|at| (at, level(at))).collect()
        };
        let mut stacked = Stacked::new(2, &[(0, series(20_000, 900)), (1, series(20_010, 700))]);
        stacked.thin(60, [33_333]);
        assert!(stacked.times.len() < 80);
        let row = |at| {
            let row = stacked.times.partition_point(|&time| time <= at) - 1;
            (stacked.bands[0][row], stacked.bands[1][row])
        };
        assert_eq!(row(20_000), (900, 0));
        assert_eq!(row(20_001), (1, 1));
        assert_eq!(row(20_010), (0, 700));
        assert_eq!(row(33_333), (3, 3));
    }
}
