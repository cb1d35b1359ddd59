//! `context-failed`: a context could not be opened.

use std::sync::Arc;

use gpuwatch_trace::Context;

use super::blame::{Explanation, blame_job, blame_outsiders};
use super::out_of_memory::went_on;
use super::{Mistake, Scope, distinct, gather, line_of};
use crate::fold::Progress;
use crate::job::{GpuId, Proc, ProcId};
use crate::ledger::{self, Moment};
use crate::words::{SECOND, bytes, count};
use crate::{End, Finding, FindingId, Role, RowKind, Severity, Stack, Standing};

const OUT_OF_MEMORY: i32 = 2;
const NOT_INITIALISED: i32 = 3;
const OPENING_CALLS: &[&str] = &[
    "cuDevicePrimaryCtxRetain",
    "cuCtxCreate",
    "cuGreenCtxCreate",
];

struct Failure<'a> {
    id: ProcId,
    /// `None` if the call named a device that the process does not have.
    on: Option<(GpuId, &'a Context)>,
    call: &'a str,
    result: i32,
    t: u64,
    stack: Option<&'a Arc<Stack>>,
    severity: Severity,
}

/// Whether a process went on without the context.
fn did_without(proc: &Proc, mut when: Progress) -> bool {
    // No sample comes before this failure, so launches that show just after it may be older.
    let last = proc.trace.progress;
    if (proc.exited_badly() || proc.end == End::Killed) && last.t < when.t + 10 * SECOND {
        when.launches = last.launches;
    }
    went_on(proc, when)
}

fn failures<'a>(scope: Scope<'_, 'a>, id: ProcId) -> Vec<Failure<'a>> {
    let (proc, trace) = (&scope[id], scope[id].trace);
    let mut all = Vec::new();
    for (&ordinal, usage) in &trace.gpus {
        let Some((context, when)) = usage.failed_opening.as_deref() else {
            continue;
        };
        let opened_later = (usage.opening.as_ref()).is_some_and(|opening| opening.t >= context.t);
        let severity = if opened_later {
            Severity::Note
        } else if !did_without(proc, *when) {
            Severity::Error
        } else if context.result == OUT_OF_MEMORY && is_foreign(scope, id, context) {
            Severity::Warning
        } else {
            Severity::Note
        };
        all.push(Failure {
            id,
            on: Some((proc.gpus[&ordinal], context)),
            call: &context.call,
            result: context.result,
            t: context.t,
            stack: trace.stack(context.site),
            severity,
        });
    }
    for (failure, when) in &trace.failures {
        if OPENING_CALLS
            .iter()
            .any(|call| failure.call.starts_with(call))
        {
            // A program may count the GPUs by trying one number after another.
            let survived =
                did_without(proc, *when) || proc.status() == Some(0) && proc.has_context();
            all.push(Failure {
                id,
                on: None,
                call: &failure.call,
                result: failure.result,
                t: failure.t,
                stack: trace.stack(failure.site),
                severity: if survived {
                    Severity::Note
                } else {
                    Severity::Error
                },
            });
        }
    }
    // In a forked child every call fails so, and `cuda-after-fork` says why.
    all.retain(|failure| !trace.forked_after_init() || failure.result != NOT_INITIALISED);
    all
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let failures: Vec<Failure> = scope
        .procs()
        .flat_map(|(id, _)| failures(scope, id))
        .collect();
    gather(
        &failures,
        |failure| {
            (
                failure.severity,
                failure.result,
                failure.on.is_none(),
                line_of(failure.stack),
            )
        },
        |failure| failure.on.map(|(gpu, _)| scope.place_of_gpu[&gpu]),
        |hits| describe(scope, hits),
    )
}

/// The driver's result in words, and what to do about it.
fn reason(result: i32) -> (String, &'static str) {
    let (text, fix) = match result {
        OUT_OF_MEMORY => (
            "it had no memory left for one",
            "free memory on that GPU, or use another",
        ),
        NOT_INITIALISED => (
            "the driver was not initialised",
            "call cuInit first, and not before a fork",
        ),
        46 => (
            "it is busy or unavailable",
            "check its compute mode with nvidia-smi -q: an exclusive GPU takes one process",
        ),
        101 => (
            "no visible GPU has the number that was asked for",
            "check the device's number against CUDA_VISIBLE_DEVICES: visible GPUs count from 0",
        ),
        214 => (
            "it has an uncorrectable memory error",
            "take the GPU out of service, and see nvidia-smi -q -d ECC",
        ),
        802 => (
            "the system is not ready",
            "check that the fabric manager is running",
        ),
        _ => {
            return (
                format!("the driver returned error {result}"),
                "look the error up in cuda.h, and check nvidia-smi and dmesg",
            );
        }
    };
    (text.into(), fix)
}

/// Whether a process works on another GPU, or is meant to.
fn is_foreign(scope: Scope, id: ProcId, failed: &Context) -> bool {
    let (proc, ordinal) = (&scope[id], failed.gpu);
    // A lone process that has no GPU yet may try one after another.
    let mut openings = proc
        .trace
        .used()
        .filter_map(|(_, usage)| usage.opening.as_ref());
    if proc.role == Role::Main && openings.all(|opening| opening.t > failed.t) {
        return false;
    }
    let users = &scope.gpus[proc.gpus[&ordinal]].users;
    let taken = users.iter().any(|&(other, its)| {
        other != id && scope.has(other) && scope[other].standing(its) == Standing::Home
    });
    match proc.homes.as_deref() {
        _ if proc.workless => true,
        Some([]) | None => {
            ordinal == 0
                && proc
                    .local_rank
                    .is_some_and(|local| local != 0 && proc.gpus.contains_key(&local))
        }
        Some(homes) => !homes.contains(&ordinal) && (taken || ordinal == 0),
    }
}

fn describe(scope: Scope, hits: &[&Failure]) -> Finding {
    let first = hits[0];
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let gpus = distinct(hits.iter().filter_map(|hit| Some(hit.on?.0)));
    let place = match first.on {
        Some(_) => format!(" on {}", scope.gpu_names(gpus.iter().copied())),
        None => String::new(),
    };
    let (reason, fix) = reason(first.result);
    let summary = format!(
        "{} could not open a context{place}: {reason}",
        scope.who(&ids)
    );
    let mut finding = scope.finding(
        FindingId::ContextFailed,
        first.severity,
        &ids,
        &gpus,
        summary,
    );
    scope.locate(&mut finding, first.id, first.stack, first.t);
    finding.advise(fix, None);
    finding.fact("call", first.call);
    finding.fact("result", first.result);
    let visible = scope[first.id]
        .trace
        .init
        .as_ref()
        .and_then(|init| init.device_count);
    match (first.on, visible) {
        (Some((_, context)), _) if first.result == OUT_OF_MEMORY => {
            blame(scope, first, context, &mut finding)
        }
        (None, Some(visible)) => {
            let sees = count(visible as usize, "GPU");
            finding.say(
                "seen",
                format!("{} has {sees} visible", scope.name(first.id)),
            );
        }
        _ => {}
    }
    finding
}

/// Says who had filled the GPU.
fn blame(scope: Scope, failure: &Failure, context: &Context, finding: &mut Finding) {
    let (id, ordinal, stack) = (failure.id, context.gpu, failure.stack);
    let account = ledger::account(
        scope,
        &Moment {
            id,
            ordinal,
            t: context.t,
            nvml: context.nvml.as_ref(),
            refused: None,
        },
    );
    let (outside, inside) = (
        account.sum(RowKind::OutsideProcess),
        account.sum(RowKind::JobProcess),
    );
    let foreign = is_foreign(scope, id, context);
    let holders = account
        .ledger
        .rows
        .iter()
        .filter(|row| !row.owner.is_empty());
    if let Some(largest) = holders.max_by_key(|row| row.bytes) {
        finding.say_at(
            "held",
            format!(
                "{} held {} of that GPU",
                largest.owner,
                bytes(largest.bytes)
            ),
            largest.site.clone(),
        );
        let details = finding.details.len();
        let blame = if !foreign && largest.process == scope.place_of.get(&id).copied() {
            let open = scope[id].trace.gpus[&ordinal].contexts_opened;
            let why = format!(
                "the process had opened {} there itself, and each has its own cost",
                count(open as usize, "context")
            );
            Explanation::new(
                "",
                why,
                "destroy each context when its work is done, or use the GPU's primary context throughout",
                None,
            )
        } else if foreign || inside >= outside {
            blame_job(scope, id, ordinal, foreign.then_some(stack), &account)
        } else {
            blame_outsiders(&account)
        };
        blame.apply(finding);
        let said = finding.details.split_off(details);
        finding.details.extend(
            said.into_iter()
                .filter(|detail| detail.site.is_none() || detail.site != largest.site),
        );
        (finding.culprit_site, finding.evidence.culprit_stack) =
            (largest.site.clone(), largest.stack.clone());
    }
    if foreign {
        finding.say(
            "note",
            "the context would have been a stray: that GPU is not the process's own",
        );
    }
    finding.fact("stray", foreign);
    finding.evidence.ledger = Some(account.ledger);
}
