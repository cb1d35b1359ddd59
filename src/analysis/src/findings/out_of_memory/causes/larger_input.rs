//! `larger-input`: the model had run, and this input is far larger than any that fitted.

use std::sync::Arc;

use super::prelude::*;
use crate::Stack;
use crate::words::times;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    let is_larger = evidence.need.and(evidence.step.outgrew()).is_some();
    (is_larger && evidence.is_accounted_for()).then(|| Claim::otherwise(None))
}

pub(super) fn explain(scope: Scope, evidence: &Evidence, _: u64) -> Explanation {
    let step = &evidence.step;
    let headline = step.outgrew().map(|fitted| {
        let what = match step.steps_fitted {
            _ if fitted.id != evidence.id => format!("{}'s step", scope.name(fitted.id)),
            Some(steps @ 1..) => count(steps as usize, "step"),
            _ => "the same model".into(),
        };
        let (size, times) = (
            bytes(fitted.size.base + fitted.size.peak),
            times(fitted.times),
        );
        format!("{what} fitted in {size}, but this input is about {times} times as large")
    });
    let why = "a pass's memory follows the size of its input: a larger batch, or one long example \
               that the rest are padded to";
    let caller = evidence.pass().and_then(|stack| stack.caller());
    let caller = caller.map(|frame| Arc::new(Stack::from_frame(frame)));
    let text = "the model is given that input here".into();
    Explanation::new(headline.unwrap_or_default(), why, "", None).blaming(
        scope,
        evidence.id,
        caller.as_ref(),
        text,
    )
}

pub(super) fn mend(evidence: &Evidence, _: u64, _: Remedy) -> Vec<Remedy> {
    let mut others = plan::for_step(evidence, evidence.need);
    others.retain(|other| other.saves_bytes.is_some() && other.divide_by.is_none());
    plan::for_larger_input(evidence)
        .into_iter()
        .chain(others)
        .collect()
}
