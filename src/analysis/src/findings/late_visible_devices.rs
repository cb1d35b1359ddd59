//! `late-visible-devices`: `CUDA_VISIBLE_DEVICES` changed after the driver had read it.

use std::sync::Arc;

use gpuwatch_trace::Init;

use super::{Mistake, Scope, distinct, gather, line_of};
use crate::fold::VISIBLE_DEVICES;
use crate::job::{GpuId, Proc, ProcId, visible_entry, visible_list};
use crate::{Finding, FindingId, Severity, Stack, Standing};

struct Change<'a> {
    id: ProcId,
    init: &'a Init,
    stack: Option<&'a Arc<Stack>>,
    wanted: Option<&'a str>,
    /// Where the process works.
    gpu: Option<GpuId>,
    /// Whether it uses a GPU that the new list would not have given it.
    misplaced: bool,
}

fn is_misplaced(proc: &Proc, wanted: Option<&str>) -> bool {
    let Some(wanted) = wanted.map(visible_list) else {
        return false;
    };
    proc.trace.used().any(|(ordinal, _)| {
        let uuid = proc
            .trace
            .devices
            .get(&ordinal)
            .and_then(|device| device.uuid.as_deref());
        let meant = wanted.get(ordinal as usize);
        !meant.is_some_and(|&meant| {
            visible_entry(proc.trace, ordinal).as_deref() == Some(meant)
                || uuid.is_some_and(|uuid| uuid.starts_with(meant))
        })
    })
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let parents: foldhash::HashSet<ProcId> =
        scope.procs().filter_map(|(_, proc)| proc.parent).collect();
    let mut changes = Vec::new();
    for (id, proc) in scope.procs() {
        let trace = proc.trace;
        let (Some(init), Some(changed_at)) = (&trace.init, trace.visible_changed_at) else {
            continue;
        };
        // A launcher sets the list for the children that it starts, and so may a rank that is at work.
        let has_children = parents.contains(&id)
            || !trace.host.children.is_empty()
            || !trace.host.forks.is_empty();
        let worked_on = trace.last_work_t >= changed_at;
        let opened_after = trace.used().any(|(_, usage)| {
            usage
                .opening
                .as_ref()
                .is_some_and(|opening| opening.t >= changed_at)
        });
        let wanted = trace.var(VISIBLE_DEVICES);
        let for_children = has_children
            && !opened_after
            && (!worked_on || !proc.is_worker() || wanted == Some(""));
        if for_children {
            continue;
        }
        let home = trace
            .used()
            .find(|&(ordinal, _)| proc.standing(ordinal) == Standing::Home);
        let gpu = home
            .or(trace.used().next())
            .map(|(ordinal, _)| proc.gpus[&ordinal]);
        changes.push(Change {
            id,
            init,
            stack: trace.stack(init.site),
            wanted,
            gpu,
            misplaced: is_misplaced(proc, wanted),
        });
    }
    // Rank 0 lands where it meant to by luck, and has made the same mistake.
    let harmful = distinct(
        changes
            .iter()
            .filter(|change| change.misplaced)
            .map(|change| line_of(change.stack)),
    );
    let severity = |change: &Change| match harmful.contains(&line_of(change.stack)) {
        true => Severity::Warning,
        false => Severity::Note,
    };
    let place = |change: &Change| change.gpu.map(|gpu| scope.place_of_gpu[&gpu]);
    gather(
        &changes,
        |change| line_of(change.stack),
        place,
        |hits| describe(scope, hits, severity(hits[0])),
    )
}

fn describe(scope: Scope, hits: &[&Change], severity: Severity) -> Finding {
    let change = hits
        .iter()
        .copied()
        .find(|hit| hit.misplaced)
        .unwrap_or(hits[0]);
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let gpus: Vec<GpuId> = hits.iter().filter_map(|hit| hit.gpu).collect();
    let summary = format!(
        "{} changed CUDA_VISIBLE_DEVICES after this line had started CUDA, so the change did nothing",
        scope.who(&ids)
    );
    let mut finding = scope.finding(
        FindingId::LateVisibleDevices,
        severity,
        &ids,
        &gpus,
        summary,
    );
    scope.locate(&mut finding, change.id, change.stack, change.init.t);
    let quote = |list: Option<&str>| list.map_or("unset".into(), |list| format!("\"{list}\""));
    let read = change.init.visible_devices.as_deref();
    if let Some(gpu) = change.gpu.filter(|_| change.misplaced) {
        finding.say(
            "cost",
            format!(
                "{} asked for {} and ran on {}",
                scope.name(change.id),
                quote(change.wanted),
                scope.gpu_name(gpu)
            ),
        );
    }
    finding.say(
        "why",
        format!(
            "the driver reads the variable once, when it starts, and it was {} then",
            quote(read)
        ),
    );
    let importing = change.stack.is_some_and(|stack| stack.reading.importing);
    let before = if importing {
        "above the import that runs this line"
    } else {
        "before this line runs"
    };
    let code = change.wanted.filter(|list| {
        ids.len() == 1
            && list
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || ",-".contains(c))
    });
    let code = code.map(|list| format!("export CUDA_VISIBLE_DEVICES={list}"));
    finding.advise(
        format!("set it {before}, or before the process starts"),
        code,
    );
    finding.fact("read", read);
    finding.fact("changed_to", change.wanted);
    finding
}
