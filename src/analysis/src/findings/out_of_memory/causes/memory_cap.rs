//! `memory-cap`: a limit refused the request, though the GPU had room.
//!
//! A leak fills any limit, so its causes go first. No other share of the GPU is blamed under one.

use gpuwatch_trace::variables::MEMORY_CAPS;

use super::prelude::*;
use crate::frameworks::pytorch;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    evidence.is_capped.then(|| Claim::otherwise(None))
}

pub(super) fn explain(_: Scope, evidence: &Evidence, _: u64) -> Explanation {
    let (own, free) = (bytes(evidence.own), evidence.breakdown.free.unwrap_or(0));
    let is_cap = |(name, value): &(&String, &String)| {
        MEMORY_CAPS.contains(&name.as_str()) || value.contains(pytorch::MEMORY_FRACTION)
    };
    let own_limit = evidence.allocator.own_limit;
    let own_limit = own_limit.filter(|_| !evidence.refused.driver_refused);
    let ask = "ask the scheduler or device plugin for a larger share of the GPU";
    let variable = evidence.trace.header.env.iter().find(is_cap);
    let (why, fix) = match (variable, own_limit, evidence.breakdown.shown_total) {
        (Some((name, value)), ..) => (
            format!("{name} is set to {value}"),
            format!("raise or unset {name}"),
        ),
        (_, Some(limit), _) => (
            format!(
                "{} refused it without asking the driver, as it does at a memory fraction",
                evidence.allocator.name
            ),
            format!("raise or remove {limit}"),
        ),
        (.., Some(shown)) => (
            format!("the process is shown only {} of the GPU", bytes(shown)),
            ask.into(),
        ),
        _ => (
            "the driver refused a request that the GPU had room for, as it does under an MPS or \
             container limit"
                .into(),
            ask.into(),
        ),
    };
    let headline = format!(
        "a limit stopped it at {own}, though {} was free",
        bytes(free)
    );
    Explanation::new(headline, why, fix + ", or make the job fit within it", None)
}

pub(super) fn mend(evidence: &Evidence, _: u64, fix: Remedy) -> Vec<Remedy> {
    let mut within = plan::for_step(evidence, evidence.need);
    within.retain(|other| other.saves_bytes.is_some());
    [fix.named("raise-limit")]
        .into_iter()
        .chain(within)
        .collect()
}
