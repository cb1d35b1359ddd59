//! `other-ranks`: other processes of the job took the room.

use super::prelude::*;
use crate::remedies::blame::blame_job;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    let held = evidence.breakdown.sum(RowKind::JobProcess);
    Claim::share(evidence, held).filter(|_| !evidence.is_capped)
}

pub(super) fn explain(scope: Scope, evidence: &Evidence, _: u64) -> Explanation {
    let (id, ordinal) = (evidence.id, evidence.ordinal);
    let is_stray = scope[id].standing(ordinal) == crate::Standing::Stray;
    let as_stray = is_stray.then_some(evidence.stack);
    blame_job(scope, id, ordinal, as_stray, &evidence.breakdown)
}

pub(super) fn mend(evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
    let after = evidence.need.map(|need| need.with_room(share));
    plan::freeing(evidence, fix.named("free-the-gpu"), share, after)
}
