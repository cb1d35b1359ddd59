//! `orphan-process`: a process outlived its job and still holds GPU memory.

use serde_json::json;

use super::{Mistake, Scope, agree, distinct, gather};
use crate::fold::Usage;
use crate::holdings;
use crate::job::claim::is_bystander;
use crate::job::{GpuId, Proc, ProcId};
use crate::words::{self, SECOND, bytes, duration};
use crate::{End, Finding, FindingId, Severity};

/// The processes of a job that is shutting down outlive each other by this much.
const SHUTDOWN: u64 = 3 * SECOND;

/// The ranks of a job that has finished can take this much longer than each other to exit.
const TEARDOWN: u64 = 15 * SECOND;

struct Orphan<'a> {
    id: ProcId,
    gpu: GpuId,
    usage: &'a Usage,
    held: u64,
    /// When it was known to hold that, on its machine's clock.
    met_at: u64,
    /// Whether it was still there when a later job or attempt began.
    in_the_way: bool,
}

/// When a process's parent died, on its machine's clock, if that parent was part of its job.
fn abandoned_at(scope: Scope, proc: &Proc) -> Option<u64> {
    let first_parent = proc.trace.header.ancestors.first();
    let noticed = proc.trace.reparented_at.map(|t| proc.first() + t);
    let adopted = proc
        .observed
        .parent
        .zip(first_parent)
        .is_some_and(|(now, then)| now != then.pid);
    // A job that is sent to the background outlives its shell, as it is meant to.
    let by_record = noticed
        .or(adopted.then(|| proc.last()))
        .filter(|_| first_parent.is_none_or(|parent| !is_bystander(parent)));
    let parent = proc
        .parent
        .map(|parent| &scope[parent])
        .filter(|parent| parent.pid() != proc.pid());
    let by_trace = parent
        .filter(|parent| matches!(parent.end, End::Exited | End::Killed))
        .map(Proc::last_possible);
    by_record.or(by_trace.filter(|&ended| ended < proc.last_known()))
}

/// Under Lightning the first rank starts the others, and does not wait for them at the end.
fn started_by_finished_rank(scope: Scope, proc: &Proc) -> bool {
    let parent = proc.parent.map(|parent| &scope[parent]);
    proc.rank.is_some()
        && parent.is_some_and(|parent| parent.rank.is_some() && parent.status() == Some(0))
}

/// Whether the other ranks of a process's attempt had all ended by `moment`.
fn last_of_its_job(scope: Scope, id: ProcId, moment: u64) -> bool {
    let proc = &scope[id];
    let Some(attempt) = proc.attempt else {
        return false;
    };
    let mut peers = scope.plans[proc.run].attempts[attempt]
        .iter()
        .filter(|&&other| other != id && scope[other].is_worker())
        .peekable();
    peers.peek().is_some()
        && peers.all(|&other| {
            scope[other].machine == proc.machine && scope[other].last_known() < moment
        })
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let mut starts = foldhash::HashMap::default();
    for (_, proc) in scope.procs().filter(|(_, proc)| proc.attempt.is_some()) {
        starts
            .entry(proc.machine)
            .and_modify(|start: &mut u64| *start = proc.first().min(*start))
            .or_insert(proc.first());
    }
    let is_last = scope.attempt + 1 == scope.plan().attempts.len();
    let mut orphans = Vec::new();
    for gpu in distinct(
        scope
            .procs()
            .flat_map(|(_, proc)| proc.gpus.values().copied()),
    ) {
        for &(id, ordinal) in &scope.gpus[gpu].users {
            let (proc, start) = (
                &scope.job[id],
                starts.get(&scope.gpus[gpu].machine).copied(),
            );
            let usage: &Usage = &proc.trace.gpus[&ordinal];
            let abandoned = abandoned_at(scope, proc);
            let in_the_way = !scope.has(id)
                && start.is_some_and(|start| {
                    proc.first() < start
                        && start
                            <= proc
                                .last_possible()
                                .saturating_sub(if proc.end == End::Killed {
                                    proc.heartbeat_us()
                                } else {
                                    0
                                })
                                .max(witnessed(scope, gpu, proc))
                });
            let moment = match (in_the_way, start) {
                (true, Some(start)) => {
                    let replaced = proc.run == scope.run && proc.attempt < Some(scope.attempt);
                    let outlived = abandoned.is_some_and(|at| at <= start + SHUTDOWN)
                        || last_of_its_job(scope, id, start);
                    (replaced || outlived).then_some(start)
                }
                _ if !scope.has(id) || !is_last => None,
                _ if proc.end == End::Running => abandoned
                    .filter(|&at| {
                        !started_by_finished_rank(scope, proc) || proc.last() > at + TEARDOWN
                    })
                    .map(|_| proc.last()),
                _ => abandoned.filter(|&at| proc.end != End::Exited && proc.last() > at + SHUTDOWN),
            };
            let Some(t) = moment.map(|moment| moment.saturating_sub(proc.first())) else {
                continue;
            };
            let live = usage.timeline.live_at(t);
            if live > 0 || usage.closed_at.is_none_or(|closed| closed > t) {
                orphans.push(Orphan {
                    id,
                    gpu,
                    usage,
                    held: live + usage.context_bytes().unwrap_or(0),
                    met_at: proc.first() + t,
                    in_the_way,
                });
            }
        }
    }
    let same = |orphan: &Orphan| (scope[orphan.id].run, orphan.in_the_way);
    gather(
        &orphans,
        same,
        |orphan| scope.place_of_gpu[&orphan.gpu],
        |hits| describe(scope, hits),
    )
}

/// The latest moment at which NVML showed a process to the refused ranks of a GPU. A process that
/// was killed later may have written its last heartbeat before they began.
fn witnessed(scope: Scope, gpu: GpuId, proc: &Proc) -> u64 {
    let users = scope.gpus[gpu]
        .users
        .iter()
        .filter(|user| scope[user.0].trace.header.pid_ns == proc.trace.header.pid_ns);
    let sightings = users.flat_map(|&(id, ordinal)| {
        let refusals = scope.job[id].trace.gpus[&ordinal]
            .refusals
            .iter()
            .map(|refused| &*refused.record);
        let lists = |record: &&gpuwatch_trace::Refusal| {
            record
                .nvml
                .iter()
                .flat_map(|nvml| nvml.processes.iter().flatten())
                .any(|entry| entry.pid == proc.pid())
        };
        refusals
            .filter(lists)
            .map(move |record| scope[id].first() + record.t)
    });
    sightings
        .filter(|&moment| moment <= proc.last_possible())
        .max()
        .unwrap_or(0)
}

fn describe(scope: Scope, hits: &[&Orphan]) -> Finding {
    let first = hits
        .iter()
        .copied()
        .max_by_key(|hit| hit.held)
        .unwrap_or(hits[0]);
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let gpus = distinct(hits.iter().map(|hit| hit.gpu));
    let held: u64 = hits.iter().map(|hit| hit.held).sum();
    let alive: Vec<ProcId> = ids
        .iter()
        .copied()
        .filter(|&id| scope[id].end == End::Running)
        .collect();
    let pids: Vec<String> = ids.iter().map(|&id| scope[id].pid().to_string()).collect();
    let who = format!(
        "{} {}",
        agree(ids.len(), "process", "processes"),
        words::some_of(&pids, 4)
    );
    let its = agree(ids.len(), "its", "their");
    let job = match scope[first.id].run == scope.run {
        true if first.in_the_way => format!("{its} attempt"),
        true => format!("{its} parent"),
        false => format!("{its} job (run {})", scope.plans[scope[first.id].run].id),
    };
    let holds = if alive.is_empty() {
        "held"
    } else {
        agree(ids.len(), "holds", "hold")
    };
    let size = if held > 0 {
        format!("about {}", bytes(held))
    } else {
        "a context".into()
    };
    let summary = format!(
        "{who} outlived {job} and still {holds} {size} on {}",
        scope.gpu_names(gpus.iter().copied())
    );
    // A server that detaches from its parent on purpose looks the same while it is at work.
    let detached = |hit: &&Orphan| {
        let proc = &scope[hit.id];
        !hit.in_the_way
            && proc.parent.is_none()
            && proc
                .trace
                .reparented_at
                .is_some_and(|t| proc.trace.last_work_t > t + 60 * SECOND)
            && proc.trace.idle.is_none()
    };
    let severity = if hits.iter().all(detached) {
        Severity::Note
    } else {
        Severity::Warning
    };
    let mut finding = scope.finding(FindingId::OrphanProcess, severity, &ids, &gpus, summary);
    let trace = scope[first.id].trace;
    let allocated = first.held - first.usage.context_bytes().unwrap_or(0);
    let stack = holdings::largest_at(trace, first.usage, allocated);
    scope.locate(
        &mut finding,
        first.id,
        stack.as_ref(),
        trace.reparented_at.unwrap_or(trace.progress.t),
    );
    finding.bytes = Some(held).filter(|&held| held > 0);
    // A process that waits writes a line only now and then.
    let age = |id: ProcId| {
        let proc = &scope[id];
        let unwritten = proc
            .observed
            .file_age_us
            .filter(|_| proc.end == End::Running);
        let latest = proc.last() + unwritten.unwrap_or(0).min(proc.heartbeat_us());
        let met = hits.iter().filter(|hit| hit.id == id).map(|hit| hit.met_at);
        met.fold(latest, u64::max) - proc.born()
    };
    for &id in ids.iter().take(3) {
        let command = words::command(&scope[id].trace.header.command, 60);
        finding.say(
            "who",
            format!(
                "{}{}, {} old: {command}",
                scope[id].pid(),
                scope.on_node(id),
                duration(age(id))
            ),
        );
    }
    let here: Vec<String> = alive
        .iter()
        .filter(|&&id| scope[id].observed.alive == Some(true))
        .map(|&id| scope[id].pid().to_string())
        .collect();
    let lasting = "have the parent join or terminate its workers before it exits";
    match here.is_empty() {
        true => finding.advise(lasting, None),
        false => finding.advise(
            format!("{lasting}; to free the memory now"),
            Some(format!("kill {}", here.join(" "))),
        ),
    }
    let fact = |hit: &&Orphan| {
        let proc = &scope[hit.id];
        json!({
            "pid": proc.pid(), "command": proc.trace.header.command.join(" "), "age_seconds": age(hit.id) / SECOND,
            "bytes": hit.held, "run": scope.plans[proc.run].id, "end": proc.end,
        })
    };
    finding.fact(
        "processes",
        hits.iter().take(64).map(fact).collect::<Vec<_>>(),
    );
    finding
}
