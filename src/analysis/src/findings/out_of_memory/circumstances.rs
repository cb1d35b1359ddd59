//! What is said of a refusal whatever its cause: what it was for, what the job was doing, how far
//! short it fell, and what it did next.

use gpuwatch_trace::{Kind, Stage};

use super::{Cause, Refusal};
use crate::findings::finding::Detail;
use crate::findings::prelude::*;
use crate::frameworks::Sign;
use crate::frameworks::python::Owner;
use crate::memory::census;
use crate::memory::evidence::Evidence;
use crate::memory::refusals::Outcome;
use crate::words::file_name;

/// The tensor that was refused, and the largest group where the headline has neither it nor a holder.
pub(super) fn tensors(case: &Refusal, evidence: &Evidence, finding: &mut Finding) {
    let request = evidence.request.as_ref().and_then(|it| it.sentence());
    let is_told = case.cause() == Cause::WorkingSet || finding.holder.is_some();
    let group = evidence
        .main_group()
        .filter(|group| !is_told && group.count > 1);
    let group = group.map(|group| {
        let kind = group.kind.map(|kind| format!(" ({})", kind.noun()));
        format!(
            "{group}{} take {}",
            kind.unwrap_or_default(),
            bytes(group.bytes)
        )
    });
    let parts = Vec::from_iter(request.into_iter().chain(group));
    if !parts.is_empty() {
        let (label, text, site) = (Label::What, parts.join("; "), None);
        finding.details.insert(0, Detail { label, text, site });
    }
}

/// What could not be seen, where that may have changed the cause.
pub(super) fn limits(case: &Refusal, evidence: &Evidence, finding: &mut Finding) {
    let kind = case.refused.record.kind;
    let is_about_tensors = matches!(
        case.cause(),
        Cause::WorkingSet
            | Cause::MemoryCap
            | Cause::Growth
            | Cause::CheckpointLoad
            | Cause::RetainedActivations
            | Cause::Unknown
    );
    match evidence.census() {
        _ if !is_about_tensors || !evidence.framework.has_tensors => {}
        Some(census) if census.complete => {}
        Some(_) => finding.say(
            Label::Note,
            "the census of its tensors is partial, so stale ones may have been missed",
        ),
        None => {
            let reason = census::obstacle(evidence.trace, kind).unwrap_or(match kind {
                Kind::Tensor => "no census of this refusal was recorded",
                _ => "a census is taken only at PyTorch's own out-of-memory error",
            });
            let note = format!(
                "gpuwatch could not look at what keeps the tensors, or whether any are stale, \
                 because {reason}"
            );
            finding.say(Label::Note, note);
        }
    }
    if let unmapped @ 1.. = evidence.breakdown.allocator.unmapped {
        let note = format!(
            "PyTorch also counts {} of tensors that hold none of the GPU, as their memory is \
             unmapped or managed",
            bytes(unmapped)
        );
        finding.say(Label::Note, note);
    }
}

pub(super) fn during(case: &Refusal, evidence: &Evidence, finding: &mut Finding) {
    let (step, trace) = (&evidence.step, evidence.trace);
    let mut parts = Vec::from_iter(step.phase.map(|phase| phase.to_string()));
    let stage = match step.stage() {
        Some(Stage::Forward) => Some("in the forward pass"),
        Some(Stage::Backward) => Some("in the backward pass"),
        Some(Stage::Optimizer) => Some("in the optimizer's step"),
        _ => None,
    };
    parts.extend(stage.map(str::to_owned));
    // Where the user's line only starts a framework, its own function says more.
    let is_frameworks = |frame: &&Arc<crate::Frame>| {
        frame.owner == Owner::Package
            && [Sign::Trainer, Sign::Lightning, Sign::Generation]
                .iter()
                .any(|&sign| frame.is(sign))
    };
    let frames = case.stack.into_iter().flat_map(|stack| &stack.python);
    let inner = frames
        .take_while(|frame| !frame.is_users())
        .find(is_frameworks);
    parts.extend(
        inner.map(|frame| format!("under {}() in {}", frame.name(), file_name(frame.path()))),
    );
    parts.extend(match step.steps_fitted {
        _ if matches!(case.cause(), Cause::Growth | Cause::LargerInput) => None,
        _ if parts.is_empty() => None,
        Some(0) if trace.steps.as_ref().is_some_and(|steps| steps.finished > 0) => None,
        Some(0) => Some("in the first step".into()),
        steps => steps.map(|steps| format!("after {} had fitted", count(steps as usize, "step"))),
    });
    if !parts.is_empty() {
        // The label is "in".
        finding.say(
            Label::Doing,
            parts.join(", ").trim_start_matches("in ").to_owned(),
        );
    }
}

pub(super) fn outcome(scope: Scope, case: &Refusal, evidence: &Evidence, finding: &mut Finding) {
    let proc = &scope[case.id];
    let is_own = matches!(case.cause(), Cause::WorkingSet | Cause::LargerInput);
    let short = match evidence
        .need
        .filter(|need| is_own && need.figure() > need.room)
    {
        _ if case.outcome.got_past() => None,
        Some(need) => Some(format!(
            "a whole step needs {} {} in tensors, and there is room for {}{}",
            if need.whole { "about" } else { "at least" },
            bytes(need.figure()),
            bytes(need.room),
            if need.whole {
                ""
            } else {
                "; no whole pass was seen, so it may need far more"
            },
        )),
        None => evidence
            .shortfall()
            .map(|least| format!("at least {} must be freed", bytes(least))),
    };
    short
        .into_iter()
        .for_each(|text| finding.say(Label::Need, text));

    let steps = proc.trace.steps.clone().unwrap_or_default();
    let errors = format!(
        "PyTorch raised out-of-memory {}",
        match steps.errors {
            1 => "once".into(),
            errors => format!("{errors} times"),
        }
    );
    let since = count(
        steps.finished.saturating_sub(steps.before_errors) as usize,
        "step",
    );
    let then = match case.outcome {
        Outcome::Retried => {
            "the allocator emptied its cache and tried again, so the job saw no error".into()
        }
        Outcome::Recovered
            if steps.errors > 1
                && steps.repeats == 0
                && (steps.recovered > 0 || steps.recovering) =>
        {
            finding.summary += ", as a search for the batch size does";
            finding.remedies.clear();
            finding.advise(
                "nothing, or start the search at the size that it found",
                None,
            );
            format!("{errors}, at ever smaller sizes, and then the job went on")
        }
        Outcome::Recovered if steps.errors > 0 => {
            format!("{errors}; the job caught that, and went on")
        }
        Outcome::KeptFailing => {
            format!("the job went on failing: {errors}, and {since} finished meanwhile")
        }
        Outcome::Stopped if proc.status() == Some(0) => {
            format!(
                "{} exited with status 0, but completed no comparable work",
                scope.name(case.id)
            )
        }
        // One failure in PyTorch is up to four refusals, as its allocator tries again.
        _ if case.usage.refusal_count > 4 => {
            let all = count(case.usage.refusal_count as usize, "refusal");
            format!("this is one of {all} there, retries included")
        }
        _ => return,
    };
    finding.say(Label::Note, then);
}
