//! `killed`: a process ended without exiting.
//!
//! One failure takes a whole job down, as the launcher ends the other ranks. Those are a remark on
//! the failure, and no finding of their own.

use foldhash::{HashMap, HashSet};
use gpuwatch_trace::{Child, Host};
use serde_json::json;

use super::{Mistake, Scope, agree, distinct, gather};
use crate::fold::HostSide;
use crate::job::{Proc, ProcId};
use crate::words::{self, SECOND, bytes, count};
use crate::{End, Finding, FindingId, Severity};

const SIGKILL: i32 = 9;
/// Hang-up, interrupt, a closed pipe and a plain `kill`: somebody asked it to stop.
const REQUESTS: &[i32] = &[1, 2, 13, 15];
/// The signals by which a program's own fault ends it.
const CRASHES: &[i32] = &[4, 5, 6, 7, 8, 11, 31];
/// A launcher waits at least this long after asking before it kills.
const GRACE: u64 = 10 * SECOND;

struct Death<'a> {
    /// The process or, for a child without a trace, its parent.
    id: ProcId,
    child: Option<&'a Child>,
    signal: Option<i32>,
    /// A reading of the cgroup, if its count of kills by the kernel rose.
    kernel: Option<&'a Host>,
    severity: Severity,
}

fn asked(signal: Option<i32>) -> bool {
    signal.is_some_and(|signal| REQUESTS.contains(&signal))
}

/// For each node on which the kernel killed something during the attempt, the latest reading.
fn kernel_kills<'a>(scope: Scope<'_, 'a>) -> HashMap<usize, &'a Host> {
    let rose = |proc: &Proc| {
        proc.trace
            .host
            .oom_kills
            .is_some_and(|(first, last)| last > first)
    };
    let witnesses = scope.procs().filter(|(_, proc)| rose(proc));
    witnesses
        .filter_map(|(_, proc)| Some((proc.node, proc.trace.host.latest.as_deref()?)))
        .collect()
}

fn deaths<'a>(scope: Scope<'_, 'a>) -> Vec<Death<'a>> {
    let kills = kernel_kills(scope);
    let traced: HashSet<(ProcId, u32)> = scope
        .job
        .procs
        .iter()
        .filter_map(|proc| Some((proc.parent?, proc.pid())))
        .collect();
    let mut all = Vec::new();
    for (id, proc) in scope.procs() {
        let kernel = |signal: Option<i32>| {
            kills
                .get(&proc.node)
                .copied()
                .filter(|_| signal.is_none_or(|signal| signal == SIGKILL))
        };
        let mattered =
            |parent: Option<&Proc>| parent.is_none_or(|parent| parent.status() != Some(0));
        let signal = proc.signal();
        if proc.end == End::Killed && (proc.is_worker() || !asked(signal)) {
            let severity = match proc.is_worker() {
                _ if asked(signal) => Severity::Warning,
                true => Severity::Error,
                false if kernel(signal).is_some() => Severity::Error,
                false if signal.is_some() && mattered(proc.parent.map(|parent| &scope[parent])) => {
                    Severity::Warning
                }
                false => Severity::Note,
            };
            all.push(Death {
                id,
                child: None,
                signal,
                kernel: kernel(signal),
                severity,
            });
        }
        let untraced = |child: &&Child| {
            child.signal.is_some() && !asked(child.signal) && !traced.contains(&(id, child.pid))
        };
        for child in proc.trace.host.children.iter().filter(untraced) {
            let severity = match kernel(child.signal) {
                Some(_) => Severity::Error,
                None if proc.exited_badly() => Severity::Error,
                None if mattered(Some(proc)) => Severity::Warning,
                None => Severity::Note,
            };
            all.push(Death {
                id,
                child: Some(child),
                signal: child.signal,
                kernel: kernel(child.signal),
                severity,
            });
        }
    }
    all
}

pub(super) fn add(scope: Scope, found: &mut Vec<Mistake>) {
    let mut deaths = deaths(scope);
    if deaths.is_empty() {
        return;
    }
    let failure = found
        .iter()
        .position(|mistake| mistake.lead().severity == Severity::Error);
    let failed: Vec<ProcId> = scope
        .workers()
        .filter(|(_, proc)| proc.exited_badly())
        .map(|(id, _)| id)
        .collect();
    let mut first_exit: HashMap<usize, u64> = HashMap::default();
    for proc in failed.iter().map(|&id| &scope[id]) {
        first_exit
            .entry(proc.machine)
            .and_modify(|first| *first = proc.last().min(*first))
            .or_insert(proc.last());
    }
    let by_force = |death: &Death| {
        let proc = &scope[death.id];
        let after_grace = first_exit
            .get(&proc.machine)
            .is_some_and(|&exit| proc.last() > exit + GRACE);
        death.child.is_some()
            || death.kernel.is_some() && death.signal.is_some()
            || death.signal.is_some() && !asked(death.signal) && !after_grace
    };
    let forced = deaths
        .iter()
        .any(|death| by_force(death) && death.severity == Severity::Error);
    let unknown = deaths
        .iter()
        .filter(|death| death.signal.is_none() && scope[death.id].is_worker())
        .count();
    // Without a wait status, an exit and a death can each be the other's cause. A launcher ends all
    // the other ranks, while a death makes the others fail, so the fewer are taken to be first.
    let followed = |death: &Death| {
        let proc = &scope[death.id];
        let exit = first_exit.get(&proc.machine);
        let could_follow =
            exit.is_none_or(|&exit| proc.last_possible().saturating_add(SECOND) >= exit);
        let after_exit = exit.is_some_and(|&exit| proc.last() > exit)
            || !failed.is_empty()
                && could_follow
                && (death.signal.is_some() || unknown >= failed.len());
        !by_force(death)
            && (forced
                || death.kernel.is_none() && (failure.is_some() && could_follow || after_exit))
    };
    let ended: Vec<ProcId> = deaths
        .iter()
        .filter(|death| followed(death))
        .map(|death| death.id)
        .collect();
    deaths.retain(|death| !followed(death));
    // A rank that was refused and then aborted has been spoken of.
    let refused = failure.map(|_| {
        found
            .iter()
            .flat_map(|mistake| &mistake.findings)
            .filter(|f| f.severity == Severity::Error)
    });
    let refused: HashSet<usize> = refused
        .into_iter()
        .flatten()
        .flat_map(|finding| finding.processes.iter().copied())
        .collect();
    let spoken_of = |id: ProcId| refused.contains(&scope.place_of[&id]);
    deaths.retain(|death| {
        death.child.is_some() || death.signal == Some(SIGKILL) || !spoken_of(death.id)
    });
    if deaths.iter().any(|death| death.severity > Severity::Note) {
        deaths.retain(|death| death.severity > Severity::Note);
    }
    let same = |death: &Death| {
        (
            std::cmp::Reverse(death.severity),
            death.child.is_some(),
            death.signal,
            death.kernel.is_some(),
        )
    };
    let before = found.len();
    found.extend(gather(
        &deaths,
        same,
        |death| scope.nodes[&scope[death.id].node],
        |hits| describe(scope, hits, &failed),
    ));

    let ended: Vec<ProcId> = ended
        .into_iter()
        .filter(|&id| scope[id].is_worker() && !spoken_of(id))
        .collect();
    if ended.is_empty() {
        return;
    }
    let sure = ended.iter().all(|&id| scope[id].signal().is_some());
    let how = if sure {
        "ended by the launcher"
    } else {
        "ended, most likely by the launcher"
    };
    let was = agree(ended.len(), "was", "were");
    match failure.or((found.len() > before && forced).then_some(before)) {
        Some(first) => {
            found[first].remark("note", &format!("{} {was} then {how}", scope.who(&ended)));
            let ranks = distinct(ended.iter().filter_map(|&id| scope[id].rank));
            found[first].findings[0].fact("ended_ranks", ranks);
        }
        None => {
            let summary = format!(
                "after {} failed, {} {was} {how}",
                scope.who(&failed),
                scope.who(&ended)
            );
            let mut finding =
                scope.finding(FindingId::Killed, Severity::Note, &ended, &[], summary);
            finding.advise(
                format!("read the error that {} printed", scope.who(&failed)),
                None,
            );
            finding.fact(
                "failed_ranks",
                distinct(failed.iter().filter_map(|&id| scope[id].rank)),
            );
            found.push(finding.into());
        }
    }
}

fn describe(scope: Scope, hits: &[&Death], failed: &[ProcId]) -> Finding {
    let death = hits[0];
    let (proc, trace) = (&scope[death.id], scope[death.id].trace);
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let who = match death.child {
        Some(child) if hits.len() == 1 => {
            format!("child process {} of {}", child.pid, scope.who(&ids))
        }
        Some(_) => format!(
            "{} of {}",
            count(hits.len(), "child process"),
            scope.who(&ids)
        ),
        None => scope.who(&ids),
    };
    let was = agree(hits.len(), "was", "were");
    let summary = match (death.signal, death.kernel) {
        (Some(_), Some(_)) => {
            format!("{who} {was} killed by the kernel: the host ran out of memory")
        }
        (None, Some(_)) => {
            format!("{who} ended without exiting, and the kernel's OOM killer was at work")
        }
        (Some(signal), None) => format!("{who} {was} killed by {}", words::signal(signal)),
        (None, None) => format!("{who} ended without exiting"),
    };
    let homes = |id: ProcId| {
        scope.job[id]
            .homes
            .iter()
            .flatten()
            .map(move |home| scope[id].gpus[home])
    };
    let gpus: Vec<_> = ids
        .iter()
        .filter(|_| death.child.is_none())
        .flat_map(|&id| homes(id))
        .collect();
    let mut finding = scope.finding(FindingId::Killed, death.severity, &ids, &gpus, summary);
    match death.child {
        Some(child) => {
            let fork = trace
                .host
                .forks
                .iter()
                .rfind(|fork| fork.child == Some(child.pid));
            scope.locate(
                &mut finding,
                death.id,
                fork.and_then(|fork| trace.stack(fork.site)),
                child.t,
            );
            finding.pids = distinct(hits.iter().filter_map(|hit| Some(hit.child?.pid)));
            finding.fact("parent_pid", proc.pid());
        }
        None => {
            let site = trace
                .idle
                .as_ref()
                .and_then(|idle| idle.site)
                .or(trace.last_site);
            scope.locate(&mut finding, death.id, trace.stack(site), trace.progress.t);
            let live: u64 = trace.used().map(|(_, usage)| usage.totals.live).sum();
            let state = if trace.idle.as_ref().is_some_and(|idle| idle.site.is_some()) {
                "was waiting at this line"
            } else {
                "had last allocated at this line"
            };
            let line = finding
                .site
                .as_ref()
                .map_or(String::new(), |_| format!(", and {state}"));
            let when = words::duration(trace.progress.t);
            finding.say(
                "last",
                format!(
                    "when last seen, {when} after it started CUDA, {} held {} of GPU memory{line}",
                    scope.name(death.id),
                    bytes(live)
                ),
            );
            finding.fact("live_bytes", live);
        }
    }
    let host = death.kernel.or(trace.host.latest.as_deref());
    let limit = host.and_then(|host| host.cgroup_memory_limit_bytes);
    let fullest = trace.host.fullest_cgroup.as_deref();
    let tight = fullest.and_then(HostSide::cgroup_share) >= Some(0.9)
        && death.signal.is_none_or(|signal| signal == SIGKILL);
    let used = fullest
        .and_then(HostSide::cgroup_held)
        .zip(limit)
        .map(|(used, limit)| {
            format!(
                "the cgroup was seen to use {} of its {}",
                bytes(used),
                bytes(limit)
            )
        });
    let more_memory =
        "raise the job's host memory limit, or use fewer loader workers and less prefetching";
    if death.kernel.is_some() {
        finding.say(
            "why",
            format!(
                "the cgroup's count of OOM kills rose{}",
                used.map_or(String::new(), |used| format!("; {used}"))
            ),
        );
        finding.advise(more_memory, None);
    } else if let Some(used) = used.filter(|_| tight) {
        finding.say("why", format!("perhaps the kernel's OOM killer: {used}"));
        finding.advise(
            format!("look for \"Killed process\" in dmesg; if it is there, {more_memory}"),
            None,
        );
    } else if asked(death.signal) {
        finding.advise("nothing, if you stopped the job; otherwise look for a time limit or a preemption in the scheduler's log", None);
    } else if death.signal.is_some_and(|signal| CRASHES.contains(&signal)) {
        let python = trace.stacks().any(|stack| !stack.python.is_empty());
        match python {
            true => finding.advise(
                "it crashed in native code; run it again with a Python traceback on crashes",
                Some("export PYTHONFAULTHANDLER=1".into()),
            ),
            false => finding.advise(
                "it crashed; run it again under a debugger, or with core dumps on",
                None,
            ),
        }
    } else if death.signal.is_some() {
        finding.say("why", "the traces do not show who sent the signal, and have no sign of the kernel's OOM killer");
        finding.advise("nothing, if its parent or you ended it on purpose; otherwise check dmesg and the scheduler's log", None);
    } else {
        finding.say(
            "why",
            "only a signal ends a process so, and the traces show no sign of the kernel's OOM killer",
        );
        let witness = match proc.rank {
            Some(_) => "the launcher's log names the signal and the first rank to go",
            None => "its exit status in the shell, less 128, is the signal's number",
        };
        finding.advise(
            format!("{witness}; also check dmesg and the scheduler's log"),
            None,
        );
    }
    if !failed.is_empty() && death.child.is_none() {
        finding.say(
            "note",
            format!("{} exited with an error too", scope.who(failed)),
        );
    }
    finding.fact("signal", death.signal);
    finding.fact("oom_killer", death.kernel.is_some());
    let cgroup = |host: &Host| json!({"limit_bytes": limit, "used_bytes": host.cgroup_memory_bytes, "oom_kills": host.cgroup_oom_kills});
    finding.fact("cgroup", host.map(cgroup));
    finding
}
