//! The Python exception that ends a process. Its message is never recorded.

use crate::{Micros, Nvml, Ordinal, SiteId, is_default};

data! {
    /// An exception that the main thread did not get past. A sample comes just before it.
    pub struct Exception {
        /// When Python printed it, or else began to exit.
        pub t: Micros,
        /// The name of its class, without the module.
        #[serde(rename = "type")]
        pub name: String,
        /// Its traceback: from the frame that raised it to the outermost that it reached.
        pub site: Option<SiteId>,
        /// Set if that frame caught it, and `sys.exit` was then called with this status.
        #[serde(default, skip_serializing_if = "is_default")]
        pub exit_status: Option<i32>,
        /// Set if its message, or that of an exception which led to it, is a library's for a full pool.
        #[serde(default, skip_serializing_if = "is_default")]
        pub refusal: Option<PoolRefusal>,
    }

    /// A request that a library refused in its own pool. The figures are from its message.
    #[serde(default)]
    pub struct PoolRefusal {
        /// Whose pool.
        pub pool: Pool,
        /// The size asked for.
        pub bytes: Option<u64>,
        /// Whether the message gave that in a larger unit than bytes.
        pub rounded: bool,
        /// The pool's limit.
        pub limit_bytes: Option<u64>,
        /// What the pool had taken.
        pub used_bytes: Option<u64>,
        /// The only GPU that the process uses, or else the one that the message names.
        pub gpu: Option<Ordinal>,
        /// Who was on that GPU.
        pub nvml: Option<Nvml>,
    }
}

names! {
    /// An allocator whose refusal shows in an exception.
    pub enum Pool {
        /// XLA's for a GPU, under JAX or TensorFlow.
        Xla,
        /// That of XLA's CPU backend, which takes the host's memory.
        XlaHost,
        /// TensorFlow's.
        Tensorflow,
        /// CuPy's.
        Cupy,
        /// That of RMM, under RAPIDS.
        Rmm,
        /// ONNX Runtime's arena.
        OnnxRuntime,
        /// PyTorch's `cudaMallocAsync` backend.
        PytorchAsync,
        /// PyTorch's caching allocator, which fails an assertion where NVML lists no processes.
        PytorchNvml,
        /// One that a later version knows.
        #[default]
        #[serde(other)]
        Other,
    }
}
