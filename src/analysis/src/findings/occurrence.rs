//! What every detector returns, and how that is grouped into findings.

use std::collections::BTreeMap;

use super::FindingId;
use super::finding::{Detail, Evidence, Finding, Label};
use crate::Severity;
use crate::job::{GpuId, ProcId, Scope};
use crate::remedies::Remedy;
use crate::words::distinct;

/// One thing that a detector saw, most often in one process on one GPU. It holds no sentence.
pub(super) trait Occurrence {
    /// Its causes, as `--allow` takes them.
    const CAUSES: &'static [&'static str] = &[];

    fn subject(&self, scope: Scope) -> Subject;

    /// Equal for the occurrences of one mistake, which a reader is told of once.
    fn mistake(&self, scope: Scope) -> impl Ord;

    /// A mistake has one finding for each place: by default, for each GPU.
    fn place(&self, scope: Scope) -> impl Ord {
        let gpus = self.subject(scope).gpus;
        gpus.first().map(|gpu| scope.place_of_gpu[gpu])
    }

    /// Where a mistake is listed among those of its kind, ahead of the order of `mistake`.
    fn order(_: &Group) -> impl Ord + use<Self> {}
}

/// Whom and what some occurrences are about, and how much they matter.
pub(super) struct Subject {
    pub severity: Severity,
    pub procs: Vec<ProcId>,
    pub gpus: Vec<GpuId>,
}

impl Subject {
    pub fn new(
        severity: Severity,
        procs: impl IntoIterator<Item = ProcId>,
        gpus: impl IntoIterator<Item = GpuId>,
    ) -> Self {
        Self {
            severity,
            procs: distinct(procs),
            gpus: distinct(gpus),
        }
    }

    /// Such as "ranks 1-3".
    pub fn who(&self, scope: Scope) -> String {
        scope.who(&self.procs)
    }

    /// Such as "GPUs 1-3".
    pub fn place(&self, scope: Scope) -> String {
        scope.gpu_names(self.gpus.iter().copied())
    }

    /// A finding that says who and where, and no more yet.
    fn finding(&self, scope: Scope, id: FindingId) -> Finding {
        let procs = || self.procs.iter().map(|&id| &scope.job[id]);
        let gpu = self.gpus.first().filter(|_| self.gpus.len() == 1);
        let on_one_node = procs()
            .next()
            .filter(|first| procs().all(|proc| proc.node == first.node));
        let own = procs().filter(|proc| proc.run == scope.run);
        let mut pids: Vec<u32> = procs().map(|proc| proc.pid()).collect();
        pids.sort_unstable();
        Finding {
            id,
            cause: None,
            severity: self.severity,
            gpu: gpu.and_then(|&gpu| scope.gpus[gpu].device.uuid.clone()),
            ranks: distinct(own.filter_map(|proc| proc.serves)),
            pids,
            bytes: None,
            site: None,
            culprit_site: None,
            holder: None,
            request: None,
            dominant: None,
            summary: String::new(),
            fix: Remedy::default(),
            remedies: Vec::new(),
            is_told: false,
            batch: None,
            details: Vec::new(),
            evidence: Evidence::default(),
            host: on_one_node.and_then(|proc| proc.trace.header.host.clone()),
            attempt: scope.attempt as u32 + 1,
            at_us: None,
            gpu_index: gpu.and_then(|gpu| scope.place_of_gpu.get(gpu).copied()),
            processes: distinct(
                self.procs
                    .iter()
                    .filter_map(|id| scope.place_of.get(id).copied()),
            ),
        }
    }
}

/// One mistake: its findings, one for each GPU or node, and what is said of them together.
pub(crate) struct Group {
    pub findings: Vec<Finding>,
    pub summary: String,
    pub details: Vec<Detail>,
}

impl Group {
    pub(super) fn lead(&self) -> &Finding {
        &self.findings[0]
    }

    pub(super) fn is_error(&self) -> bool {
        self.lead().severity == Severity::Error
    }

    pub(super) fn remark(&mut self, label: Label, text: String) {
        for finding in &mut self.findings {
            finding.say(label, &text);
        }
        self.details.push(Detail {
            label,
            text,
            site: None,
        });
    }
}

/// `describe` is asked about the occurrences of each finding, and about those of each mistake.
pub(super) fn group<T: Occurrence>(
    scope: Scope,
    id: FindingId,
    all: &[T],
    describe: impl Fn(Scope, &[&T], &Subject, &mut Finding),
) -> Vec<Group> {
    let tell = |hits: &[&T]| {
        let each: Vec<Subject> = hits.iter().map(|hit| hit.subject(scope)).collect();
        let subject = Subject::new(
            each.iter()
                .fold(Severity::Note, |worst, one| worst.max(one.severity)),
            each.iter().flat_map(|one| one.procs.iter().copied()),
            each.iter().flat_map(|one| one.gpus.iter().copied()),
        );
        let mut finding = subject.finding(scope, id);
        describe(scope, hits, &subject, &mut finding);
        finding.list_remedies();
        finding
    };
    let mut sorted: BTreeMap<_, BTreeMap<_, Vec<&T>>> = BTreeMap::new();
    for hit in all {
        let places = sorted.entry(hit.mistake(scope)).or_default();
        places.entry(hit.place(scope)).or_default().push(hit);
    }
    let mut groups = Vec::new();
    for places in sorted.into_values() {
        let findings: Vec<Finding> = places.values().map(|hits| tell(hits)).collect();
        let Finding {
            summary, details, ..
        } = match findings.as_slice() {
            [only] => only.clone(),
            _ => tell(&Vec::from_iter(places.into_values().flatten())),
        };
        groups.push(Group {
            findings,
            summary,
            details,
        });
    }
    groups.sort_by_key(T::order);
    groups
}
