//! `killed`: a process ended without exiting.

use foldhash::HashMap;
use gpuwatch_trace::{Child, Host};

use super::prelude::*;
use crate::fold::HostHistory;
use crate::words;

pub(super) const SIGKILL: i32 = 9;
/// Hang-up, interrupt, a closed pipe and a plain `kill`: somebody asked it to stop.
const REQUESTS: &[i32] = &[1, 2, 13, 15];
/// The signals by which a program's own fault ends it.
const CRASHES: &[i32] = &[4, 5, 6, 7, 8, 11, 31];
const IF_STOPPED: &str = "nothing, if you stopped the job; otherwise look for a time limit or a \
                          preemption in the scheduler's log";

pub(super) struct Death<'a> {
    /// The process or, for a child without a trace, its parent.
    pub id: ProcId,
    pub child: Option<&'a Child>,
    pub signal: Option<i32>,
    /// A reading of the cgroup, if its count of kills by the kernel rose.
    pub oom_killer: Option<&'a Host>,
    pub severity: Severity,
    /// Whether its launcher ended it, after other ranks had exited with an error.
    by_launcher: bool,
    /// Whether a process on its node kept gaining host memory.
    pub after_leak: bool,
}

impl Death<'_> {
    pub fn was_asked(&self) -> bool {
        is_request(self.signal)
    }

    pub fn by_launcher(self) -> Self {
        Self {
            severity: Severity::Note,
            by_launcher: true,
            ..self
        }
    }
}

impl Occurrence for Death<'_> {
    fn subject(&self, scope: Scope) -> Subject {
        let homes = scope[self.id].home_gpus();
        let at_fault = self.child.is_none() && !self.by_launcher;
        Subject::new(self.severity, [self.id], homes.filter(|_| at_fault))
    }

    fn mistake(&self, _: Scope) -> impl Ord {
        let how = (self.child.is_some(), self.signal, self.oom_killer.is_some());
        let own = (std::cmp::Reverse(self.severity), how);
        (self.by_launcher, Some(own).filter(|_| !self.by_launcher))
    }

    fn place(&self, scope: Scope) -> impl Ord {
        Some(scope.nodes[&scope[self.id].node]).filter(|_| !self.by_launcher)
    }
}

fn is_request(signal: Option<i32>) -> bool {
    signal.is_some_and(|signal| REQUESTS.contains(&signal))
}

pub(super) fn detect<'a>(scope: Scope<'_, 'a>) -> Vec<Death<'a>> {
    // For each node on which the kernel killed something during the attempt, the latest reading.
    let mut oom_kills: HashMap<usize, &Host> = HashMap::default();
    for (node, host) in scope.procs().map(|(_, proc)| (proc.node, &proc.trace.host)) {
        let rose = host.oom_kills.is_some_and(|(first, last)| last > first);
        oom_kills.extend(
            host.latest
                .as_deref()
                .filter(|_| rose)
                .map(|latest| (node, latest)),
        );
    }
    let mut all = Vec::new();
    for (id, proc) in scope.procs() {
        let mut died = |child, signal: Option<i32>, severity| {
            let oom_killer = oom_kills.get(&proc.node).copied();
            let oom_killer = oom_killer.filter(|_| signal.is_none_or(|signal| signal == SIGKILL));
            all.push(Death {
                id,
                child,
                signal,
                oom_killer,
                severity: oom_killer.map_or(severity, |_| Severity::Error),
                by_launcher: false,
                after_leak: false,
            });
        };
        let signal = proc.signal();
        // Python answers Ctrl-C with the signal itself, and a launcher does not wait for a slow exit.
        let had_failed = proc.exception().is_some() && (signal.is_none() || is_request(signal));
        if proc.end == End::Killed && !had_failed && (proc.is_worker() || !is_request(signal)) {
            let parent_was_fine = proc.parent.is_some_and(|id| scope[id].status() == Some(0));
            let severity = match proc.is_worker() {
                _ if is_request(signal) => Severity::Warning,
                true => Severity::Error,
                false if signal.is_some() && !parent_was_fine => Severity::Warning,
                false => Severity::Note,
            };
            died(None, signal, severity);
        }
        let severity = match proc.status() {
            _ if proc.exited_badly() => Severity::Error,
            Some(0) => Severity::Note,
            _ => Severity::Warning,
        };
        for child in &proc.trace.host.children {
            let has_trace = scope.job.traced_children.contains(&(id, child.pid));
            if child.signal.is_some() && !is_request(child.signal) && !has_trace {
                died(Some(child), child.signal, severity);
            }
        }
    }
    all
}

/// Such as "ranks 1-3 were then ended by the launcher".
fn ended_by_launcher(scope: Scope, ended: &[ProcId], then: &str) -> String {
    let how = match ended.iter().all(|&id| scope[id].signal().is_some()) {
        true => "ended by the launcher",
        false => "ended, most likely by the launcher",
    };
    let (who, was) = (scope.who(ended), agree(ended.len(), "was", "were"));
    format!("{who} {was} {then}{how}")
}

fn ranks(scope: Scope, ids: &[ProcId]) -> Vec<u32> {
    distinct(ids.iter().filter_map(|&id| scope[id].rank))
}

/// Says of a failure that the launcher then ended those ranks.
pub(super) fn remark_on_ended(scope: Scope, ended: &[ProcId], failure: &mut Group) {
    if !ended.is_empty() {
        failure.remark(Label::Note, ended_by_launcher(scope, ended, "then "));
        failure.findings[0].facts(json!({"ended_ranks": ranks(scope, ended)}));
    }
}

pub(super) fn describe(scope: Scope, hits: &[&Death], subject: &Subject, finding: &mut Finding) {
    let (death, failed) = (hits[0], scope.workers_that(|proc| proc.exited_badly()));
    if death.by_launcher {
        let (first, rest) = (
            scope.who(&failed),
            ended_by_launcher(scope, &subject.procs, ""),
        );
        if failed.iter().all(|&id| scope[id].was_interrupted()) {
            let (who, was) = (subject.who(scope), agree(hits.len(), "was", "were"));
            finding.summary = format!("{who} {was} ended too, when {first} had been told to stop");
            finding.advise(IF_STOPPED, None);
        } else {
            finding.summary = format!("after {first} failed, {rest}");
            finding.advise(format!("read the error that {first} printed"), None);
        }
        return finding.facts(json!({"failed_ranks": ranks(scope, &failed)}));
    }
    let (who, was) = (subject.who(scope), agree(hits.len(), "was", "were"));
    let who = match death.child {
        Some(child) if hits.len() == 1 => format!("child process {} of {who}", child.pid),
        Some(_) => format!("{} of {who}", count(hits.len(), "child process")),
        None => who,
    };
    finding.summary = match (death.signal, death.oom_killer) {
        (Some(_), Some(_)) => {
            format!("{who} {was} killed by the kernel: the host ran out of memory")
        }
        (None, Some(_)) => {
            format!("{who} ended without exiting, and the kernel's OOM killer was at work")
        }
        (Some(signal), None) => format!("{who} {was} killed by {}", words::signal(signal)),
        (None, None) => format!("{who} ended without exiting"),
    };
    let trace = scope[death.id].trace;
    if let Some(child) = death.child {
        let fork = trace
            .host
            .forks
            .iter()
            .rfind(|fork| fork.child == Some(child.pid));
        finding.locate(
            scope,
            death.id,
            trace.stack(fork.and_then(|fork| fork.site)),
            child.t,
        );
        finding.pids = distinct(hits.iter().filter_map(|hit| Some(hit.child?.pid)));
        finding.facts(json!({"parent_pid": trace.header.pid}));
    } else {
        last_state(scope, death.id, finding);
    }
    explain(scope, death, finding);
    if !failed.is_empty() && death.child.is_none() {
        let note = format!("{} exited with an error too", scope.who(&failed));
        finding.say(Label::Note, note);
    }
}

fn last_state(scope: Scope, id: ProcId, finding: &mut Finding) {
    let trace = scope[id].trace;
    let waits_at = trace.idle.as_ref().and_then(|idle| idle.site);
    finding.locate(
        scope,
        id,
        trace.stack(waits_at.or(trace.last_site)),
        trace.progress.t,
    );
    let line = match (&finding.site, waits_at) {
        (None, _) => "",
        (_, Some(_)) => ", and was waiting at this line",
        (_, None) => ", and had last allocated at this line",
    };
    let live: u64 = trace.used().map(|(_, usage)| usage.totals.live).sum();
    let (when, name, held) = (
        words::duration(trace.progress.t),
        scope.name(id),
        bytes(live),
    );
    let text = format!(
        "when last seen, {when} after it started CUDA, {name} held {held} of GPU memory{line}"
    );
    finding.say(Label::Last, text);
    finding.facts(json!({"live_bytes": live}));
}

fn explain(scope: Scope, death: &Death, finding: &mut Finding) {
    let (proc, trace) = (&scope[death.id], scope[death.id].trace);
    let host = death.oom_killer.or(trace.host.latest.as_deref());
    let limit = host.and_then(|host| host.cgroup_memory_limit_bytes);
    let fullest = trace.host.fullest_cgroup.as_deref();
    let tight = fullest.and_then(HostHistory::cgroup_share) >= Some(0.9)
        && death.signal.is_none_or(|signal| signal == SIGKILL);
    let used = fullest
        .and_then(HostHistory::cgroup_held)
        .zip(limit)
        .map(|(used, limit)| {
            let (used, limit) = (bytes(used), bytes(limit));
            format!("the cgroup was seen to use {used} of its {limit}")
        });
    let more_memory = match death.after_leak {
        true => "mend the leak that host-growth tells of: a higher limit would only put this off",
        false => {
            "raise the job's host memory limit, or use fewer loader workers and less prefetching"
        }
    };
    if death.oom_killer.is_some() {
        let used = used.map_or(String::new(), |used| format!("; {used}"));
        finding.say(
            Label::Why,
            format!("the cgroup's count of OOM kills rose{used}"),
        );
        finding.advise(more_memory, None);
    } else if let Some(used) = used.filter(|_| tight) {
        finding.say(
            Label::Why,
            format!("perhaps the kernel's OOM killer: {used}"),
        );
        finding.advise(
            format!("look for \"Killed process\" in dmesg; if it is there, {more_memory}"),
            None,
        );
    } else if death.was_asked() {
        finding.advise(IF_STOPPED, None);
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
        finding.say(
            Label::Why,
            "the traces do not show who sent the signal, and have \
             no sign of the kernel's OOM killer",
        );
        finding.advise(
            "nothing, if its parent or you ended it on purpose; \
             otherwise check dmesg and the scheduler's log",
            None,
        );
    } else {
        finding.say(
            Label::Why,
            "only a signal ends a process so, and the traces show \
             no sign of the kernel's OOM killer",
        );
        let where_to_look = match proc.rank {
            Some(_) => "the launcher's log names the signal and the first rank to go",
            None => "its exit status in the shell, less 128, is the signal's number",
        };
        finding.advise(
            format!("{where_to_look}; also check dmesg and the scheduler's log"),
            None,
        );
    }
    let cgroup = host.map(|host| {
        json!({
            "limit_bytes": limit,
            "used_bytes": host.cgroup_memory_bytes,
            "oom_kills": host.cgroup_oom_kills,
        })
    });
    let oom_killer = death.oom_killer.is_some();
    finding.facts(json!({"signal": death.signal, "oom_killer": oom_killer, "cgroup": cgroup}));
}
