//! What the page's script is given.

use gpuwatch_analysis::words;
use gpuwatch_analysis::{End, Process, Report, Role, Severity, Site};
use serde_json::{Value, json};

use super::parts::table;
use super::stacks::Stacks;
use super::{census, charts, findings, fit, nodes};
use crate::render::census::standalone;
use crate::render::changes::Changes;
use crate::render::fit::TRY_IT;
use crate::render::summary::{self, RunStatus};
use crate::terminal::clean;

/// Stacks in all flame graphs of peaks together.
const MOST_HOLDERS: usize = 40_000;

pub fn page(report: &Report) -> Value {
    let mut stacks = Stacks::default();
    let nodes = nodes::nodes(report, &mut stacks);
    let uses = report
        .processes
        .iter()
        .map(|process| process.gpus.len())
        .sum::<usize>();
    let most_holders = (MOST_HOLDERS / uses.max(1)).clamp(3, 512);
    let processes = Vec::from_iter(report.processes.iter().enumerate().map(|(index, own)| {
        let shade = nodes[own.node]
            .processes
            .partition_point(|&other| other < index);
        process(report, own, shade, most_holders, &mut stacks)
    }));
    let told = report.told().into_iter();
    let findings =
        Vec::from_iter(told.map(|group| findings::finding(report, group, &nodes, &mut stacks)));
    let gpus = charts::gpus(report, &summary::gpu_severities(report), &mut stacks);
    let baseline = report.baseline.as_ref().map(|comparison| {
        let changes = Changes::new(report, comparison, 32);
        json!({
            "remarks": changes.remarks,
            "tables": changes.tables.iter().map(table).collect::<Vec<_>>(),
        })
    });
    // How a simulated run ended, and when, is only how `gpuwatch fit` stopped it.
    let is_real = report.fit.is_none();
    let (facts, sizes) = match is_real {
        true => (
            summary::facts(report).to_vec(),
            "Sizes are measured unless marked otherwise",
        ),
        false => (
            Vec::from_iter((!nodes.is_empty()).then(|| summary::extent(report))),
            "Every figure is simulated",
        ),
    };
    let made = format!(
        "Made by gpuwatch {}. {sizes}. Charts by uPlot.",
        report.version
    );
    let try_it = report.fit_command.as_ref().filter(|_| is_real);
    let mut page = json!({
        "headline": summary::headline(report),
        "tone": tone(report),
        "gates": report.failed_gates,
        "redacted": report.redacted,
        "absent": nodes::absent(report, &nodes),
        "command": words::command(&report.run.command, 100),
        "facts": facts,
        "world": report.run.world_size,
        "seconds": report.run.duration_us as f64 / 1e6,
        "attempts": summary::attempts(report),
        "hang": hang(report),
        "gaps": summary::gaps(report),
        "baseline": baseline,
        "fit": report.fit.as_ref().map(fit::answer),
        "try_it": try_it.map(|command| json!({"text": TRY_IT, "code": command})),
        "census": standalone(report).map(|found| census::census(report, found)),
        "sites": table(&summary::sites(report, 20)),
        "nodes": nodes,
        "footer": summary::other_runs(report).into_iter().chain([made]).collect::<Vec<_>>(),
    });
    // `json!` would copy these.
    for (name, list) in [
        ("findings", findings),
        ("gpus", gpus),
        ("processes", processes),
        ("stacks", stacks.stacks),
        ("frames", stacks.frames),
    ] {
        page[name] = Value::Array(list);
    }
    tidy(&mut page);
    page
}

fn tone(report: &Report) -> &'static str {
    match (&report.fit, report.worst()) {
        (Some(answer), _) => fit::tone(answer),
        _ if !report.failed_gates.is_empty() => "error",
        (_, Some(worst @ (Severity::Warning | Severity::Error))) => worst.as_str(),
        _ if RunStatus::of(report) == Some(RunStatus::Finished) => "good",
        _ => "note",
    }
}

/// Leaves out unknown fields, and shows control characters, which could reorder or hide text.
fn tidy(value: &mut Value) {
    match value {
        Value::String(text) if !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) => {
            *text = text.split('\n').map(clean).collect::<Vec<_>>().join("\n");
        }
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            fields.values_mut().for_each(tidy);
        }
        _ => {}
    }
}

fn hang(report: &Report) -> Vec<&String> {
    report
        .hang
        .iter()
        .flat_map(|hang| [&hang.summary, &hang.mapping])
        .collect()
}

fn process(
    report: &Report,
    process: &Process,
    shade: usize,
    most_holders: usize,
    stacks: &mut Stacks,
) -> Value {
    let uses = process.gpus.iter().map(|used| {
        let (named, rest) = used
            .peak_holders
            .split_at(used.peak_holders.len().min(most_holders));
        let mut holders: Vec<_> = named
            .iter()
            .map(|holder| (stacks.add(holder.stack.as_ref()), holder.bytes))
            .collect();
        holders.extend(
            (!rest.is_empty()).then(|| (None, rest.iter().map(|holder| holder.bytes).sum())),
        );
        json!({
            "gpu": used.gpu,
            "standing": used.standing,
            "peak": used.peak_bytes,
            "tensors": used.tensors.as_ref().map(|tensors| tensors.peak_bytes),
            "context": used.context_bytes,
            "opened": used.context_site.as_ref().map(Site::brief), "holders": holders,
        })
    });
    let waits = process
        .last_site
        .as_ref()
        .filter(|_| process.idle_us.is_some());
    let waits = waits
        .map(|site| format!(" at {}", site.brief()))
        .unwrap_or_default();
    json!({
        "label": summary::process_label(report, process),
        "state": format!("{}{waits}", summary::process_state(process)),
        "rank": process.rank.filter(|_| process.role == Role::Rank),
        "killed": (process.end == End::Killed).then_some(true),
        "shade": shade,
        "uses": uses.collect::<Vec<_>>(),
    })
}
