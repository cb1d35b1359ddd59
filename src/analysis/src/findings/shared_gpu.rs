//! `shared-gpu`: several ranks have one home.

use std::collections::{BTreeMap, BTreeSet};

use super::{Mistake, Scope, agree, distinct, gather};
use crate::advice::set_device_by_rank;
use crate::job::{GpuId, ProcId, opening_stack};
use crate::words::{bytes, count};
use crate::{Finding, FindingId, Role, Severity, Standing};

struct Crowd {
    gpu: GpuId,
    ranks: Vec<ProcId>,
    /// GPUs that these ranks can see, and on which no process of the job works.
    idle: Vec<GpuId>,
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let mut homes: BTreeMap<GpuId, Vec<ProcId>> = BTreeMap::new();
    let mut busy = BTreeSet::new();
    for (id, proc) in scope.procs() {
        let working = proc
            .standings
            .iter()
            .filter(|(_, standing)| matches!(standing, Standing::Home | Standing::Unknown));
        busy.extend(working.map(|(ordinal, _)| proc.gpus[ordinal]));
        if let (Role::Rank, Some([home])) = (proc.role, proc.homes.as_deref()) {
            homes.entry(proc.gpus[home]).or_default().push(id);
        }
    }
    let mut crowds = Vec::new();
    for (gpu, mut ranks) in homes.into_iter().filter(|(_, ranks)| ranks.len() > 1) {
        // Workers that nothing calls ranks, and that take turns, share nothing.
        let all = ranks.clone();
        let meet = |a: ProcId, b: ProcId| {
            a != b
                && scope[a].first() <= scope[b].last_known()
                && scope[b].first() <= scope[a].last_known()
        };
        ranks.retain(|&id| !scope[id].rank_inferred || all.iter().any(|&other| meet(id, other)));
        let visible = distinct(
            ranks
                .iter()
                .flat_map(|&id| scope.job[id].gpus.values().copied()),
        );
        if ranks.len() > 1 {
            crowds.push(Crowd {
                gpu,
                ranks,
                idle: visible
                    .into_iter()
                    .filter(|gpu| !busy.contains(gpu))
                    .collect(),
            });
        }
    }
    gather(
        &crowds,
        |crowd| crowd.idle.is_empty(),
        |crowd| scope.place_of_gpu[&crowd.gpu],
        |hits| describe(scope, hits),
    )
}

fn describe(scope: Scope, hits: &[&Crowd]) -> Finding {
    let ids: Vec<ProcId> = hits
        .iter()
        .flat_map(|hit| hit.ranks.iter().copied())
        .collect();
    let gpus: Vec<GpuId> = hits.iter().map(|hit| hit.gpu).collect();
    let idle = distinct(hits.iter().flat_map(|hit| hit.idle.iter().copied()));
    let first = hits[0];
    let mut summary = format!(
        "{} share {}",
        scope.who(&first.ranks),
        scope.gpu_name(first.gpu)
    );
    if !idle.is_empty() {
        summary += &format!(
            ", while the job leaves {} idle",
            scope.gpu_names(first.idle.iter().copied())
        );
    }
    match hits {
        [_] => {}
        [_, second] => {
            summary += &format!(
                "; so do {} on {}",
                scope.who(&second.ranks),
                scope.gpu_name(second.gpu)
            )
        }
        _ => summary += &format!("; other ranks share {}", count(hits.len() - 1, "more GPU")),
    }
    let severity = if idle.is_empty() {
        Severity::Note
    } else {
        Severity::Warning
    };
    let mut finding = scope.finding(FindingId::SharedGpu, severity, &ids, &gpus, summary);
    // The first rank on a GPU may be where it belongs; the last is not.
    let id = hits[0]
        .ranks
        .iter()
        .copied()
        .max_by_key(|&id| scope[id].rank)
        .unwrap_or(ids[0]);
    let proc = &scope[id];
    let home = |id: ProcId| {
        scope.job[id]
            .trace
            .gpus
            .get(scope[id].homes.as_ref()?.first()?)
    };
    finding.fact(
        "idle_gpus",
        idle.iter()
            .map(|&gpu| &scope.gpus[gpu].device.uuid)
            .collect::<Vec<_>>(),
    );
    if idle.is_empty() {
        finding.advise(
            "nothing, if the sharing is meant; NCCL does need a GPU for each rank",
            None,
        );
        return finding;
    }
    if let Some(usage) = home(id) {
        scope.locate(
            &mut finding,
            id,
            opening_stack(proc, usage),
            usage.opening.as_ref().map_or(0, |opening| opening.t),
        );
    }
    let guests = hits.iter().flat_map(|hit| {
        let first = hit.ranks.iter().copied().min_by_key(|&id| scope[id].rank);
        hit.ranks
            .iter()
            .copied()
            .filter(move |&id| Some(id) != first)
    });
    let cost: u64 = guests
        .filter_map(home)
        .map(|usage| usage.totals.peak + usage.context_bytes().unwrap_or(0))
        .sum();
    finding.bytes = Some(cost).filter(|&cost| cost > 0);
    let memory = finding.bytes.map_or(String::new(), |cost| {
        format!(
            "about {} that belongs on {}; ",
            bytes(cost),
            agree(idle.len(), "the idle GPU", "the idle GPUs")
        )
    });
    finding.say(
        "cost",
        format!("{memory}the ranks take turns, and NCCL fails or hangs with two ranks on one GPU"),
    );
    if proc.trace.visible_changed_at.is_some() {
        finding.say("why", "CUDA_VISIBLE_DEVICES was set too late to part them");
        finding.advise(
            "set CUDA_VISIBLE_DEVICES before CUDA starts, or choose the GPU by rank",
            set_device_by_rank(proc),
        );
    } else {
        finding.advise(
            "choose the GPU by the rank's place on its node, before any other use of CUDA",
            set_device_by_rank(proc),
        );
    }
    finding
}
