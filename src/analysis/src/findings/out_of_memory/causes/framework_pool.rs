//! `framework-pool`: a library refused the request in its own pool, and no better cause is known.

use gpuwatch_trace::Pool;

use super::prelude::*;
use crate::remedies::pool;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    let refused = evidence.refused;
    let is_pytorchs = matches!(
        refused.pool.as_ref()?.pool,
        Pool::PytorchAsync | Pool::PytorchNvml
    );
    // What the driver refused PyTorch, or refused under a limit of its own, the other causes explain.
    let is_drivers = refused.driver_refused && (is_pytorchs || evidence.is_capped);
    (!is_drivers).then(|| Claim::otherwise(None))
}

pub(super) fn explain(_: Scope, evidence: &Evidence, _: u64) -> Explanation {
    pool::explain(evidence.refused, evidence.breakdown.free)
}

pub(super) fn mend(evidence: &Evidence, _: u64, _: Remedy) -> Vec<Remedy> {
    pool::remedies(
        evidence.refused,
        evidence.census(),
        evidence.size,
        evidence.breakdown.free,
    )
}
