//! How an attempt stands, and the exceptions that ended its processes.

use std::collections::BTreeMap;

use crate::findings::Group;
use crate::frameworks::python::INTERRUPT;
use crate::job::{Job, Proc, ProcId};
use crate::words::{agree, numbered};
use crate::{End, Ending, Exception, Outcome, Role, Severity, Site};

pub(super) fn exception(job: &Job, id: ProcId) -> Option<Exception> {
    job[id].exception().map(|exception| Exception {
        name: exception.name.clone(),
        site: job.site(id, job[id].trace.stack(exception.site)),
    })
}

fn who(job: &Job, ids: &[ProcId]) -> String {
    match Option::<Vec<u32>>::from_iter(ids.iter().map(|&id| job[id].rank)) {
        Some(ranks) => numbered("rank", ranks),
        None => numbered("pid", ids.iter().map(|&id| job[id].pid())),
    }
}

/// When a process failed. Its peers' errors often only follow from the first.
fn failed_at(proc: &Proc) -> u64 {
    proc.offset_us
        + proc
            .exception()
            .map_or(proc.trace.progress.t, |it| it.t.min(proc.trace.progress.t))
}

/// Those of the processes that exceptions ended, by type and line, the earliest first.
fn by_exception(job: &Job, ids: &[ProcId]) -> Vec<(Vec<ProcId>, Ending)> {
    let mut alike: BTreeMap<_, Vec<ProcId>> = BTreeMap::new();
    for &id in ids {
        if let Some(Exception { name, site }) = exception(job, id) {
            alike.entry((name, site)).or_default().push(id);
        }
    }
    let mut all = Vec::new();
    for ((name, site), ids) in alike {
        let how = match name == INTERRUPT {
            true => format!("{} interrupted ({name})", agree(ids.len(), "was", "were")),
            false => format!("ended with {name}"),
        };
        let place = site.as_ref().map(|site| format!(" at {}", site.place()));
        let summary = format!("{} {how}{}", who(job, &ids), place.unwrap_or_default());
        all.push((ids, Ending { summary, site }));
    }
    all.sort_by_key(|(ids, _)| ids.iter().map(|&id| failed_at(&job[id])).min());
    all
}

pub(super) fn endings(job: &Job, groups: &[Group]) -> Vec<Ending> {
    let mut errors: BTreeMap<usize, Vec<&Option<Site>>> = BTreeMap::new();
    let findings = groups.iter().flat_map(|group| &group.findings);
    for error in findings.filter(|finding| finding.severity == Severity::Error) {
        for &place in &error.processes {
            errors.entry(place).or_default().push(&error.site);
        }
    }
    let is_told = |id: ProcId| {
        let lines = job.place_of.get(&id).and_then(|place| errors.get(place));
        let is_refusal = job[id].exception().is_some_and(|it| it.refusal.is_some());
        let site = exception(job, id).and_then(|exception| exception.site);
        lines.is_some_and(|lines| is_refusal || lines.contains(&&site))
    };
    let last = job.runs[job.run].attempts.last();
    let procs = || last.into_iter().flatten().map(|&id| (id, &job[id]));
    // A launcher's own exception only passes on how its ranks ended.
    let ended_badly = |proc: &Proc| has_failed(proc) || proc.end == End::Killed;
    let passes_on = procs().any(|(_, proc)| proc.is_worker() && ended_badly(proc));
    let own =
        procs().filter(|(_, proc)| has_failed(proc) && !(passes_on && proc.role == Role::Launcher));
    let untold = Vec::from_iter(own.map(|(id, _)| id).filter(|&id| !is_told(id)));
    let all = by_exception(job, &untold).into_iter();
    all.map(|(_, ending)| ending).collect()
}

/// Helpers are often told to stop, and some then say so in their status.
fn has_failed(proc: &Proc) -> bool {
    let is_job = proc.is_worker() || proc.role == Role::Launcher;
    (proc.exited_badly() || proc.exception().is_some()) && (is_job || !proc.was_interrupted())
}

/// How the first of some processes failed, with those that did the same.
fn first_failure(job: &Job, ids: &[ProcId]) -> Option<String> {
    let those = |test: &dyn Fn(&Proc) -> bool| {
        Vec::from_iter(ids.iter().copied().filter(|&id| test(&job[id])))
    };
    let failed = those(&has_failed);
    let first = &job[*failed.iter().min_by_key(|&&id| failed_at(&job[id]))?];
    Some(if first.guard_aborted() {
        format!(
            "the guard stopped {}",
            who(job, &those(&|proc| proc.guard_aborted()))
        )
    } else if first.exception().is_some() {
        by_exception(job, &failed).swap_remove(0).1.summary
    } else {
        let alike = those(&|proc| has_failed(proc) && proc.status() == first.status());
        format!(
            "{} exited with status {}",
            who(job, &alike),
            first.status().unwrap_or(1)
        )
    })
}

/// The outcome, the same in words, and the first failure of any process.
pub(super) fn of(job: &Job, members: &[ProcId]) -> (Outcome, String, Option<String>) {
    let (mut main, mut others): (Vec<ProcId>, Vec<ProcId>) =
        members.iter().partition(|&&id| job[id].is_worker());
    if main.is_empty() {
        std::mem::swap(&mut main, &mut others);
    }
    let that = |end: End| Vec::from_iter(main.iter().copied().filter(|&id| job[id].end == end));
    let (running, killed, unknown) = (that(End::Running), that(End::Killed), that(End::Unknown));
    let death = || format!("{} ended without exiting", who(job, &killed));
    let of_main = first_failure(job, &main).or_else(|| (!killed.is_empty()).then(death));
    // A launcher that spans attempts speaks only of the last.
    let is_last = |id: ProcId| {
        job.runs[job[id].run]
            .attempts
            .last()
            .is_some_and(|it| it == members)
    };
    others.retain(|&id| job[id].attempt.is_some() || is_last(id));
    let launchers = Vec::from_iter(
        others
            .iter()
            .copied()
            .filter(|&id| job[id].role == Role::Launcher),
    );
    let fatal = of_main.or_else(|| first_failure(job, &launchers));
    let failure = fatal.clone().or_else(|| first_failure(job, &others));
    let (outcome, summary) = match fatal {
        Some(failure) if !running.is_empty() => (
            Outcome::Running,
            format!("{} still running; {failure}", who(job, &running)),
        ),
        Some(failure) => (Outcome::Failed, failure),
        None if !running.is_empty() => (Outcome::Running, "still running".into()),
        None if !unknown.is_empty() => (
            Outcome::Unknown,
            format!("the traces do not say how {} ended", who(job, &unknown)),
        ),
        None => (Outcome::Finished, "finished".into()),
    };
    (outcome, summary, failure)
}
