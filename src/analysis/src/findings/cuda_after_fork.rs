//! `cuda-after-fork`: a forked child called the driver that its parent had initialised.

use std::sync::Arc;

use super::{Mistake, Scope, distinct, gather, line_of};
use crate::advice::uses_torch;
use crate::job::ProcId;
use crate::words::count;
use crate::{Finding, FindingId, Severity, Stack};

type Trail<'a> = Option<&'a Arc<Stack>>;

struct Fault<'a> {
    /// The child, unless it left no trace.
    child: Option<ProcId>,
    pid: u32,
    parent: Option<ProcId>,
    initialised: Trail<'a>,
    forked: Trail<'a>,
    called: Trail<'a>,
    t: u64,
    severity: Severity,
}

fn only_cleans_up(call: &str) -> bool {
    [
        "Free",
        "Release",
        "Destroy",
        "Close",
        "Unregister",
        "Unmap",
        "Reset",
    ]
    .iter()
    .any(|part| call.contains(part))
}

fn traced<'a>(scope: Scope<'_, 'a>, id: ProcId) -> Option<Fault<'a>> {
    let (proc, trace) = (&scope[id], scope[id].trace);
    let from = trace
        .header
        .forked_from
        .as_ref()
        .filter(|from| from.initialised)?;
    let init = trace
        .init
        .iter()
        .filter(|init| init.result != 0)
        .map(|init| (init.t, init.site));
    let openings = trace
        .gpus
        .values()
        .filter_map(|usage| usage.failed_opening.as_ref())
        .map(|failed| (failed.0.t, failed.0.site));
    let calls = trace
        .failures
        .iter()
        .map(|(failure, _)| failure)
        .filter(|failure| !only_cleans_up(&failure.call));
    let (t, site) = init
        .chain(openings)
        .chain(calls.map(|failure| (failure.t, failure.site)))
        .min()?;
    let parent = proc
        .parent
        .filter(|&parent| scope[parent].trace.header.id == from.id);
    let of_parent = |site| scope.job[parent?].trace.stack(site);
    Some(Fault {
        child: Some(id),
        pid: proc.pid(),
        parent,
        initialised: of_parent(from.init_site),
        forked: of_parent(from.fork_site),
        called: trace.stack(site),
        t,
        severity: if proc.status() == Some(0) {
            Severity::Warning
        } else {
            Severity::Error
        },
    })
}

/// PyTorch raises its own error in a forked child before any driver call, so the child leaves no
/// trace. What shows is a parent that started CUDA, and whose forked workers then failed.
fn untraced<'a>(
    scope: Scope<'_, 'a>,
    id: ProcId,
    traced: &foldhash::HashSet<(ProcId, u32)>,
) -> Vec<Fault<'a>> {
    let (proc, trace) = (&scope[id], scope[id].trace);
    let Some(init) = trace
        .init
        .as_ref()
        .filter(|init| init.result == 0 && !trace.host.forks.is_empty())
    else {
        return Vec::new();
    };
    let by_multiprocessing = |stack: &&Arc<Stack>| {
        stack
            .python
            .first()
            .is_some_and(|frame| !frame.path().ends_with("subprocess.py"))
    };
    let forks = trace.host.forks.iter().filter(|fork| fork.t >= init.t);
    let failed = forks.filter_map(|fork| {
        let pid = fork.child.filter(|&pid| !traced.contains(&(id, pid)))?;
        trace
            .host
            .children
            .iter()
            .find(|child| child.pid == pid && child.t >= fork.t && child.status == Some(1))?;
        Some((
            fork,
            pid,
            trace.stack(fork.site).filter(by_multiprocessing)?,
        ))
    });
    // A parent that works on the GPU itself had its reason to start CUDA, and its children theirs to fail.
    let early = trace
        .stack(init.site)
        .is_some_and(|stack| stack.reading.importing)
        || proc.activity() == 0;
    let severity = if early && (uses_torch(proc) || proc.exited_badly()) {
        Severity::Warning
    } else {
        Severity::Note
    };
    let fault = |(fork, pid, forked): (&gpuwatch_trace::Fork, u32, _)| Fault {
        child: None,
        pid,
        parent: Some(id),
        initialised: trace.stack(init.site),
        forked: Some(forked),
        called: None,
        t: fork.t,
        severity,
    };
    failed
        .filter(|_| severity > Severity::Note || uses_torch(proc))
        .map(fault)
        .collect()
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let with_trace = scope
        .procs()
        .filter_map(|(_, proc)| Some((proc.parent?, proc.pid())))
        .collect();
    let mut faults: Vec<Fault> = scope
        .procs()
        .filter_map(|(id, _)| traced(scope, id))
        .collect();
    faults.extend(
        scope
            .procs()
            .flat_map(|(id, _)| untraced(scope, id, &with_trace)),
    );
    let same = |fault: &Fault| {
        (
            fault.child.is_none(),
            line_of(fault.initialised),
            line_of(fault.forked),
        )
    };
    gather(&faults, same, |_| (), |hits| describe(scope, hits))
}

fn describe(scope: Scope, hits: &[&Fault]) -> Finding {
    let fault = hits[0];
    let ids = distinct(hits.iter().filter_map(|hit| hit.child.or(hit.parent)));
    let parents = distinct(hits.iter().filter_map(|hit| hit.parent));
    let parent = if parents.is_empty() {
        "the parent".into()
    } else {
        scope.who(&parents)
    };
    let children = if hits.len() == 1 {
        format!("its child {}", fault.pid)
    } else {
        count(hits.len(), "child process")
    };
    let summary = match fault.child {
        Some(_) => format!("{parent} started CUDA and then forked, so {children} could not use it"),
        None => format!("{parent} started CUDA and then forked, and {children} failed"),
    };
    let severity = hits
        .iter()
        .map(|hit| hit.severity)
        .max()
        .unwrap_or(fault.severity);
    let mut finding = scope.finding(FindingId::CudaAfterFork, severity, &ids, &[], summary);
    let witness = fault.child.or(fault.parent).unwrap_or(ids[0]);
    scope.locate(
        &mut finding,
        witness,
        fault.initialised.or(fault.called),
        fault.t,
    );
    let (forked, called) = (
        scope.site(witness, fault.forked),
        scope.site(witness, fault.called),
    );
    finding.fact("init_site", scope.site(witness, fault.initialised));
    finding.fact("fork_site", &forked);
    finding.fact("call_site", &called);
    finding.fact("children", distinct(hits.iter().map(|hit| hit.pid)));
    // A child that runs only library code has no line of the user's but the fork's.
    let called = called.filter(|called| Some(called) != forked.as_ref());
    if forked.is_some() {
        finding.say_at("then", "the fork was here", forked);
    }
    if called.is_some() && fault.initialised.is_some() {
        finding.say_at("then", "the child called CUDA here", called);
    }
    finding.say(
        "why",
        "a driver that was started before a fork cannot be used in the child",
    );
    if fault.child.is_none() {
        let error = "\"Cannot re-initialize CUDA in forked subprocess\"";
        finding.say(
            "note",
            format!(
                "this is inferred from exit status 1; it holds if the child's error was {error}"
            ),
        );
    }
    let python = fault
        .forked
        .or(fault.called)
        .is_some_and(|stack| !stack.python.is_empty());
    let code = python.then(|| "multiprocessing.set_start_method(\"spawn\")".into());
    finding.advise(
        "move this call to after the fork, or start the children afresh",
        code,
    );
    finding
}
