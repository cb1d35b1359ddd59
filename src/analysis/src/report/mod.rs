//! The result of the analysis: everything that a renderer needs, and no judgement of its own.
//!
//! Serialising a [`Report`] gives the JSON report. Fields marked `serde(skip)` are for the other
//! renderers. Every `_us` time counts from the run's first line. Strings come from traces as they
//! are: each renderer makes them safe for its own medium.

mod comparison;
mod fit;
mod process;

pub use comparison::*;
pub use fit::*;
pub use process::*;

use std::sync::Arc;

use gpuwatch_trace::Kind;

use crate::{Census, Detail, End, Finding, Launcher, MarkKind, Severity, Site, Stack};

/// The version of the JSON report.
pub const SCHEMA: u32 = 1;

output! {
    /// What gpuwatch found in one run.
    #[derive(Default)]
    pub struct Report {
        /// The version of this layout. Fields may be added without a new version.
        pub schema: u32,
        /// The version of gpuwatch that made the report.
        pub version: String,
        /// Whether `--redact` has taken out private names.
        pub redacted: bool,
        /// The run that the report is about.
        pub run: Run,
        /// Every GPU that the run could see, by node and number.
        pub gpus: Vec<Gpu>,
        /// The run's processes, by attempt; ranks first, in order.
        pub processes: Vec<Process>,
        /// The findings, the most severe first.
        pub findings: Vec<Finding>,
        /// Trouble in reading the traces.
        pub warnings: Vec<String>,
        /// What the traces do and do not show.
        pub coverage: Coverage,
        /// The call sites that held the most memory, 50 at most.
        pub top_sites: Vec<SiteUse>,
        /// What kept PyTorch's tensors, at refusals, on request and at peaks; the oldest first.
        pub censuses: Vec<Census>,
        /// Set if the run is alive and its ranks have stopped using their GPUs.
        pub hang: Option<Hang>,
        /// The earliest first.
        #[serde(skip)]
        pub endings: Vec<Ending>,
        /// The other runs in the same traces, the newest first.
        pub other_runs: Vec<Run>,
        /// What changed since another run; only with `--baseline`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub baseline: Option<Comparison>,
        /// Whether the job fits a card; only from `gpuwatch fit`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub fit: Option<Fit>,
        /// Where the traces cannot tell whether a remedy is enough: the command that would. It says
        /// `COMMAND` where the job's own cannot be rebuilt.
        pub fit_command: Option<String>,
        /// The findings as they are said to people: one for each mistake, the most severe first.
        #[serde(skip)]
        pub groups: Vec<FindingGroup>,
        /// Why the report fails `--fail-on` or `--fail-on-growth`, a sentence for each.
        #[serde(skip)]
        pub failed_gates: Vec<String>,
        /// Events for a timeline, in order.
        #[serde(skip)]
        pub marks: Vec<Mark>,
    }

    /// One start of a job, with its restarts.
    #[derive(Default)]
    pub struct Run {
        /// `GPUWATCH_RUN`, the launcher's name for the job, or the start of a trace's id.
        pub id: String,
        /// How many ranks the launcher announced.
        pub world_size: Option<u32>,
        /// The launcher, such as `torchrun`.
        #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
        pub launcher: Option<Launcher>,
        /// The command line of its first rank.
        pub command: Vec<String>,
        /// The wall clock at its first line, in microseconds since 1970.
        pub started_unix_us: u64,
        /// From its first line to its last.
        pub duration_us: u64,
        /// How many nodes it left traces on.
        pub nodes: usize,
        /// How many processes left a trace.
        pub processes: usize,
        /// How its last attempt stands.
        pub outcome: Outcome,
        /// Its attempts, the oldest first. A run without restarts has one.
        pub attempts: Vec<Attempt>,
        /// The launcher's name for it, if that is in its id, and its number among those so named.
        #[serde(skip)]
        pub numbered: Option<(String, u32)>,
        /// Its traces' ids, and how each process ended.
        #[serde(skip)]
        pub traces: Vec<(String, End)>,
    }

    /// One launch of a run's ranks.
    pub struct Attempt {
        /// Counts from 1.
        pub number: u32,
        /// Its first line.
        pub start_us: u64,
        /// Its last line.
        pub end_us: u64,
        /// How it stands.
        pub outcome: Outcome,
        /// The same with its reason, such as "rank 1 exited with status 1".
        pub summary: String,
        /// The first process to fail and how, even if the ranks went on or ended well.
        pub failure: Option<String>,
    }

    /// Processes of the last attempt that one exception ended, where no error tells of it.
    pub struct Ending {
        /// Who, the exception and its place.
        pub summary: String,
        /// The user's line.
        pub site: Option<Site>,
    }

    /// A physical GPU or a MIG instance.
    pub struct Gpu {
        /// The name of its node.
        pub host: Option<String>,
        /// As `nvidia-smi -L` spells it.
        pub uuid: Option<String>,
        /// The product name.
        pub name: Option<String>,
        /// Its memory.
        pub total_bytes: Option<u64>,
        /// What stands behind that memory.
        pub memory: gpuwatch_trace::GpuMemory,
        /// Whether the job shares it through MPS.
        pub mps: bool,
        /// The most that the run's processes held from the driver at once, without contexts.
        pub peak_bytes: u64,
        /// The number that `nvidia-smi` shows for it.
        pub index: Option<u32>,
        /// Its name within its node, such as "GPU 0".
        pub label: String,
        /// Whether a process of the run used it.
        pub used: bool,
        /// Numbers the run's nodes from 0. Two nodes can have one host name.
        pub node: usize,
        /// Its name within the run: `label`, with the node if there are several.
        #[serde(skip)]
        pub full_label: String,
        /// The number in `label`, if it has one.
        #[serde(skip)]
        pub number: Option<u32>,
        /// About when the peak was.
        #[serde(skip)]
        pub peak_at_us: Option<u64>,
    }

    /// What the traces do and do not show.
    #[derive(Default)]
    pub struct Coverage {
        /// How many ranks of the last attempt left a trace.
        pub ranks_traced: usize,
        /// Whether PyTorch's tensors were seen. If not, memory is as the driver gave it out.
        pub tensors: bool,
        /// Whether any Python stack was read.
        pub python_stacks: bool,
        /// Whether NVML answered, which shows contexts' cost and processes outside the job.
        pub nvml: bool,
        /// Whether every rank left a trace, every line was read and recording missed nothing.
        pub complete: bool,
        /// Whether every refusal would have been seen: all the memory came through PyTorch's
        /// caching allocator, or through libraries that keep no pool of their own.
        pub sees_refusals: bool,
        /// The allocators in the job that are known to refuse without asking the driver.
        pub unseen_allocators: Vec<String>,
        /// Whether a model ran with gradients off, and whether one generated text.
        #[serde(skip)]
        pub evaluation: bool,
        #[serde(skip)]
        pub generation: bool,
        /// What was not seen, one sentence for each gap.
        pub gaps: Vec<String>,
    }

    /// One line of code, over all the processes that allocated there.
    pub struct SiteUse {
        /// The line; null if no stack was recorded.
        pub site: Option<Site>,
        /// The sort of memory.
        pub kind: Kind,
        /// The library that asked the driver, such as `NCCL`.
        pub library: Option<String>,
        /// The most that it held in one process on one GPU, when that process was at its peak.
        pub peak_bytes: u64,
        /// The most that it held in one process on one GPU at the last line.
        pub live_bytes: u64,
        /// Its allocations in all processes.
        pub allocations: u64,
        /// How many processes allocated there.
        pub processes: usize,
        /// The stack that held the most.
        #[serde(skip)]
        pub stack: Option<Arc<Stack>>,
    }

    /// A run that does nothing on its GPUs, or did nothing when it was stopped. Each process has its `last_site`.
    pub struct Hang {
        /// The shortest time for which a waiting rank has been idle.
        pub idle_us: u64,
        /// Whether each rank has a GPU of its own; null if the traces cannot tell.
        pub mapping_ok: Option<bool>,
        /// Who waits, and for how long.
        pub summary: String,
        /// Whether the mapping of ranks to GPUs can be the cause.
        pub mapping: String,
    }
}

words! {
    /// How a run or an attempt stands.
    #[derive(Default)]
    pub enum Outcome {
        /// Every rank exited with status 0.
        Finished = "finished",
        /// A rank exited with another status, or was killed.
        Failed = "failed",
        /// A rank is alive.
        Running = "running",
        /// The traces do not say.
        #[default]
        Unknown = "unknown",
    }
}

/// One mistake, said once however many GPUs and nodes it hits.
#[derive(Clone, Debug, PartialEq)]
pub struct FindingGroup {
    /// Indices into the report's `findings`; never empty. They share id, cause, severity and site.
    pub findings: Vec<usize>,
    /// One sentence on all of them.
    pub summary: String,
    /// The cost, the reason and other remarks on all of them.
    pub details: Vec<Detail>,
    /// Whether `--allow` has made a note of it.
    pub accepted: bool,
}

/// An event on the run's clock.
#[derive(Clone, Debug, PartialEq)]
pub struct Mark {
    pub at_us: u64,
    pub kind: MarkKind,
    /// An index into [`Report::processes`].
    pub process: usize,
    /// An index into [`Report::gpus`].
    pub gpu: Option<usize>,
    /// The size of a refused request.
    pub bytes: Option<u64>,
    pub stack: Option<Arc<Stack>>,
}

impl Report {
    /// For a command that left no trace.
    pub fn empty() -> Self {
        Self {
            schema: SCHEMA,
            version: gpuwatch_trace::VERSION.into(),
            ..Self::default()
        }
    }

    /// Takes out the findings of some kinds.
    pub fn remove_findings(&mut self, ids: &[crate::FindingId]) {
        let all = std::mem::take(&mut self.findings);
        self.groups
            .retain(|group| !ids.contains(&all[group.findings[0]].id));
        for place in self.groups.iter_mut().flat_map(|group| &mut group.findings) {
            self.findings.push(all[*place].clone());
            *place = self.findings.len() - 1;
        }
    }

    /// The severity of the worst finding.
    pub fn worst(&self) -> Option<Severity> {
        self.findings.iter().map(|finding| finding.severity).max()
    }

    /// The groups for a reader, who is not told again of the leak that an error has named.
    pub fn told(&self) -> Vec<&FindingGroup> {
        let has_error = |one: &Finding| {
            (one.id, one.severity) == (crate::FindingId::OutOfMemory, Severity::Error)
        };
        let has_error = self.findings.iter().any(has_error);
        let groups = self.groups.iter();
        groups
            .filter(|group| !(has_error && self.lead(group).is_told))
            .collect()
    }

    /// The finding that speaks for a group: its id, cause, severity, site, fix and ledger.
    pub fn lead(&self, group: &FindingGroup) -> &Finding {
        &self.findings[group.findings[0]]
    }

    /// Puts findings and groups in order of severity, as is needed after a change to one.
    pub fn sort(&mut self) {
        let mut numbered: Vec<_> = self.findings.drain(..).enumerate().collect();
        numbered.sort_by_key(|(_, finding)| std::cmp::Reverse(finding.severity));
        let mut moved_to = vec![0; numbered.len()];
        for (new, (old, finding)) in numbered.into_iter().enumerate() {
            moved_to[old] = new;
            self.findings.push(finding);
        }
        for index in self.groups.iter_mut().flat_map(|v| &mut v.findings) {
            *index = moved_to[*index];
        }
        self.groups.sort_by_key(|group| group.findings[0]);
    }
}
