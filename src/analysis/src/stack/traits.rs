//! What a stack's frames say together: whose code it is, and what it was doing.

use std::sync::Arc;

use super::{Frame, Stack};
use crate::frameworks::python::Owner;
use crate::frameworks::{Sign, libraries, pytorch};
use crate::words::file_name;

/// Worked out once for each distinct stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct StackTraits {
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
}

impl Stack {
    /// The same stack, with `traits` and `library` filled in. The two flags are the trace's.
    pub(crate) fn with_traits(self, autograd: bool, capturing: bool) -> Self {
        let library = self.asking_frame().map(|frame| {
            let symbol = frame.function.as_deref().unwrap_or("");
            libraries::name(file_name(frame.path()), symbol).to_owned()
        });
        Self {
            traits: self.read_traits(autograd, capturing),
            library,
            ..self
        }
    }

    fn read_traits(&self, autograd: bool, capturing: bool) -> StackTraits {
        // A forked worker still has its parent's frames, which say nothing of what it is doing.
        let own = || {
            self.python
                .iter()
                .take_while(|frame| !frame.is(Sign::WorkerStart))
        };
        let python = |sign| own().any(|frame| frame.is(sign));
        let native = |sign| self.native.iter().any(|frame| frame.is(sign));
        let either = |sign| python(sign) || native(sign);
        let thread = self.thread.as_deref().unwrap_or("");
        // A constructor may run a whole job, as those of Python's request handlers do.
        let works = |frame: &Frame| frame.is(Sign::ModuleCall) || frame.is(Sign::Backward);
        let builds = |it: &Arc<Frame>| it.is(Sign::Build) && it.owner != Owner::Interpreter;
        // A frame of `spawn_main` is not the user's `-c`.
        let spawned = self.has(Sign::Spawn);
        let owner = |frame: &Frame| match frame.owner {
            Owner::Inline if spawned || frame.name().starts_with("__") => Owner::Interpreter,
            owner => owner,
        };
        StackTraits {
            user: (0..self.python.len()).min_by_key(|&place| owner(&self.python[place])),
            module_call: self
                .python
                .iter()
                .rposition(|frame| frame.is(Sign::ModuleCall)),
            deserialiser: python(Sign::Loader)
                || either(Sign::Deserialise)
                || native(Sign::Safetensors)
                || native(Sign::Unpickler) && !python(Sign::Import),
            empty_cache: either(Sign::EmptyCache),
            collective: python(Sign::Collective)
                || self.python.is_empty() && native(Sign::Collective)
                || self.main_thread && native(Sign::Communication),
            importing: python(Sign::Import),
            building: own().take_while(|it| !works(it)).any(builds),
            loader_worker: thread == pytorch::LOADER_WORKER || python(Sign::LoaderWorker),
            backward: autograd
                || thread.starts_with(pytorch::AUTOGRAD_THREAD)
                || python(Sign::Backward),
            copying: either(Sign::Copy),
            caching_allocator: native(Sign::CachingAllocator),
            graph_pool: capturing || python(Sign::GraphWarmUp),
            new_communicator: native(Sign::NewCommunicator),
            point_to_point: own()
                .any(|frame| frame.is(Sign::Collective) && frame.is(Sign::SendOrReceive)),
        }
    }

    /// The innermost native frame that does more than pass the call on.
    pub(super) fn asking_frame(&self) -> Option<&Arc<Frame>> {
        let asks = |path: &str| !path.is_empty() && !libraries::only_passes_on(file_name(path));
        self.native.iter().find(|frame| asks(frame.path()))
    }
}
