//! `cache-starves-library`: the memory sat unused in an allocator's cache, and the request did not
//! go through that allocator.

use super::prelude::*;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    let claim = Claim::share(evidence, evidence.cache())?;
    (!evidence.allocator.caches).then(|| claim.unless(evidence.is_capped))
}

pub(super) fn explain(_: Scope, evidence: &Evidence, share: u64) -> Explanation {
    let library = evidence.trace.library(evidence.refused.record.site);
    let why = match evidence.size {
        Some(_) => format!(
            "{} asks the driver directly, and cannot use memory that the allocator has cached",
            library.unwrap_or("this call")
        ),
        None => "the driver needs memory of its own for this call, and cannot use what the \
                 allocator has cached"
            .into(),
    };
    let (fix, code) = evidence.framework.give_back;
    let headline = format!("{} sat unused in the process's own cache", bytes(share));
    Explanation::new(headline, why, fix, code.map(str::to_owned))
}

pub(super) fn mend(evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
    plan::freeing(evidence, fix.named("empty-cache"), share, None)
}
