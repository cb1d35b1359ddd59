//! Native libraries: their names for people, and which of them keep pools of their own.

pub(crate) const PYTORCH: &str = "PyTorch";
pub(crate) const NCCL: &str = "NCCL";

/// By how a file's name starts.
const NAMES: &[(&str, &str)] = &[
    ("libc10_cuda", PYTORCH),
    ("libnccl", NCCL),
    ("libcublas", "cuBLAS"),
    ("libcudnn", "cuDNN"),
    ("libcufft", "cuFFT"),
    ("libcusolver", "cuSOLVER"),
    ("libcusparse", "cuSPARSE"),
    ("libcurand", "cuRAND"),
    ("libnvshmem", "NVSHMEM"),
    ("libnvinfer", "TensorRT"),
    ("libtensorflow", "TensorFlow"),
    ("xla_cuda", "XLA"),
    ("libxla", "XLA"),
    ("libuc", "UCX"),
];

/// Libraries that only pass a call on.
#[rustfmt::skip]
const PASS_THROUGH: &[&str] = &[
    "libcuda.", "libcudart", "libgpuwatch", "libc.", "libc-", "libpthread", "libstdc++",
    "libffi", "_ctypes", "_cffi", "libpython", "python", "ld-linux",
];

/// Libraries that ask the driver for whatever they need.
pub(crate) const WITHOUT_POOLS: &[&str] = &[
    NCCL, "cuBLAS", "cuDNN", "cuFFT", "cuSOLVER", "cuSPARSE", "cuRAND",
];

/// Allocators that can refuse without asking the driver, by a part of any frame's path.
#[rustfmt::skip]
pub(crate) const POOLS: &[(&str, &[&str])] = &[
    ("XLA's pool", &["xla_cuda", "libxla", "/jaxlib/", "/jax/_src/"]),
    ("TensorFlow's pool", &["libtensorflow", "/tensorflow/python/"]),
    ("CuPy's pool", &["/cupy/", "/cupy_backends/"]),
    ("RMM's pool", &["librmm", "/rmm/"]),
    ("ONNX Runtime's arena", &["libonnxruntime"]),
];

/// How the names of libraries' threads start.
pub(crate) const THREADS: &[&str] = &["pt_", "cuda", "nccl", "NCCL", "gloo"];

pub(crate) fn only_passes_on(file_name: &str) -> bool {
    PASS_THROUGH
        .iter()
        .any(|start| file_name.starts_with(start))
}

/// The name of the library that a function is part of.
pub(crate) fn name<'a>(file_name: &'a str, symbol: &str) -> &'a str {
    // NCCL is often linked into PyTorch's own library.
    if symbol.starts_with("nccl") {
        return NCCL;
    }
    let known = NAMES.iter().find(|(start, _)| file_name.starts_with(start));
    known.map_or(file_name, |known| known.1)
}
