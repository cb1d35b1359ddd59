//! Allocators that can refuse a request without asking the driver, and so out of the recorder's sight.

use gpuwatch_trace::Kind;

use crate::Trace;
use crate::fold::RowKey;
use crate::holdings::is_segment;
use crate::stack::{NCCL, PYTORCH};

/// Each by a part of the path of a native or a Python frame.
const POOLS: &[(&str, &[&str])] = &[
    (
        "XLA's pool",
        &["xla_cuda", "libxla", "/jaxlib/", "/jax/_src/"],
    ),
    (
        "TensorFlow's pool",
        &["libtensorflow", "/tensorflow/python/"],
    ),
    ("CuPy's pool", &["/cupy/", "/cupy_backends/"]),
    ("RMM's pool", &["librmm", "/rmm/"]),
    ("ONNX Runtime's arena", &["libonnxruntime"]),
];

/// Libraries that ask the driver for whatever they need.
const WITHOUT_POOLS: &[&str] = &[
    NCCL, "cuBLAS", "cuDNN", "cuFFT", "cuSOLVER", "cuSPARSE", "cuRAND",
];

/// The device rows of a process that are not PyTorch's segments.
fn other_rows(trace: &Trace) -> impl Iterator<Item = RowKey> {
    trace.used().flat_map(move |(_, usage)| {
        let keys = usage.rows.iter().map(|(&key, _)| key);
        keys.filter(move |&key| key.0.is_device() && !is_segment(trace, usage, key))
    })
}

/// The allocators of that kind that a process is known to use.
pub(super) fn known(trace: &Trace) -> impl Iterator<Item = &'static str> {
    other_rows(trace).filter_map(|(kind, site)| {
        let stack = trace.stack(site)?;
        match stack.library() {
            Some(PYTORCH) => {
                return (kind == Kind::Pool).then_some("PyTorch's cudaMallocAsync backend");
            }
            Some(library) if WITHOUT_POOLS.contains(&library) => return None,
            _ => {}
        }
        let paths = || {
            stack
                .native
                .iter()
                .chain(&stack.python)
                .map(|frame| frame.path())
        };
        let found = POOLS
            .iter()
            .find(|(_, parts)| paths().any(|path| parts.iter().any(|part| path.contains(part))));
        found.map(|pool| pool.0)
    })
}

/// Whether a process is known to use none.
pub(super) fn all_in_sight(trace: &Trace) -> bool {
    other_rows(trace).all(|(_, site)| {
        let library = trace.stack(site).and_then(|stack| stack.library());
        library.is_some_and(|library| WITHOUT_POOLS.contains(&library))
    })
}
