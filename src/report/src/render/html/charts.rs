//! Each GPU's chart, within a budget for the whole page.

use std::cmp::Reverse;

use gpuwatch_analysis::words::count;
use gpuwatch_analysis::{
    LedgerRow, Mark, MarkKind, ProcessGpu, Report, RowKind, Severity, Standing,
};
use serde_json::{Value, json};

use super::stacks::Stacks;
use crate::render::history::{self, Stacked};
use crate::render::summary;

/// Figures in all charts together: some 2 MB.
const MOST_FIGURES: usize = 250_000;
const MOST_MARKS: usize = 20_000;
/// Processes with a band of their own on one GPU.
const MOST_BANDS: usize = 8;

/// Each value less the one before, which is mostly 0.
fn differences(values: &[u64]) -> Vec<i64> {
    let befores = [0].into_iter().chain(values.iter().copied());
    values
        .iter()
        .zip(befores)
        .map(|(&value, before)| value.wrapping_sub(before) as i64)
        .collect()
}

pub fn gpus(report: &Report, tones: &[Option<Severity>], stacks: &mut Stacks) -> Vec<Value> {
    let (users, marks) = (history::users(report), history::marks(report));
    let charts = users
        .iter()
        .filter(|users| !users.is_empty())
        .count()
        .max(1);
    let gpus = report.gpus.iter().zip(users).zip(marks).zip(tones);
    let gpus = gpus.zip(others(report)).enumerate();
    let chart = gpus.map(|(index, ((((gpu, users), mut marks), tone), others))| {
        // Two processes' peaks need not have come together.
        let mut holding = users.iter().filter(|(_, used)| used.peak_bytes > 0);
        let alone = holding.next().filter(|_| holding.next().is_none());
        let tensors = alone.and_then(|(_, used)| Some(used.tensors.as_ref()?.peak_bytes));
        let (mut bands, mut stacked) = stack_up(report, users, &marks);
        marks.sort_by_key(|mark| {
            matches!(
                mark.kind,
                MarkKind::Context | MarkKind::ContextClosed | MarkKind::Exit
            )
        });
        marks.truncate((MOST_MARKS / charts).max(16));
        let rows = (MOST_FIGURES / charts / (bands.len() + 1)).clamp(12, 6000);
        let findings = report
            .findings
            .iter()
            .filter(|it| it.gpu_index == Some(index));
        let moments = findings.filter_map(|finding| finding.at_us);
        stacked.thin(rows, marks.iter().map(|mark| mark.at_us).chain(moments));
        for (band, steps) in bands.iter_mut().zip(&mut stacked.bands) {
            // The chart starts from nothing and goes on to the run's end.
            steps.insert(0, 0);
            steps.extend(steps.last().copied());
            band["steps"] = differences(steps).into();
        }
        let end = stacked
            .times
            .last()
            .map_or(0, |&last| last + 1)
            .max(report.run.duration_us);
        let times = [&[0], &stacked.times[..], &[end]].concat();
        let marks = marks.iter().map(|mark| {
            let stack = stacks.add(mark.stack.as_ref());
            json!({
                "at": mark.at_us,
                "kind": mark.kind,
                "process": mark.process,
                "bytes": mark.bytes,
                "stack": stack,
            })
        });
        let capacity = gpu
            .total_bytes
            .map(|total| summary::capacity(report, Some(index), total));
        json!({
            "tensors": tensors, "others": others, "capacity": capacity,
            "label": gpu.label, "name": gpu.name, "uuid": gpu.uuid, "node": gpu.node, "tone": tone,
            "total": gpu.total_bytes, "peak": gpu.peak_bytes,
            "times": differences(&times), "bands": bands, "marks": marks.collect::<Vec<_>>(),
        })
    });
    chart.collect()
}

/// For each GPU: what had no band at each refusal, as only its ledger shows that.
fn others(report: &Report) -> Vec<Vec<Value>> {
    let mut all = vec![Vec::new(); report.gpus.len()];
    for finding in &report.findings {
        let (Some(gpu), Some(ledger)) = (finding.gpu_index, &finding.evidence.ledger) else {
            continue;
        };
        let unseen =
            |row: &&LedgerRow| row.process.is_none() && row.kind != RowKind::Free && row.bytes > 0;
        let rows = ledger.rows.iter().filter(unseen).map(|row| {
            let label = match row.kind {
                RowKind::OutsideProcess => format!("{} (outside the job)", row.owner),
                RowKind::JobProcess => format!("{} (not recorded)", row.owner),
                _ => row.what.name.clone(),
            };
            json!({"label": label, "bytes": row.bytes})
        });
        let rows = Vec::from_iter(rows);
        let at = finding.at_us.filter(|_| !rows.is_empty());
        all[gpu].extend(at.map(|at| json!({"at": at, "rows": rows})));
    }
    all
}

/// From the bottom: contexts, then those at home on the GPU, then the strays.
fn stack_up(
    report: &Report,
    mut users: Vec<(usize, &ProcessGpu)>,
    marks: &[&Mark],
) -> (Vec<Value>, Stacked) {
    let is_stray = |used: &ProcessGpu| used.standing == Standing::Stray;
    let (mut bands, mut series) = (Vec::new(), Vec::new());
    let context = |process: usize, used| {
        let own = marks.iter().copied().filter(|mark| mark.process == process);
        history::context(&report.processes[process], used, own)
    };
    // Most of what a stray costs is often its context, so that has the stray's colour too.
    let are_few = users.len() <= MOST_BANDS;
    for (stray, part) in [(false, "contexts"), (true, "stray-contexts")] {
        let costs = users.iter().filter(|(_, used)| {
            is_stray(used) == stray && used.context_bytes.is_some() && !(stray && are_few)
        });
        series.extend(costs.map(|&(process, used)| (bands.len(), context(process, used))));
        if series.last().is_some_and(|last| last.0 == bands.len()) {
            bands.push(json!({"part": part}));
        }
    }
    let somebody = !users.is_empty();
    users.retain(|(_, used)| used.peak_bytes > 0 || are_few && is_stray(used));
    users.sort_by_key(|(_, used)| Reverse(used.peak_bytes));
    let rest = users.split_off(users.len().min(MOST_BANDS));
    users.sort_by_key(|&(process, used)| (is_stray(used), process));
    for (index, used) in users {
        let process = &report.processes[index];
        let parts = match (is_stray(used), used.spans.is_empty()) {
            (true, _) => {
                let opened = are_few.then(|| ("stray-context", context(index, used)));
                Vec::from_iter(
                    opened
                        .into_iter()
                        .chain([("stray", history::allocated(process, used))]),
                )
            }
            (_, true) => vec![("whole", history::allocated(process, used))],
            _ => Vec::from_iter(
                ["other", "tensors", "cache"]
                    .into_iter()
                    .zip(history::divided(process, used)),
            ),
        };
        for (part, steps) in parts {
            if steps.iter().all(|step| step.1 == 0) {
                continue;
            }
            series.push((bands.len(), steps));
            bands.push(json!({"process": index, "part": part}));
        }
    }
    if !rest.is_empty() {
        let all = rest
            .iter()
            .map(|&(index, used)| history::allocated(&report.processes[index], used));
        series.extend(all.map(|steps| (bands.len(), steps)));
        bands.push(json!({"label": count(rest.len(), "other process")}));
    }
    if somebody && bands.is_empty() {
        bands.push(json!({"label": "nothing allocated"}));
    }
    let stacked = Stacked::new(bands.len(), &series);
    (bands, stacked)
}
