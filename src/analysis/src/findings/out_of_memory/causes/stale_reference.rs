//! `stale-reference`: tensors that the job has finished with are still referred to.

use gpuwatch_trace::Through;

use super::prelude::*;
use crate::remedies::holder;
use crate::{Basis, Census};

pub(super) fn claim(evidence: &Evidence, left: &mut Unclaimed) -> Option<Claim> {
    let stale = left.take(u64::MAX, |part| part.holder.is_some_and(|it| it.stale));
    Claim::share(evidence, stale)
}

pub(super) fn explain(_: Scope, evidence: &Evidence, share: u64) -> Explanation {
    let largest = evidence.census().and_then(Census::largest_stale);
    let (largest, size) = largest.map_or((None, share), |(it, size)| (Some(it), size));
    let (who, size) = (largest.map_or("it".into(), holder::phrase), bytes(size));
    let headline = format!("{who} still held {size} that the job had finished with");
    Explanation::advising(headline, largest.map(holder::stale).unwrap_or_default()).held_by(largest)
}

pub(super) fn mend(evidence: &Evidence, _: u64, fix: Remedy) -> Vec<Remedy> {
    let Some((holder, size)) = evidence.census().and_then(Census::largest_stale) else {
        return vec![fix];
    };
    let fix = Remedy {
        basis: Basis::Measured,
        ..fix.named("free-holder")
    };
    let after = evidence.need.map(|need| need.without(size));
    let mut all = plan::freeing(evidence, fix, size, after);
    if (evidence.predicts || evidence.untrained.is_some()) && holder.through == Through::Graph {
        // A model in training mode may be meant to train, so there the surer fix stays first.
        let is_training = evidence.forward().is_some_and(|pass| pass.training);
        all.insert(usize::from(is_training), plan::no_grad(Some(&all[0])));
    }
    all
}
