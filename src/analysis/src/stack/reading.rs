//! What a stack's frames say: whose code it is, and what it was doing.

use std::sync::Arc;

use super::{Frame, Stack, within_packages};
use crate::words::file_name;

/// What a stack's frames say, worked out once for each distinct stack.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Reading {
    /// The Python frame that stands for the stack.
    pub user: Option<usize>,
    /// The outermost frame of a call of a `torch.nn.Module`.
    pub module_call: Option<usize>,
    pub deserialiser: bool,
    pub empty_cache: bool,
    pub collective: bool,
    pub importing: bool,
    /// A model or an optimizer is being built, moved or restored.
    pub building: bool,
    pub loader_worker: bool,
    pub backward: bool,
    /// The framework is copying a tensor, or making ready to copy between GPUs.
    pub copying: bool,
    /// The call came through PyTorch's caching allocator, though another library may have made it.
    pub caching_allocator: bool,
    /// What that allocator takes here goes into a CUDA graph's private pool.
    pub graph_pool: bool,
    /// NCCL is making a communicator.
    pub new_communicator: bool,
    /// The collective is a send or a receive.
    pub point_to_point: bool,
    /// The library that asked the driver.
    pub library: Option<String>,
}

/// The name that [`Stack::library`] gives PyTorch's own allocator.
pub(crate) const PYTORCH: &str = "PyTorch";
pub(crate) const NCCL: &str = "NCCL";

/// Whose a Python frame is, the likeliest to be the user's first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Owner {
    User,
    /// `python -c`, standard input or `exec`.
    Inline,
    Package,
    Framework,
    Generated,
    Interpreter,
}

const TORCH_PARTS: &[&str] = &[
    "nn/",
    "cuda/",
    "autograd/",
    "optim/",
    "distributed/",
    "utils/",
    "multiprocessing/",
    "amp/",
    "_",
    "serialization.py",
    "storage.py",
    "functional.py",
];

const COLLECTIVES: &[&str] = &[
    "barrier",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "gather",
    "scatter",
    "reduce",
    "send",
    "recv",
    "isend",
    "irecv",
    "monitored_barrier",
    "init_process_group",
    "new_group",
];

const COLLECTIVE_PACKAGES: &[&str] = &[
    "torch/distributed/",
    "/horovod/torch/",
    "/horovod/tensorflow/",
    "/deepspeed/comm/",
];

const LIBRARIES: &[(&str, &str)] = &[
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
const CONDUITS: &[&str] = &[
    "libcuda.",
    "libcudart",
    "libgpuwatch",
    "libc.",
    "libc-",
    "libpthread",
    "libstdc++",
    "libffi",
    "_ctypes",
    "_cffi",
    "libpython",
    "python",
    "ld-linux",
];

fn contains_any(text: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| text.contains(part))
}

fn starts_with_any(text: &str, parts: &[&str]) -> bool {
    parts.iter().any(|part| text.starts_with(part))
}

impl Frame {
    fn owner(&self) -> Owner {
        let file = self.path();
        let in_torch = file.rsplit_once("/torch/");
        if self.generated {
            Owner::Generated
        } else if matches!(file, "<string>" | "<stdin>") {
            Owner::Inline
        } else if file.starts_with("<ipython") || file.starts_with("<python-input") {
            Owner::User
        } else if file.starts_with('<') || file.is_empty() {
            Owner::Interpreter
        } else if let Some(rest) = within_packages(file) {
            if rest.starts_with("torch/") {
                Owner::Framework
            } else {
                Owner::Package
            }
        } else if contains_any(file, &["/lib/python3", "/lib64/python3"]) {
            Owner::Interpreter
        } else if in_torch.is_some_and(|(_, rest)| starts_with_any(rest, TORCH_PARTS)) {
            Owner::Framework
        } else if self.in_known_loader() || contains_any(file, COLLECTIVE_PACKAGES) {
            // Packages are also installed in folders that are not called `site-packages`.
            Owner::Package
        } else {
            Owner::User
        }
    }

    /// Whether it is Python code of the user's own, not a package's or the interpreter's.
    pub fn is_users(&self) -> bool {
        self.file.is_some() && self.owner() == Owner::User
    }

    pub(super) fn is_frameworks(&self) -> bool {
        self.owner() >= Owner::Framework
    }

    fn deserialises(&self) -> bool {
        self.in_known_loader() || self.name() == "__setstate__"
    }

    fn in_known_loader(&self) -> bool {
        let (file, name) = (self.path(), self.name());
        let loads = name.contains("load") || name.contains("restore");
        let known = [
            "torch/serialization.py",
            "torch/jit/_serialization.py",
            "/safetensors/",
            "/pickle.py",
            "/joblib/",
            "/dill/",
            "/orbax/",
            "torch/distributed/checkpoint/",
        ];
        // Unpickling is native code, so a tensor's rebuilding is all that shows of `pickle.load`.
        loads && contains_any(file, &known)
            || file.ends_with("torch/storage.py") && name == "_load_from_bytes"
            || file.ends_with("torch/_utils.py") && name.starts_with("_rebuild")
    }

    fn is_collective(&self) -> bool {
        let name = self.name();
        // These names mean one thing, whichever library or program defines them.
        let telling = ["all_gather", "all_reduce", "all_to_all", "reduce_scatter"];
        contains_any(self.path(), COLLECTIVE_PACKAGES) && starts_with_any(name, COLLECTIVES)
            || name == "barrier"
            || starts_with_any(name, &telling)
    }
}

impl Stack {
    /// Fills in `reading`.
    pub(crate) fn read(&mut self) {
        // A forked worker still has its parent's frames, which say nothing of what it is doing.
        let starts_worker = |frame: &Frame| {
            frame.name() == "_bootstrap" && frame.path().ends_with("multiprocessing/process.py")
        };
        let own = || self.python.iter().take_while(|frame| !starts_worker(frame));
        let python = |test: &dyn Fn(&Frame) -> bool| own().any(|frame| test(frame));
        let symbol = |parts: &[&str]| {
            let mut names = self
                .native
                .iter()
                .filter_map(|frame| frame.function.as_deref());
            names.any(|name| contains_any(name, parts))
        };
        let library = |part: &str| self.native.iter().any(|frame| frame.path().contains(part));
        let thread = self.thread.as_deref().unwrap_or("");
        let in_module = |frame: &Frame| frame.path().ends_with("nn/modules/module.py");
        // A frame of `spawn_main` is not the user's `-c`.
        let spawned = self.python.iter().any(|frame| frame.name() == "spawn_main");
        let rank = |frame: &Frame| match frame.owner() {
            Owner::Inline if spawned || frame.name().starts_with("__") => Owner::Interpreter,
            owner => owner,
        };
        // `python -m` and `runpy` run the main script without these frames.
        let importing = python(&|frame| frame.path().contains("importlib._bootstrap"));
        self.reading = Reading {
            user: (0..self.python.len()).min_by_key(|&place| rank(&self.python[place])),
            module_call: (self.python.iter())
                .rposition(|frame| in_module(frame) && frame.name().ends_with("call_impl")),
            deserialiser: python(&Frame::deserialises)
                || library("safetensors")
                || library("/_pickle.") && !importing
                || symbol(&["torch::jit::Unpickler", "torch::jit::load"]),
            empty_cache: python(&|frame| frame.name() == "empty_cache")
                || symbol(&["emptyCache", "empty_cache"]),
            collective: python(&Frame::is_collective)
                || self.python.is_empty() && self.native.iter().any(|frame| frame.is_collective())
                || self.main_thread && (library("libnccl") || symbol(&["c10d::ProcessGroup"])),
            importing,
            building: python(&|frame| {
                let name = frame.name();
                matches!(
                    name,
                    "__init__" | "load_state_dict" | "from_pretrained" | "_init_group"
                ) || name == "__deepcopy__"
                    || name == "_apply" && in_module(frame)
            }),
            loader_worker: thread == "pt_data_worker"
                || python(&|frame| {
                    frame.name().ends_with("worker_loop")
                        && contains_any(frame.path(), &["/data/", "/grain/"])
                }),
            backward: self.autograd_thread
                || thread.starts_with("pt_autograd")
                || python(&|frame| {
                    frame.path().contains("torch/autograd/")
                        && matches!(frame.name(), "backward" | "grad" | "_engine_run_backward")
                }),
            copying: symbol(&[
                "p2p_access",
                "PeerAccess",
                "::copy_",
                "_to_copy",
                "fabric_access",
            ]) || python(&|frame| {
                frame.name().ends_with("_state_dict") && frame.name().contains("load")
            }),
            caching_allocator: library("libc10_cuda"),
            // Inductor's warm-up fills its graphs' pool before any capture.
            graph_pool: self.capturing
                || python(&|frame| frame.path().ends_with("_inductor/cudagraph_trees.py")),
            new_communicator: symbol(&["ncclCommInit", "ncclCommSplit"]),
            point_to_point: python(&|frame| {
                frame.is_collective() && contains_any(frame.name(), &["send", "recv"])
            }),
            library: self.asking_library(),
        };
    }

    /// The innermost native frame that does more than pass the call on.
    pub(super) fn asking_frame(&self) -> Option<&Arc<Frame>> {
        (self.native.iter()).find(|frame| {
            !frame.path().is_empty() && !starts_with_any(file_name(frame.path()), CONDUITS)
        })
    }

    fn asking_library(&self) -> Option<String> {
        let frame = self.asking_frame()?;
        let name = file_name(frame.path());
        // NCCL is often linked into PyTorch's own library.
        if frame
            .function
            .as_deref()
            .is_some_and(|function| function.starts_with("nccl"))
        {
            return Some(NCCL.into());
        }
        let known = LIBRARIES
            .iter()
            .find(|(prefix, _)| name.starts_with(prefix));
        Some(known.map_or(name, |(_, known)| known).to_owned())
    }
}
