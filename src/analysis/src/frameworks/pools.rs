//! Libraries that refuse a request in a pool of their own: how each sizes it, and its settings.

use gpuwatch_trace::Pool;

/// A remedy's id, its text, and code to paste.
pub(crate) type Setting = (&'static str, &'static str, Option<&'static str>);

pub(crate) struct Library {
    /// Such as "XLA's pool".
    pub pool: &'static str,
    /// How large the pool may get.
    pub why: &'static str,
    /// What lets it have more of the GPU.
    pub enlarge: Option<Setting>,
    /// What helps even when the GPU is full.
    pub others: &'static [Setting],
}

const UNKNOWN: Library = Library {
    pool: "a library's pool",
    why: "the library serves requests from memory that it has taken in advance",
    enlarge: None,
    others: &[],
};

const DONATE: Setting = (
    "donate-buffers",
    "let a jitted function reuse the memory of the inputs that it replaces, with donate_argnums, \
     and recompute activations with jax.checkpoint",
    None,
);

const FRACTION: Setting = (
    "raise-limit",
    "raise or remove torch.cuda.set_per_process_memory_fraction",
    None,
);

pub(crate) fn library(pool: Pool) -> Library {
    match pool {
        Pool::Xla => Library {
            pool: "XLA's pool",
            why: "XLA takes a fixed share of the GPU, 75% by default, and serves every array from \
                  that. It runs ahead of Python, so the request can be from an earlier line",
            // `XLA_CLIENT_MEM_FRACTION` is newer, and JAX refuses to start with both.
            enlarge: Some((
                "raise-limit",
                "give XLA more of the GPU, if nothing else needs it",
                Some("unset XLA_CLIENT_MEM_FRACTION; export XLA_PYTHON_CLIENT_MEM_FRACTION=.95"),
            )),
            others: &[DONATE],
        },
        Pool::XlaHost => Library {
            pool: "XLA's CPU backend",
            why: "this array was to be in the host's memory, and not on a GPU",
            enlarge: None,
            others: &[(
                "use-the-gpu",
                "if it was meant for a GPU, check that jax.devices() lists one",
                None,
            )],
        },
        Pool::Tensorflow => Library {
            pool: "TensorFlow's pool",
            why: "TensorFlow takes nearly all of the GPU that is free when it starts, or its \
                  memory_limit, and serves every tensor from that",
            enlarge: Some((
                "raise-limit",
                "raise or remove the memory_limit of tf.config.set_logical_device_configuration",
                None,
            )),
            others: &[(
                "async-allocator",
                "if the pool has room in pieces, use the driver's own allocator",
                Some("export TF_GPU_ALLOCATOR=cuda_malloc_async"),
            )],
        },
        Pool::Cupy => Library {
            pool: "CuPy's pool",
            why: "CuPy's pool grows until it meets its limit or the GPU is full, and each operator \
                  of an expression makes a whole temporary array",
            enlarge: Some((
                "raise-limit",
                "raise or remove the limit from CUPY_GPU_MEMORY_LIMIT or set_limit",
                Some("cupy.get_default_memory_pool().set_limit(size=0)"),
            )),
            others: &[(
                "fewer-temporaries",
                "work in place, with out= or cupy.fuse, and in float32 where that will do",
                None,
            )],
        },
        Pool::Rmm => Library {
            pool: "RMM's pool",
            why: "RMM's pool grows up to its maximum size, or until the GPU is full",
            enlarge: Some((
                "raise-limit",
                "raise the pool's maximum_pool_size, or its resource's limit",
                None,
            )),
            others: &[(
                "managed-memory",
                "let it spill to the host, which is slower; call this before anything is allocated",
                Some("rmm.reinitialize(managed_memory=True)"),
            )],
        },
        Pool::OnnxRuntime => Library {
            pool: "ONNX Runtime's arena",
            why: "each session's arena grows in powers of two, up to its gpu_mem_limit",
            enlarge: Some((
                "raise-limit",
                "raise or remove gpu_mem_limit in the provider's options",
                None,
            )),
            others: &[(
                "exact-growth",
                "have the arena take only what is asked for",
                Some(
                    r#"providers=[("CUDAExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"})]"#,
                ),
            )],
        },
        Pool::PytorchAsync => Library {
            pool: "PyTorch's cudaMallocAsync backend",
            why: "it refuses what would take it past its memory fraction",
            enlarge: Some(FRACTION),
            others: &[],
        },
        Pool::PytorchNvml => Library {
            pool: "PyTorch's allocator",
            why: "it refuses what would take it past its memory fraction",
            enlarge: Some(FRACTION),
            others: &[],
        },
        Pool::Other => UNKNOWN,
    }
}
