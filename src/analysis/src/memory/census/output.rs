//! A census, as the report has it.

use gpuwatch_trace::{
    Born, CensusHolder, ForwardPass, SiteId, TensorRole, Through, Training, Trigger,
};

use super::groups::TensorGroup;
use super::path::Path;
use crate::Site;

output! {
    /// What kept one process's tensors on one GPU, at one moment.
    pub struct Census {
        /// The name of its node.
        pub host: Option<String>,
        /// The process.
        pub pid: u32,
        /// Its rank.
        pub rank: Option<u32>,
        /// The GPU's UUID.
        pub gpu: Option<String>,
        /// When it was taken.
        pub at_us: u64,
        /// Why it was taken.
        pub trigger: Trigger,
        /// Set if it is of the arrays of JAX or CuPy: where they are.
        pub arrays: Option<gpuwatch_trace::Arrays>,
        /// False if a budget cut the walk short, or autograd's graphs could not be read.
        pub complete: bool,
        /// For how long it paused the job.
        pub pause_us: u64,
        /// How many Python objects it looked at.
        pub objects: u64,
        /// The bytes in all tensors. The roles add up to it.
        pub tensor_bytes: u64,
        /// The bytes that have a holder. The holders add up to it.
        pub named_bytes: u64,
        /// What the tensors are for.
        pub roles: Roles,
        /// What keeps them, the largest first.
        pub holders: Vec<NamedHolder>,
        /// Each module's own bytes, without those of the modules in it; the largest first.
        pub modules: Vec<ModuleUse>,
        /// Like tensors, the largest group first.
        pub groups: Vec<TensorGroup>,
        /// Such as "rank 1 on GPU 1".
        #[serde(skip)]
        pub label: String,
        /// The process's trace.
        #[serde(skip)]
        pub trace_id: String,
        #[serde(skip)]
        pub(crate) forward: Option<ForwardPass>,
        /// Only if all of the process's tensors are on this GPU.
        #[serde(skip)]
        pub(crate) training: Option<Training>,
        #[serde(skip)]
        pub(crate) blocks: Option<Blocks>,
        /// What has no holder.
        #[serde(skip)]
        pub(crate) unheld: Vec<Part>,
        /// The bytes in 16-bit casts of weights.
        #[serde(skip)]
        pub(crate) cast_bytes: u64,
    }

    /// Bytes by what they are for. Where no object shows it, a tensor that a model's call made is
    /// inferred to be an activation.
    #[derive(Default)]
    pub struct Roles {
        /// Parameters.
        pub weights: u64,
        /// Their gradients.
        pub gradients: u64,
        /// The state of optimizers.
        pub optimizer: u64,
        /// What forward passes made.
        pub activations: u64,
        /// The rest: inputs, buffers, workspaces, a backward pass's temporaries, and the padding
        /// in the blocks of weights, gradients and optimizer state.
        pub other: u64,
    }

    /// An expression that keeps tensors alive.
    pub struct NamedHolder {
        /// As you would type it. `[*]` and `.*` stand for many, and `(...)` for a running call.
        pub name: String,
        /// How it leads to them.
        pub through: Through,
        /// Their bytes.
        pub bytes: u64,
        /// How many there are.
        pub tensors: u64,
        /// The line that stores into it, where that can be told.
        pub site: Option<Site>,
        /// The function whose variable it is, if that is a package's and not yours.
        pub function: Option<String>,
        /// What they are for.
        pub roles: Roles,
        /// Whether the job has finished with them.
        pub stale: bool,
        #[serde(skip)]
        pub(crate) record: CensusHolder,
        #[serde(skip)]
        pub(crate) path: Path,
        #[serde(skip)]
        pub(crate) parts: Vec<Part>,
    }

    /// The `nn.Module`s that go by one name.
    pub struct ModuleUse {
        /// Such as `model.blocks.*.mlp`.
        pub name: String,
        /// Its parameters.
        pub weights: u64,
        /// Their gradients.
        pub gradients: u64,
        /// What its `forward` made, inferred from the stacks of the allocations.
        pub activations: u64,
        /// Whether none of its weights needs gradients.
        pub frozen: bool,
        /// Whether its weights are this rank's shards of larger ones.
        pub sharded: bool,
        /// The model that its own has the class and the sizes of.
        pub copy_of: Option<String>,
        /// The model that it is part of.
        #[serde(skip)]
        pub(crate) model: String,
    }
}

/// Some of a holder's tensors, from one site.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Part {
    pub site: Option<SiteId>,
    /// The role that an object shows.
    pub role: Option<TensorRole>,
    pub born: Option<Born>,
    pub bytes: u64,
}

/// The repeated layers that have the most activations.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Blocks {
    /// The container that has them, such as `model.blocks`.
    pub list: String,
    pub count: u64,
    /// Whether they are of one class. Those of a U-Net are not, and keep what they hand across.
    pub are_alike: bool,
    /// With those of the modules in them.
    pub activations: u64,
}

impl Roles {
    pub(super) fn add(&mut self, role: TensorRole, bytes: u64) {
        *match role {
            TensorRole::Weights => &mut self.weights,
            TensorRole::Gradients => &mut self.gradients,
            TensorRole::Optimizer => &mut self.optimizer,
            TensorRole::Activations => &mut self.activations,
            TensorRole::Other => &mut self.other,
        } += bytes;
    }

    /// The roles that have bytes, by name, the largest first.
    pub fn largest(&self) -> Vec<(&'static str, u64)> {
        let mut all = vec![
            ("weights", self.weights),
            ("gradients", self.gradients),
            ("optimizer state", self.optimizer),
            ("activations", self.activations),
            ("other", self.other),
        ];
        all.retain(|role| role.1 > 0);
        all.sort_by_key(|role| std::cmp::Reverse(role.1));
        all
    }
}
