//! `out-of-memory`: a request was refused. Who held every byte then, and which of them to blame.

mod causes;
mod circumstances;
mod claim;
mod in_pool;

pub(super) use causes::Cause;

use std::cmp::Reverse;

use gpuwatch_trace::{Kind, Ordinal};

use super::prelude::*;
use crate::fold::{Refused, Usage};
use crate::memory::evidence::Evidence;
use crate::memory::refusals::{self, Outcome};
use causes::Verdict;

/// A refusal that stands for those of one process on one GPU.
pub(super) struct Refusal<'a> {
    pub id: ProcId,
    pub outcome: Outcome,
    usage: &'a Usage,
    refused: &'a Refused,
    /// The request's size, if it is known.
    size: Option<u64>,
    stack: Option<&'a Arc<Stack>>,
    /// `None` outside any context, or if the driver would not name the GPU.
    evidence: Option<Evidence<'a>>,
    verdict: Verdict,
}

impl Refusal<'_> {
    pub fn gpu(&self) -> Option<GpuId> {
        self.evidence.as_ref().map(|evidence| evidence.gpu)
    }

    pub fn cause(&self) -> Cause {
        match (&self.evidence, &self.refused.pool) {
            (None, Some(_)) => Cause::FrameworkPool,
            _ => self.verdict.cause,
        }
    }
}

impl<'a> Occurrence for Refusal<'a> {
    const CAUSES: &'static [&'static str] = Cause::WORDS;

    fn subject(&self, _: Scope) -> Subject {
        let severity = match self.outcome.got_past() {
            true => Severity::Note,
            false => Severity::Error,
        };
        Subject::new(severity, [self.id], self.gpu())
    }

    fn mistake(&self, _: Scope) -> impl Ord {
        let alone = Some(self.id).filter(|_| self.evidence.is_none());
        let (got_past, line) = (self.outcome.got_past(), line_of(self.stack));
        (alone, got_past, self.cause(), line, self.size.is_some())
    }

    /// Ranks that run out in one step do so at whichever line each has reached. The commonest
    /// leads.
    fn order(group: &Group) -> impl Ord + use<'a> {
        let lead = group.lead();
        let placed = lead
            .gpu_index
            .map(|_| (Reverse(group.findings.len()), lead.at_us));
        (placed.is_none(), placed)
    }
}

fn refusal<'a>(scope: Scope<'_, 'a>, id: ProcId, ordinal: Option<Ordinal>) -> Option<Refusal<'a>> {
    let (proc, trace) = (&scope[id], scope[id].trace);
    let usage = ordinal.map_or(&trace.off_gpu, |ordinal| &trace.gpus[&ordinal]);
    let (refused, outcome) = refusals::principal(proc, usage)?;
    let evidence = ordinal.map(|ordinal| Evidence::gather(scope, id, ordinal, refused));
    Some(Refusal {
        id,
        outcome,
        usage,
        refused,
        size: refusals::size(trace, usage, refused),
        stack: refusals::users_stack(trace, refused),
        verdict: evidence.as_ref().map_or(Verdict::UNKNOWN, Verdict::of),
        evidence,
    })
}

pub(super) fn detect<'a>(scope: Scope<'_, 'a>) -> Vec<Refusal<'a>> {
    let mut all = Vec::new();
    for (id, proc) in scope.procs() {
        let ordinals = proc.trace.gpus.keys().copied().map(Some).chain([None]);
        all.extend(ordinals.filter_map(|ordinal| refusal(scope, id, ordinal)));
    }
    all
}

pub(super) fn describe(scope: Scope, hits: &[&Refusal], subject: &Subject, finding: &mut Finding) {
    let (first, record, verdict) = (hits[0], &hits[0].refused.record, &hits[0].verdict);
    let (trace, name) = (scope[first.id].trace, scope.name(first.id));
    let (got_past, evidence) = (first.outcome.got_past(), first.evidence.as_ref());
    finding.locate(scope, first.id, first.stack, record.t);
    finding.set_cause(first.cause().as_str());
    finding.bytes = first.size;
    finding.facts(json!({
        "call": Some(&record.call).filter(|call| !call.is_empty()),
        "got_past": got_past,
        "phase": evidence.and_then(|it| it.step.phase),
        "steps_fitted": evidence.and_then(|it| it.step.steps_fitted),
        "shortfall_bytes": evidence.and_then(|it| it.shortfall()),
        "errors": trace.steps.as_ref().map(|steps| steps.errors),
    }));
    let largest = hits.iter().map(|hit| hit.size).max().flatten();
    let mut request = refusals::describe(largest, &record.call);
    let Some(evidence) = evidence else {
        if first.refused.pool.is_some() {
            return in_pool::describe_without_gpu(scope, first, finding);
        }
        finding.summary =
            format!("{name} was refused {request} on a GPU that the trace does not name");
        let fix = "look at nvidia-smi while the job runs: without the GPU, the trace cannot say \
                   who held it";
        return finding.advise(fix, None);
    };
    if hits.iter().any(|hit| hit.size != largest) {
        request.insert_str(0, "up to ");
    }
    let (who, place) = (subject.who(scope), subject.place(scope));
    let was = agree(subject.procs.len(), "was", "were each");
    let refused = format!("{who} {was} refused {request} on {place}");
    let share = verdict.bytes.unwrap_or(0);
    let explanation = verdict.cause.explain(scope, evidence, share);
    let (headline, advice) = (explanation.headline, explanation.advice);
    finding.summary = match (got_past, hits.len()) {
        (true, _) => format!("{refused}, and got past it"),
        (false, 1) => format!("{refused}: {headline}"),
        (false, _) => format!("{refused}; for {name}, {headline}"),
    };
    circumstances::during(first, evidence, finding);
    finding.blame(explanation.culprit);
    finding.held_by(explanation.holder);
    circumstances::tensors(first, evidence, finding);
    in_pool::remarks(first, evidence.census(), finding);
    finding.say(Label::Why, if got_past { headline } else { advice.why });
    finding.remedies = verdict.cause.mend(evidence, share, advice.fix);
    for &(cause, share) in &verdict.contributing {
        let how = cause.contribution().unwrap_or_default();
        finding.say(Label::Also, format!("{} {how} ({cause})", bytes(share)));
    }
    circumstances::outcome(scope, first, evidence, finding);
    circumstances::limits(first, evidence, finding);

    (finding.request, finding.dominant) = (evidence.request.clone(), evidence.dominant.clone());
    finding.batch = evidence.batch;
    finding.evidence.ledger = Some(evidence.breakdown.ledger.clone());
    let for_tensor =
        record.kind == Kind::Tensor || refusals::is_chunk(trace, first.usage, first.refused);
    let shares = verdict.contributing.iter();
    let shares = shares.map(|(cause, bytes)| json!({"cause": cause, "bytes": bytes}));
    finding.facts(json!({
        "request_bytes": first.size,
        "tensor_bytes": first.refused.tensor_bytes.filter(|_| for_tensor),
        "allocated_bytes": record.allocated,
        "reserved_bytes": record.reserved,
        "free_bytes": evidence.breakdown.free,
        "total_bytes": evidence.total(),
        "library": trace.library(record.site),
        "refusals": first.usage.refusal_count,
        "cause_bytes": verdict.bytes,
        "contributing": Vec::from_iter(shares),
    }));
}
