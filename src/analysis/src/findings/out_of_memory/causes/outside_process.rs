//! `outside-process`: processes that are not part of the job took the room.

use super::prelude::*;
use crate::remedies::blame::blame_outsiders;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    let held = evidence.breakdown.sum(RowKind::OutsideProcess);
    Claim::share(evidence, held).filter(|_| !evidence.is_capped)
}

pub(super) fn explain(_: Scope, evidence: &Evidence, _: u64) -> Explanation {
    blame_outsiders(&evidence.breakdown)
}

pub(super) fn mend(evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
    let after = evidence.need.map(|need| need.with_room(share));
    plan::freeing(evidence, fix.named("free-the-gpu"), share, after)
}
