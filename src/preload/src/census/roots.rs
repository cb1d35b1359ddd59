//! Walks from each sort of holder in turn. Whatever is in use comes first, so that memory is
//! called stale only if nothing else leads to it.

use gpuwatch_trace::{HolderState, Through};

use super::calls::Calls;
use super::holders::{Holder, HolderId, Step};
use super::program::{globals_of, is_name};
use super::python::{Frame, Object, Set};
use super::walk::{Referrers, Root, Sort, Walk};

/// The share of the bytes that must be unnamed for the largest containers to be worth the pause.
const WORTH_FINISHING: f64 = 0.01;
const LAST_EXCEPTION: [&str; 3] = ["last_traceback", "last_value", "last_exc"];

/// The names under which IPython keeps the results of earlier cells.
fn is_history(name: &str, namespace: Object) -> bool {
    let is_result =
        name.starts_with('_') && name.chars().all(|it| it == '_' || it.is_ascii_digit());
    (is_result || matches!(name, "Out" | "_oh")) && namespace.item("_oh").is_some()
}

/// Such a frame has the arguments of a call, under names that say nothing.
fn starts_thread(frame: &Frame) -> bool {
    frame.code.file().ends_with("/threading.py")
}

pub struct Roots<'p, 'w> {
    walk: &'w mut Walk<'p>,
    threads: &'w [Calls<'p>],
    namespaces: Set<Object<'p>>,
    /// What the paused statement is about to overwrite, and a shell's history. They come last.
    replaced: Vec<Root<'p>>,
    history: Vec<Root<'p>>,
}

impl<'p, 'w> Roots<'p, 'w> {
    pub fn new(walk: &'w mut Walk<'p>, threads: &'w [Calls<'p>]) -> Self {
        Self {
            walk,
            threads,
            namespaces: Set::default(),
            replaced: Vec::new(),
            history: Vec::new(),
        }
    }

    fn add(&mut self, holder: Holder<'p>) -> HolderId {
        self.walk.names.holders.add(holder)
    }

    fn locals(&mut self, frame: Frame<'p>) -> Vec<Root<'p>> {
        let variables = frame.variables().into_iter().filter(|it| it.1.may_refer());
        let root = |(name, value): (&'p str, _)| {
            let path = [Step::Variable(if is_name(name) { name } else { "_" })];
            (
                value,
                self.add(Holder {
                    scope: Some(frame.code),
                    ..Holder::at(&path)
                }),
            )
        };
        variables.map(root).collect()
    }

    /// Those of a module other than the main one go by its name.
    fn globals(&mut self, namespace: Object<'p>, module: Option<&'p str>) -> Vec<Root<'p>> {
        if self.namespaces.insert(namespace, ()).is_some() {
            return Vec::new();
        }
        self.walk.names.bar(namespace);
        let (mut roots, budget) = (Vec::new(), self.walk.scene.budget);
        for (name, value) in globals_of(namespace)
            .filter(|it| it.1.may_refer())
            .take_while(|_| budget.has_a_moment())
        {
            let plain = Holder::at(&[Step::Variable(name)]);
            if is_history(name, namespace) {
                let holder = self.add(Holder {
                    state: HolderState::History,
                    ..plain
                });
                let place = if name == "Out" { 0 } else { self.history.len() };
                self.history.insert(place, (value, holder));
            } else {
                let inside =
                    module.map(|it| Holder::at(&[Step::Variable(it), Step::Attribute(name)]));
                roots.push((value, self.add(inside.unwrap_or(plain))));
            }
        }
        roots
    }

    /// Whether another function could read a frame's variable.
    fn is_shared(&self, name: &str, frame: Frame<'p>) -> bool {
        let program = self.walk.scene.program;
        if frame.code.is_function() {
            return frame.code.cells().contains(&name);
        }
        let mut others = program
            .functions()
            .iter()
            .filter(|&&it| it != frame.code && it.names().contains(&name));
        others.any(|&code| {
            program
                .reader
                .statements(code)
                .iter()
                .any(|it| it.globals.contains(&name))
        })
    }

    fn users_variables(&mut self, thread: &Calls<'p>, frame: Frame<'p>) -> Vec<Root<'p>> {
        let reader = &self.walk.scene.program.reader;
        let replaced = if thread.is_paused {
            reader.replaced(frame)
        } else {
            Vec::new()
        };
        let scope = Some(frame.code).filter(|code| code.is_function());
        let mut roots = [self.locals(frame), self.globals(frame.globals, None)].concat();
        roots.retain(|&(value, id)| {
            let holder = &self.walk.names.holders[id];
            let name = holder.path[0].name().unwrap_or("");
            let is_replaced = holder.scope == scope
                && replaced.contains(&("", name))
                && !self.is_shared(name, frame);
            if is_replaced {
                let holder = &mut self.walk.names.holders[id];
                (holder.state, holder.line) =
                    (HolderState::Replaced, Some((frame.code, frame.line())));
                self.replaced.push((value, id));
            }
            !is_replaced
        });
        roots
    }

    /// Those that only an attribute has, as during `self.model = load()`.
    fn replaced_models(&mut self, thread: &Calls<'p>) -> Vec<Root<'p>> {
        let (scene, mut found) = (self.walk.scene, Vec::new());
        let frames = Vec::from_iter(
            thread
                .frames
                .iter()
                .filter(|it| scene.program.is_users(it.code)),
        );
        for (place, frame) in frames.iter().enumerate() {
            for (owner, name) in scene.program.reader.replaced(**frame) {
                let instance = || frame.variable(owner).or_else(|| frame.globals.item(owner));
                if let Some(model) = (!owner.is_empty())
                    .then(|| instance()?.field(name))
                    .flatten()
                    && scene.torch.is_module(model)
                    && model.references() == 1
                    && !frames[place + 1..]
                        .iter()
                        .any(|callee| callee.code.mentions(name))
                {
                    let holder = Holder {
                        state: HolderState::Replaced,
                        line: Some((frame.code, frame.line())),
                        ..Holder::at(&[Step::Member(owner, name)])
                    };
                    found.push((model, self.add(holder)));
                }
            }
        }
        found
    }

    /// The variables inside a call of PyTorch all go by the call's name, which this returns.
    fn running_call(&mut self, thread: &Calls<'p>) -> HolderId {
        let model = thread.running_module().and_then(|module| {
            let unnamed = self.add(Holder::at(&[Step::Variable("self")]));
            self.walk.start(vec![(module, unnamed)]);
            self.walk.models.path_of(module)
        });
        let mut path = model.unwrap_or_else(|| vec![Step::Variable(thread.running_function())]);
        path.push(Step::Call);
        let holder = self.add(Holder::whole(&path, Through::Graph, HolderState::Running));
        self.walk.turn(
            thread
                .running_values()
                .into_iter()
                .map(|it| (it, holder))
                .collect(),
        );
        holder
    }

    fn finish_if_worth_it(&mut self) {
        let in_backward = self.threads.iter().any(|thread| thread.in_backward);
        if self.walk.blocks.share_left(in_backward) > WORTH_FINISHING {
            self.walk.finish();
        }
    }

    /// Returns the holder of each thread's running call.
    pub fn walk_what_is_in_use(&mut self) -> Vec<HolderId> {
        let (threads, program) = (self.threads, self.walk.scene.program);
        let paused = threads.iter().find(|thread| thread.is_paused);
        let old_models = paused.map_or(Vec::new(), |thread| self.replaced_models(thread));
        old_models
            .iter()
            .for_each(|root| self.walk.names.bar(root.0));

        let callers = threads
            .iter()
            .flat_map(|thread| thread.callers().iter().map(move |&it| (thread, it)));
        let (users, packages): (Vec<_>, Vec<_>) =
            callers.partition(|it| program.is_users(it.1.code));
        let (starters, packages): (Vec<_>, Vec<_>) =
            packages.into_iter().map(|it| it.1).partition(starts_thread);
        for (thread, frame) in users {
            let roots = self.users_variables(thread, frame);
            self.walk.turn(roots);
        }
        for module in program.modules.iter().filter(|module| module.is_users) {
            let roots = self.globals(
                module.namespace,
                Some(module.name).filter(|it| !it.starts_with("__")),
            );
            self.walk.turn(roots);
        }
        self.walk_locals(&packages);
        let running = threads
            .iter()
            .map(|thread| self.running_call(thread))
            .collect();
        self.walk_locals(&starters);
        self.finish_if_worth_it();

        old_models
            .iter()
            .for_each(|root| self.walk.names.forget(root.0));
        self.replaced.extend(old_models);
        running
    }

    fn walk_locals(&mut self, frames: &[Frame<'p>]) {
        for &frame in frames {
            let roots = self.locals(frame);
            self.walk.turn(roots);
        }
    }

    /// Those that are being handled, and then the last that a shell has printed.
    fn exceptions(&mut self) -> Vec<Root<'p>> {
        let holder = |name, state| {
            Holder::whole(
                &[Step::Variable("sys"), Step::Attribute(name)],
                Through::Exception,
                state,
            )
        };
        let errors = Vec::from_iter(self.threads.iter().filter_map(|thread| thread.exception));
        let line = errors.iter().find_map(|error| error.caught_at());
        let handled = self.add(Holder {
            line,
            ..holder("exc_info()", HolderState::Handled)
        });
        let last = self.add(holder(LAST_EXCEPTION[0], HolderState::History));
        let printed =
            LAST_EXCEPTION.map(|name| Some((self.walk.scene.pause.global("sys", name)?, last)));
        errors
            .into_iter()
            .map(|error| (error, handled))
            .chain(printed.into_iter().flatten())
            .collect()
    }

    pub fn walk_what_is_stale(mut self) {
        let exceptions = self.exceptions();
        let walk = &mut *self.walk;
        walk.frontier.postponed.clear();
        let mut kept = walk.frontier.exceptions.take().unwrap_or_default();
        // A variable that is bound to the exception being handled says less than that it is.
        for error in kept.extract_if(.., |it| exceptions.iter().any(|root| root.0 == *it)) {
            walk.names.forget(error);
        }
        let referrers = if self.history.is_empty() {
            Referrers::Stale
        } else {
            Referrers::AnyObject
        };
        let variables = [&self.replaced[..], &self.history].concat();
        let others = exceptions
            .iter()
            .map(|root| root.0)
            .filter(|&it| !walk.names.has(it));
        let others = Vec::from_iter(others.chain(kept.iter().copied()));
        walk.mark_shared(&variables, &others, referrers);

        walk.turn(std::mem::take(&mut self.replaced));
        walk.turn(self.history.iter().take(1).copied().collect());
        walk.turn(std::mem::take(&mut self.history));
        exceptions
            .into_iter()
            .for_each(|root| walk.turn(vec![root]));
        kept.into_iter()
            .for_each(|error| walk.enter(error, Sort::Exception));
        walk.run();
        self.finish_if_worth_it();
    }
}
