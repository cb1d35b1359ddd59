//! Tells an attempt's ranks from its launchers, loader workers and helpers.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};

use super::claim::{Source, launcher_in, title_numbers};
use super::{Proc, ProcId};
use crate::Role;

/// Up to this many allocations and launches can be a library's set-up, not work.
const SET_UP: u64 = 16;
/// Kernels that run beside this much memory are work, however few.
const SET_UP_BYTES: u64 = 128 * crate::words::MIB;

fn is_loader_worker(proc: &Proc) -> bool {
    proc.trace.header.name.as_deref() == Some("pt_data_worker")
        || proc.trace.stacks().any(|stack| stack.reading.loader_worker)
}

/// A place in the job: the rank, the local rank, and whether the rank is inferred.
type Seat = (u32, Option<u32>, bool);

/// The seats that processes claim. Several may claim one.
fn claimed_seats(procs: &[Proc], members: &[ProcId]) -> BTreeMap<ProcId, Seat> {
    let leaders = || {
        members
            .iter()
            .map(|&id| &procs[id])
            .filter(|p| p.attempt.is_some() && !p.follower)
    };
    // `RANK` is the node's number, not the process's, where spawned siblings share it.
    let mut stated = HashSet::default();
    let mut spawned = leaders().filter(|proc| proc.trace.spawn_index.is_some());
    let shared = spawned.any(|proc| {
        proc.claim
            .is_some_and(|claim| !stated.insert(claim.place()))
    });
    let by_spawn = |proc: &Proc| {
        let own = proc
            .claim
            .is_some_and(|claim| matches!(claim.source, Source::Rank | Source::LocalRank));
        proc.trace.spawn_index.filter(|_| shared || !own)
    };
    let local = |proc: &Proc| by_spawn(proc).or_else(|| proc.claim?.local);
    let per_node = leaders()
        .filter_map(local)
        .max()
        .unwrap_or(0)
        .saturating_add(1);
    let nodes: BTreeSet<_> = (leaders())
        .map(|p| {
            (
                p.claim.filter(|_| by_spawn(p).is_some()).map(|c| c.place()),
                &p.trace.header.host,
                p.node,
            )
        })
        .collect();
    let order: HashMap<usize, u32> = nodes.iter().map(|node| node.2).zip(0..).collect();
    let by_node = |proc: &Proc, stated: Option<u32>, local: u32| {
        let node = stated.or(order.get(&proc.node).copied()).unwrap_or(0);
        let inferred = stated.is_none() && order.len() > 1;
        (
            node.saturating_mul(per_node).saturating_add(local),
            Some(local),
            inferred,
        )
    };
    let seat = |proc: &Proc| match (by_spawn(proc), proc.claim) {
        (Some(index), _) => Some(by_node(proc, None, index)),
        (None, Some(claim)) => match claim.rank {
            Some(rank) => Some((rank, claim.local, false)),
            None => Some(by_node(proc, claim.node, claim.local?)),
        },
        (None, None) => None,
    };
    let mut seats = BTreeMap::new();
    for &id in members.iter().filter(|&&id| procs[id].attempt.is_some()) {
        let mut line = std::iter::successors(Some(&procs[id]), |proc| Some(&procs[proc.parent?]));
        let leader = line
            .find(|proc| !proc.follower)
            .filter(|_| procs[id].claim.is_some() || !procs[id].follower);
        seats.extend(leader.and_then(seat).map(|seat| (id, seat)));
    }
    // Under Lightning, a node's first rank starts the others.
    let taken: HashSet<u32> = seats.values().map(|seat| seat.0).collect();
    for child in leaders().filter(|proc| by_spawn(proc).is_none()) {
        let (Some(parent), Some(claim)) = (child.parent, child.claim) else {
            continue;
        };
        let first = match procs[parent].claim.filter(|own| own.source == claim.source) {
            Some(_) => seat(&procs[parent]),
            None => seat(child).and_then(|(rank, local, inferred)| {
                Some((rank.checked_sub(local?)?, Some(0), inferred))
            }),
        };
        let is_launcher = launcher_in(&procs[parent].trace.header.command).is_some();
        if procs[parent].has_context() && !is_launcher {
            seats.extend(
                first
                    .filter(|seat| !taken.contains(&seat.0))
                    .map(|seat| (parent, seat)),
            );
        }
    }
    seats
}

/// Sets `role`, the ranks, `serves` and `workless` for one attempt.
pub(super) fn assign(procs: &mut [Proc], members: &[ProcId]) {
    let busiest = members
        .iter()
        .map(|&id| procs[id].activity())
        .max()
        .unwrap_or(0);
    let most_launches = members
        .iter()
        .map(|&id| procs[id].launches())
        .max()
        .unwrap_or(0);
    for &id in members {
        let proc = &mut procs[id];
        let loader = is_loader_worker(proc);
        let held: u64 = proc.trace.used().map(|(_, usage)| usage.totals.peak).sum();
        // A framework may reserve much memory as it starts, but it runs nothing on it.
        // Launches show only in a later sample, which a trace that ends abruptly may lack.
        let quiet_for = proc.trace.progress.t.saturating_sub(proc.trace.last_work_t);
        let cut_short = proc.trace.exit.is_none() && quiet_for < crate::words::SECOND / 2;
        let computes = (proc.launches() > 0 || cut_short) && held >= SET_UP_BYTES;
        let slight = proc.activity() <= SET_UP && proc.activity() * 10 <= busiest && !computes;
        let few_launches = proc.launches() <= SET_UP && proc.launches() * 10 <= most_launches;
        proc.role = if loader {
            Role::LoaderWorker
        } else {
            Role::Helper
        };
        proc.workless = slight && busiest > 0 || loader && few_launches;
    }
    let mut rivals: BTreeMap<u32, Vec<(ProcId, Seat)>> = BTreeMap::new();
    for (id, seat) in claimed_seats(procs, members) {
        procs[id].serves = Some(seat.0);
        if procs[id].role != Role::LoaderWorker
            && launcher_in(&procs[id].trace.header.command).is_none()
        {
            rivals.entry(seat.0).or_default().push((id, seat));
        }
    }
    if share_a_task(procs, members, &rivals) {
        rivals.clear();
        members.iter().for_each(|&id| procs[id].serves = None);
    }
    let mut seated: Vec<(ProcId, Seat)> = (rivals.into_values())
        .filter_map(|rivals| {
            rivals.into_iter().max_by_key(|&(id, _)| {
                let proc = &procs[id];
                (
                    proc.activity() > 0,
                    proc.has_context(),
                    !proc.follower,
                    proc.activity(),
                )
            })
        })
        .collect();
    let mut main = None;
    if seated.is_empty() {
        match unclaimed_workers(procs, members).as_slice() {
            [only] => main = Some(*only),
            several => {
                seated = several
                    .iter()
                    .zip(0..)
                    .map(|(&id, rank)| (id, (rank, None, true)))
                    .collect()
            }
        }
    }
    for &(id, (rank, local, inferred)) in &seated {
        let proc = &mut procs[id];
        (proc.role, proc.rank, proc.serves) = (Role::Rank, Some(rank), Some(rank));
        (proc.local_rank, proc.rank_inferred, proc.workless) = (local, inferred, false);
    }
    if let Some(id) = main {
        (procs[id].role, procs[id].workless) = (Role::Main, false);
    }
    for id in seated.iter().map(|&(id, _)| id).chain(main) {
        let mut above = procs[id].parent;
        while let Some(parent) = above.filter(|&parent| !procs[parent].is_worker()) {
            (procs[parent].role, procs[parent].serves) = (Role::Launcher, None);
            above = procs[parent].parent;
        }
    }
    for &id in members {
        if procs[id].role == Role::Helper && launcher_in(&procs[id].trace.header.command).is_some()
        {
            (procs[id].role, procs[id].serves) = (Role::Launcher, None);
        }
        if !procs[id].is_worker() {
            let mut line = std::iter::successors(procs[id].parent, |&above| procs[above].parent);
            let served = line.find(|&above| procs[above].is_worker());
            procs[id].serves = served.map_or(procs[id].serves, |rank| procs[rank].rank);
            // Where no process has worked yet, a helper's context is still not a rank's.
            procs[id].workless |= procs[id].activity() == 0;
        }
    }
}

/// Whether a scheduler's rank is that of a task which starts several workers, who all inherit it.
/// So it is with a batch script, and with any task whose workers number themselves in titles.
fn share_a_task(
    procs: &[Proc],
    members: &[ProcId],
    rivals: &BTreeMap<u32, Vec<(ProcId, Seat)>>,
) -> bool {
    let claimants = || rivals.values().flatten().map(|&(id, _)| &procs[id]);
    let from_scheduler = |proc: &Proc| {
        proc.trace.spawn_index.is_none()
            && proc
                .claim
                .is_some_and(|claim| matches!(claim.source, Source::Slurm | Source::Mpi))
    };
    if rivals.values().all(|rivals| rivals.len() == 1) || !claimants().all(from_scheduler) {
        return false;
    }
    let workers = unclaimed_workers(procs, members);
    let only_task = claimants().all(|proc| {
        proc.claim
            .is_some_and(|claim| claim.rank == Some(0) && claim.world <= Some(1))
    });
    let titled = workers
        .iter()
        .all(|&id| !title_numbers(procs[id].trace).is_empty());
    workers.len() > rivals.len() && (only_task || titled)
}

/// The working processes of a job that states no ranks, in the order of their start.
fn unclaimed_workers(procs: &[Proc], members: &[ProcId]) -> Vec<ProcId> {
    let may_work = |&id: &ProcId| {
        procs[id].role != Role::LoaderWorker
            && launcher_in(&procs[id].trace.header.command).is_none()
    };
    let all = || members.iter().copied().filter(may_work);
    let mut workers: Vec<ProcId> = all()
        .filter(|&id| procs[id].has_context() && !procs[id].workless)
        .collect();
    if workers.is_empty() {
        workers.extend(all().min_by_key(|&id| procs[id].born()));
    }
    // A working parent is the main process, unless its children do the job's work.
    let working: HashSet<ProcId> = workers.iter().copied().collect();
    let has_working_parent = |&id: &ProcId| {
        procs[id]
            .parent
            .is_some_and(|parent| working.contains(&parent))
    };
    let (children, parents): (Vec<ProcId>, Vec<ProcId>) =
        workers.into_iter().partition(has_working_parent);
    let most = |ids: &[ProcId]| ids.iter().map(|&id| procs[id].activity()).max();
    let children_lead =
        parents.len() == 1 && children.len() > 1 && most(&children) > most(&parents);
    let mut workers = if children_lead { children } else { parents };
    workers.sort_by_cached_key(|&id| {
        (
            title_numbers(procs[id].trace),
            &procs[id].trace.header.host,
            procs[id].birth_order(),
        )
    });
    workers
}
