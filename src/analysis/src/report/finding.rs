//! Findings, and the ledger that explains a refusal.

use std::sync::Arc;

use crate::{Basis, Holder, Site, Stack};

output! {
    /// One mistake on one GPU.
    pub struct Finding {
        /// The kind of finding.
        pub id: FindingId,
        /// Why it happened, for the kinds that have causes.
        pub cause: Option<Cause>,
        /// How much it matters.
        pub severity: Severity,
        /// The UUID of the GPU that it hits.
        pub gpu: Option<String>,
        /// The ranks at fault, or those that were refused, ascending. A helper stands for its rank.
        pub ranks: Vec<u32>,
        /// Their process ids, ascending.
        pub pids: Vec<u32>,
        /// What the fault costs, or the refused request; null if its size is not known.
        pub bytes: Option<u64>,
        /// The user's line.
        pub site: Option<Site>,
        /// Another line that is to blame for a refusal.
        pub culprit_site: Option<Site>,
        /// What happened, in one sentence.
        pub summary: String,
        /// What to change. If there is code to paste, it comes after the first line.
        pub fix: String,
        /// The cost, the reason and other remarks, for people.
        pub details: Vec<Detail>,
        /// What the finding rests on.
        pub evidence: Evidence,
        /// The node, if the finding is about one.
        pub host: Option<String>,
        /// The latest attempt in which it happened.
        pub attempt: u32,
        /// When it happened.
        pub at_us: Option<u64>,
        /// An index into the report's `gpus`.
        #[serde(skip)]
        pub gpu_index: Option<usize>,
        /// Indices into the report's `processes`.
        #[serde(skip)]
        pub processes: Vec<usize>,
    }

    /// A labelled remark on a finding.
    pub struct Detail {
        /// One word, such as `cost`, `why` or `note`.
        pub label: String,
        /// The remark.
        pub text: String,
        /// A line of code that it speaks of.
        pub site: Option<Site>,
    }

    /// What a finding rests on. Its other fields depend on the finding's id.
    #[derive(Default)]
    pub struct Evidence {
        /// The whole stack at `site`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub stack: Option<Arc<Stack>>,
        /// The whole stack at `culprit_site`.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub culprit_stack: Option<Arc<Stack>>,
        /// Who held the GPU's memory at a refusal.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub ledger: Option<Ledger>,
        /// The rest.
        #[serde(flatten)]
        pub facts: serde_json::Map<String, serde_json::Value>,
    }

    /// Who held a GPU's memory at one moment.
    pub struct Ledger {
        /// The GPU's size. If it is known, the rows add up to it.
        pub total_bytes: Option<u64>,
        /// The refused process first, then the job's others, outsiders, the unexplained and the free.
        pub rows: Vec<LedgerRow>,
        /// Every stack that held memory in the refused process, the largest first.
        #[serde(skip)]
        pub holders: Vec<Holder>,
    }

    /// A part of a GPU's memory.
    pub struct LedgerRow {
        /// What sort of part it is.
        pub kind: RowKind,
        /// Whose it is, such as "rank 0"; empty for free, reserved and unexplained memory.
        pub owner: String,
        /// What it is, such as "tensors" or "NCCL"; for an outsider, its command.
        pub what: String,
        /// Its size.
        pub bytes: u64,
        /// How the size was come by.
        pub basis: Basis,
        /// The owner's process id. For an outsider without a trace, it is NVML's.
        pub pid: Option<u32>,
        /// The owner's rank, if it is of this job.
        pub rank: Option<u32>,
        /// The line that put the most there.
        pub site: Option<Site>,
        /// The library that asked the driver.
        pub library: Option<String>,
        /// For another process: the estimated part of `bytes` that is its context.
        pub context_bytes: Option<u64>,
        /// For an outsider: its command line.
        pub command: Option<String>,
        /// For an outsider: how long it had been alive.
        pub age_seconds: Option<u64>,
        /// For an outsider with a trace: its run.
        pub run: Option<String>,
        /// The owner: an index into the report's `processes`.
        #[serde(skip)]
        pub process: Option<usize>,
        /// The stack at `site`.
        #[serde(skip)]
        pub stack: Option<Arc<Stack>>,
    }
}

/// One mistake, said once however many GPUs and nodes it hits.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    /// Indices into the report's `findings`; never empty. They share id, cause, severity and site.
    pub findings: Vec<usize>,
    /// One sentence on all of them.
    pub summary: String,
    /// The cost, the reason and other remarks on all of them.
    pub details: Vec<Detail>,
}

words! {
    /// How much a finding matters, the least first.
    pub enum Severity {
        /// Worth knowing.
        Note = "note",
        /// Waste or risk.
        Warning = "warning",
        /// The job failed or will.
        Error = "error",
    }

    /// The kinds of finding.
    pub enum FindingId {
        StrayContext = "stray-context",
        OutOfMemory = "out-of-memory",
        ContextFailed = "context-failed",
        MemoryGrowth = "memory-growth",
        GpuImbalance = "gpu-imbalance",
        SharedGpu = "shared-gpu",
        LateVisibleDevices = "late-visible-devices",
        CudaAfterFork = "cuda-after-fork",
        ForkFailed = "fork-failed",
        HostMemory = "host-memory",
        OrphanProcess = "orphan-process",
        Killed = "killed",
        MissingRanks = "missing-ranks",
    }

    /// The causes of findings.
    pub enum Cause {
        HelperProcess = "helper-process",
        CheckpointLoad = "checkpoint-load",
        EmptyCache = "empty-cache",
        Collective = "collective",
        ImportTime = "import-time",
        ThreadDefaultDevice = "thread-default-device",
        DefaultDevice = "default-device",
        TooLarge = "too-large",
        MemoryCap = "memory-cap",
        OutsideProcess = "outside-process",
        OtherRanks = "other-ranks",
        Growth = "growth",
        CacheStarvesLibrary = "cache-starves-library",
        Fragmentation = "fragmentation",
        GraphPools = "graph-pools",
        RetainedActivations = "retained-activations",
        WorkingSet = "working-set",
        Overcommit = "overcommit",
        ProcessLimit = "process-limit",
        Pinned = "pinned",
        SharedMemory = "shared-memory",
        Cgroup = "cgroup",
        Unknown = "unknown",
    }

    /// The sorts of row in a ledger.
    pub enum RowKind {
        /// The refused process's tensors from one line.
        Tensors = "tensors",
        /// Its memory from the driver, from one line, where tensors were not seen.
        Allocations = "allocations",
        /// What its allocator or its pools hold unused.
        Cache = "cache",
        /// What a library other than the framework holds in it.
        Library = "library",
        /// Its context.
        Context = "context",
        /// Another process of the job.
        JobProcess = "job-process",
        /// A process outside the job.
        OutsideProcess = "outside-process",
        /// What the driver keeps for itself, where the GPU's size includes that.
        Reserved = "reserved",
        /// What no other row accounts for.
        Unexplained = "unexplained",
        /// Free memory.
        Free = "free",
    }
}

impl FindingId {
    /// The causes that a finding of this kind can have.
    pub fn causes(self) -> &'static [Cause] {
        use Cause::*;
        match self {
            Self::StrayContext => &[
                HelperProcess,
                CheckpointLoad,
                EmptyCache,
                Collective,
                ImportTime,
                ThreadDefaultDevice,
                DefaultDevice,
                Unknown,
            ],
            Self::OutOfMemory => &[
                TooLarge,
                MemoryCap,
                OutsideProcess,
                OtherRanks,
                CheckpointLoad,
                Growth,
                CacheStarvesLibrary,
                Fragmentation,
                GraphPools,
                RetainedActivations,
                WorkingSet,
                Unknown,
            ],
            Self::ForkFailed => &[Overcommit, ProcessLimit, Unknown],
            Self::HostMemory => &[Pinned, SharedMemory, Cgroup],
            _ => &[],
        }
    }
}

impl Finding {
    /// The fix's sentence, and the code to paste if there is any.
    pub fn fix_parts(&self) -> (&str, Option<&str>) {
        match self.fix.split_once('\n') {
            Some((advice, code)) => (advice, Some(code)),
            None => (&self.fix, None),
        }
    }
}
