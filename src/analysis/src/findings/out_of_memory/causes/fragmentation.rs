//! `fragmentation`: the allocator's own cache had enough free memory, but not in one piece.

use super::prelude::*;
use crate::memory::need;
use crate::remedies::settings::less_fragmentation;

/// Gaps are found beside any failure. They are its cause only if nothing else is wrong.
fn is_all_that_is_wrong(evidence: &Evidence) -> bool {
    let later = need::yet_to_come(&evidence.breakdown, &evidence.step);
    // Within a tenth the two are as large, as when every other block has been freed.
    let larger = evidence.cache() + evidence.cache() / 10;
    !evidence.is_capped
        && evidence.untrained.is_none()
        && evidence
            .main_group()
            .is_none_or(|group| group.kind.is_none())
        && evidence.step.outgrew().is_none()
        && evidence.unseen_growth().is_none()
        && !evidence.is_much(evidence.growing.gained())
        && evidence.store().is_none_or(|store| store.bytes <= larger)
        && evidence.need.is_none_or(|need| need.leaves_margin(later))
}

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    let claim = Claim::share(evidence, evidence.cache()).filter(|_| evidence.allocator.caches)?;
    Some(match is_all_that_is_wrong(evidence) {
        true => claim,
        false => claim.as_symptom(),
    })
}

pub(super) fn explain(_: Scope, evidence: &Evidence, share: u64) -> Explanation {
    let fix = less_fragmentation(evidence);
    Explanation::new(
        format!(
            "{} was reserved and unused, but in pieces too small for it",
            bytes(share)
        ),
        "the unused memory lies between blocks that are still in use, so it can be neither joined \
         nor given back",
        fix.text,
        fix.code,
    )
}

pub(super) fn mend(evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
    // Only the allocator's own setting is sure to close the gaps.
    let after = evidence.need.filter(|_| fix.code.is_some());
    let mut all = plan::freeing(evidence, fix.named("less-fragmentation"), share, after);
    if all[0].enough.is_none() {
        let others = plan::for_step(evidence, evidence.need).into_iter();
        all.extend(others.filter(|other| other.enough == Some(true)));
    }
    all
}
