//! `growth`: memory that was kept from one pass of the job's loop to the next took the room.

use gpuwatch_trace::Through;

use super::prelude::*;
use crate::memory::growth::{Pace, Shape};
use crate::memory::need::Need;
use crate::remedies::growth::{advice, gain, span};
use crate::remedies::holder;

/// Whether the request would have replaced what has grown with a longer copy.
fn lengthens(evidence: &Evidence) -> bool {
    let stack = evidence.trace.stack(evidence.refused.record.site);
    let line = stack.and_then(|stack| stack.user_frame());
    evidence.growing.lead().is_some_and(|lead| {
        lead.shape == Shape::Lengthening && lead.stack.and_then(|it| it.user_frame()) == line
    })
}

pub(super) fn claim(evidence: &Evidence, left: &mut Unclaimed) -> Option<Claim> {
    let growing = &evidence.growing;
    let keeper = growing.keeper.as_ref().map(|keeper| &keeper.path);
    let held = left.take(growing.gained(), |part| {
        let is_kept = part.holder.is_some_and(|it| Some(&it.path) == keeper);
        is_kept || growing.covers(evidence.trace, part.key)
    });
    if !lengthens(evidence) {
        return Claim::share(evidence, held);
    }
    // Such a request is part of the growth, and would not have been made without it.
    let share = growing
        .gained()
        .min(held.saturating_add(evidence.size.unwrap_or(0)));
    let standing = Standing::MakesRoom;
    Claim::share(evidence, share).map(|claim| Claim { standing, ..claim })
}

pub(super) fn explain(scope: Scope, evidence: &Evidence, share: u64) -> Explanation {
    let (growing, share) = (&evidence.growing, bytes(share));
    let (lead, pace, keeper) = (growing.lead(), growing.pace(), growing.keeper.as_ref());
    let rate = gain(growing).map(|(size, per)| format!(", at about {size} {per}"));
    let (over, rate) = (span(pace), rate.unwrap_or_default());
    let mut headline = match (keeper, lead.map(|lead| lead.shape)) {
        (Some(keeper), _) => {
            let (who, size) = (holder::phrase(keeper), bytes(keeper.bytes));
            match (keeper.through, keeper.record.models) {
                (_, models @ 2..) => {
                    let (jumps, models) = (false, count(models as usize, "model"));
                    let over = span(Pace { jumps, ..pace });
                    format!("{who} had gathered {models} ({size}){over}{rate}")
                }
                (Through::Graph, _) => format!("{who} had gathered {size} of graphs{over}{rate}"),
                _ if keeper.record.sliced => {
                    format!("{who} had gathered small views that keep {size}{over}{rate}")
                }
                _ => format!("{who} had grown to {size}{over}{rate}"),
            }
        }
        (_, Some(Shape::Lengthening)) => {
            format!("ever larger requests had added {share}{over}{rate}")
        }
        (_, Some(Shape::Communicators)) => {
            let communicators = count(pace.steps.unwrap_or(0) as usize, "NCCL communicator");
            format!("{communicators} held about {share}")
        }
        _ => format!("{share} had piled up{over}{rate}"),
    };
    if evidence.is_capped {
        headline += &format!(", up to its limit of {}", bytes(evidence.own));
    }
    let advice = lead.map(|lead| advice(lead, keeper, true));
    let (stack, text) = (
        lead.and_then(|it| it.stack),
        "most of it was allocated here",
    );
    Explanation::advising(headline, advice.unwrap_or_default())
        .blaming(scope, evidence.id, stack, text.into())
        .held_by(keeper)
}

pub(super) fn mend(evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
    let (fix, keeper) = (fix.named("free-holder"), evidence.growing.keeper.as_ref());
    if let Some(fewer) = plan::for_cache(evidence) {
        return vec![fewer];
    }
    // How much a shorter list saves is up to the user.
    if keeper.is_some_and(|it| it.record.backward.is_some() && it.path.is_many()) {
        return vec![fix];
    }
    let saved = keeper.map_or(share, |keeper| keeper.bytes.min(share));
    // Without its keeper, or with only a part of it, the advice may not stop the leak.
    let stops_it = keeper.is_some() && saved >= share - share / 10;
    // A step that fitted is the measure: the failed one may have been copying what had grown.
    let steps = evidence.need.zip(evidence.step.fitted).filter(|_| stops_it);
    let after = steps.map(|(need, fitted)| Need {
        scaled_seen: need.scaled_seen.min(fitted.size.forward),
        scaled: need.scaled.min(fitted.size.peak),
        grows: false,
        ..need.without(saved)
    });
    let mut all = plan::freeing(evidence, fix.at_least(), saved, after);
    let has_graphs = keeper.is_some_and(|it| it.through == Through::Graph);
    if evidence.predicts && has_graphs && all[0].code != plan::no_grad(None).code {
        all.insert(1, plan::no_grad(Some(&all[0])));
    }
    all
}
