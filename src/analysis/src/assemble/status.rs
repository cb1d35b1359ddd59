//! How much of a run the traces show, and whether it hangs.

use std::collections::{BTreeMap, BTreeSet};

use gpuwatch_trace::Gap;

use crate::frameworks::{Sign, machines};
use crate::job::{Job, Proc, ProcId};
use crate::memory::pools;
use crate::words::{self, agree, bytes, count, duration};
use crate::{Coverage, End, Hang};

fn gap(gap: Gap) -> &'static str {
    match gap {
        Gap::Unhooked => "some driver calls were not recorded",
        Gap::PythonStacks => "Python stacks could not be read",
        Gap::Nvml => {
            "NVML did not answer, so contexts have no size and other jobs' processes are not seen"
        }
        Gap::Capacity => "the recorder's cap on sites or blocks was reached",
        Gap::HistoryStopped => "history stopped early",
        Gap::LinesLost => "lines were lost while the disk did not answer",
        Gap::Stopped => "recording stopped early",
        Gap::Other => "the recorder noted a gap",
    }
}

pub(super) fn coverage(job: &Job) -> Coverage {
    let last = job.runs[job.run]
        .attempts
        .last()
        .map_or(&[][..], Vec::as_slice);
    let traces = || job.listed.iter().map(|&id| job[id].trace);
    let missing = job.missing_ranks(last);
    let mut complete = missing.is_empty() && last.iter().any(|&id| job[id].is_worker());
    let mut gaps: BTreeMap<String, (Vec<ProcId>, &str)> = BTreeMap::new();
    let mut unseen_allocators = BTreeSet::new();
    for &id in &job.listed {
        let (proc, trace) = (&job[id], job[id].trace);
        let mut note =
            |what: String, detail| gaps.entry(what).or_insert((Vec::new(), detail)).0.push(id);
        for (&what, detail) in &trace.gaps {
            complete &= matches!(what, Gap::Nvml | Gap::PythonStacks);
            note(
                gap(what).into(),
                if what == Gap::Nvml {
                    ""
                } else {
                    detail.as_str()
                },
            );
        }
        if let Some(init) = trace
            .init
            .as_ref()
            .filter(|init| init.result != 0 && !trace.forked_after_init() && proc.is_worker())
        {
            note(format!("CUDA did not start (error {})", init.result), "");
        }
        if trace.off_gpu.totals.peak > 0 {
            note(
                format!(
                    "the driver did not say which GPU held {}",
                    bytes(trace.off_gpu.totals.peak)
                ),
                "",
            );
        }
        let devices = trace.used().filter_map(|(gpu, _)| trace.devices.get(&gpu));
        for caveat in BTreeSet::from_iter(devices.filter_map(|it| machines::caveat(it.memory))) {
            note(caveat.into(), "");
        }
        for allocator in BTreeSet::from_iter(pools::known(trace)) {
            note(
                format!("a refusal by {allocator} is seen only if it ends the process"),
                "",
            );
            unseen_allocators.insert(allocator.to_owned());
        }
        if proc.observed.cut {
            complete = false;
        }
    }
    let sentence = |(what, (ids, detail)): (String, (Vec<ProcId>, &str))| {
        let detail = if detail.is_empty() {
            String::new()
        } else {
            format!(" ({})", words::shorten(detail, 200))
        };
        let whom = if ids.len() == job.listed.len() {
            String::new()
        } else {
            format!(" in {}", job.who(&ids))
        };
        format!("{what}{whom}{detail}")
    };
    Coverage {
        ranks_traced: last.iter().filter(|&&id| job[id].rank.is_some()).count(),
        tensors: traces().any(|trace| {
            trace
                .used()
                .any(|(_, usage)| usage.totals.tensors.is_some())
        }),
        python_stacks: traces().any(|trace| trace.stacks().any(|stack| !stack.python.is_empty())),
        nvml: traces().any(|trace| trace.nvml_answered),
        evaluation: traces().flat_map(|trace| trace.stacks()).any(|stack| {
            stack.grad == Some(false)
                && stack.traits.module_call.is_some()
                && !stack.traits.backward
                && !stack.has(Sign::Checkpoint)
                && !stack.has(Sign::Sharding)
        }),
        generation: traces().any(|trace| trace.has(Sign::Generation)),
        complete,
        sees_refusals: traces().all(pools::all_in_sight),
        unseen_allocators: unseen_allocators.into_iter().collect(),
        gaps: gaps.into_iter().map(sentence).collect(),
    }
}

/// Whether it was ended from outside.
fn was_stopped(proc: &Proc) -> bool {
    proc.was_interrupted() || proc.end == End::Killed && proc.exception().is_none()
}

pub(super) fn hang(job: &Job) -> Option<Hang> {
    let last = job.attempts().next_back()?;
    let workers = last.workers_that(|_| true);
    let running = last.workers_that(|proc| proc.end == End::Running);
    let has_ended = running.is_empty();
    // Ranks that waited for one that failed did not hang.
    if has_ended
        && workers
            .iter()
            .any(|&id| job[id].exited_badly() && !was_stopped(&job[id]))
    {
        return None;
    }
    let waiting = match has_ended {
        true => last.workers_that(was_stopped),
        false => running,
    };
    let idle_us = waiting.iter().map(|&id| job[id].idle_us()).min()??;
    let (who, idle) = (job.who(&waiting), duration(idle_us));
    let summary = match has_ended {
        true => {
            let they = agree(waiting.len(), "it", "they");
            format!("when {they} ended, {who} had not used a GPU for {idle} or more")
        }
        false => {
            let has = agree(waiting.len(), "has", "have");
            format!("{who} {has} not used a GPU for {idle} or more")
        }
    };
    let mut owners: BTreeMap<usize, Vec<ProcId>> = BTreeMap::new();
    for &id in &workers {
        for gpu in job[id].home_gpus() {
            owners.entry(gpu).or_default().push(id);
        }
    }
    owners.retain(|_, ranks| ranks.len() > 1);
    let homeless = last.workers_that(|proc| proc.home_gpus().next().is_none());
    let missing = job.missing_ranks(last.members);
    let (mapping_ok, mapping) = if !owners.is_empty() {
        let ranks: Vec<ProcId> = owners.values().flatten().copied().collect();
        let shared = format!(
            "{} share {}",
            job.who(&ranks),
            job.gpu_names(owners.keys().copied())
        );
        let text = format!("the mapping of ranks to GPUs may be the cause: {shared}");
        (Some(false), text)
    } else if !missing.is_empty() {
        let untraced = count(missing.len(), "rank");
        let text = format!(
            "the traced ranks each have their own GPU, but {untraced} \
             left no trace, and may be what they wait for"
        );
        (None, text)
    } else if !homeless.is_empty() {
        let who = job.who(&homeless);
        let text = format!(
            "the traces cannot tell whether the mapping is the cause: no GPU is known for {who}"
        );
        (None, text)
    } else {
        let reason = match workers.len() {
            1 => "it is the job's only working process",
            _ => "each rank has its own GPU",
        };
        (
            Some(true),
            format!("{reason}, so the mapping is not the cause"),
        )
    };
    Some(Hang {
        idle_us,
        mapping_ok,
        summary,
        mapping,
    })
}
