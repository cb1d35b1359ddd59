//! Puts the job and its findings together as a [`Report`].

mod compare;
mod fit_command;
mod memory;
mod outcome;
mod status;

pub use compare::compare;

use std::cell::OnceCell;

use gpuwatch_trace::Trigger;

use crate::frameworks::launchers::{self, Launcher};
use crate::frameworks::python;
use crate::job::rank_env::launcher_of;
use crate::job::{Job, ProcId};
use crate::memory::census;
use crate::words::distinct;
use crate::{
    Attempt, End, Error, FindingGroup, Input, Mark, MarkKind, Process, Report, Run, SCHEMA,
    Standing, Surroundings, findings,
};

/// Analyses one run: that whose id is, or starts with, `run`; by default the newest.
pub fn analyse(
    inputs: &[Input],
    run: Option<&str>,
    surroundings: &dyn Surroundings,
) -> Result<Report, Error> {
    let copies = OnceCell::new();
    let job = Job::new(inputs, run, surroundings, &copies)?;
    let (groups, errors) = findings::find(&job);
    let mut run = summarise(&job, job.run);
    for (attempt, error) in run.attempts.iter_mut().zip(errors) {
        if let Some(error) = error {
            attempt.summary = error;
        }
    }
    let processes: Vec<Process> = job.listed.iter().map(|&id| process(&job, id)).collect();
    let mut report = Report {
        schema: SCHEMA,
        version: gpuwatch_trace::VERSION.into(),
        redacted: surroundings.redacts(),
        run,
        gpus: memory::gpus(&job, &processes),
        top_sites: memory::top_sites(&job, &processes),
        censuses: memory::censuses(&job),
        processes,
        findings: Vec::new(),
        warnings: Vec::new(),
        coverage: status::coverage(&job),
        hang: status::hang(&job),
        endings: outcome::endings(&job, &groups),
        other_runs: (0..job.runs.len())
            .filter(|&run| run != job.run)
            .map(|run| summarise(&job, run))
            .collect(),
        baseline: None,
        fit: None,
        fit_command: None,
        groups: Vec::new(),
        failed_gates: Vec::new(),
        marks: marks(&job),
    };
    for group in groups {
        let first = report.findings.len();
        report.findings.extend(group.findings);
        report.groups.push(FindingGroup {
            findings: (first..report.findings.len()).collect(),
            summary: group.summary,
            details: group.details,
            accepted: false,
        });
    }
    report.sort();
    report.fit_command = fit_command::of(&report);
    Ok(report)
}

/// The runs among the inputs, the newest first.
pub fn list_runs(inputs: &[Input], surroundings: &dyn Surroundings) -> Vec<Run> {
    let copies = OnceCell::new();
    let Ok(job) = Job::new(inputs, None, surroundings, &copies) else {
        return Vec::new();
    };
    Vec::from_iter((0..job.runs.len()).map(|run| summarise(&job, run)))
}

fn summarise(job: &Job, run: usize) -> Run {
    let run = &job.runs[run];
    let end = |&id: &ProcId| job[id].offset_us + job[id].trace.progress.t;
    let attempt = |(members, number): (&Vec<ProcId>, u32)| {
        let own = || members.iter().filter(|&&id| job[id].attempt.is_some());
        let (outcome, summary, failure) = outcome::of(job, members);
        let start_us = own().map(|&id| job[id].offset_us).min().unwrap_or(0);
        Attempt {
            number,
            start_us,
            end_us: own().map(end).max().unwrap_or(0),
            outcome,
            summary,
            failure,
        }
    };
    let attempts: Vec<Attempt> = run.attempts.iter().zip(1..).map(attempt).collect();
    let last = &run.attempts[run.attempts.len() - 1];
    let lead = last
        .iter()
        .map(|&id| &job[id])
        .min_by_key(|proc| (!proc.is_worker(), proc.rank));
    // A spawned rank's command line is `multiprocessing`'s; its parent's is the user's.
    let command = lead.map(|lead| {
        let header = &lead.trace.header;
        let commands = std::iter::once(&header.command)
            .chain(header.ancestors.iter().map(|ancestor| &ancestor.command));
        let mut own = commands.filter(|command| {
            let by_ray = Launcher::in_title(command) == Some(Launcher::Ray);
            (launchers::title(command).is_none() || by_ray) && !python::is_spawned(command)
        });
        own.next().unwrap_or(&header.command).clone()
    });
    Run {
        id: run.id.clone(),
        world_size: job.world_size(last),
        launcher: lead.and_then(|lead| launcher_of(lead.trace)),
        command: command.unwrap_or_default(),
        started_unix_us: run.started_unix_us,
        duration_us: run.members.iter().map(end).max().unwrap_or(0),
        nodes: distinct(run.members.iter().map(|&id| job[id].node)).len(),
        processes: run.members.len(),
        outcome: attempts[attempts.len() - 1].outcome,
        attempts,
        numbered: run.numbered.clone(),
        traces: Vec::from_iter(
            run.members
                .iter()
                .map(|&id| (job[id].trace.header.id.clone(), job[id].end)),
        ),
    }
}

fn process(job: &Job, id: ProcId) -> Process {
    let (proc, trace) = (&job[id], job[id].trace);
    let header = &trace.header;
    let uuid = |ordinal| job.gpus[proc.gpus[ordinal]].device.uuid.clone();
    let waits_at = trace
        .idle
        .as_ref()
        .and_then(|idle| idle.site)
        .filter(|_| proc.idle_us().is_some());
    let opened_at = || trace.events.iter().rev().find_map(|event| event.site);
    let asked = trace
        .censuses
        .iter()
        .rfind(|census| census.trigger == Trigger::Request);
    Process {
        host: header.host.clone(),
        pid: header.pid,
        rank: proc.rank,
        local_rank: proc.local_rank,
        end: proc.end,
        home_gpus: proc
            .homes
            .as_ref()
            .and_then(|homes| homes.iter().map(uuid).collect()),
        gpus: trace
            .used()
            .map(|(ordinal, usage)| memory::process_gpu(job, id, ordinal, usage))
            .collect(),
        role: proc.role,
        rank_inferred: proc.rank_inferred,
        attempt: proc.attempt.map(|attempt| attempt as u32 + 1),
        node: job.nodes[&proc.node],
        parent_pid: header.ancestors.first().map(|parent| parent.pid),
        command: header.command.clone(),
        trace_id: header.id.clone(),
        exit_status: proc.status(),
        signal: proc.signal(),
        exception: outcome::exception(job, id),
        start_us: proc.offset_us,
        end_us: proc.offset_us + trace.progress.t,
        idle_us: proc.idle_us(),
        last_site: job.site(
            id,
            trace.stack(waits_at.or(trace.last_site).or_else(opened_at)),
        ),
        pinned_peak_bytes: trace.pinned_peak,
        last_line_unix_us: trace.last_line_unix_us(),
        refusals_elsewhere: trace.off_gpu.refusal_count,
        label: job.name(id),
        parent: proc
            .parent
            .and_then(|parent| job.place_of.get(&parent).copied()),
        census_answers: header.census.map(|_| trace.census_answers),
        census_problem: asked.and_then(|census| census.problem).map(census::reason),
        user: header.user.clone(),
        cwd: header.cwd.clone(),
    }
}

fn marks(job: &Job) -> Vec<Mark> {
    let mut marks = Vec::new();
    for (process, &id) in job.listed.iter().enumerate() {
        let proc = &job[id];
        for event in &proc.trace.events {
            let stray = event.kind == MarkKind::Context
                && event
                    .gpu
                    .is_some_and(|gpu| proc.standing(gpu) == Standing::Stray);
            marks.push(Mark {
                at_us: proc.offset_us + event.t,
                kind: if stray {
                    MarkKind::StrayContext
                } else {
                    event.kind
                },
                process,
                gpu: event
                    .gpu
                    .map(|ordinal| job.place_of_gpu[&proc.gpus[&ordinal]]),
                bytes: event.bytes,
                stack: proc.trace.stack(event.site).cloned(),
            });
        }
        let kind = match proc.end {
            End::Exited => MarkKind::Exit,
            End::Killed => MarkKind::Killed,
            End::Running | End::Unknown => continue,
        };
        marks.push(Mark {
            at_us: proc.offset_us + proc.trace.progress.t,
            kind,
            process,
            gpu: None,
            bytes: None,
            stack: None,
        });
    }
    marks.sort_by_key(|mark| mark.at_us);
    marks
}
