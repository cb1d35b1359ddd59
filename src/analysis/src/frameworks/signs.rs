//! What a frame shows that a program is doing. Each distinct frame is looked up once.

use gpuwatch_trace::{AUTOGRAD_FOLDER, BACKWARD_CALLS, MODULE_CALL, MODULE_FILE, OPTIMIZER_FOLDER};

/// Something that a frame is known to do, or a package that it is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Sign {
    Import,
    /// The frames beyond this one are the parent's, from before a fork.
    WorkerStart,
    Spawn,
    Subprocess,
    Torch,
    Lightning,
    /// Its `Trainer`, and not Fabric.
    LightningTrainer,
    DeepSpeed,
    /// Hugging Face's `Trainer`.
    Trainer,
    /// The phases that a framework's own functions show.
    TrainingStep,
    Evaluation,
    Generation,
    /// Activation checkpointing.
    Checkpoint,
    Sharding,
    /// A loss over classes.
    ClassLoss,
    /// A framework's own attention. Each of the next three says which.
    Attention,
    FlexAttention,
    EagerAttention,
    MultiheadAttention,
    KeyValueCache,
    Inductor,
    /// A loader of checkpoints or pickles, known by its package.
    Loader,
    Deserialise,
    TorchLoad,
    /// The loader puts each tensor back on the device that it was saved from.
    RestoresDevices,
    Safetensors,
    /// Python's `pickle`, in C.
    Unpickler,
    PickledTensor,
    MapLocation,
    FromPretrained,
    /// It is spreading a model over every visible GPU, as for `device_map="auto"`.
    DeviceMap,
    /// A model or an optimizer is being built, moved or restored.
    Build,
    ModuleCall,
    DataParallel,
    /// `DistributedDataParallel` makes the buffers in which it gathers gradients.
    GradientBuckets,
    DataLoader,
    LoaderWorker,
    Backward,
    /// The gradient that `backward()` starts from, which is made once in each call.
    FirstGradient,
    Optimizer,
    /// An optimizer that keeps two tensors for each weight.
    Adam,
    /// Its step over all weights at once, which makes a copy of them.
    AdamForEach,
    EmptyCache,
    CachingAllocator,
    /// Inductor's warm-up fills its graphs' pool before any capture.
    GraphWarmUp,
    Copy,
    CollectivePackage,
    Collective,
    /// Each of these four only says which collective it is.
    OfObjects,
    SendOrReceive,
    Barrier,
    GroupSetUp,
    /// Native code of NCCL's, or of a process group.
    Communication,
    NewCommunicator,
}

/// A frame has a row's sign if all of the row's tests hold, each for one of its words.
macro_rules! signs {
    ($($sign:ident: $($text:ident $test:ident $words:expr),+;)*) => {
        [$((Sign::$sign, $($words.iter().any(|&word| $text.$test(word)))&&+)),*]
            .into_iter()
            .filter_map(|(sign, holds)| holds.then_some(sign))
            .collect()
    };
}

#[rustfmt::skip]
const LOADERS: &[&str] = &[
    "torch/serialization.py", "torch/jit/_serialization.py", "torch/distributed/checkpoint/",
    "/safetensors/", "/pickle.py", "/joblib/", "/dill/", "/orbax/",
];
#[rustfmt::skip]
const COLLECTIVE_PACKAGES: &[&str] = &[
    "torch/distributed/", "/horovod/torch/", "/horovod/tensorflow/", "/deepspeed/comm/",
];
#[rustfmt::skip]
const COLLECTIVES: &[&str] = &[
    "barrier", "monitored_barrier", "broadcast", "gather", "scatter", "reduce",
    "send", "recv", "isend", "irecv", "init_process_group", "new_group",
];
const FRAMEWORK_FOLDERS: &[&str] = &["/transformers/", "/pytorch_lightning/", "/lightning/"];
/// These names mean one thing, whichever library or program defines them.
const SURE_COLLECTIVES: &[&str] = &["all_gather", "all_reduce", "all_to_all", "reduce_scatter"];

/// `name` is the function's, without its class.
pub(crate) fn python_signs(file: &str, name: &str) -> Vec<Sign> {
    signs! {
        // Python itself. `python -m` and `runpy` run the main script without importlib's frames.
        Import: file contains ["importlib._bootstrap"];
        WorkerStart: file ends_with ["multiprocessing/process.py"], name eq ["_bootstrap"];
        Spawn: name eq ["spawn_main"];
        Subprocess: file ends_with ["subprocess.py"];
        Deserialise: name eq ["__setstate__"];
        Build: name eq ["__init__", "__deepcopy__"];

        // PyTorch's models and training.
        Torch: file contains ["torch/"];
        Build: name eq ["load_state_dict", "_init_group"];
        Build: file ends_with [MODULE_FILE], name eq ["_apply"];
        ModuleCall: file ends_with [MODULE_FILE], name ends_with [MODULE_CALL];
        DataParallel: file ends_with ["parallel/data_parallel.py"];
        GradientBuckets: file ends_with ["nn/parallel/distributed.py"],
            name eq ["_ddp_init_helper", "_pre_forward"];
        DataLoader: file ends_with ["dataloader.py"];
        LoaderWorker: file contains ["/data/", "/grain/"], name ends_with ["worker_loop"];
        Backward: file contains [AUTOGRAD_FOLDER], name eq BACKWARD_CALLS;
        FirstGradient: name eq ["_make_grads"];
        Optimizer: file contains [OPTIMIZER_FOLDER];
        Adam: file contains [OPTIMIZER_FOLDER], file contains ["adam"];
        AdamForEach: name starts_with ["_multi_tensor_adam"];
        Checkpoint: file ends_with ["torch/utils/checkpoint.py", "checkpoint_activation.py"];
        Sharding: file contains ["torch/distributed/fsdp/", "/deepspeed/runtime/zero/"];
        ClassLoss: file ends_with ["torch/nn/functional.py"], name eq ["cross_entropy", "nll_loss"];
        FlexAttention: file ends_with ["_higher_order_ops/flex_attention.py"];
        MultiheadAttention: name eq ["multi_head_attention_forward"];
        EagerAttention: name eq ["eager_attention_forward"];
        Attention: name eq ["multi_head_attention_forward", "eager_attention_forward"];
        Attention: file ends_with ["_higher_order_ops/flex_attention.py"];
        EmptyCache: name eq ["empty_cache"];
        Inductor: file contains ["_inductor/"];
        GraphWarmUp: file ends_with ["_inductor/cudagraph_trees.py"];

        // Checkpoints. Unpickling is native code: all that shows of it is a tensor's rebuilding.
        Loader: file contains LOADERS, name contains ["load", "restore"];
        Loader: file ends_with ["torch/storage.py"], name eq ["_load_from_bytes"];
        Loader: file ends_with ["torch/_utils.py"], name starts_with ["_rebuild"];
        TorchLoad: file contains ["torch/serialization.py"];
        RestoresDevices: file contains ["serialization.py"];
        Safetensors: file contains ["safetensors"];
        PickledTensor: name eq ["_load_from_bytes"];
        MapLocation: name eq ["restore_location"];
        Copy: name ends_with ["_state_dict"], name contains ["load"];

        // Collectives.
        CollectivePackage: file contains COLLECTIVE_PACKAGES;
        Collective: file contains COLLECTIVE_PACKAGES, name starts_with COLLECTIVES;
        Collective: name starts_with SURE_COLLECTIVES;
        Collective: name eq ["barrier"];
        OfObjects: name contains ["_object"];
        SendOrReceive: name contains ["send", "recv"];
        Barrier: name contains ["barrier"];
        GroupSetUp: name contains ["init_process_group"];

        // Hugging Face and Lightning.
        Build: name eq ["from_pretrained"];
        DeviceMap: file contains ["accelerate"],
            name eq ["get_max_memory", "get_balanced_memory", "infer_auto_device_map"];
        FromPretrained: name eq ["from_pretrained"];
        Lightning: file contains ["/pytorch_lightning/"];
        Lightning: file contains ["/lightning/pytorch/", "/lightning/fabric/"];
        LightningTrainer: file contains ["/pytorch_lightning/", "/lightning/pytorch/"];
        DeepSpeed: file contains ["/deepspeed/runtime/"];
        KeyValueCache: file ends_with ["transformers/cache_utils.py"];
        Trainer: file ends_with ["transformers/trainer.py", "transformers/trainer_seq2seq.py"];
        TrainingStep: file contains FRAMEWORK_FOLDERS, name eq ["training_step"];
        Evaluation: file contains FRAMEWORK_FOLDERS,
            name eq ["evaluation_loop", "prediction_step", "_evaluation_step"];
        Generation: file contains ["transformers/generation/"];
    }
}

/// `symbol` is demangled.
pub(crate) fn native_signs(library: &str, symbol: &str) -> Vec<Sign> {
    signs! {
        Safetensors: library contains ["safetensors"];
        Unpickler: library contains ["/_pickle."];
        Deserialise: symbol contains ["torch::jit::Unpickler", "torch::jit::load"];
        EmptyCache: symbol contains ["emptyCache", "empty_cache"];
        CachingAllocator: library contains ["libc10_cuda"];
        Copy: symbol contains ["p2p_access", "PeerAccess", "::copy_", "_to_copy", "fabric_access"];
        Collective: symbol starts_with SURE_COLLECTIVES;
        Collective: symbol eq ["barrier"];
        Communication: library contains ["libnccl"];
        Communication: symbol contains ["c10d::ProcessGroup"];
        NewCommunicator: symbol contains ["ncclCommInit", "ncclCommSplit"];
    }
}
