//! Sorts processes into runs, and each run into attempts.
//!
//! On each machine, the processes that one parent started together are a *batch*. Batches that
//! agree on the launch's variables and share no rank are one attempt. Attempts that one launcher
//! started, or that the user named alike, are one run. Times are compared only within a machine.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashSet};

use super::claim::{self, Source, is_bystander, is_offspring, launcher_in, run_name};
use super::{Proc, ProcId};
use crate::words::SECOND;

/// Ranks of one launch start within this time of each other's lives.
const LAUNCH_GAP: u64 = 60 * SECOND;
/// Processes that are started in one go start within this time.
const ONE_GO: u64 = 2 * SECOND;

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

/// What a common parent says of its children.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Bond {
    /// Nothing: it is a shell, or something else that may start unrelated jobs.
    None,
    /// It runs under the preload, so children that live at the same time are one job.
    Loose,
    /// It is their launcher: they are one run.
    Launcher,
}

/// A process, traced or not: its machine, PID namespace, pid and start.
type Anchor = (usize, Option<u64>, u32, Option<u64>);
type Place = (Option<(u32, u32)>, Option<u32>);
type Signature<'a> = Vec<(&'static str, &'a str)>;

struct Batch<'a> {
    members: Vec<ProcId>,
    places: HashMap<Place, ProcId>,
    signature: Option<(Signature<'a>, Option<&'a str>)>,
    first: u64,
    last: u64,
}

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

fn anchor(procs: &[Proc], id: ProcId) -> (Anchor, Bond) {
    let proc = &procs[id];
    let header = &proc.trace.header;
    let at = |pid, ticks| (proc.machine, header.pid_ns, pid, ticks);
    // A server may start its workers through several engines, and they are still one launch.
    if let Some(root) = std::iter::successors(proc.parent, |&above| procs[above].parent).last() {
        let root = &procs[root].trace.header;
        return (at(root.pid, root.start_ticks), Bond::Launcher);
    }
    // A launcher may start each rank through a wrapper script.
    let beyond_wrappers = header
        .ancestors
        .iter()
        .find(|ancestor| !is_bystander(ancestor));
    if let Some(launcher) = beyond_wrappers.filter(|found| launcher_in(&found.command).is_some()) {
        return (at(launcher.pid, launcher.start_ticks), Bond::Launcher);
    }
    let Some(parent) = header.ancestors.first() else {
        return (at(header.pid, header.start_ticks), Bond::None);
    };
    let served = header
        .command
        .first()
        .is_some_and(|title| title.starts_with("ray::"));
    let bond = if is_bystander(parent) {
        Bond::None
    } else if served {
        Bond::Loose
    } else if is_offspring(proc.trace) || proc.trace.var("TORCHELASTIC_RESTART_COUNT") > Some("0") {
        Bond::Launcher
    } else if parent.preloaded == Some(true) {
        Bond::Loose
    } else {
        Bond::None
    };
    (at(parent.pid, parent.start_ticks), bond)
}

/// A command line without its numbers.
fn shape(proc: &Proc) -> String {
    let characters = proc
        .trace
        .header
        .command
        .iter()
        .flat_map(|argument| argument.chars());
    characters.filter(|c| !c.is_ascii_digit()).collect()
}

impl<'a> Batch<'a> {
    fn signature_of(proc: &Proc<'a>) -> Option<(Signature<'a>, Option<&'a str>)> {
        let restarts = proc.trace.var("TORCHELASTIC_RESTART_COUNT");
        proc.claim.map(|_| (claim::signature(proc.trace), restarts))
    }

    fn admits(&self, procs: &[Proc<'a>], proc: &Proc<'a>, bond: Bond) -> bool {
        let eldest = &procs[self.members[0]];
        let overlaps = proc.born() <= self.last;
        let related = bond > Bond::None || run_name(proc.trace).is_some();
        let Some(place) = place(proc) else {
            let together = proc.born() <= eldest.first() + 20_000
                && self.places.is_empty()
                && shape(proc) == shape(eldest);
            let in_one_go = bond == Bond::Launcher && proc.born() <= eldest.born() + ONE_GO / 20;
            return in_one_go || overlaps && (related || together);
        };
        if self.places.is_empty() {
            return overlaps && related;
        }
        let own = Self::signature_of(proc);
        if own.is_some() && self.signature.is_some() && own != self.signature {
            return false;
        }
        match self.places.get(&place).map(|&holder| &procs[holder]) {
            None => proc.born() <= self.last.saturating_add(LAUNCH_GAP),
            // A place that is taken means a new launch, unless both only inherited it.
            Some(holder) => {
                bond > Bond::None
                    && place.1.is_none()
                    && proc.born() <= holder.last_known()
                    && (proc.born() <= holder.born() + ONE_GO && is_offspring(proc.trace)
                        || shape(proc) != shape(holder))
            }
        }
    }

    fn add(&mut self, id: ProcId, proc: &Proc<'a>) {
        self.members.push(id);
        self.places.extend(place(proc).map(|place| (place, id)));
        self.signature = self.signature.take().or_else(|| Self::signature_of(proc));
        self.first = self.first.min(proc.born());
        self.last = self.last.max(proc.last_known());
    }
}

/// Splits the leaders into batches, and joins in `runs` those that one launcher started.
fn batches<'a>(procs: &[Proc<'a>], leaders: &[ProcId], runs: &mut Sets) -> Vec<Batch<'a>> {
    let mut families: BTreeMap<_, Vec<(ProcId, Bond)>> = BTreeMap::new();
    for &id in leaders {
        let (mut anchor, bond) = anchor(procs, id);
        let name = run_name(procs[id].trace);
        if name.is_some() && bond < Bond::Launcher {
            anchor = (anchor.0, None, 0, None);
        }
        families.entry((anchor, name)).or_default().push((id, bond));
    }
    let mut all = Vec::new();
    for mut family in families.into_values() {
        family.sort_by_key(|&(id, _)| (procs[id].born(), procs[id].pid()));
        let restarted = family.iter().any(|&(_, bond)| bond == Bond::Launcher);
        let mut own: Vec<Batch> = Vec::new();
        for &(id, bond) in &family {
            let proc = &procs[id];
            let mut recent = own.iter_mut().rev().take(4);
            if let Some(batch) = recent.find(|batch| batch.admits(procs, proc, bond)) {
                batch.add(id, proc);
            } else {
                let (members, places) = (Vec::new(), HashMap::default());
                let mut batch = Batch {
                    members,
                    places,
                    signature: None,
                    first: u64::MAX,
                    last: 0,
                };
                batch.add(id, proc);
                own.push(batch);
            }
            if restarted {
                runs.join(id, family[0].0);
            }
        }
        all.extend(own);
    }
    all
}

/// The batches that hold one position in a launch, such as "ranks 8 and up", the oldest first.
type Slot = Vec<usize>;

/// Joins in `attempts` the batches of one launch.
fn join_batches(procs: &[Proc], batches: &[Batch], attempts: &mut Sets) {
    let lead = |batch: usize| &procs[batches[batch].members[0]];
    // Places that every node has, such as `mp.spawn`'s indices, count as the node's own.
    let places = |batch: usize| {
        let members = batches[batch].members.iter().map(|&id| &procs[id]);
        let all = members.map(|proc| match proc.claim {
            Some(claim) if claim.rank.or(claim.node).is_some() => (None, place(proc)),
            _ => (Some(proc.node), place(proc)),
        });
        all.collect::<Vec<_>>()
    };
    let mut launches: BTreeMap<Signature, BTreeMap<_, Slot>> = BTreeMap::new();
    for (index, batch) in batches.iter().enumerate() {
        let own = batch
            .signature
            .as_ref()
            .map(|(signature, _)| signature.clone());
        let signature = own.unwrap_or_else(|| claim::signature(lead(index).trace));
        let names_a_job = |&(name, value): &(&str, &str)| match name {
            // Spawned ranks that meet at another machine are part of a job that spans nodes.
            "MASTER_ADDR" => {
                !batch.places.is_empty() && value != "localhost" && !value.starts_with("127.")
            }
            _ => matches!(name, "GPUWATCH_RUN" | "SLURM_JOB_ID" | "RAY_JOB_ID"),
        };
        if batch.signature.is_some() || signature.iter().any(names_a_job) {
            let ranked =
                |(_, place): &(_, Option<Place>)| place.is_some() || batch.places.is_empty();
            let position = places(index).into_iter().filter(ranked).min();
            launches
                .entry(signature)
                .or_default()
                .entry(position)
                .or_default()
                .push(index);
        }
    }
    for slots in launches.into_values() {
        let mut slots: Vec<Slot> = slots.into_values().collect();
        for slot in &mut slots {
            let one_machine = slot
                .iter()
                .all(|&b| lead(b).machine == lead(slot[0]).machine);
            slot.sort_by_key(|&b| {
                if one_machine {
                    batches[b].first
                } else {
                    lead(b).trace.header.unix_us
                }
            });
        }
        slots.sort_by_key(|slot| std::cmp::Reverse(slot.len()));
        let mut found: Vec<(usize, HashSet<_>)> = Vec::new();
        for slot in slots {
            let in_step = slot.len() == found.len();
            let known = found.len();
            for (order, &batch) in slot.iter().enumerate() {
                let own = places(batch);
                let fits = |&index: &usize| {
                    let (other, taken) = &found[index];
                    let (a, b) = (&batches[batch], &batches[*other]);
                    let apart = a.first > b.last.saturating_add(LAUNCH_GAP)
                        || b.first > a.last.saturating_add(LAUNCH_GAP);
                    !(lead(batch).machine == lead(*other).machine && apart)
                        && own.iter().all(|place| {
                            place.1.is_none() && place.0.is_none() || !taken.contains(place)
                        })
                };
                let distance = |&index: &usize| {
                    let clock = |batch| lead(batch).trace.header.unix_us;
                    clock(batch).abs_diff(clock(found[index].0))
                };
                // Where every node saw as many launches, order decides and no clock is asked.
                let by_order = Some(order).filter(|_| in_step).filter(fits);
                match by_order.or_else(|| (0..known).filter(fits).min_by_key(distance)) {
                    Some(index) => {
                        attempts.join(
                            batches[batch].members[0],
                            batches[found[index].0].members[0],
                        );
                        found[index].1.extend(own);
                    }
                    None => found.push((batch, own.into_iter().collect())),
                }
            }
        }
    }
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
