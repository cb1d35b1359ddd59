//! `retained-activations`: a forward pass records gradients that nothing will use.

use std::sync::Arc;

use super::prelude::*;
use crate::remedies::code::source;
use crate::remedies::holder;
use crate::remedies::rewrite::{calls_more_than, is_whole};
use crate::{Census, Stack};

pub(super) fn claim(evidence: &Evidence, left: &mut Unclaimed) -> Option<Claim> {
    let pass = evidence.untrained.as_ref()?;
    // What grows while training goes on is a leak, though it is made in this pass.
    let kept = left.take(pass.retained, |part| {
        pass.rows.contains(&part.key) && !evidence.growing.has(part.key)
    });
    let can_explain = evidence.size.is_some() || !evidence.had_room();
    (kept > 0 && can_explain && evidence.is_accounted_for()).then(|| Claim::otherwise(Some(kept)))
}

pub(super) fn explain(scope: Scope, evidence: &Evidence, share: u64) -> Explanation {
    let pass = evidence.untrained.as_ref();
    let caller = pass.map(|pass| Arc::new(Stack::from_frame(pass.caller)));
    let is_unoptimized = pass.is_some_and(|pass| pass.unoptimized);
    let site = scope.site(evidence.id, caller.as_ref());
    let line = source(site.as_ref()).filter(|line| is_whole(line));
    let running = evidence.census().and_then(Census::running);
    let model = running
        .filter(|_| is_unoptimized)
        .map(|it| it.path.callee());
    let (fix, code) = match (line, model) {
        // Whatever else the line runs may be trained, and needs its gradients.
        (Some(line), Some(model)) if calls_more_than(line, &model) => (
            "if it is not meant to be trained, freeze it once it is built",
            format!("{model}.requires_grad_(False)"),
        ),
        _ => (
            "if it only evaluates, turn gradients off around it",
            format!("with torch.no_grad():\n    {}", line.unwrap_or("...")),
        ),
    };
    let steps = pass.and_then(|pass| pass.backward_calls);
    let steps = steps.map(|steps| format!(" for {}", count(steps as usize, "step")));
    let why = match is_unoptimized {
        true => "this pass records gradients, though no optimizer has the model's weights".into(),
        false => format!(
            "training had fitted{}; this pass records gradients too, and no backward pass has \
             ever followed it",
            steps.unwrap_or_default()
        ),
    };
    let who = running.map_or("this forward pass".into(), holder::phrase);
    let headline = format!(
        "{who} kept {} of activations for a backward pass",
        bytes(share)
    );
    Explanation::new(headline, why, fix, Some(code))
        .blaming(
            scope,
            evidence.id,
            caller.as_ref(),
            "the pass starts here".into(),
        )
        .held_by(running)
}

pub(super) fn mend(evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
    // The pass would have gone on to keep more.
    plan::freeing(evidence, fix.named("no-grad").at_least(), share, None)
}
