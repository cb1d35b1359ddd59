//! `too-large`: the request exceeds the whole GPU.

use super::prelude::*;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    let exceeds = evidence.size? > evidence.total()?;
    // Where smaller inputs had fitted, the input is the news.
    (exceeds && evidence.step.outgrew().is_none()).then_some(Claim::DECISIVE)
}

pub(super) fn explain(_: Scope, evidence: &Evidence, _: u64) -> Explanation {
    let total = bytes(evidence.total().unwrap_or(0));
    let known = evidence
        .dominant
        .as_ref()
        .and_then(|it| Some((it, it.kind?)));
    let (it, why) = match known {
        Some((group, kind)) => (format!("{}, {group}, take", kind.noun()), kind.reason()),
        None => (
            "that is".into(),
            "no freeing would help; a request of this size often comes from a wrong shape or a \
             broadcast",
        ),
    };
    let fix = "check the sizes at this line, or do the work in pieces";
    Explanation::new(
        format!("{it} more than the whole GPU ({total})"),
        why,
        fix,
        None,
    )
}

pub(super) fn mend(evidence: &Evidence, _: u64, fix: Remedy) -> Vec<Remedy> {
    let own = plan::for_kind(evidence).unwrap_or(fix.named("smaller-request"));
    let smaller = plan::for_step(evidence, evidence.need).into_iter();
    let smaller = smaller.filter(|other| other.divide_by.is_some());
    [own].into_iter().chain(smaller).collect()
}
