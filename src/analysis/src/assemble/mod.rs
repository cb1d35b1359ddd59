//! Puts the job and its findings together as a [`Report`].

mod allocators;
mod memory;
mod status;

use std::cell::OnceCell;

use crate::job::claim::{launcher_of, title};
use crate::job::{Job, ProcId};
use crate::{
    Attempt, End, Error, Input, Mark, MarkKind, Process, Report, Run, SCHEMA, Standing,
    Surroundings, Verdict, findings,
};

/// Analyses one run: that whose id is, or starts with, `run`; by default the newest.
pub fn analyse(
    inputs: &[Input],
    run: Option<&str>,
    surroundings: &dyn Surroundings,
) -> Result<Report, Error> {
    let copies = OnceCell::new();
    let mut job = Job::new(inputs, surroundings);
    job.view(job.find_run(run)?);
    if surroundings.redacts() {
        job.redact(&copies);
    }
    let (mistakes, errors) = findings::find(&job);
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
        run,
        gpus: memory::gpus(&job, &processes),
        top_sites: memory::top_sites(&job, &processes),
        processes,
        findings: Vec::new(),
        warnings: Vec::new(),
        coverage: status::coverage(&job),
        hang: status::hang(&job),
        other_runs: (0..job.plans.len())
            .filter(|&run| run != job.run)
            .map(|run| summarise(&job, run))
            .collect(),
        baseline: None,
        verdicts: Vec::new(),
        marks: marks(&job),
    };
    for mistake in mistakes {
        let first = report.findings.len();
        report.findings.extend(mistake.findings);
        let findings = (first..report.findings.len()).collect();
        report.verdicts.push(Verdict {
            findings,
            summary: mistake.summary,
            details: mistake.details,
        });
    }
    report.sort();
    Ok(report)
}

/// The runs among the inputs, the newest first.
pub fn list_runs(inputs: &[Input], surroundings: &dyn Surroundings) -> Vec<Run> {
    let copies = OnceCell::new();
    let mut job = Job::new(inputs, surroundings);
    if surroundings.redacts() {
        job.redact(&copies);
    }
    (0..job.plans.len())
        .map(|run| summarise(&job, run))
        .collect()
}

fn summarise(job: &Job, run: usize) -> Run {
    let plan = &job.plans[run];
    let end = |&id: &ProcId| job[id].offset_us + job[id].trace.progress.t;
    let attempt = |(members, number): (&Vec<ProcId>, u32)| {
        let own = || members.iter().filter(|&&id| job[id].attempt.is_some());
        let (outcome, summary) = status::outcome(job, members);
        let start_us = own().map(|&id| job[id].offset_us).min().unwrap_or(0);
        Attempt {
            number,
            start_us,
            end_us: own().map(end).max().unwrap_or(0),
            outcome,
            summary,
        }
    };
    let attempts: Vec<Attempt> = plan.attempts.iter().zip(1..).map(attempt).collect();
    let last = &plan.attempts[plan.attempts.len() - 1];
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
            let retitled = title(command).is_some_and(|title| !title.starts_with("ray::"));
            !retitled
                && !command
                    .iter()
                    .any(|argument| argument.starts_with("from multiprocessing."))
        });
        own.next().unwrap_or(&header.command).clone()
    });
    Run {
        id: plan.id.clone(),
        world_size: job.world_size(last),
        launcher: lead
            .and_then(|lead| launcher_of(lead.trace))
            .map(str::to_owned),
        command: command.unwrap_or_default(),
        started_unix_us: plan.started_unix_us,
        duration_us: plan.members.iter().map(end).max().unwrap_or(0),
        nodes: plan
            .members
            .iter()
            .map(|&id| job[id].node)
            .collect::<foldhash::HashSet<_>>()
            .len(),
        processes: plan.members.len(),
        outcome: attempts[attempts.len() - 1].outcome,
        attempts,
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
        .filter(|_| proc.end != End::Exited);
    let opened_at = || trace.events.iter().rev().find_map(|event| event.site);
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
        start_us: proc.offset_us,
        end_us: proc.offset_us + trace.progress.t,
        idle_us: proc.idle_us(),
        last_site: job.site(
            id,
            trace.stack(waits_at.or(trace.last_site).or_else(opened_at)),
        ),
        pinned_peak_bytes: trace.pinned_peak,
        label: job.name(id),
        parent: proc
            .parent
            .and_then(|parent| job.place_of.get(&parent).copied()),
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
