//! The one pass that sees what all detectors found. It links consequences to their causes, so that
//! one mistake is not told as several.

use foldhash::{HashMap, HashSet};

use super::gpu_imbalance::Peers;
use super::killed::{Death, SIGKILL};
use super::{Detected, FindingId, host_memory, out_of_memory};
use crate::Severity;
use crate::job::{GpuId, ProcId, Scope};
use crate::remedies::stray;
use crate::words::SECOND;

/// A launcher waits at least this long after asking a rank to end before it kills it.
const GRACE: u64 = 10 * SECOND;

/// Returns the ranks that their launcher ended after the attempt's first error.
pub(super) fn link(scope: Scope, found: &mut Detected) -> Vec<ProcId> {
    strays_from_sharing(scope, found);
    growth_at_refusals(found);
    explained_imbalances(scope, found);
    let ended = deaths_after_failure(scope, found);
    if found.killed.iter().any(|death| death.oom_killer.is_some()) {
        found
            .host_memory
            .retain(|pressure| pressure.cause != host_memory::Cause::Cgroup);
    }
    host_leaks(scope, found);
    let failed = found
        .subjects(scope)
        .iter()
        .any(|(_, one)| one.severity == Severity::Error);
    for missing in &mut found.missing_ranks {
        missing.job_failed |= failed;
    }
    ended
}

/// A leak on the host is why its node's cgroup is full, and why the kernel killed something there.
fn host_leaks(scope: Scope, found: &mut Detected) {
    let nodes: HashSet<usize> = found
        .host_growth
        .iter()
        .map(|leak| scope[leak.id].node)
        .collect();
    found.host_memory.retain(|pressure| {
        pressure.cause != host_memory::Cause::Cgroup
            || !nodes.contains(&scope[pressure.ids[0]].node)
    });
    for death in &mut found.killed {
        death.after_leak = nodes.contains(&scope[death.id].node);
    }
}

/// A rank that works on another's GPU still has its process group put on the idle GPU that the
/// launcher meant for it. The mistake is the sharing.
fn strays_from_sharing(scope: Scope, found: &mut Detected) {
    let sharing: HashSet<&ProcId> = found.shared_gpu.iter().flat_map(|one| &one.ranks).collect();
    found.stray_context.retain(|visit| {
        let follows = visit.cause == Some(stray::Cause::Collective)
            && sharing.contains(&visit.id)
            && scope[visit.id].local_rank == Some(visit.ordinal)
            && scope
                .at_home_on(visit.gpu)
                .all(|id| scope[id].rank.is_none());
        !follows
    });
}

/// What an evaluation piles up for want of `no_grad` is no leak. A leak that ran out is told once,
/// and a cache that a failure left is no news.
fn growth_at_refusals(found: &mut Detected) {
    let refusals = found.out_of_memory.iter();
    let fatal = refusals.filter(|refusal| !refusal.outcome.got_past());
    let causes: HashMap<(ProcId, Option<GpuId>), _> = fatal
        .map(|refusal| ((refusal.id, refusal.gpu()), refusal.cause()))
        .collect();
    found.memory_growth.retain_mut(|leak| {
        let cause = causes.get(&(leak.id, leak.gpu));
        leak.is_told = cause == Some(&out_of_memory::Cause::Growth);
        cause != Some(&out_of_memory::Cause::RetainedActivations)
    });
    found.idle_cache.retain(|_| causes.is_empty());
}

/// A GPU that a stray or a leak has filled is not called imbalanced too.
fn explained_imbalances(scope: Scope, found: &mut Detected) {
    let (mut explained, mut failed) = (HashSet::default(), false);
    for (id, one) in found.subjects(scope) {
        if id < FindingId::GpuImbalance && one.severity > Severity::Note {
            failed |= one.severity == Severity::Error;
            explained.extend(
                one.gpus
                    .into_iter()
                    .filter(|_| id != FindingId::OutOfMemory),
            );
        }
    }
    // An imbalance can be why a working set did not fit.
    let fatal = found
        .out_of_memory
        .iter()
        .filter(|refusal| !refusal.outcome.got_past());
    let others = fatal.filter(|refusal| refusal.cause() != out_of_memory::Cause::WorkingSet);
    explained.extend(others.filter_map(|refusal| refusal.gpu()));
    // Ranks that a failure cut short never reached their peaks.
    found.gpu_imbalance.retain(|excess| {
        !(explained.contains(&excess.heavy.gpu) || failed && excess.peers == Peers::OtherRanks)
    });
}

/// One failure takes a whole job down, as the launcher ends the other ranks. Those are a remark on
/// the failure or, where no finding tells of it, one note.
fn deaths_after_failure(scope: Scope, found: &mut Detected) -> Vec<ProcId> {
    let errors = found
        .subjects(scope)
        .into_iter()
        .filter(|(id, one)| *id < FindingId::Killed && one.severity == Severity::Error);
    let in_error: HashSet<ProcId> = errors.flat_map(|(_, one)| one.procs).collect();
    let failed = scope.workers_that(|proc| proc.exited_badly());
    let mut first_exit: HashMap<usize, u64> = HashMap::default();
    for proc in failed.iter().map(|&id| &scope[id]) {
        let first = first_exit.entry(proc.machine).or_insert(u64::MAX);
        *first = proc.last().min(*first);
    }
    let exit_beside = |death: &Death| first_exit.get(&scope[death.id].machine).copied();
    let has_own_cause = |death: &Death| {
        let after_grace =
            exit_beside(death).is_some_and(|exit| scope[death.id].last() > exit + GRACE);
        let unasked = !death.was_asked() && !after_grace;
        death.child.is_some() || death.signal.is_some() && (death.oom_killer.is_some() || unasked)
    };
    let deaths = std::mem::take(&mut found.killed);
    let fatal_death = deaths
        .iter()
        .any(|one| has_own_cause(one) && one.severity == Severity::Error);
    let is_unexplained = |death: &&Death| death.signal.is_none() && scope[death.id].is_worker();
    let unexplained = deaths.iter().filter(is_unexplained).count();
    // Without a wait status, an exit and a death can each be the other's cause. A launcher ends all
    // the other ranks, while a death makes the others fail, so the fewer are taken to be first.
    let followed = |death: &Death| {
        let (proc, exit) = (&scope[death.id], exit_beside(death));
        let could_follow =
            exit.is_none_or(|exit| proc.last_possible().saturating_add(SECOND) >= exit);
        let outnumber =
            !failed.is_empty() && (death.signal.is_some() || unexplained >= failed.len());
        let after_failure = exit.is_some_and(|exit| proc.last() > exit)
            || could_follow && (outnumber || !in_error.is_empty());
        !has_own_cause(death) && (fatal_death || death.oom_killer.is_none() && after_failure)
    };
    let (mut ended, mut own): (Vec<Death>, Vec<Death>) = deaths.into_iter().partition(followed);
    ended.retain(|death| scope[death.id].is_worker() && !in_error.contains(&death.id));
    // A rank that was refused and then aborted has its finding already.
    own.retain(|one| {
        one.child.is_some() || one.signal == Some(SIGKILL) || !in_error.contains(&one.id)
    });
    if own.iter().any(|death| death.severity > Severity::Note) {
        own.retain(|death| death.severity > Severity::Note);
    }
    found.killed = own;
    if in_error.is_empty() && !fatal_death {
        found.killed.extend(ended.drain(..).map(Death::by_launcher));
    }
    ended.iter().map(|death| death.id).collect()
}
