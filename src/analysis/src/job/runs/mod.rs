//! Sorts processes into runs, and each run into attempts.
//!
//! On each machine, the processes that one parent started together are a *batch*. Batches that
//! agree on the launch's variables and share no rank are one attempt. Attempts that one launcher
//! started, or that the user named alike, are one run. Times are compared only within a machine.

mod batches;
mod launches;

use std::collections::BTreeMap;

use foldhash::HashMap;

use super::claim::{self, Source, run_name};
use super::{Proc, ProcId};
use batches::batches;
use launches::join_batches;

/// One run's processes.
pub(crate) struct Plan {
    pub id: String,
    /// The processes of each attempt, with those that span attempts in all of them.
    pub attempts: Vec<Vec<ProcId>>,
    pub members: Vec<ProcId>,
    /// The wall clock at its first line.
    pub started_unix_us: u64,
    /// The wall clock at the start of its last attempt.
    pub latest_unix_us: u64,
}

/// The place that a process claims, and its index under `mp.spawn`.
type Place = (Option<(u32, u32)>, Option<u32>);

/// Disjoint sets of processes.
struct Sets(Vec<usize>);

impl Sets {
    fn find(&mut self, mut item: usize) -> usize {
        while self.0[item] != item {
            self.0[item] = self.0[self.0[item]];
            item = self.0[item];
        }
        item
    }

    fn join(&mut self, a: usize, b: usize) {
        let (a, b) = (self.find(a), self.find(b));
        self.0[a.max(b)] = a.min(b);
    }
}

fn place(proc: &Proc) -> Option<Place> {
    let place = (proc.claim.map(claim::Claim::place), proc.trace.spawn_index);
    (place != (None, None)).then_some(place)
}

/// Whether a process only inherits its place from its traced parent.
fn follows(proc: &Proc, parent: &Proc) -> bool {
    let same_claim = proc.claim.is_none() || proc.claim == parent.claim;
    let spawn = proc.trace.spawn_index;
    let parent_is_rank = parent.has_context()
        && parent
            .claim
            .is_some_and(|claim| claim.source == Source::Rank && claim.local.is_some());
    same_claim
        && (spawn.is_none() || spawn == parent.trace.spawn_index || parent_is_rank)
        && (place(parent).is_some() || parent.has_context() || parent.pid() == proc.pid())
}

/// The runs, the newest first. Sets each process's `run`, `attempt` and `follower`.
pub(super) fn split(procs: &mut [Proc]) -> Vec<Plan> {
    let count = procs.len();
    for id in 0..count {
        let same_name = |&parent: &ProcId| {
            let names = (run_name(procs[id].trace), run_name(procs[parent].trace));
            names.0 == names.1 || names.0.is_none() || names.1.is_none()
        };
        procs[id].parent = procs[id].parent.filter(same_name);
        procs[id].follower = procs[id]
            .parent
            .is_some_and(|parent| follows(&procs[id], &procs[parent]));
    }
    let (mut runs, mut attempts) = (Sets((0..count).collect()), Sets((0..count).collect()));
    let mut spans = vec![false; count];
    for id in (0..count).filter(|&id| !procs[id].follower) {
        for above in std::iter::successors(procs[id].parent, |&above| procs[above].parent) {
            spans[above] = true;
        }
    }
    let leaders: Vec<ProcId> = (0..count)
        .filter(|&id| !procs[id].follower && !spans[id])
        .collect();
    let batches = batches(procs, &leaders, &mut runs);
    for batch in &batches {
        batch
            .members
            .iter()
            .for_each(|&id| attempts.join(id, batch.members[0]));
    }
    join_batches(procs, &batches, &mut attempts);
    let leader_of = |id: ProcId| {
        let line = std::iter::successors(Some(id), |&id| {
            procs[id].parent.filter(|_| procs[id].follower)
        });
        line.last().unwrap_or(id)
    };
    let mut named = HashMap::default();
    for (id, proc) in procs.iter().enumerate() {
        runs.join(id, attempts.find(id));
        runs.join(id, proc.parent.unwrap_or(id));
        if let Some(name) = run_name(proc.trace) {
            runs.join(id, *named.entry(name).or_insert(id));
        }
    }
    let mut grouped: BTreeMap<usize, BTreeMap<Option<usize>, Vec<ProcId>>> = BTreeMap::new();
    for id in 0..count {
        let leader = leader_of(id);
        let attempt = (!spans[leader]).then(|| attempts.find(leader));
        grouped
            .entry(runs.find(id))
            .or_default()
            .entry(attempt)
            .or_default()
            .push(id);
    }
    let mut plans: Vec<Plan> = grouped
        .into_values()
        .map(|groups| plan(procs, groups))
        .collect();
    plans.sort_by_key(|plan| plan.latest_unix_us);
    // The older run keeps the plain id, so that ids last as runs are added.
    let mut uses: HashMap<String, usize> = HashMap::default();
    for plan in &mut plans {
        let times = *uses
            .entry(plan.id.clone())
            .and_modify(|times| *times += 1)
            .or_insert(1);
        if times > 1 {
            plan.id = format!("{}-{times}", plan.id);
        }
    }
    plans.reverse();
    for (run, plan) in plans.iter().enumerate() {
        plan.members.iter().for_each(|&id| procs[id].run = run);
    }
    plans
}

fn plan(procs: &mut [Proc], mut groups: BTreeMap<Option<usize>, Vec<ProcId>>) -> Plan {
    let spanning = groups.remove(&None).unwrap_or_default();
    let mut attempts: Vec<Vec<ProcId>> = groups.into_values().collect();
    if attempts.is_empty() {
        attempts.push(Vec::new());
    }
    // The clock of the node with the first rank stands for the attempt.
    let started = |attempt: &[ProcId]| {
        let all = attempt.iter().map(|&id| &procs[id]);
        let lead = all
            .clone()
            .min_by_key(|proc| (place(proc).is_none(), place(proc)))?;
        let beside = all.filter(|proc| proc.machine == lead.machine);
        beside.map(|proc| proc.trace.header.unix_us).min()
    };
    // Attempts that all ran on one machine are put in order by its clock alone.
    let on = |attempt: &[ProcId], machine| {
        attempt
            .iter()
            .filter(|&&id| procs[id].machine == machine)
            .map(|&id| procs[id].first())
            .min()
    };
    let mut machines = attempts[0].iter().map(|&id| procs[id].machine);
    let common = machines.find(|&machine| {
        attempts
            .iter()
            .all(|attempt| on(attempt, machine).is_some())
    });
    attempts.sort_by_cached_key(|attempt| {
        common.map_or(started(attempt), |machine| on(attempt, machine))
    });
    // A process that only asked whether CUDA is there, before or after the ranks, is no attempt.
    let probes = |attempt: &[ProcId]| {
        let mut all = attempt.iter().map(|&id| &procs[id]);
        all.all(|proc| place(proc).is_none() && proc.trace.gpus.is_empty())
    };
    attempts.dedup_by(|later, earlier| {
        let one = probes(later) || probes(earlier);
        if one {
            earlier.append(later);
        }
        one
    });
    let latest_unix_us = attempts
        .last()
        .and_then(|last| started(last))
        .or(started(&spanning));
    let members: Vec<ProcId> = attempts
        .iter()
        .flatten()
        .chain(&spanning)
        .copied()
        .collect();
    let eldest = (attempts[0].iter().chain(&spanning)).map(|&id| procs[id].trace);
    let eldest = eldest.min_by_key(|trace| (trace.header.unix_us, &trace.header.id));
    let traces = || members.iter().map(|&id| procs[id].trace);
    let id = (traces().find_map(run_name).map(str::to_owned))
        .or_else(|| traces().find_map(claim::launcher_id))
        .or_else(|| eldest.map(|trace| trace.header.id.chars().take(8).collect()));
    let started_unix_us = eldest.map_or(0, |trace| trace.header.unix_us);
    for (number, attempt) in attempts.iter_mut().enumerate() {
        attempt
            .iter()
            .for_each(|&id| procs[id].attempt = Some(number));
        attempt.extend(&spanning);
    }
    Plan {
        id: id.unwrap_or_default(),
        attempts,
        members,
        started_unix_us,
        latest_unix_us: latest_unix_us.unwrap_or(0),
    }
}
