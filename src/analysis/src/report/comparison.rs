//! What changed between two runs.

use super::Run;
use crate::{Cause, FindingId, Severity, Site};

output! {
    /// What changed since another run.
    pub struct Comparison {
        /// The other run.
        pub run: Run,
        /// Whether its traces were complete. If not, a finding may only seem new.
        pub complete: bool,
        /// Mistakes that only this run has, or that are more severe in it.
        pub new: Vec<ComparedFinding>,
        /// Mistakes that only the other run has.
        pub gone: Vec<ComparedFinding>,
        /// Mistakes that both have.
        pub unchanged: Vec<ComparedFinding>,
        /// The peak of each GPU that either run used.
        pub gpus: Vec<GpuChange>,
        /// The lines whose share of the peaks changed most, 50 at most.
        pub sites: Vec<SiteChange>,
    }

    /// The findings of one mistake, on however many GPUs.
    #[cfg_attr(feature = "schema", schemars(rename = "Mistake"))]
    pub struct ComparedFinding {
        /// The kind of finding.
        pub id: FindingId,
        /// Why it happened.
        pub cause: Option<Cause>,
        /// How much it matters.
        pub severity: Severity,
        /// The user's line.
        pub site: Option<Site>,
        /// What happened.
        pub summary: String,
        /// The sum of its findings' `bytes`.
        pub bytes: Option<u64>,
        /// Whether an `out-of-memory` error tells a reader of the same leak.
        #[serde(skip)]
        pub is_told: bool,
    }

    /// A GPU's peak in both runs. GPUs are matched by the rank that works there.
    pub struct GpuChange {
        /// Its name in this run or, if this run did not use it, in the other.
        pub label: String,
        /// Its `peak_bytes` in the other run; null if that had no such GPU.
        pub before_bytes: Option<u64>,
        /// Its `peak_bytes` in this run, likewise.
        pub after_bytes: Option<u64>,
    }

    /// What a line held at each process's peak, summed over the last attempt's processes and GPUs.
    pub struct SiteChange {
        /// The line in this run; null if it held nothing at a peak.
        pub site: Option<Site>,
        /// The line in the other run, likewise. The match is inferred. Both are null for the memory
        /// that has no line, such as the backward pass's.
        pub before_site: Option<Site>,
        /// Its bytes in the other run.
        pub before_bytes: u64,
        /// Its bytes in this run.
        pub after_bytes: u64,
    }
}

impl Comparison {
    /// One of the lists for a reader, who is not told again of the leak that an error has named.
    pub fn told(list: &[ComparedFinding]) -> impl Iterator<Item = &ComparedFinding> {
        let is_error = |one: &ComparedFinding| {
            (one.id, one.severity) == (FindingId::OutOfMemory, Severity::Error)
        };
        let has_error = list.iter().any(is_error);
        list.iter().filter(move |one| !(has_error && one.is_told))
    }
}
