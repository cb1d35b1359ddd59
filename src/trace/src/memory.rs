//! Memory. Every figure is absolute, not a difference, so a lost line costs only its own moment.

use crate::{FailedStep, Micros, Nvml, Ordinal, SiteId, Steps, is_default};

names! {
    /// What sort of memory a block is.
    pub enum Kind {
        /// `cuMemAlloc`.
        #[default]
        Plain,
        /// `cuMemAllocPitch`: pitch times height.
        Pitched,
        /// `cuMemAllocManaged`. It can exceed the GPU, and need not be resident there.
        Managed,
        /// An array or mipmapped array: its elements' size, without the driver's padding.
        Array,
        /// A block from a stream-ordered pool.
        Pool,
        /// `cuMemCreate`: live until it is both released and unmapped.
        Virtual,
        /// Page-locked host memory. It has no GPU.
        Pinned,
        /// Another process's device memory, mapped here. It belongs to the exporter.
        Imported,
        /// A PyTorch tensor. It lies inside a block of another kind.
        Tensor,
        /// What the driver needs for a call that states no size, such as a module's code or a
        /// launch's stacks. Only a refusal has this kind.
        Driver,
        /// A kind that a later version knows.
        #[serde(other)]
        Other,
    }

    /// How memory is shared.
    pub enum ShareWay {
        /// `cuIpcGetMemHandle` or `cuMemExportToShareableHandle`.
        Export,
        /// `cuIpcOpenMemHandle`, whose mapping belongs to the current context.
        OpenIpc,
        /// `cuMemImportFromShareableHandle`, which needs no context on the exporter's GPU.
        ImportHandle,
        /// A way that a later version knows.
        #[default]
        #[serde(other)]
        Other,
    }
}

impl Kind {
    /// Whether blocks of this kind are device memory that the process holds from the driver.
    pub fn is_device(self) -> bool {
        !matches!(
            self,
            Self::Pinned | Self::Imported | Self::Tensor | Self::Driver | Self::Other
        )
    }
}

data! {
    /// One allocation or free at the driver, written while the rate budget lasts.
    pub struct Block {
        /// When.
        pub t: Micros,
        /// The GPU; null for host memory, or if the driver would not say.
        pub gpu: Option<Ordinal>,
        /// The sort of memory.
        pub kind: Kind,
        /// The size asked for; 0 for an import whose size the driver does not tell.
        pub bytes: u64,
        /// Where the block was allocated, on a `free` line too.
        pub site: Option<SiteId>,
        /// Afterwards: the process's device bytes on the GPU, or its pinned or imported bytes
        /// if the block is of that kind.
        pub live: u64,
        /// Afterwards: the live bytes of this GPU, kind and site.
        pub site_live: u64,
        /// On an `alloc` or `free` of device memory: the process's allocations on the GPU so far.
        #[serde(default, skip_serializing_if = "is_default")]
        pub allocations: u64,
        /// Likewise its frees.
        #[serde(default, skip_serializing_if = "is_default")]
        pub frees: u64,
        /// On an `alloc`: the process's launches so far, on all GPUs.
        #[serde(default, skip_serializing_if = "is_default")]
        pub launches: u64,
    }

    /// The ledger. Its totals and peaks are exact, however many events had no line.
    pub struct Sample {
        /// When.
        pub t: Micros,
        /// Totals for every GPU that the process has used.
        #[serde(default)]
        pub gpus: Vec<GpuTotals>,
        /// Pinned host memory.
        #[serde(default, skip_serializing_if = "is_default")]
        pub pinned: u64,
        /// The most pinned memory so far.
        #[serde(default, skip_serializing_if = "is_default")]
        pub pinned_peak: u64,
        /// Rows that changed. A row that is left out keeps its last values.
        #[serde(default, skip_serializing_if = "is_default")]
        pub sites: Vec<SiteTotals>,
        /// Whether every row is now up to date. Otherwise only those that set a new peak or moved
        /// most are. Samples at a refusal, in an idle spell and at the end are complete if they
        /// fit.
        #[serde(default, skip_serializing_if = "is_default")]
        pub complete: bool,
        /// The site of the latest allocation on a thread with Python frames, or else on any.
        #[serde(default, skip_serializing_if = "is_default")]
        pub last_site: Option<SiteId>,
        /// Null until a module has run or PyTorch has raised out-of-memory.
        #[serde(default, skip_serializing_if = "is_default")]
        pub steps: Option<Steps>,
    }

    /// One process on one GPU.
    pub struct GpuTotals {
        /// The GPU; null gathers memory whose GPU the driver would not say.
        pub gpu: Option<Ordinal>,
        /// Device bytes held from the driver.
        pub live: u64,
        /// The most so far.
        pub peak: u64,
        /// The most since the previous sample.
        pub high: u64,
        /// Successful requests for device memory so far.
        pub allocations: u64,
        /// Frees so far. Memory that goes with its context lowers `live` and is no free.
        pub frees: u64,
        /// Kernel and graph launches so far.
        #[serde(default, skip_serializing_if = "is_default")]
        pub launches: u64,
        /// The part of `live` that is managed memory.
        #[serde(default, skip_serializing_if = "is_default")]
        pub managed: u64,
        /// The part of `live` that is from stream-ordered pools.
        #[serde(default, skip_serializing_if = "is_default")]
        pub pool: u64,
        /// The most that the pools had given out since they were last trimmed. Only a new high
        /// here, not each swing of `pool`, forces a sample.
        #[serde(default, skip_serializing_if = "is_default")]
        pub pool_high: u64,
        /// Bytes imported from other processes; not part of `live`.
        #[serde(default, skip_serializing_if = "is_default")]
        pub imported: u64,
        /// Imports opened so far, closed or not.
        #[serde(default, skip_serializing_if = "is_default")]
        pub imports: u64,
        /// PyTorch's own figures; null if its allocator never reported.
        #[serde(default, skip_serializing_if = "is_default")]
        pub tensors: Option<TensorTotals>,
    }

    /// PyTorch's caching allocator on one GPU.
    pub struct TensorTotals {
        /// Bytes in live tensors, as PyTorch counts them.
        pub allocated: u64,
        /// Bytes that the allocator holds, as of its latest report. It does not report when it
        /// empties its cache, so the driver's `live` can be lower.
        pub reserved: u64,
        /// The most allocated so far.
        pub peak: u64,
        /// The most allocated since the previous sample.
        pub high: u64,
        /// The least allocated since the previous sample.
        pub low: u64,
        /// Tensors allocated so far.
        pub allocations: u64,
    }

    /// One row of the ledger: a GPU, a kind and a site.
    pub struct SiteTotals {
        /// The GPU; null for host memory, or if the driver would not say.
        pub gpu: Option<Ordinal>,
        /// The sort of memory.
        pub kind: Kind,
        /// Where it was allocated; null past the cap on sites.
        pub site: Option<SiteId>,
        /// Live bytes.
        pub live: u64,
        /// Live blocks.
        #[serde(default, skip_serializing_if = "is_default")]
        pub blocks: u64,
        /// Allocations so far.
        pub allocations: u64,
        /// The most live bytes so far.
        pub peak: u64,
        /// The least live bytes since a sample last had this row.
        #[serde(default, skip_serializing_if = "is_default")]
        pub low: u64,
        /// Blocks freed so far by an autograd thread: a backward pass followed this site.
        #[serde(default, skip_serializing_if = "is_default")]
        pub backward_frees: u64,
        /// For tensors: the steps in which it has allocated.
        #[serde(default, skip_serializing_if = "is_default")]
        pub steps: u64,
        /// For tensors: its live bytes just before its first allocation in the latest of those. Until
        /// its second step, those just before its latest allocation.
        #[serde(default, skip_serializing_if = "is_default")]
        pub kept: u64,
    }

    /// Who held the memory at the highest point so far. It replaces an earlier one for the same
    /// GPU and level.
    pub struct Peak {
        /// When the line was written.
        pub t: Micros,
        /// About when the peak was: no earlier than this, and within one sample.
        pub at: Micros,
        /// The GPU.
        pub gpu: Option<Ordinal>,
        /// Whether this is the peak of tensors. Otherwise it is that of the driver's `live`.
        pub tensors: bool,
        /// The height of the peak.
        pub bytes: u64,
        /// The largest rows at that moment, 512 at most.
        pub sites: Vec<SiteBytes>,
    }

    /// A row's share of some memory.
    pub struct SiteBytes {
        /// The sort of memory.
        pub kind: Kind,
        /// Where it was allocated.
        pub site: Option<SiteId>,
        /// Its bytes.
        pub bytes: u64,
    }

    /// A request was refused for want of memory. A complete sample comes just before it.
    ///
    /// Kind `tensor` is PyTorch raising its out-of-memory error. It usually follows refusals by
    /// the driver; a driver refusal without it is one that PyTorch's allocator got past.
    pub struct Refusal {
        /// When.
        pub t: Micros,
        /// The GPU; null for host memory.
        pub gpu: Option<Ordinal>,
        /// The sort of memory asked for.
        pub kind: Kind,
        /// The refused call.
        pub call: String,
        /// The size asked for; 0 for kind `driver`, whose size is not known.
        pub bytes: u64,
        /// Where.
        pub site: Option<SiteId>,
        /// If that is another thread: where the main thread stood, such as in `backward()`.
        pub main_site: Option<SiteId>,
        /// The calling thread.
        pub tid: u32,
        /// The GPU's free memory, from the driver.
        pub free_bytes: Option<u64>,
        /// The GPU's size, from the driver.
        pub total_bytes: Option<u64>,
        /// Bytes in PyTorch's tensors. For kind `tensor`, the figure in its message.
        pub allocated: Option<u64>,
        /// Bytes that PyTorch's allocator holds, likewise.
        pub reserved: Option<u64>,
        /// Bytes that this process's stream-ordered pools hold on the GPU, used or not.
        pub pool_reserved: Option<u64>,
        /// Refusals since the previous line that got none. In a storm the latest is kept, and is
        /// written with the next sample or at the end, so `t` can be earlier than the line before.
        #[serde(default)]
        pub skipped: u64,
        /// Who was on the GPU; null without NVML or past its rate limit.
        pub nvml: Option<Nvml>,
        /// Where the GPU's tensors lay; null without tensors, or with too many to go through.
        #[serde(default)]
        pub backing: Option<Backing>,
        /// For kind `tensor`, if the process has run a module.
        #[serde(default, skip_serializing_if = "is_default")]
        pub step: Option<FailedStep>,
        /// For kind `tensor`: what it was to be, if this PyTorch can tell.
        #[serde(default, skip_serializing_if = "is_default")]
        pub tensor: Option<RefusedTensor>,
    }

    /// The tensor that PyTorch was making. The operator is in the site's native frames.
    pub struct RefusedTensor {
        /// Its shape.
        pub shape: Vec<u64>,
        /// Its type as PyTorch names it, such as `float32`.
        pub dtype: Option<String>,
    }

    /// Which of the driver's blocks hold PyTorch's tensors, going by their addresses.
    pub struct Backing {
        /// The driver's rows that have tensors in their blocks, each with those tensors' bytes.
        pub within: Vec<SiteBytes>,
        /// The rows of tensors that lie in no block, as when their memory has been unmapped.
        pub outside: Vec<SiteBytes>,
    }

    /// PyTorch's next report after a refused `cuMemCreate` was a new tensor on the same thread. If
    /// the refusal was of an expandable segment's chunk, this is what the chunk was for.
    pub struct Granted {
        /// When.
        pub t: Micros,
        /// The GPU.
        pub gpu: Ordinal,
        /// The `t` of the refusal.
        pub refused_at: Micros,
        /// The tensor's size.
        pub bytes: u64,
    }

    /// The process shares device memory with another. Written once for a way, a GPU and a Python
    /// stack, 256 times at most.
    pub struct Share {
        /// When.
        pub t: Micros,
        /// What it did.
        pub way: ShareWay,
        /// The GPU of the calling thread's context, which need not be where the memory is.
        pub gpu: Option<Ordinal>,
        /// Where.
        pub site: Option<SiteId>,
    }
}
