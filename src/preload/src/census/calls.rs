//! Where each thread stands: in which of the job's functions, and in which call of PyTorch.

use super::program::is_name;
use super::python::{Frame, Object, Thread};

/// What these call back, a hook or generated code, is still part of their call.
const ENGINES: [&str; 2] = ["autograd/", "_dynamo/eval_frame.py"];
const WRAPPERS: [&str; 3] = ["wrap", "decorate", "_fn"];
const BACKWARD: [&str; 3] = ["backward", "grad", "_engine_run_backward"];

pub struct Calls<'p> {
    /// Outermost first.
    pub frames: Vec<Frame<'p>>,
    pub exception: Option<Object<'p>>,
    /// It waits for the census in a hook.
    pub is_paused: bool,
    pub in_backward: bool,
    /// The outermost call of a module.
    pub module_call: Option<Frame<'p>>,
    /// Where PyTorch's call begins among the frames.
    start: usize,
    is_autograds: bool,
}

impl<'p> Calls<'p> {
    pub fn new(thread: Thread<'p>, paused: usize, torch_folder: &str) -> Self {
        let Thread {
            state,
            frames,
            exception,
        } = thread;
        let in_torch = |frame: &Frame<'p>| frame.code.file().strip_prefix(torch_folder);
        let first = |test: &dyn Fn(&str, &str) -> bool| {
            frames
                .iter()
                .position(|it| in_torch(it).is_some_and(|file| test(file, it.code.name())))
        };
        let call = first(&|_, name| name.contains("call_impl"));
        let engine = first(&|file, _| ENGINES.iter().any(|it| file.starts_with(it)));
        let outside = frames.iter().rposition(|it| in_torch(it).is_none());
        let start = call
            .into_iter()
            .chain(engine)
            .fold(outside.map_or(0, |at| at + 1), usize::min);
        Self {
            exception,
            is_paused: state == paused,
            in_backward: first(&|_, name| BACKWARD.contains(&name)).is_some(),
            module_call: call.map(|at| frames[at]),
            is_autograds: frames
                .get(start)
                .and_then(in_torch)
                .is_some_and(|it| it.starts_with("autograd/")),
            start,
            frames,
        }
    }

    /// The frames outside PyTorch's call.
    pub fn callers(&self) -> &[Frame<'p>] {
        &self.frames[..self.start]
    }

    /// The variables inside PyTorch's call.
    pub fn running_values(&self) -> Vec<Object<'p>> {
        let variables = self.frames[self.start..]
            .iter()
            .flat_map(|frame| frame.variables());
        variables.map(|variable| variable.1).collect()
    }

    pub fn running_function(&self) -> &'p str {
        let names = || {
            self.frames[self.start..]
                .iter()
                .map(|frame| frame.code.name())
        };
        let plain = names().filter(|name| !WRAPPERS.iter().any(|word| name.contains(word)));
        let mut all = self
            .is_autograds
            .then_some("backward")
            .into_iter()
            .chain(plain)
            .chain(names());
        all.find(|name| is_name(name)).unwrap_or("call")
    }

    pub fn running_module(&self) -> Option<Object<'p>> {
        self.module_call?.variable("self")
    }
}
