//! `out-of-memory`: a request was refused. Who held every byte then, and which of them to blame.

mod cause;
mod checkpoint;
mod explain;
mod request;

use std::sync::Arc;

use gpuwatch_trace::{Kind, Ordinal};
use serde_json::json;

use super::{Mistake, Scope, agree, distinct, gather, line_of};
use crate::fold::{Progress, Refused, Usage};
use crate::holdings::is_segment;
use crate::job::{GpuId, Proc, ProcId};
use crate::ledger::{self, Account, Moment};
use crate::words::{SECOND, bytes, count};
use crate::{End, Finding, FindingId, Severity, Stack};
use cause::Diagnosis;

/// A refusal that stands for those of one process on one GPU.
struct Case<'a> {
    id: ProcId,
    ordinal: Ordinal,
    gpu: GpuId,
    usage: &'a Usage,
    refused: &'a Refused,
    /// The request's size, if it is known.
    size: Option<u64>,
    stack: Option<&'a Arc<Stack>>,
    got_past: bool,
    account: Account,
    diagnosis: Diagnosis<'a>,
}

/// Whether a process went on with its work after something was refused.
pub(super) fn went_on(proc: &Proc, refused: Progress) -> bool {
    let work = proc.trace.progress.work().saturating_sub(refused.work());
    if proc.end == End::Running || proc.end == End::Exited && !proc.exited_badly() {
        return work > 0;
    }
    // Handlers and other threads do a little more while a process dies.
    work >= 32 || work > 0 && proc.trace.last_work_t > refused.t + 10 * SECOND
}

fn got_past(proc: &Proc, usage: &Usage, refused: &Refused) -> bool {
    let record = &refused.record;
    let stack = proc.trace.stack(record.site);
    // PyTorch empties its cache and tries again, and tells us if that fails too.
    let raised_later =
        |later: &Refused| later.record.kind == Kind::Tensor && later.record.t >= record.t;
    let retried = record.kind != Kind::Pool
        && stack.is_some_and(|stack| stack.library().is_some())
        && is_segment(proc.trace, usage, (record.kind, record.site))
        && !usage.refusals.iter().any(raised_later)
        && proc.trace.progress.work() > refused.when.work();
    retried || went_on(proc, refused.when)
}

fn case<'a>(
    scope: Scope<'_, 'a>,
    id: ProcId,
    ordinal: Ordinal,
    usage: &'a Usage,
) -> Option<Case<'a>> {
    let proc = &scope.job[id];
    // PyTorch's own error, where there is one, has the figures that the user saw.
    let weight = |refused: &&Refused| {
        (
            !got_past(proc, usage, refused),
            refused.record.kind == Kind::Tensor,
        )
    };
    let refused = usage
        .refusals
        .iter()
        .filter(|refused| refused.record.kind != Kind::Pinned)
        .max_by_key(weight)?;
    let record = &refused.record;
    let moment = Moment {
        id,
        ordinal,
        t: record.t,
        nvml: record.nvml.as_ref(),
        refused: Some(refused),
    };
    let account = ledger::account(scope, &moment);
    let own = proc.trace.stack(record.site);
    let stack = own
        .filter(|own| !own.is_without_user())
        .or(proc.trace.stack(record.main_site))
        .or(own);
    let size = request::size(proc.trace, usage, refused);
    Some(Case {
        size,
        id,
        ordinal,
        gpu: proc.gpus[&ordinal],
        usage,
        refused,
        stack,
        got_past: got_past(proc, usage, refused),
        diagnosis: cause::diagnose(scope, id, ordinal, refused, size, &account),
        account,
    })
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let mut cases = Vec::new();
    let mut found = Vec::new();
    for (id, proc) in scope.procs() {
        cases.extend(
            proc.trace
                .gpus
                .iter()
                .filter_map(|(&ordinal, usage)| case(scope, id, ordinal, usage)),
        );
        let placeless = proc
            .trace
            .off_gpu
            .refusals
            .iter()
            .rfind(|refused| refused.record.kind != Kind::Pinned);
        found.extend(placeless.map(|refused| Mistake::from(without_gpu(scope, id, refused))));
    }
    // Ranks that run out in one step do so at whichever line each has reached.
    let same = |case: &Case| {
        (
            case.got_past,
            case.diagnosis.cause,
            line_of(case.stack),
            case.size.is_some(),
        )
    };
    let mut all = gather(
        &cases,
        same,
        |case| scope.place_of_gpu[&case.gpu],
        |hits| describe(scope, hits),
    );
    all.sort_by_key(|mistake| {
        (
            std::cmp::Reverse(mistake.findings.len()),
            mistake.lead().at_us,
        )
    });
    all.extend(found);
    all
}

fn severity(got_past: bool) -> Severity {
    if got_past {
        Severity::Note
    } else {
        Severity::Error
    }
}

fn describe(scope: Scope, hits: &[&Case]) -> Finding {
    let case = hits[0];
    let record = &case.refused.record;
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let gpus = distinct(hits.iter().map(|hit| hit.gpu));
    let (who, place) = (scope.who(&ids), scope.gpu_names(gpus.iter().copied()));
    let largest = hits.iter().map(|hit| hit.size).max().flatten();
    let up_to = if hits.iter().all(|hit| hit.size == largest) {
        ""
    } else {
        "up to "
    };
    let refused = format!(
        "{who} {} refused {up_to}{} on {place}",
        agree(ids.len(), "was", "were each"),
        request::describe(largest, &record.call)
    );
    let explanation = explain::explain(scope, case);
    let summary = match (case.got_past, hits.len()) {
        (true, _) => format!("{refused}, and got past it"),
        (false, 1) => format!("{refused}: {}", explanation.headline),
        (false, _) => format!(
            "{refused}; for {}, {}",
            scope.name(case.id),
            explanation.headline
        ),
    };
    let mut finding = scope.finding(
        FindingId::OutOfMemory,
        severity(case.got_past),
        &ids,
        &gpus,
        summary,
    );
    scope.locate(&mut finding, case.id, case.stack, record.t);
    finding.cause = Some(case.diagnosis.cause);
    finding.bytes = case.size;
    if case.got_past {
        finding.say("why", explanation.headline.clone());
    }
    explanation.apply(&mut finding);
    for &(cause, share) in &case.diagnosis.contributing {
        finding.say("also", explain::contribution(cause, share));
    }
    if case.account.allocator.unmapped > 0 {
        let unmapped = bytes(case.account.allocator.unmapped);
        finding.say("note", format!("PyTorch also counts {unmapped} of tensors that hold none of the GPU, as their memory is unmapped or managed"));
    }
    // One failure in PyTorch is up to four refusals, as its allocator tries again.
    if case.usage.refusal_count > 4 {
        finding.say(
            "note",
            format!(
                "this is one of {} there, retries included",
                count(case.usage.refusal_count as usize, "refusal")
            ),
        );
    }
    let proc = &scope[case.id];
    if !case.got_past && proc.status() == Some(0) {
        finding.say(
            "note",
            format!(
                "{} exited with status 0, but did no more GPU work",
                scope.name(case.id)
            ),
        );
    }

    finding.evidence.ledger = Some(case.account.ledger.clone());
    finding.fact("request_bytes", case.size);
    finding.fact(
        "tensor_bytes",
        case.refused.tensor_bytes.filter(|_| {
            record.kind == Kind::Tensor || ledger::is_chunk(proc.trace, case.usage, case.refused)
        }),
    );
    finding.fact("allocated_bytes", record.allocated);
    finding.fact("reserved_bytes", record.reserved);
    finding.fact("free_bytes", case.account.free);
    finding.fact("total_bytes", case.account.ledger.total_bytes);
    finding.fact("call", &record.call);
    finding.fact(
        "library",
        proc.trace
            .stack(record.site)
            .and_then(|stack| stack.library()),
    );
    finding.fact("got_past", case.got_past);
    finding.fact("refusals", case.usage.refusal_count);
    finding.fact("cause_bytes", case.diagnosis.bytes);
    let contributing = case
        .diagnosis
        .contributing
        .iter()
        .map(|(cause, bytes)| json!({"cause": cause, "bytes": bytes}));
    finding.fact("contributing", contributing.collect::<Vec<_>>());
    finding
}

/// A refusal outside any context, or on a GPU that the driver would not name.
fn without_gpu(scope: Scope, id: ProcId, refused: &Refused) -> Finding {
    let (record, past) = (&refused.record, went_on(&scope[id], refused.when));
    let size = request::size(scope[id].trace, &scope[id].trace.off_gpu, refused);
    let summary = format!(
        "{} was refused {} on a GPU that the trace does not name",
        scope.name(id),
        request::describe(size, &record.call)
    );
    let mut finding = scope.finding(FindingId::OutOfMemory, severity(past), &[id], &[], summary);
    scope.locate(
        &mut finding,
        id,
        scope[id].trace.stack(record.site),
        record.t,
    );
    (finding.cause, finding.bytes) = (Some(crate::Cause::Unknown), size);
    finding.advise(
        "look at nvidia-smi while the job runs: without the GPU, the trace cannot say who held it",
        None,
    );
    finding.fact("call", &record.call);
    finding.fact("got_past", past);
    finding
}
