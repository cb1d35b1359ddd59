//! The census of a job whose arrays are JAX's or CuPy's.
//!
//! Their pools report no blocks, so the arrays that Python can reach are all that is known. It
//! walks breadth first from the variables, and then looks through the heap for those without a name.

mod libraries;
mod sums;

use std::collections::VecDeque;

use gpuwatch_trace::{Census, CensusHolder, CensusProblem, Ordinal};

use super::budget::Budget;
use super::holders::{Holder, HolderId, Step, spell};
use super::names::{Names, is_exception};
use super::program::{Program, globals_of, is_name};
use super::python::{Class, Frame, LARGEST_HEAP, Object, Pause, Thread};
use super::stores::Stores;
use super::walk::{MOST_OBJECTS, WIDE};
use crate::hash::Map;
use crate::stack::installed::Installed;
use crate::sys::MILLISECOND;
use libraries::{Array, Libraries};

/// The time for each stage, counted from when the job stopped. What one leaves goes to the next.
const FOR_VARIABLES: u64 = 800 * MILLISECOND;
const FOR_THE_HEAP: u64 = 400 * MILLISECOND;
const FOR_LINES: u64 = 150 * MILLISECOND;
const MOST_ARRAYS: usize = 200_000;
/// The lines that store into a holder are sought for so many, and so many are told.
const MOST_LINES: usize = 8;

#[derive(Clone, Copy)]
pub struct Occasion {
    /// When the job stopped, on the boot clock.
    pub stopped: u64,
    /// The `PyThreadState` of the thread that waits, or 0.
    pub paused: usize,
    /// A traceback that it keeps, or 0. Its frames have ended, but still have their variables.
    pub traceback: usize,
    /// The GPU, if the process uses only one.
    pub only_gpu: Option<Ordinal>,
}

/// An array, with the first expression that led to it.
type Found = (Array, Option<HolderId>);

struct Walk<'p> {
    libraries: Libraries<'p>,
    program: &'p Program<'p>,
    budget: &'p Budget,
    names: Names<'p>,
    queue: VecDeque<Object<'p>>,
    /// Large containers, which are mostly data. They come last.
    postponed: Vec<Object<'p>>,
    is_array: Map<Class<'p>, bool>,
    /// By their memory.
    found: Map<usize, Found>,
}

impl<'p> Walk<'p> {
    fn is_array(&mut self, object: Object<'p>) -> bool {
        let (class, libraries) = (object.class(), &self.libraries);
        *self
            .is_array
            .entry(class)
            .or_insert_with(|| libraries.is_array(class))
    }

    fn count(&mut self, array: Object<'p>, holder: Option<HolderId>) {
        let has_room = self.found.len() < MOST_ARRAYS && self.found.try_reserve(1).is_ok();
        if let Some(array) = self
            .budget
            .require(has_room)
            .then(|| self.libraries.read(array))
            .flatten()
        {
            self.found.entry(array.memory).or_insert((array, holder));
        }
    }

    /// Packages' classes and the frames of old exceptions lead to most of the heap.
    fn admits(&mut self, object: Object<'p>) -> bool {
        let is_packages = || {
            object
                .as_class()
                .is_some_and(|it| !self.program.is_users_class(it))
        };
        if !object.may_refer()
            || self.names.has(object)
            || is_exception(object.class())
            || is_packages()
        {
            return false;
        }
        let has_room = self.names.count() < MOST_OBJECTS
            && self.names.make_room()
            && self.queue.try_reserve(1).is_ok();
        self.budget.require(has_room) && self.budget.has_a_moment()
    }

    fn enter(&mut self, object: Object<'p>) {
        if self.is_array(object) {
            let holder = self.names.holder(object);
            self.count(object, Some(holder));
        } else {
            self.queue.push_back(object);
        }
    }

    fn start(&mut self, value: Object<'p>, holder: Holder<'p>) {
        if self.admits(value) {
            let holder = self.names.holders.add(holder);
            self.names.name(value, holder);
            self.enter(value);
        }
    }

    fn start_at_locals(&mut self, frame: Frame<'p>) {
        for (name, value) in frame.variables() {
            let path = [Step::Variable(if is_name(name) { name } else { "_" })];
            let scope = Some(frame.code);
            self.start(
                value,
                Holder {
                    scope,
                    ..Holder::at(&path)
                },
            );
        }
    }

    /// Those of a module other than the main one go by its name.
    fn start_at_globals(&mut self, namespace: Object<'p>, module: &'p str) {
        for (name, value) in globals_of(namespace) {
            match module.starts_with("__") {
                true => self.start(value, Holder::at(&[Step::Variable(name)])),
                false => self.start(
                    value,
                    Holder::at(&[Step::Variable(module), Step::Attribute(name)]),
                ),
            }
        }
    }

    /// Says whether that was all that it refers to.
    fn expand(&mut self, parent: Object<'p>, most: usize) -> bool {
        let (children, is_all) = parent.referents(most);
        for child in children {
            if self.admits(child) {
                self.names.reached(child, parent);
                self.enter(child);
            }
        }
        is_all
    }

    fn run(&mut self) {
        while let Some(parent) = self
            .queue
            .pop_front()
            .filter(|_| self.budget.has_a_moment())
        {
            if !self.expand(parent, WIDE) {
                self.postponed.push(parent);
            }
        }
    }

    /// The user's own variables have the first claim to a name.
    fn walk_variables(&mut self, threads: &[Thread<'p>]) {
        let program = self.program;
        let frames = threads
            .iter()
            .flat_map(|thread| thread.frames.iter().copied());
        let (users, packages): (Vec<_>, Vec<_>) = frames.partition(|it| program.is_users(it.code));
        let namespaces = program.modules.iter().map(|module| module.namespace);
        for namespace in namespaces.chain(users.iter().map(|frame| frame.globals)) {
            self.names.bar(namespace);
        }
        for frame in users {
            self.start_at_locals(frame);
            self.start_at_globals(frame.globals, "__main__");
        }
        for module in program.modules.iter().filter(|module| module.is_users) {
            self.start_at_globals(module.namespace, module.name);
        }
        self.run();
        packages
            .into_iter()
            .for_each(|frame| self.start_at_locals(frame));
        self.run();
        while let Some(parent) = self.postponed.pop().filter(|_| self.budget.has_time()) {
            let is_all = self.expand(parent, MOST_OBJECTS);
            self.budget.require(is_all);
            self.run();
        }
    }

    fn search_heap(&mut self, pause: &'p Pause) {
        let budget = self.budget;
        let (objects, is_all) = pause.heap(LARGEST_HEAP, || budget.has_a_moment());
        budget.require(is_all);
        for object in objects.into_iter().take_while(|_| budget.has_a_moment()) {
            if self.is_array(object) && !self.names.has(object) {
                self.count(object, None);
            }
        }
    }

    fn describe(&self, place: usize, id: HolderId) -> CensusHolder {
        let (holder, program, budget) = (&self.names.holders[id], self.program, self.budget);
        let package = holder.scope.filter(|&scope| !program.is_users(scope));
        let has_lines = place < MOST_LINES && package.is_none();
        let lines = has_lines.then(|| Stores { program, budget }.stores(holder));
        let mut lines = lines.unwrap_or_default();
        lines.sort_by_key(|line| (line.0.file(), line.1));
        lines.dedup_by_key(|line| (line.0.file(), line.1));
        CensusHolder {
            path: spell(&holder.path),
            state: holder.state,
            stores: Vec::from_iter(lines.iter().take(MOST_LINES).map(|line| line.0.at(line.1))),
            package: package.map(|scope| scope.at(scope.first_line())),
            ..CensusHolder::default()
        }
    }
}

pub fn take<'p>(
    pause: &'p Pause,
    installed: &'p Installed,
    occasion: Occasion,
) -> Result<Census, CensusProblem> {
    let libraries = Libraries::find(pause).ok_or(CensusProblem::NoTensors)?;
    let mut threads = pause.threads(occasion.paused);
    // SAFETY: the thread that waits keeps the traceback.
    let frames = unsafe { pause.frames_of(occasion.traceback) };
    threads.insert(
        0,
        Thread {
            state: 0,
            frames,
            exception: None,
        },
    );
    // No file starts with a zero, and there is no PyTorch to tell from the user's code.
    let program = Program::new(pause, installed, "\0", &threads);
    let budget = Budget::until(occasion.stopped + FOR_VARIABLES);
    let mut walk = Walk {
        libraries,
        program: &program,
        budget: &budget,
        names: Names::new(&program),
        queue: VecDeque::new(),
        postponed: Vec::new(),
        is_array: Map::default(),
        found: Map::default(),
    };
    walk.walk_variables(&threads);
    let variables_complete = budget.is_complete();
    budget.extend(FOR_THE_HEAP);
    walk.search_heap(pause);
    let complete = budget.is_complete();

    budget.extend(FOR_LINES);
    let (census, holders) = sums::sum(walk.found.values(), occasion.only_gpu);
    Ok(Census {
        complete,
        variables_complete,
        objects: walk.names.count() as u64,
        holders: Vec::from_iter(
            holders
                .into_iter()
                .enumerate()
                .map(|(place, id)| walk.describe(place, id)),
        ),
        ..census
    })
}
