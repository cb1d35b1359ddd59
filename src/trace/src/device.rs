//! The driver, its GPUs and their contexts.

use crate::{Micros, Ordinal, ProcessInfo, SiteId, is_default};

data! {
    /// The first `cuInit` that succeeded, or one that failed before it.
    pub struct Init {
        /// When it returned.
        pub t: Micros,
        /// The driver's result: 0 is success, 3 is "not initialised", as after a fork.
        pub result: i32,
        /// Where it was called.
        pub site: Option<SiteId>,
        /// `CUDA_VISIBLE_DEVICES` as the driver read it; null if unset.
        pub visible_devices: Option<String>,
        /// The driver's CUDA version, such as 12040.
        pub driver_version: Option<i32>,
        /// How many GPUs the process sees. A `gpu` line follows for each.
        pub device_count: Option<u32>,
    }

    /// A GPU that the process can see, used or not.
    pub struct Gpu {
        /// When it was described.
        pub t: Micros,
        /// Its ordinal in this process.
        pub gpu: Ordinal,
        /// Its UUID, spelled as `nvidia-smi -L` does: `GPU-…`, or `MIG-…` for a MIG instance.
        pub uuid: Option<String>,
        /// The product name.
        pub name: Option<String>,
        /// Its memory.
        pub total_bytes: Option<u64>,
        /// Its PCI address. `nvidia-smi` numbers a node's GPUs in this order.
        pub pci: Option<String>,
        /// Its compute capability, such as 86 for 8.6.
        #[serde(default, skip_serializing_if = "is_default")]
        pub capability: Option<u32>,
        /// Whose memory it uses.
        #[serde(default, skip_serializing_if = "is_default")]
        pub memory: GpuMemory,
        /// Whether the process is a client of MPS there. Drivers before CUDA 12.3 do not say.
        #[serde(default, skip_serializing_if = "is_default")]
        pub mps: bool,
    }

    /// A context opened, closed or could not be opened. Further retains write nothing.
    pub struct Context {
        /// When.
        pub t: Micros,
        /// What happened.
        pub action: ContextAction,
        /// The GPU.
        pub gpu: Ordinal,
        /// The GPU's UUID, repeated from its `gpu` line.
        pub uuid: Option<String>,
        /// Whether it is the GPU's primary context. A green context counts as a retain of that.
        pub primary: bool,
        /// The driver call.
        pub call: String,
        /// Whether the opening itself was not seen, and `call` is the context's first use.
        #[serde(default)]
        pub inferred: bool,
        /// The driver's result: 0 unless it failed; 2 is out of memory.
        #[serde(default)]
        pub result: i32,
        /// Where the call was made.
        pub site: Option<SiteId>,
        /// The calling thread.
        pub tid: u32,
        /// Who was on the GPU when an opening failed.
        pub nvml: Option<Nvml>,
    }

    /// A thread made a context current. Written once for a GPU and site, 64 times for a GPU at
    /// most.
    pub struct Select {
        /// When.
        pub t: Micros,
        /// The context's GPU.
        pub gpu: Ordinal,
        /// Where.
        pub site: Option<SiteId>,
        /// The calling thread.
        pub tid: u32,
    }

    /// A hooked call failed, other than for want of memory. Written once for a call and result.
    pub struct Failure {
        /// When.
        pub t: Micros,
        /// The driver call.
        pub call: String,
        /// The driver's result.
        pub result: i32,
        /// Where.
        pub site: Option<SiteId>,
        /// For a context that did not open: the number of the GPU that was asked for.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub gpu: Option<Ordinal>,
    }

    /// What NVML says of one GPU.
    pub struct Nvml {
        /// When it answered.
        pub t: Micros,
        /// The GPU.
        pub gpu: Ordinal,
        /// NVML's index of the GPU: the number that `nvidia-smi` shows. Null for a MIG instance.
        pub index: Option<u32>,
        /// The GPU's memory.
        pub total_bytes: Option<u64>,
        /// The part of it that the driver keeps for itself.
        #[serde(default)]
        pub reserved_bytes: Option<u64>,
        /// What is free.
        pub free_bytes: Option<u64>,
        /// What this process's ledger held there: live bytes without managed memory, and with
        /// the pools' reserved size, where known, in place of their live bytes. NVML's figure
        /// for the process less this estimates its context. Null if it changed meanwhile.
        pub held_bytes: Option<u64>,
        /// The processes on the GPU; null if NVML would not list them.
        pub processes: Option<Vec<NvmlProcess>>,
    }

    /// A process that NVML lists on a GPU.
    pub struct NvmlProcess {
        /// NVML's pid, which in a container is often the host's.
        pub pid: u32,
        /// The memory that it uses. In a container some drivers give 0 for every process.
        pub bytes: Option<u64>,
        /// Whether NVML lists it among the compute (CUDA) processes.
        pub compute: bool,
        /// Whether NVML lists it among the graphics processes.
        pub graphics: bool,
        /// Whether NVML lists it among the clients of MPS, which count as compute processes.
        #[serde(default, skip_serializing_if = "is_default")]
        pub mps: bool,
        /// The process with that pid in the recorder's namespace, looked up at refusals only.
        /// If NVML's pids are from another namespace, it is an unrelated one.
        pub local: Option<ProcessInfo>,
    }
}

names! {
    /// What stands behind a GPU's memory.
    pub enum GpuMemory {
        /// Windows manages it, under WSL2. What does not fit is kept in the host's RAM.
        Wsl,
        /// The host's RAM: the GPU is integrated, as on Jetson and DGX Spark.
        Shared,
        /// Memory of its own, as far as is known.
        #[default]
        #[serde(other)]
        Dedicated,
    }

    /// What happened to a context.
    pub enum ContextAction {
        /// It opened.
        #[default]
        Open,
        /// It was destroyed, reset or released for the last time. A sample follows.
        Close,
        /// It could not be opened.
        Fail,
    }
}
