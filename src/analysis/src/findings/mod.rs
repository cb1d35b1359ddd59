//! The rules. Each file looks at one attempt of a job for one kind of finding.

mod blame;
mod context_failed;
mod cuda_after_fork;
mod fork_failed;
mod gpu_imbalance;
mod host_memory;
mod killed;
mod late_visible_devices;
mod memory_growth;
mod missing_ranks;
mod orphan_process;
mod out_of_memory;
mod shared_gpu;
mod stray_context;

pub(crate) use missing_ranks::missing;

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use foldhash::HashMap;
use serde_json::json;

use crate::advice::Advice;
use crate::holdings::Line;
use crate::job::{GpuId, Job, Proc, ProcId};
use crate::{Cause, Detail, Evidence, Finding, FindingId, Severity, Site, Stack};

/// One attempt of the run in view.
#[derive(Clone, Copy)]
pub(crate) struct Scope<'j, 'a> {
    pub job: &'j Job<'a>,
    pub attempt: usize,
    pub members: &'j [ProcId],
}

impl<'a> Deref for Scope<'_, 'a> {
    type Target = Job<'a>;

    fn deref(&self) -> &Job<'a> {
        self.job
    }
}

/// One mistake: its findings, one for each GPU or node, and what is said of them together.
pub(crate) struct Mistake {
    pub findings: Vec<Finding>,
    pub summary: String,
    pub details: Vec<Detail>,
}

impl Mistake {
    fn lead(&self) -> &Finding {
        &self.findings[0]
    }

    fn remark(&mut self, label: &str, text: &str) {
        let detail = Detail {
            label: label.into(),
            text: text.into(),
            site: None,
        };
        self.findings
            .iter_mut()
            .for_each(|finding| finding.details.push(detail.clone()));
        self.details.push(detail);
    }
}

impl From<Finding> for Mistake {
    fn from(finding: Finding) -> Self {
        Self {
            summary: finding.summary.clone(),
            details: finding.details.clone(),
            findings: vec![finding],
        }
    }
}

/// Gathers `hits` into mistakes by `same`, and each mistake into findings by `place`.
/// `describe` is asked about each finding's hits, and about each mistake's.
fn gather<T, K: Ord, P: Ord>(
    hits: &[T],
    same: impl Fn(&T) -> K,
    place: impl Fn(&T) -> P,
    describe: impl Fn(&[&T]) -> Finding,
) -> Vec<Mistake> {
    let mut sorted: BTreeMap<K, BTreeMap<P, Vec<&T>>> = BTreeMap::new();
    for hit in hits {
        sorted
            .entry(same(hit))
            .or_default()
            .entry(place(hit))
            .or_default()
            .push(hit);
    }
    let mistake = |places: BTreeMap<P, Vec<&T>>| {
        let findings: Vec<Finding> = places.values().map(|hits| describe(hits)).collect();
        let whole = match findings.as_slice() {
            [only] => only.clone(),
            _ => describe(&places.into_values().flatten().collect::<Vec<_>>()),
        };
        Mistake {
            findings,
            summary: whole.summary,
            details: whole.details,
        }
    };
    sorted.into_values().map(mistake).collect()
}

/// The user's line in a stack, to tell one mistake from another.
fn line_of(stack: Option<&Arc<Stack>>) -> Option<Site> {
    stack?.site()
}

/// `one` if there is one thing, else `many`.
fn agree<'w>(things: usize, one: &'w str, many: &'w str) -> &'w str {
    if things == 1 { one } else { many }
}

/// The distinct values, in order.
fn distinct<T: Ord>(values: impl IntoIterator<Item = T>) -> Vec<T> {
    Vec::from_iter(std::collections::BTreeSet::from_iter(values))
}

impl<'j, 'a> Scope<'j, 'a> {
    pub fn procs(&self) -> impl Iterator<Item = (ProcId, &'j Proc<'a>)> + Clone + use<'j, 'a> {
        let job = self.job;
        self.members.iter().map(move |&id| (id, &job[id]))
    }

    /// The ranks, or the main process.
    pub fn workers(&self) -> impl Iterator<Item = (ProcId, &'j Proc<'a>)> + Clone + use<'j, 'a> {
        self.procs().filter(|(_, proc)| proc.is_worker())
    }

    /// Whether a process is of this attempt.
    pub fn has(&self, id: ProcId) -> bool {
        self[id].run == self.run
            && self[id]
                .attempt
                .is_none_or(|attempt| attempt == self.attempt)
    }

    /// A finding about those processes, and about a GPU if `gpus` are all one.
    fn finding(
        &self,
        id: FindingId,
        severity: Severity,
        procs: &[ProcId],
        gpus: &[GpuId],
        summary: String,
    ) -> Finding {
        let procs = distinct(procs.iter().copied());
        let gpu = gpus
            .first()
            .filter(|first| gpus.iter().all(|gpu| gpu == *first));
        let host = procs
            .first()
            .filter(|&&first| procs.iter().all(|&id| self[id].node == self[first].node));
        let own = procs.iter().filter(|&&id| self[id].run == self.run);
        let mut pids: Vec<u32> = procs.iter().map(|&id| self[id].pid()).collect();
        pids.sort_unstable();
        Finding {
            id,
            cause: None,
            severity,
            gpu: gpu.and_then(|&gpu| self.gpus[gpu].device.uuid.clone()),
            ranks: distinct(own.filter_map(|&id| self[id].serves)),
            pids,
            bytes: None,
            site: None,
            culprit_site: None,
            summary,
            fix: String::new(),
            details: Vec::new(),
            evidence: Evidence::default(),
            host: host.and_then(|&id| self[id].trace.header.host.clone()),
            attempt: self.attempt as u32 + 1,
            at_us: None,
            gpu_index: gpu.and_then(|gpu| self.place_of_gpu.get(gpu).copied()),
            processes: distinct(procs.iter().filter_map(|id| self.place_of.get(id).copied())),
        }
    }

    /// Sets a finding's line, and its moment from a time in that process's trace.
    fn locate(&self, finding: &mut Finding, id: ProcId, stack: Option<&Arc<Stack>>, t: u64) {
        finding.site = self.site(id, stack);
        finding.evidence.stack = stack.cloned();
        let moment = self[id].offset_us + t.min(self[id].trace.progress.t);
        finding.at_us = Some(moment).filter(|_| self[id].run == self.run);
    }
}

impl Finding {
    fn say(&mut self, label: &str, text: impl Into<String>) {
        self.say_at(label, text, None);
    }

    fn say_at(&mut self, label: &str, text: impl Into<String>, site: Option<Site>) {
        self.details.push(Detail {
            label: label.into(),
            text: text.into(),
            site,
        });
    }

    fn fact(&mut self, name: &str, value: impl serde::Serialize) {
        self.evidence.facts.insert(name.into(), json!(value));
    }

    /// Puts the largest lines in the evidence.
    fn list_sites(&mut self, lines: &[Line]) {
        let site = |line: &Line| json!({"site": line_of(line.stack.as_ref()), "bytes": line.bytes});
        self.fact("sites", Vec::from_iter(lines.iter().take(10).map(site)));
    }

    /// Gives the reason and the fix.
    fn explain(&mut self, advice: Advice) {
        self.say("why", advice.why);
        self.advise(advice.fix, advice.code);
    }

    /// Sets the fix: a sentence, and code to paste if there is any.
    fn advise(&mut self, advice: impl AsRef<str>, code: Option<String>) {
        self.fix = advice.as_ref().replace('\n', " ");
        if let Some(code) = code {
            self.fix = format!("{}:\n{code}", self.fix);
        }
    }
}

fn in_attempt(scope: Scope) -> Vec<Mistake> {
    let mut found = out_of_memory::find(scope);
    found.extend(context_failed::find(scope));
    found.extend(cuda_after_fork::find(scope));
    found.extend(fork_failed::find(scope));
    found.extend(late_visible_devices::find(scope));
    found.extend(stray_context::find(scope));
    found.extend(shared_gpu::find(scope));
    found.extend(orphan_process::find(scope));
    // The rest can be consequences of what is found before them.
    found.extend(memory_growth::find(scope, &found));
    found.extend(gpu_imbalance::find(scope, &found));
    killed::add(scope, &mut found);
    found.extend(host_memory::find(scope, &found));
    found.extend(missing_ranks::find(scope, &found));
    found
}

/// Every attempt's mistakes, the latest attempt's first. Also each attempt's first error.
///
/// A mistake that attempt after attempt repeats is said once.
pub(crate) fn find(job: &Job) -> (Vec<Mistake>, Vec<Option<String>>) {
    let attempts = &job.plan().attempts;
    let mut errors = vec![None; attempts.len()];
    let mut all: Vec<(Mistake, Vec<u32>)> = Vec::new();
    type Key = (
        FindingId,
        Option<Cause>,
        Severity,
        Option<Site>,
        Vec<(Option<usize>, Vec<u32>)>,
    );
    let mut seen: HashMap<Key, usize> = HashMap::default();
    for (attempt, members) in attempts.iter().enumerate().rev() {
        let number = attempt as u32 + 1;
        for mistake in in_attempt(Scope {
            job,
            attempt,
            members,
        }) {
            let lead = mistake.lead();
            if lead.severity == Severity::Error {
                errors[attempt].get_or_insert_with(|| mistake.summary.clone());
            }
            let whom = mistake
                .findings
                .iter()
                .map(|finding| (finding.gpu_index, finding.ranks.clone()));
            let key = (
                lead.id,
                lead.cause,
                lead.severity,
                lead.site.clone(),
                whom.collect(),
            );
            match seen
                .get(&key)
                .filter(|&&earlier| !all[earlier].1.contains(&number))
            {
                Some(&earlier) => all[earlier].1.push(number),
                None => {
                    seen.insert(key, all.len());
                    all.push((mistake, vec![number]));
                }
            }
        }
    }
    let dated = |(mut mistake, numbers): (Mistake, Vec<u32>)| {
        if attempts.len() > 1 {
            let when = crate::words::numbered("attempt", numbers.iter().copied());
            mistake.remark("when", &format!("in {when} of {}", attempts.len()));
            let numbers = distinct(numbers);
            mistake
                .findings
                .iter_mut()
                .for_each(|finding| finding.fact("attempts", &numbers));
        }
        mistake
    };
    (all.into_iter().map(dated).collect(), errors)
}
