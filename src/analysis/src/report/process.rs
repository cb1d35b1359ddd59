//! The report's processes, and what each did on each GPU.

use crate::{Basis, End, Holder, Point, Role, RowKind, Site, Span, Standing};

output! {
    /// A process that left a trace.
    pub struct Process {
        /// The name of its node.
        pub host: Option<String>,
        /// Its process id, in its own PID namespace.
        pub pid: u32,
        /// Its rank in the job. Launchers, loader workers and helpers have none.
        pub rank: Option<u32>,
        /// Its rank on its node.
        pub local_rank: Option<u32>,
        /// How it ended.
        pub end: End,
        /// The UUIDs of the GPUs that it is meant to work on; null if the evidence cannot tell.
        pub home_gpus: Option<Vec<String>>,
        /// The GPUs that it used.
        pub gpus: Vec<ProcessGpu>,
        /// Its part in the job.
        pub role: Role,
        /// Whether `rank` comes from the order of processes, as nothing stated it.
        pub rank_inferred: bool,
        /// The attempt that it belongs to; null for a launcher that spans them.
        pub attempt: Option<u32>,
        /// Numbers the run's nodes from 0. Two nodes can have one host name.
        pub node: usize,
        /// Its parent's process id.
        pub parent_pid: Option<u32>,
        /// Its command line.
        pub command: Vec<String>,
        /// The `id` on the first line of its trace.
        pub trace_id: String,
        /// Its exit status.
        pub exit_status: Option<i32>,
        /// The signal that ended it, if a recorded parent saw that.
        pub signal: Option<i32>,
        /// The uncaught Python exception that ended it.
        pub exception: Option<Exception>,
        /// Its first line.
        pub start_us: u64,
        /// Its last line.
        pub end_us: u64,
        /// For how long it had not used a GPU at its last line, if it was idle then.
        pub idle_us: Option<u64>,
        /// Where it waits if it is idle, or else where it last allocated.
        pub last_site: Option<Site>,
        /// The most page-locked host memory that it held.
        pub pinned_peak_bytes: u64,
        /// The wall clock at its last line, in microseconds since 1970.
        #[serde(skip)]
        pub last_line_unix_us: u64,
        /// Refusals of pinned memory, or on a GPU that the trace does not name.
        #[serde(skip)]
        pub refusals_elsewhere: u64,
        /// Its name in sentences, such as "rank 1" or "loader worker 4250 of rank 1".
        #[serde(skip)]
        pub label: String,
        /// Its nearest ancestor with a trace: an index into the report's `processes`.
        #[serde(skip)]
        pub parent: Option<usize>,
        /// How many requests for a census it has answered; `None` if its recorder takes none.
        #[serde(skip)]
        pub census_answers: Option<u64>,
        /// Why the latest of them had no result.
        #[serde(skip)]
        pub census_problem: Option<&'static str>,
        /// The user's name.
        #[serde(skip)]
        pub user: Option<String>,
        /// The directory in which it started.
        #[serde(skip)]
        pub cwd: Option<String>,
    }

    /// A Python exception. Its message is never recorded.
    pub struct Exception {
        /// The name of its class.
        #[serde(rename = "type")]
        pub name: String,
        /// The user's innermost line in its traceback.
        pub site: Option<Site>,
    }

    /// One process on one GPU.
    pub struct ProcessGpu {
        /// The GPU.
        pub uuid: Option<String>,
        /// The GPU's number in this process.
        pub ordinal: u32,
        /// How many contexts it opened there.
        pub contexts_opened: u64,
        /// Successful requests to the driver for device memory.
        pub allocations: u64,
        /// Frees of that memory.
        pub frees: u64,
        /// Bytes held from the driver at the last line.
        pub live_bytes: u64,
        /// The most bytes held from the driver.
        pub peak_bytes: u64,
        /// What the GPU is to the process.
        pub standing: Standing,
        /// Kernel and graph launches.
        pub launches: u64,
        /// The context's own cost: NVML's figure for the process, less what it had allocated.
        pub context_bytes: Option<u64>,
        /// `estimated`, or `inferred` if NVML's pids are foreign and it was matched by size.
        pub context_basis: Option<Basis>,
        /// Where its first context there was opened.
        pub context_site: Option<Site>,
        /// Bytes imported from other processes at the last line; not part of `live_bytes`.
        pub imported_bytes: u64,
        /// PyTorch's figures; null if its allocator never reported.
        pub tensors: Option<Tensors>,
        /// Requests that were refused, the allocator's retries included.
        pub refusals: u64,
        /// What it holds at the last line, by the kinds of a ledger's rows.
        #[serde(skip)]
        pub kinds: Vec<(RowKind, u64)>,
        /// An index into the report's `gpus`.
        #[serde(skip)]
        pub gpu: usize,
        /// Memory over time, thinned without losing a peak. It ends at the process's `end_us`.
        #[serde(skip)]
        pub timeline: Vec<Point>,
        /// How that memory was divided; empty if no tensor was seen. The last has no end.
        #[serde(skip)]
        pub spans: Vec<Span>,
        /// Who held the memory at the peak, the largest first: that of tensors if they were seen
        /// (with other libraries' memory beside them), or else the driver's.
        #[serde(skip)]
        pub peak_holders: Vec<Holder>,
        /// Who held it at the last line, likewise.
        #[serde(skip)]
        pub live_holders: Vec<Holder>,
    }

    /// PyTorch's caching allocator on one GPU.
    pub struct Tensors {
        /// Bytes in tensors at the last line.
        pub allocated_bytes: u64,
        /// Bytes that the allocator held then, used or not.
        pub reserved_bytes: u64,
        /// The most bytes in tensors.
        pub peak_bytes: u64,
        /// How many tensors were allocated.
        pub allocations: u64,
    }
}
