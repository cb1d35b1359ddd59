//! The causes of a refusal, a file for each, and the choice between them.
//!
//! A cause's file reads the [`Evidence`] alone, and has three functions. `claim` says which bytes
//! it accounts for, `explain` puts that into words, and `mend` weighs its fix and adds others.

use std::cmp::Reverse;

use super::claim::{Claim, Standing, Unclaimed};
use crate::Remedy;
use crate::job::Scope;
use crate::memory::evidence::Evidence;
use crate::remedies::blame::Explanation;

/// What every cause's file needs.
mod prelude {
    pub(super) use super::super::claim::{Claim, Standing, Unclaimed};
    pub(super) use crate::job::Scope;
    pub(super) use crate::memory::evidence::Evidence;
    pub(super) use crate::remedies::blame::Explanation;
    pub(super) use crate::remedies::plan;
    pub(super) use crate::words::{bytes, count};
    pub(super) use crate::{Remedy, RowKind};
}

/// Each line names a file. A cause that can contribute to another says how, to follow its bytes.
macro_rules! causes {
    ($($cause:ident = $word:literal: $file:ident $(, $also:literal)?;)*) => {
        words! { pub(crate) enum Cause { $($cause = $word,)* } }

        impl Cause {
            fn claim(self, evidence: &Evidence, left: &mut Unclaimed) -> Option<Claim> {
                match self { $(Self::$cause => $file::claim(evidence, left),)* }
            }

            /// `share` is what it has claimed.
            pub(super) fn explain(self, scope: Scope, evidence: &Evidence, share: u64) -> Explanation {
                match self { $(Self::$cause => $file::explain(scope, evidence, share),)* }
            }

            /// Every remedy, the best first. `fix` is that of its explanation.
            pub(super) fn mend(self, evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
                match self { $(Self::$cause => $file::mend(evidence, share, fix),)* }
            }

            pub(super) fn contribution(self) -> Option<&'static str> {
                match self { $(Self::$cause => None$(.or(Some($also)))?,)* }
            }
        }
    };
}

mod cache_starves_library;
mod checkpoint_load;
mod fragmentation;
mod framework_pool;
mod graph_pools;
mod growth;
mod larger_input;
mod memory_cap;
mod other_ranks;
mod outside_process;
mod retained_activations;
mod stale_reference;
mod too_large;
mod unknown;
mod working_set;

// Bytes that two causes could claim go to the earlier one.
causes! {
    TooLarge = "too-large": too_large;
    FrameworkPool = "framework-pool": framework_pool;
    MemoryCap = "memory-cap": memory_cap;
    OutsideProcess = "outside-process": outside_process, "was held by processes outside the job";
    OtherRanks = "other-ranks": other_ranks, "was held by other processes of the job";
    StaleReference = "stale-reference": stale_reference, "was held though the job had finished with it";
    CheckpointLoad = "checkpoint-load": checkpoint_load, "was still held from loading a checkpoint";
    RetainedActivations = "retained-activations": retained_activations;
    Growth = "growth": growth, "had been gained step after step";
    CacheStarvesLibrary = "cache-starves-library": cache_starves_library, "was cached and unused";
    Fragmentation = "fragmentation": fragmentation, "was cached and unused";
    GraphPools = "graph-pools": graph_pools, "lay unused in CUDA graphs' pools";
    LargerInput = "larger-input": larger_input;
    WorkingSet = "working-set": working_set;
    Unknown = "unknown": unknown;
}

pub(super) struct Verdict {
    pub cause: Cause,
    /// The bytes that it accounts for.
    pub bytes: Option<u64>,
    /// The other causes with a share, the largest first.
    pub contributing: Vec<(Cause, u64)>,
}

impl Verdict {
    pub const UNKNOWN: Self = Self {
        cause: Cause::Unknown,
        bytes: None,
        contributing: Vec::new(),
    };

    pub fn of(evidence: &Evidence) -> Self {
        let (mut left, mut claims) = (Unclaimed::new(evidence), Vec::new());
        for &cause in Cause::ALL {
            let Some(claim) = cause.claim(evidence, &mut left) else {
                continue;
            };
            let is_share = matches!(claim.standing, Standing::MakesRoom | Standing::Contributes);
            left.shares.extend(claim.bytes.filter(|_| is_share));
            claims.push((cause, claim));
        }
        // The sort is stable, so the list's order decides between equals.
        claims.sort_by_key(|(_, claim)| match claim.standing {
            Standing::Decisive => (0, Reverse(None)),
            Standing::MakesRoom => (1, Reverse(claim.bytes)),
            Standing::Otherwise => (2, Reverse(None)),
            Standing::Contributes | Standing::Symptom => (3, Reverse(None)),
        });
        let Some((&(cause, best), others)) = claims.split_first() else {
            return Self::UNKNOWN;
        };
        let contributes = |&(cause, claim): &(Cause, Claim)| {
            let matters = best.standing != Standing::Decisive && cause.contribution().is_some();
            Some((cause, claim.bytes.filter(|_| matters)?))
        };
        let mut contributing = Vec::from_iter(others.iter().filter_map(contributes));
        contributing.sort_by_key(|share| Reverse(share.1));
        Self {
            cause,
            bytes: best.bytes,
            contributing,
        }
    }
}
