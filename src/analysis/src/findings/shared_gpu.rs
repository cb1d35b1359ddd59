//! `shared-gpu`: several ranks have one home.

use std::collections::{BTreeMap, BTreeSet};

use super::prelude::*;
use crate::remedies::code::set_device_by_rank;
use crate::remedies::stray::device_map;
use crate::{Role, Standing};

pub(super) struct Sharing {
    gpu: GpuId,
    pub ranks: Vec<ProcId>,
    /// GPUs that these ranks can see, and on which no process of the job works.
    idle: Vec<GpuId>,
}

impl Occurrence for Sharing {
    fn subject(&self, _: Scope) -> Subject {
        let severity = if self.idle.is_empty() {
            Severity::Note
        } else {
            Severity::Warning
        };
        Subject::new(severity, self.ranks.iter().copied(), [self.gpu])
    }

    fn mistake(&self, _: Scope) -> impl Ord {
        self.idle.is_empty()
    }
}

pub(super) fn detect(scope: Scope) -> Vec<Sharing> {
    let mut homes: BTreeMap<GpuId, Vec<ProcId>> = BTreeMap::new();
    let mut busy = BTreeSet::new();
    for (id, proc) in scope.procs() {
        let working = proc
            .used_as(Standing::Home)
            .chain(proc.used_as(Standing::Unknown));
        busy.extend(working.map(|(ordinal, _)| proc.gpus[&ordinal]));
        if let (Role::Rank, Some([home])) = (proc.role, proc.homes.as_deref()) {
            homes.entry(proc.gpus[home]).or_default().push(id);
        }
    }
    let sharing = |(gpu, all): (GpuId, Vec<ProcId>)| {
        // Workers that nothing calls ranks, and that take turns, share nothing.
        let meets = |id: ProcId| {
            all.iter()
                .any(|&other| other != id && scope[id].overlaps(&scope[other]))
        };
        let mut ranks = all.clone();
        ranks.retain(|&id| !scope[id].rank_inferred || meets(id));
        let mut idle = distinct(
            ranks
                .iter()
                .flat_map(|&id| scope[id].gpus.values().copied()),
        );
        idle.retain(|gpu| !busy.contains(gpu));
        (ranks.len() > 1).then_some(Sharing { gpu, ranks, idle })
    };
    homes.into_iter().filter_map(sharing).collect()
}

pub(super) fn describe(scope: Scope, hits: &[&Sharing], subject: &Subject, finding: &mut Finding) {
    let (first, idle) = (hits[0], distinct(hits.iter().flat_map(|hit| &hit.idle)));
    let names = |one: &Sharing| (scope.who(&one.ranks), scope.gpu_name(one.gpu));
    let (who, gpu) = names(first);
    finding.summary = format!("{who} share {gpu}");
    if !idle.is_empty() {
        let gpus = scope.gpu_names(first.idle.iter().copied());
        finding.summary += &format!(", while the job leaves {gpus} idle");
    }
    if let [_, second] = hits {
        let (who, gpu) = names(second);
        finding.summary += &format!("; so do {who} on {gpu}");
    } else if hits.len() > 2 {
        finding.summary += &format!("; other ranks share {}", count(hits.len() - 1, "more GPU"));
    }
    let uuids = idle.iter().map(|&&gpu| &scope.gpus[gpu].device.uuid);
    finding.facts(json!({"idle_gpus": Vec::from_iter(uuids)}));
    if idle.is_empty() {
        let fix = "nothing, if the sharing is meant; NCCL does need a GPU for each rank";
        return finding.advise(fix, None);
    }
    // The first rank on a GPU may be where it belongs; the last is not.
    let by_rank = |&&id: &&ProcId| scope[id].rank;
    let id = *first
        .ranks
        .iter()
        .max_by_key(by_rank)
        .unwrap_or(&subject.procs[0]);
    let home = |&id: &ProcId| scope[id].trace.gpus.get(scope[id].homes.as_ref()?.first()?);
    if let Some(usage) = home(&id) {
        let stack = scope[id].opening_stack(usage);
        finding.locate(scope, id, stack, usage.opened_at().unwrap_or(0));
    }
    let misplaced = hits.iter().flat_map(|hit| {
        let first = hit.ranks.iter().min_by_key(by_rank);
        hit.ranks.iter().filter(move |&id| Some(id) != first)
    });
    let costs = misplaced
        .filter_map(home)
        .map(|usage| usage.totals.peak + usage.context_bytes().unwrap_or(0));
    finding.bytes = Some(costs.sum()).filter(|&cost| cost > 0);
    let memory = finding.bytes.map_or(String::new(), |cost| {
        let gpus = agree(idle.len(), "the idle GPU", "the idle GPUs");
        format!("about {} that belongs on {gpus}; ", bytes(cost))
    });
    let cost = match scope.gpus[first.gpu].device.mps {
        true => "under MPS the ranks run side by side, but split one GPU's memory and speed",
        false => "the ranks take turns, and NCCL fails or hangs with two ranks on one GPU",
    };
    finding.say(Label::Cost, memory + cost);
    if let Some(advice) = device_map(&scope[id], finding.evidence.stack.as_ref()) {
        return finding.explain(advice);
    }
    let fix = if scope[id].trace.visible_changed_at.is_some() {
        finding.say(
            Label::Why,
            "CUDA_VISIBLE_DEVICES was set too late to part them",
        );
        "set CUDA_VISIBLE_DEVICES before CUDA starts, or choose the GPU by rank"
    } else {
        "choose the GPU by the rank's place on its node, before any other use of CUDA"
    };
    finding.advise(fix, set_device_by_rank(&scope[id]));
}
