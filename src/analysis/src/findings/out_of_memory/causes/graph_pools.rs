//! `graph-pools`: the private pools of CUDA graphs hold unused memory, which nothing else can have.

use super::prelude::*;
use crate::frameworks::Sign;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    let unused = evidence.breakdown.allocator.graph_cache;
    Some(Claim::share(evidence, unused)?.unless(evidence.is_capped))
}

pub(super) fn explain(scope: Scope, evidence: &Evidence, share: u64) -> Explanation {
    let pools = evidence
        .refused
        .rows
        .iter()
        .filter_map(|&((_, site), bytes)| {
            let stack = evidence.trace.stack(site)?;
            stack.traits.graph_pool.then_some((stack, bytes))
        });
    let largest = pools.max_by_key(|pool| pool.1).map(|pool| pool.0);
    let (fix, code) = match largest.is_some_and(|stack| stack.has(Sign::Inductor)) {
        true => (
            "compile without CUDA graphs, or do this work before they are recorded",
            "torch.compile(..., mode=\"default\")",
        ),
        false => (
            "delete graphs that are finished with, and their outputs; give those that never run \
             at once the pool() of the first",
            "torch.cuda.graph(..., pool=...)",
        ),
    };
    let text = "the largest part of those pools was allocated here";
    Explanation::new(
        format!(
            "{} lay unused in the private pools of CUDA graphs",
            bytes(share)
        ),
        "a graph keeps all the memory that its capture used, for its replays; nothing else can \
         have it, and empty_cache() does not free it",
        fix,
        Some(code.into()),
    )
    .blaming(scope, evidence.id, largest, text.into())
}

pub(super) fn mend(evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
    let after = evidence.need.map(|need| need.with_room(share));
    plan::freeing(evidence, fix.named("fewer-graph-pools"), share, after)
}
