//! The census: what keeps PyTorch's tensors, as the job's Python objects show it.

use crate::{Born, Micros, Ordinal, SiteId, is_default};

names! {
    /// `GPUWATCH_CENSUS`: when a census is taken.
    pub enum CensusMode {
        /// Never.
        Off,
        /// When PyTorch raises out-of-memory, and on request.
        #[default]
        Refusal,
        /// Also as tensors reach new highs.
        Peaks,
        /// A mode that a later version knows.
        #[serde(other)]
        Other,
    }

    /// Why a census was taken.
    pub enum Trigger {
        /// PyTorch, JAX or CuPy raised out-of-memory.
        Refusal,
        /// `gpuwatch census` asked.
        Request,
        /// Tensors reached a new high.
        Peak,
        /// A reason that a later version knows.
        #[default]
        #[serde(other)]
        Other,
    }

    /// Why a census has no result.
    pub enum CensusProblem {
        /// `GPUWATCH_CENSUS` is `off`.
        Off,
        /// PyTorch's caching allocator has reported no tensor, and neither JAX nor CuPy is imported.
        NoTensors,
        /// The process has no Python, or one that is not known, or it is shutting down.
        UnknownPython,
        /// Its PyTorch lacks something that the census needs.
        UnknownPytorch,
        /// Another thread kept the GIL.
        Busy,
        /// The budget of censuses, or of time for them, is used up.
        Budget,
        /// The census failed.
        #[default]
        #[serde(other)]
        Error,
    }

    /// Where the arrays of JAX or CuPy are that a census has counted.
    pub enum Arrays {
        /// On the GPUs of their rows.
        OnGpu,
        /// In the host's memory. A row's GPU means nothing.
        OnHost,
        /// On several GPUs. Each counts once, at its whole size, and a row's GPU means nothing.
        #[default]
        #[serde(other)]
        Spread,
    }

    /// How a holder leads to its tensors.
    pub enum Through {
        /// By attributes, items and closures.
        #[default]
        Reference,
        /// By the tensors that autograd has saved.
        Graph,
        /// By the frames of a traceback.
        Exception,
        /// It is a cycle that nothing refers to, and that awaits collection.
        Cycle,
        /// A way that a later version knows.
        #[serde(other)]
        Other,
    }

    /// What is known of a holder beyond its name.
    pub enum HolderState {
        /// A call that is running, such as a model's.
        Running,
        /// A variable that the paused statement will overwrite, and does not read.
        Replaced,
        /// A shell's record of earlier results, or of the last error.
        History,
        /// An exception that is being handled.
        Handled,
        /// A function's `functools` cache.
        Cache,
        /// An optimizer whose weights nothing else refers to: its model is gone.
        Orphaned,
        /// An optimizer or its model, while the paused step trains another.
        Idle,
        /// Nothing more.
        #[default]
        #[serde(other)]
        Held,
    }

    /// What a tensor is for.
    pub enum TensorRole {
        /// A parameter.
        Weights,
        /// A leaf's `.grad`.
        Gradients,
        /// In an optimizer's `state`.
        Optimizer,
        /// Computed with gradients on, or saved for a backward pass.
        Activations,
        /// None of those, such as a module's buffer, or the padding in a weight's block.
        #[default]
        #[serde(other)]
        Other,
    }
}

data! {
    /// What kept the process's tensors at one moment. It has names and sizes, and no values.
    #[serde(default)]
    pub struct Census {
        /// When it began.
        pub t: Micros,
        /// Why it was taken.
        pub trigger: Trigger,
        /// For a refusal: its site.
        pub site: Option<SiteId>,
        /// Set if it is of the arrays of JAX or CuPy, and not of PyTorch's tensors.
        #[serde(skip_serializing_if = "is_default")]
        pub arrays: Option<Arrays>,
        /// Set if there is no result.
        pub problem: Option<CensusProblem>,
        /// For an error: its type, and its place in the census's own code.
        pub detail: Option<String>,
        /// False if a budget cut the walk short, or autograd's graphs could not be read.
        pub complete: bool,
        /// Whether it followed the job's variables to their end, even if the search of the heap
        /// that comes next was cut short.
        pub variables_complete: bool,
        /// How long it took.
        pub pause_us: u64,
        /// How many objects it looked at.
        pub objects: u64,
        /// The largest holders, 200 at most.
        pub holders: Vec<CensusHolder>,
        /// Each model and the modules in it, parents first.
        pub modules: Vec<CensusModule>,
        /// Every live block of PyTorch's allocator is in one row.
        pub rows: Vec<CensusRow>,
        /// The largest groups of like tensors, 64 at most, the largest first.
        pub groups: Vec<CensusGroup>,
        /// Set if the paused thread was calling a model.
        pub forward: Option<ForwardPass>,
        /// How the job trains.
        pub training: Option<Training>,
    }

    /// An expression that leads to tensors.
    #[serde(default)]
    pub struct CensusHolder {
        /// A variable, then steps such as `.name`, `['key']` and `(...)`. `[*]` and `.*` are many.
        pub path: Vec<String>,
        /// How it leads to them.
        pub through: Through,
        /// What else is known of it.
        pub state: HolderState,
        /// The lines that may store into it, going by the bytecode.
        pub stores: Vec<CodeLine>,
        /// The function whose variable it is, if that is a package's and not the user's.
        pub package: Option<CodeLine>,
        /// For a cycle: the classes in it.
        pub cycle: Vec<String>,
        /// For a cycle: the attribute of its first class that closes it.
        pub link: Option<String>,
        /// How many models it has.
        pub models: u32,
        /// For a graph: whether it ends in a single number, as a loss does.
        pub scalar: bool,
        /// Whether the expression gives a tensor, and not an object that has some.
        pub direct: bool,
        /// For graphs that are summed or listed: a line that calls `backward` on them, going by
        /// the bytecode.
        pub backward: Option<CodeLine>,
        /// Whether most of its bytes are kept by views of small parts of them.
        pub sliced: bool,
    }

    /// A line of Python.
    pub struct CodeLine {
        /// The source file.
        pub file: String,
        /// The line in it.
        pub line: u32,
        /// The function.
        pub function: String,
    }

    /// The `nn.Module`s that go by one name. Those that are numbered share theirs.
    #[serde(default)]
    pub struct CensusModule {
        /// A model's expression, or the step to a module from its parent.
        pub path: Vec<String>,
        /// The parent's place among the census's modules.
        pub parent: Option<u32>,
        /// The `forward` methods of their classes.
        pub forwards: Vec<CodeRange>,
        /// The lines of the parent's class that use it, if a sibling has the same `forward`.
        pub called_at: Vec<u32>,
        /// How many modules go by the name.
        pub count: u32,
        /// Whether it has weights, and none needs gradients.
        pub frozen: bool,
        /// Whether its weights are this rank's shards of larger ones.
        pub sharded: bool,
        /// Whether it is a model under `DistributedDataParallel`, which has buffers for gradients.
        pub reduces: bool,
        /// An earlier model of the same class, with weights of the same sizes.
        pub copy_of: Option<u32>,
    }

    /// The lines of a function.
    pub struct CodeRange {
        /// The source file.
        pub file: String,
        /// Its first line.
        pub first: u32,
        /// Its last line.
        pub last: u32,
    }

    /// Blocks that are alike.
    pub struct CensusRow {
        /// The GPU.
        pub gpu: Ordinal,
        /// Where they were allocated; null in the smallest rows past 4,000.
        pub site: Option<SiteId>,
        /// A place among the census's holders; null if none was found.
        #[serde(default, skip_serializing_if = "is_default")]
        pub holder: Option<u32>,
        /// Their role, where an object shows it.
        #[serde(default, skip_serializing_if = "is_default")]
        pub role: Option<TensorRole>,
        /// For weights and gradients: a place among the census's modules.
        #[serde(default, skip_serializing_if = "is_default")]
        pub module: Option<u32>,
        /// A place among the census's groups.
        #[serde(default, skip_serializing_if = "is_default")]
        pub group: Option<u32>,
        /// When all that its holder has from its site was made; null if that site has carried
        /// nothing from one step to another.
        #[serde(default, skip_serializing_if = "is_default")]
        pub born: Option<Born>,
        /// Their bytes, as the allocator rounded them.
        pub bytes: u64,
        /// How many there are.
        pub tensors: u64,
    }

    /// Tensors that agree in all of these fields, each with a block of its own.
    #[serde(default)]
    pub struct CensusGroup {
        /// The GPU.
        pub gpu: Ordinal,
        /// Their role, where an object shows it.
        pub role: Option<TensorRole>,
        /// Their shape. For a transposed view or a slice, that of the tensor which it views.
        pub shape: Vec<u64>,
        /// Their type as PyTorch names it, such as `float32`.
        pub dtype: String,
        /// The autograd node that keeps them for its backward pass, such as `AddmmBackward0`.
        pub saved_by: Option<String>,
        /// The node of the operator that computed them, past any views.
        pub made_by: Option<String>,
        /// For weights: whether they need no gradients.
        pub frozen: bool,
        /// How many there are.
        pub count: u64,
        /// Their bytes, as the allocator rounded them.
        pub bytes: u64,
    }

    /// A call of a model that is under way.
    pub struct ForwardPass {
        /// False after `model.eval()`.
        pub training: bool,
        /// Whether a caller's bytecode goes on to `backward` before its loop turns, or an input
        /// is a leaf that needs gradients.
        pub backward_follows: bool,
        /// Whether the user's own code called it, and has no optimizer, `backward` or `grad`.
        #[serde(default)]
        pub never_trains: bool,
        /// Whether an optimizer has its weights, or its input has a graph. Null if it is frozen, or
        /// no optimizer has the weights of any model.
        pub optimized: Option<bool>,
        /// How far the pass has come.
        #[serde(default)]
        pub widths: Widths,
    }

    /// Sums of the output widths of a model's layers that are trained.
    pub struct Widths {
        /// Those that the graph of the running pass has reached.
        pub reached: u64,
        /// The rest.
        pub left: u64,
        /// The last layer's, if that is among the rest.
        pub last: u64,
    }

    /// Facts about all of the process's GPUs, from which the size of a whole step is estimated.
    #[serde(default)]
    pub struct Training {
        /// The optimizers with the most weights, 8 at most.
        pub optimizers: Vec<CensusOptimizer>,
        /// The shape of the running model's first input, if there is one.
        pub input: Vec<u64>,
        /// The bytes of weights in float32.
        pub single_weights: u64,
        /// The bytes of saved activations in float32, but for those that autocast would leave so.
        pub halvable: u64,
        /// Whether any tensor that was seen has 16-bit floats.
        pub has_halves: bool,
        /// Whether a batch normalisation is in training mode, so that results depend on the batch.
        pub batch_statistics: bool,
        /// Whether a module has `gradient_checkpointing` set, and is in evaluation mode.
        pub idle_checkpointing: bool,
        /// Whether a module has the method `activation_checkpointing_enable`, the newer name.
        pub activation_checkpointing: bool,
    }

    /// A `torch.optim.Optimizer`.
    pub struct CensusOptimizer {
        /// The name of its class.
        pub name: String,
        /// The bytes of its weights that need gradients.
        pub weights: u64,
        /// The bytes of its state.
        pub state: u64,
    }
}

impl Census {
    /// Reads what the census's Python answers.
    pub fn from_json(text: &[u8]) -> Option<Self> {
        serde_json::from_slice(text).ok()
    }
}

/// The file beside a trace that asks its process for a census.
pub fn census_request_name(trace_id: &str) -> String {
    let id: String = trace_id
        .chars()
        .filter(char::is_ascii_alphanumeric)
        .collect();
    format!(".census-{id}")
}
