//! `context-failed`: a context could not be opened.

use std::sync::Arc;

use gpuwatch_trace::{Context, Ordinal};

use super::out_of_memory::{blame_job, blame_outsiders, went_on};
use super::{Mistake, Scope, distinct, gather, line_of};
use crate::job::{GpuId, ProcId};
use crate::ledger::{self, Moment};
use crate::words::bytes;
use crate::{Finding, FindingId, RowKind, Severity, Stack, Standing};

const OUT_OF_MEMORY: i32 = 2;
const NOT_INITIALISED: i32 = 3;

struct Failure<'a> {
    id: ProcId,
    gpu: GpuId,
    context: &'a Context,
    stack: Option<&'a Arc<Stack>>,
    severity: Severity,
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let mut failures = Vec::new();
    for (id, proc) in scope.procs() {
        let forked = proc
            .trace
            .header
            .forked_from
            .as_ref()
            .is_some_and(|from| from.initialised);
        for (ordinal, usage) in &proc.trace.gpus {
            let Some((context, when)) = usage.failed_opening.as_deref() else {
                continue;
            };
            if forked && context.result == NOT_INITIALISED {
                continue;
            }
            let opened_later = usage
                .opening
                .as_ref()
                .is_some_and(|opening| opening.t >= context.t);
            let severity = match (opened_later, went_on(proc, *when)) {
                (true, _) => Severity::Note,
                (false, true) if context.result != OUT_OF_MEMORY => Severity::Note,
                (false, true) => Severity::Warning,
                (false, false) => Severity::Error,
            };
            failures.push(Failure {
                id,
                gpu: proc.gpus[ordinal],
                context,
                stack: proc.trace.stack(context.site),
                severity,
            });
        }
    }
    let same = |failure: &Failure| {
        (
            failure.severity,
            failure.context.result,
            line_of(failure.stack),
        )
    };
    gather(
        &failures,
        same,
        |failure| scope.place_of_gpu[&failure.gpu],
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
            "the process has no such device",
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
fn is_foreign(scope: Scope, id: ProcId, ordinal: Ordinal) -> bool {
    let proc = &scope[id];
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
    let &Failure {
        id,
        context,
        stack,
        severity,
        ..
    } = hits[0];
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let gpus = distinct(hits.iter().map(|hit| hit.gpu));
    let (reason, fix) = reason(context.result);
    let summary = format!(
        "{} could not open a context on {}: {reason}",
        scope.who(&ids),
        scope.gpu_names(gpus.iter().copied())
    );
    let mut finding = scope.finding(FindingId::ContextFailed, severity, &ids, &gpus, summary);
    scope.locate(&mut finding, id, stack, context.t);
    finding.advise(fix, None);
    finding.fact("call", &context.call);
    finding.fact("result", context.result);
    if context.result != OUT_OF_MEMORY {
        return finding;
    }
    let ordinal = context.gpu;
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
    let foreign = is_foreign(scope, id, ordinal);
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
        let blame = if foreign || inside >= outside {
            blame_job(scope, id, ordinal, foreign.then_some(stack), &account)
        } else {
            blame_outsiders(&account)
        };
        blame.apply(&mut finding);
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
    finding
}
