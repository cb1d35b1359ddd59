//! The job's loop, as the order of its tensors shows it.
//!
//! A *pass* is an outermost call of an `nn.Module`. A *step* begins with a pass. It ends at the next
//! pass that follows a backward pass or an optimizer, or that repeats a caller and a module of its own.

use crate::{Frame, Micros, Ordinal, SiteId, is_default};

/// The file of `nn.Module`, and how the names of its functions that call `forward` end.
pub const MODULE_FILE: &str = "nn/modules/module.py";
/// See [`MODULE_FILE`].
pub const MODULE_CALL: &str = "call_impl";
/// Autograd's folder, and its functions that run a backward pass.
pub const AUTOGRAD_FOLDER: &str = "torch/autograd/";
/// See [`AUTOGRAD_FOLDER`].
pub const BACKWARD_CALLS: [&str; 3] = ["backward", "grad", "_engine_run_backward"];
/// Every optimizer's `step` is wrapped by a function in this folder.
pub const OPTIMIZER_FOLDER: &str = "torch/optim/";
/// `DataParallel` runs its replicas on threads that start in this file.
pub const REPLICA_FILE: &str = "nn/parallel/parallel_apply.py";

/// The allocator leaves up to this much in a larger block, if it is too little to split off.
const MOST_PADDING: u64 = 1 << 20;
/// A smaller tensor's size says little, as it is rounded up.
const LEAST_TELLING: u64 = 64 << 10;

names! {
    /// The part of a step that a stack is in.
    pub enum Stage {
        /// A call of a module.
        Forward,
        /// A backward pass, with any forward pass that it computes again.
        Backward,
        /// An optimizer.
        Optimizer,
        /// Anything else, such as an input or a loss.
        #[default]
        #[serde(other)]
        Other,
    }
}

impl Frame {
    /// Whether it is the frame by which PyTorch calls a module.
    pub fn calls_module(&self) -> bool {
        let ends = |text: &Option<String>, end| text.as_ref().is_some_and(|it| it.ends_with(end));
        ends(&self.function, MODULE_CALL) && ends(&self.file, MODULE_FILE)
    }

    /// Whether its file's path has that part.
    pub fn is_in(&self, part: &str) -> bool {
        self.file.as_ref().is_some_and(|file| file.contains(part))
    }
}

impl Stage {
    /// An optimizer may be given a closure, which runs the other two.
    pub fn of(python: &[Frame], on_autograd_thread: bool) -> Self {
        let runs_backward = |frame: &Frame| {
            let name = frame.function.as_deref().unwrap_or("");
            frame.is_in(AUTOGRAD_FOLDER) && BACKWARD_CALLS.contains(&name)
        };
        if on_autograd_thread || python.iter().any(runs_backward) {
            Self::Backward
        } else if python.iter().any(Frame::calls_module) {
            Self::Forward
        } else if python.iter().any(|frame| frame.is_in(OPTIMIZER_FOLDER)) {
            Self::Optimizer
        } else {
            Self::Other
        }
    }
}

data! {
    /// The process's steps so far, and how they have gone since PyTorch first raised out-of-memory.
    pub struct Steps {
        /// Steps that ended without that error. The one under way is not counted.
        pub finished: u64,
        /// How often the error was raised.
        #[serde(default, skip_serializing_if = "is_default")]
        pub errors: u64,
        /// `finished` at the first error.
        #[serde(default, skip_serializing_if = "is_default")]
        pub before_errors: u64,
        /// Failed steps that were no smaller than the one that had failed before. Those in a row
        /// count as one, if a step of that size then finishes.
        #[serde(default, skip_serializing_if = "is_default")]
        pub repeats: u64,
        /// Steps of the model that failed last, which have finished since.
        #[serde(default, skip_serializing_if = "is_default")]
        pub recovered: u64,
        /// Whether the step under way would be one of those.
        #[serde(default, skip_serializing_if = "is_default")]
        pub recovering: bool,
        /// Whether several threads have run passes, so that counts of steps may be wrong.
        #[serde(default, skip_serializing_if = "is_default")]
        pub threads: bool,
    }

    /// When the tensors that one holder has from one site were made. Ages are in steps, and that of
    /// the step under way is 0.
    #[derive(Copy)]
    pub struct Born {
        /// In how many different steps.
        pub steps: u32,
        /// The age of the newest.
        pub newest: u32,
        /// The age of the oldest.
        pub oldest: u32,
        /// How often the site has come into a step with more bytes than ever before.
        pub gains: u32,
        /// The age of the latest such step.
        pub since_gain: u32,
    }

    /// What a step took in tensors, if all of them were on one GPU.
    pub struct StepSize {
        /// The GPU.
        pub gpu: Ordinal,
        /// The first allocation of the pass that took the most.
        pub site: Option<SiteId>,
        /// A number that stands for that pass's module, for as long as the module lives.
        pub model: u32,
        /// The sizes of that pass's first tensors, 8 at most.
        pub first: Vec<u64>,
        /// The bytes in tensors when the step began.
        pub base: u64,
        /// The most beyond `base` before any backward pass.
        pub forward: u64,
        /// The most beyond `base` before any optimizer.
        pub peak: u64,
        /// The largest tensor before any backward pass.
        pub largest: u64,
        /// Whether a backward pass began.
        pub trained: bool,
    }

    /// A step finished that took more than any before it with that caller and module.
    pub struct Fitted {
        /// When the line was written.
        pub t: Micros,
        /// What it took.
        pub size: StepSize,
    }

    /// The step in which PyTorch raised out-of-memory, or else the one before.
    pub struct FailedStep {
        /// Where in the step it was raised.
        pub stage: Stage,
        /// False if it was raised between steps.
        pub begun: bool,
        /// What the step had taken, with the refused tensor.
        pub size: Option<StepSize>,
        /// The first allocation of the pass that took the most.
        pub site: Option<SiteId>,
        /// The steps with a pass from that caller that had finished.
        pub finished: u64,
        /// Those of them with a backward pass.
        pub trained: u64,
        /// Those of them in which an optimizer allocated.
        pub optimized: u64,
    }
}

impl StepSize {
    /// How many times as large its input is as another's of the same model, going by the first of
    /// their tensors that differ. Those before it are such as a weight's copy in less precision.
    pub fn times(&self, other: &Self) -> f64 {
        let differ = |&(&own, &other): &(&u64, &u64)| match own.min(other) > MOST_PADDING {
            true => own.abs_diff(other) > MOST_PADDING,
            false => own != other && own.max(other) >= LEAST_TELLING,
        };
        let pair = self.first.iter().zip(&other.first).find(differ);
        pair.map_or(1.0, |(&own, &other)| own as f64 / other.max(1) as f64)
    }
}
