//! Allocators: how each caches, what it can tell, and its settings.

use gpuwatch_trace::variables::{PYTORCH_ALLOC_CONF, PYTORCH_CUDA_ALLOC_CONF};

pub(crate) struct Profile {
    pub name: &'static str,
    /// Whether it serves requests from memory that it has kept.
    pub caches: bool,
    /// Whether its blocks are a framework's tensors, of models that have batches and steps.
    pub has_tensors: bool,
    /// How its unused memory goes back to the driver: the advice, and code.
    pub give_back: (&'static str, Option<&'static str>),
    /// The setting with which it refuses a request without asking the driver.
    pub own_limit: Option<&'static str>,
    pub against_gaps: Option<Setting>,
}

/// An entry of a list in the environment.
pub(crate) struct Setting {
    /// The variables that can have the list. Every version reads the first.
    pub variables: &'static [&'static str],
    pub key: &'static str,
    pub value: &'static str,
    pub advice: &'static str,
}

/// A library or a program that asks the driver for each block.
pub(crate) const DRIVER: Profile = Profile {
    name: "the driver",
    caches: false,
    has_tensors: false,
    give_back: (
        "trim the pool with cudaMemPoolTrimTo before this call, or lower its release threshold",
        None,
    ),
    own_limit: None,
    against_gaps: None,
};

/// The driver's stream-ordered pools.
pub(crate) const POOL: Profile = Profile {
    caches: true,
    ..DRIVER
};

/// PyTorch's `cudaMallocAsync` backend, which takes each tensor from such a pool.
pub(crate) const PYTORCH_POOL: Profile = Profile {
    name: "PyTorch",
    has_tensors: true,
    give_back: (
        "give the cache back just before this call, or make the call before the cache fills",
        Some("torch.cuda.empty_cache()"),
    ),
    ..POOL
};

/// PyTorch's caching allocator.
pub(crate) const PYTORCH: Profile = Profile {
    own_limit: Some("torch.cuda.set_per_process_memory_fraction"),
    against_gaps: Some(Setting {
        variables: &[PYTORCH_CUDA_ALLOC_CONF, PYTORCH_ALLOC_CONF],
        key: "expandable_segments",
        value: "True",
        advice: "let the allocator grow and shrink its segments, unless the GPU is a virtual one",
    }),
    ..PYTORCH_POOL
};
