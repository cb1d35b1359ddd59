//! Finds what went wrong, in three steps.
//!
//! 1. Each detector looks at one attempt, alone, and returns typed values.
//! 2. [`consequences`] links those values: it drops what only follows from something else.
//! 3. Each detector's file puts what is left into words.

mod consequences;
mod context_failed;
mod cuda_after_fork;
mod finding;
mod fork_failed;
mod gpu_imbalance;
mod host_growth;
mod host_memory;
mod idle_cache;
mod killed;
mod late_visible_devices;
mod memory_growth;
mod missing_ranks;
mod occurrence;
mod orphan_process;
mod out_of_memory;
mod prelude;
mod shared_gpu;
mod stray_context;

pub use finding::{Cause, Detail, Evidence, Finding, Label};
pub(crate) use occurrence::Group;

use foldhash::HashMap;
use serde_json::json;

use crate::frameworks::machines;
use crate::job::{Job, Scope};
use crate::words::{distinct, numbered};
use occurrence::{Occurrence, Subject, group};

/// Each line names a type that is an [`Occurrence`], in a file with `detect` and `describe`.
macro_rules! findings {
    ($($id:ident = $word:literal: $file:ident::$type:ident$(<$life:lifetime>)?,)*) => {
        words! {
            /// The kinds of finding.
            pub enum FindingId { $($id = $word,)* }
        }

        impl FindingId {
            /// The causes that a finding of this kind can have.
            pub fn causes(self) -> &'static [&'static str] {
                match self { $(Self::$id => $file::$type::CAUSES,)* }
            }
        }

        /// What the detectors saw in one attempt.
        struct Detected<'a> {
            $($file: Vec<$file::$type$(<$life>)?>,)*
        }

        impl<'a> Detected<'a> {
            fn new(scope: Scope<'_, 'a>) -> Self {
                Self { $($file: $file::detect(scope),)* }
            }

            fn subjects(&self, scope: Scope) -> Vec<(FindingId, Subject)> {
                let mut all = Vec::new();
                $(all.extend(self.$file.iter().map(|one| (FindingId::$id, one.subject(scope))));)*
                all
            }

            fn describe(&self, scope: Scope) -> Vec<Group> {
                let mut all = Vec::new();
                $(all.extend(group(scope, FindingId::$id, &self.$file, $file::describe));)*
                all
            }
        }
    };
}

// Causes come before their consequences. Equally severe findings are reported in this order.
findings! {
    OutOfMemory = "out-of-memory": out_of_memory::Refusal<'a>,
    ContextFailed = "context-failed": context_failed::Failure<'a>,
    CudaAfterFork = "cuda-after-fork": cuda_after_fork::Fault<'a>,
    ForkFailed = "fork-failed": fork_failed::Failure<'a>,
    LateVisibleDevices = "late-visible-devices": late_visible_devices::Change<'a>,
    StrayContext = "stray-context": stray_context::Visit<'a>,
    SharedGpu = "shared-gpu": shared_gpu::Sharing,
    OrphanProcess = "orphan-process": orphan_process::Orphan<'a>,
    MemoryGrowth = "memory-growth": memory_growth::Leak<'a>,
    GpuImbalance = "gpu-imbalance": gpu_imbalance::Excess<'a>,
    Killed = "killed": killed::Death<'a>,
    HostGrowth = "host-growth": host_growth::Leak,
    HostMemory = "host-memory": host_memory::Pressure<'a>,
    MissingRanks = "missing-ranks": missing_ranks::Missing,
    IdleCache = "idle-cache": idle_cache::Idle<'a>,
}

fn in_attempt(scope: Scope) -> Vec<Group> {
    let mut detected = Detected::new(scope);
    let ended = consequences::link(scope, &mut detected);
    let mut groups = detected.describe(scope);
    if let Some(failure) = groups.iter_mut().find(|group| group.is_error()) {
        killed::remark_on_ended(scope, &ended, failure);
    }
    for group in &mut groups {
        use FindingId::{ContextFailed, Killed, MemoryGrowth, OutOfMemory};
        let lead = group.lead();
        let gpu = lead
            .gpu_index
            .map(|place| &scope.gpus[scope.listed_gpus[place].0]);
        if let Some(caveat) = gpu.and_then(|gpu| machines::caveat(gpu.device.memory))
            && matches!(lead.id, OutOfMemory | ContextFailed | MemoryGrowth | Killed)
        {
            group.remark(Label::Host, caveat.to_owned());
        }
    }
    groups
}

/// Every attempt's findings, the latest attempt's first, and each attempt's first error.
/// A mistake that attempt after attempt repeats is said once.
pub(crate) fn find(job: &Job) -> (Vec<Group>, Vec<Option<String>>) {
    let attempts = job.attempts().len();
    let mut errors = vec![None; attempts];
    let mut all: Vec<(Group, Vec<u32>)> = Vec::new();
    let mut seen: HashMap<_, usize> = HashMap::default();
    for scope in job.attempts().rev() {
        let number = scope.attempt as u32 + 1;
        for group in in_attempt(scope) {
            if group.is_error() {
                errors[scope.attempt].get_or_insert_with(|| group.summary.clone());
            }
            let whom = |finding: &Finding| (finding.gpu_index, finding.ranks.clone());
            let (lead, whom) = (
                group.lead(),
                Vec::from_iter(group.findings.iter().map(whom)),
            );
            let key = (lead.id, lead.cause, lead.severity, lead.site.clone(), whom);
            match seen.get(&key) {
                Some(&same) if all[same].1.last() != Some(&number) => all[same].1.push(number),
                _ => {
                    seen.insert(key, all.len());
                    all.push((group, vec![number]));
                }
            }
        }
    }
    for (group, numbers) in all.iter_mut().filter(|_| attempts > 1) {
        let when = numbered("attempt", numbers.iter().copied());
        group.remark(Label::When, format!("in {when} of {attempts}"));
        for finding in &mut group.findings {
            finding.facts(json!({"attempts": distinct(numbers.iter())}));
        }
    }
    (all.into_iter().map(|(group, _)| group).collect(), errors)
}
