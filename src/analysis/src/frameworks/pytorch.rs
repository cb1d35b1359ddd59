//! PyTorch's threads, operators and caching allocator.

use crate::words::MIB;

/// Its threads' names. Autograd's are numbered, and have no name before PyTorch 2.3.
pub(crate) const AUTOGRAD_THREAD: &str = "pt_autograd";
pub(crate) const LOADER_WORKER: &str = "pt_data_worker";
pub(crate) const PINNING_THREAD: &str = "pt_data_pin";

/// The block that the allocator gives a single number.
pub(crate) const SCALAR_BYTES: u64 = 512;

/// The sizes of cuBLAS's workspaces, which only C++ refers to, alone and with cuBLASLt's.
pub(crate) const WORKSPACES: [u64; 3] = [8_519_680, 8_519_680 + MIB, 33 * MIB];

/// Attributes: an optimizer's state, a weight's gradient, and a module's hooks.
pub(crate) const STATE: &str = "state";
pub(crate) const GRADIENT: &str = "grad";
pub(crate) const HOOK_TABLES: [&str; 3] =
    ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks"];

/// The types of floats.
pub(crate) const SINGLE: &str = "float32";
pub(crate) const HALVES: [&str; 2] = ["bfloat16", "float16"];

/// The file of `nn.Embedding`.
pub(crate) const EMBEDDING_FILE: &str = "nn/modules/sparse.py";

/// The end of the class name of an autograd `Function`'s `ctx`.
pub(crate) const CONTEXT: &str = "Backward";

/// A setting in `PYTORCH_CUDA_ALLOC_CONF`.
pub(crate) const MEMORY_FRACTION: &str = "per_process_memory_fraction";

/// The segment that the allocator asks for to hold a tensor, and names in its error.
pub(crate) fn segment_for(tensor: u64) -> u64 {
    if tensor > MIB && tensor < 10 * MIB {
        20 * MIB
    } else {
        tensor.checked_next_multiple_of(2 * MIB).unwrap_or(tensor)
    }
}

/// The sorts of operator that say what a tensor is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operation {
    Attention,
    Softmax,
    /// A loss over classes, or the logarithm of a softmax, which only such a loss takes.
    ClassLoss,
    /// A batch of matrix products.
    Product,
    Cast,
    Other,
}

impl Operation {
    /// By the name of an operator such as `log_softmax`, or of its node such as `BmmBackward0`.
    pub fn of(name: &str) -> Self {
        let name = name.replace('_', "").to_lowercase();
        let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
        if has(&["attention"]) {
            Self::Attention
        } else if has(&["logsoftmax", "nllloss"]) || name.starts_with("crossentropy") {
            Self::ClassLoss
        } else if has(&["softmax"]) {
            Self::Softmax
        } else if has(&["bmm", "matmul", "einsum"]) {
            Self::Product
        } else if has(&["tocopy"]) {
            Self::Cast
        } else {
            Self::Other
        }
    }
}
