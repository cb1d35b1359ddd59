//! `fork-failed`: `fork` failed, and the host limit that it hit.

use gpuwatch_trace::{Fork, Host};

use super::{Mistake, Scope, distinct, gather, line_of};
use crate::advice::Advice;
use crate::job::ProcId;
use crate::words::{bytes, count, grouped};
use crate::{Cause, Finding, FindingId, Severity};

const EAGAIN: i32 = 11;
const ENOMEM: i32 = 12;

struct Failure<'a> {
    id: ProcId,
    fork: &'a Fork,
    host: Host,
    cause: Cause,
    severity: Severity,
}

/// What a fork has to commit.
fn needed(host: &Host) -> Option<u64> {
    host.data_bytes.or(host.virtual_bytes)
}

fn cause(errno: Option<i32>, host: &Host) -> Cause {
    let exceeds = |room: Option<u64>| {
        needed(host)
            .zip(room)
            .is_some_and(|(needed, room)| needed > room)
    };
    let uncommitted = host
        .commit_limit_bytes
        .zip(host.committed_bytes)
        .map(|(limit, used)| limit.saturating_sub(used));
    let unused = host
        .memory_available_bytes
        .map(|ram| ram.saturating_add(host.swap_total_bytes.unwrap_or(0)));
    match (errno, host.overcommit_mode) {
        (Some(EAGAIN), _) => Cause::ProcessLimit,
        // Other processes commit and release all the time, so near the limit is near enough.
        (Some(ENOMEM), Some(2)) if exceeds(uncommitted.map(|room| room / 2)) => Cause::Overcommit,
        (Some(ENOMEM), Some(0)) if exceeds(unused) => Cause::Overcommit,
        _ => Cause::Unknown,
    }
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let mut failures = Vec::new();
    for (id, proc) in scope.procs() {
        let side = &proc.trace.host;
        let Some(fork) = &side.failed_fork else {
            continue;
        };
        let host = fork
            .host
            .as_deref()
            .or(side.latest.as_deref())
            .cloned()
            .unwrap_or_default();
        let forked_again = side.forks.back().is_some_and(|later| later.t > fork.t);
        let severity = if forked_again && !proc.exited_badly() {
            Severity::Note
        } else {
            Severity::Error
        };
        failures.push(Failure {
            id,
            fork,
            cause: cause(fork.errno, &host),
            host,
            severity,
        });
    }
    let same = |failure: &Failure| {
        (
            failure.severity,
            failure.cause,
            line_of(scope[failure.id].trace.stack(failure.fork.site)),
        )
    };
    gather(
        &failures,
        same,
        |failure| scope[failure.id].node,
        |hits| describe(scope, hits),
    )
}

fn process_limit(host: &Host, fewer: &str) -> Advice {
    let limits = [
        (
            host.cgroup_tasks,
            host.cgroup_task_limit,
            "the cgroup",
            "pids.max",
            "raise the container's pids limit",
        ),
        (
            host.user_tasks,
            host.process_limit,
            "this user",
            "ulimit -u",
            "raise ulimit -u",
        ),
        (
            host.system_tasks,
            host.system_task_limit,
            "the machine",
            "kernel.threads-max or pid_max",
            "raise that kernel limit",
        ),
    ];
    let reached = limits.iter().find_map(|&(used, limit, whose, name, fix)| {
        let (used, limit) = used
            .zip(limit)
            .filter(|&(used, limit)| used >= limit - limit / 10)?;
        let why = format!(
            "{whose} had {} processes and threads, and may have {} ({name})",
            grouped(used),
            grouped(limit)
        );
        Some(Advice::new(why, format!("{fewer}, or {fix}"), None))
    });
    reached.unwrap_or_else(|| {
        let limit = host.process_limit.map_or("unlimited".into(), grouped);
        let why = format!("the kernel reports a limit on processes, though none that gpuwatch could read was reached (ulimit -u is {limit})");
        Advice::new(why, format!("{fewer}, or raise the limits of the user and the container"), None)
    })
}

fn commitments(host: &Host) -> String {
    let mode = match host.overcommit_mode {
        Some(0) => "0 (heuristic)",
        Some(1) => "1 (always)",
        Some(2) => "2 (strict)",
        _ => "unknown",
    };
    let mut text = format!("vm.overcommit_memory is {mode}");
    if let (Some(used), Some(limit)) = (host.committed_bytes, host.commit_limit_bytes) {
        text += &format!(
            "; {} is committed, and the commit limit is {}",
            bytes(used),
            bytes(limit)
        );
    }
    if let Some(available) = host.memory_available_bytes {
        text += &format!("; {} of RAM is available", bytes(available));
    }
    text
}

fn describe(scope: Scope, hits: &[&Failure]) -> Finding {
    let Failure {
        id,
        fork,
        host,
        cause,
        severity,
    } = hits[0];
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let error = match fork.errno {
        Some(ENOMEM) => "Cannot allocate memory".into(),
        Some(EAGAIN) => "Resource temporarily unavailable".into(),
        other => format!("error {}", other.unwrap_or(0)),
    };
    let started = host.children.unwrap_or(fork.forks);
    let summary = format!(
        "{} could not fork ({error}), with {} started",
        scope.who(&ids),
        count(started as usize, "child process")
    );
    let mut finding = scope.finding(FindingId::ForkFailed, *severity, &ids, &[], summary);
    let stack = scope[*id].trace.stack(fork.site);
    scope.locate(&mut finding, *id, stack, fork.t);
    finding.cause = Some(*cause);
    finding.bytes = needed(host).filter(|_| fork.errno == Some(ENOMEM));
    let loader = stack.is_some_and(|stack| {
        stack
            .python
            .iter()
            .any(|frame| frame.path().ends_with("dataloader.py"))
    });
    let fewer = if loader {
        "lower the DataLoader's num_workers"
    } else {
        "start fewer child processes"
    };
    let spawn =
        loader.then(|| "DataLoader(..., multiprocessing_context=\"forkserver\")".to_owned());
    let afresh = format!("{fewer}, or start them from a small process and not from this one");
    let advice = match cause {
        Cause::ProcessLimit => process_limit(host, fewer),
        Cause::Overcommit => {
            let size = bytes(needed(host).unwrap_or(0));
            let why = format!(
                "each fork must be promised a copy of the parent's {size}, whether or not it is ever touched"
            );
            Advice::new(why, format!("set vm.overcommit_memory=1, {afresh}"), spawn)
        }
        _ => Advice::new(
            "none of the limits that gpuwatch could read explains it",
            afresh,
            spawn,
        ),
    };
    finding.explain(advice);
    if let (Some(size), Some(resident)) = (host.virtual_bytes, host.resident_bytes) {
        finding.say(
            "size",
            format!(
                "the parent maps {}, of which {} is resident",
                bytes(size),
                bytes(resident)
            ),
        );
    }
    if *cause != Cause::ProcessLimit {
        finding.say("host", commitments(host));
    }
    if let Some(huge) = host.hugetlb_bytes.filter(|&huge| huge > 0) {
        let free = bytes(host.huge_pages_free_bytes.unwrap_or(0));
        finding.say("note", format!("the parent holds {} of huge pages, which a fork may have to copy; {free} of them are free", bytes(huge)));
    } else if let Some((total, free)) = host.huge_pages_total_bytes.zip(host.huge_pages_free_bytes)
        && free < total
    {
        let (total, free) = (bytes(total), bytes(free));
        finding.say(
            "note",
            format!("the host keeps {total} as huge pages, of which {free} is free"),
        );
    }
    if let serde_json::Value::Object(figures) = serde_json::json!(host) {
        finding
            .evidence
            .facts
            .extend(figures.into_iter().filter(|(name, _)| name != "t"));
    }
    finding.fact("errno", fork.errno);
    finding.fact("forks", fork.forks);
    finding
}
