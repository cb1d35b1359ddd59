//! Walks breadth first from variables to tensors. A name is worked out only where one is found.

mod models;
mod stale;
mod tensors;
mod training;

use std::cmp::Reverse;
use std::collections::VecDeque;

use super::blocks::{Blocks, Claim};
use super::budget::Budget;
use super::holders::HolderId;
use super::names::{Names, is_exception};
use super::program::Program;
use super::python::{Class, Object, Pause, Set};
use super::torch::Torch;
use crate::hash::Map;
use models::{Models, descendants};
pub use stale::Referrers;
use tensors::Graphs;
use training::Findings;

/// Of a larger container, only so many items are looked at before the rest of the job has been.
pub const WIDE: usize = 2000;
/// The objects that one sort of holder gets before the others have had their turn.
const TURN: usize = 60_000;
/// This bounds the census's own memory.
pub const MOST_OBJECTS: usize = 1_500_000;
/// Telling public attributes from private ones costs an instance a dictionary, so only the first
/// so many are told apart, and only in instances with no more attributes than this.
const MOST_SORTED: usize = 2000;
const SHELLS: [&str; 2] = ["IPython", "ipykernel"];

#[derive(Clone, Copy, PartialEq)]
pub enum Sort {
    Tensor,
    Storage,
    Module,
    Optimizer,
    Class,
    Exception,
    /// IPython's own. It refers to its history, which has a turn of its own.
    Shell,
    Plain,
}

pub type Root<'p> = (Object<'p>, HolderId);

/// What is still to be looked into, in this order.
#[derive(Default)]
pub struct Frontier<'p> {
    queue: VecDeque<Object<'p>>,
    /// The values of private attributes, with their owners. Another way to them may be public.
    private: VecDeque<(Object<'p>, Object<'p>)>,
    /// They have weights too, but a model has the first claim.
    pub optimizers: Vec<Object<'p>>,
    /// What its turn had no room for.
    pub postponed: VecDeque<Object<'p>>,
    /// Their frames are stale, so they wait until the variables are done. `None` after that.
    pub exceptions: Option<Vec<Object<'p>>>,
    sorted: usize,
}

/// The moment that is looked at, and the means to read it.
#[derive(Clone, Copy)]
pub struct Scene<'p> {
    pub pause: &'p Pause,
    pub torch: &'p Torch<'p>,
    pub program: &'p Program<'p>,
    pub budget: &'p Budget,
    /// A backward pass that is not paused changes graphs and gradients without the GIL.
    pub reads_autograd: bool,
}

pub struct Walk<'p> {
    pub scene: Scene<'p>,
    pub names: Names<'p>,
    pub blocks: Blocks<'p>,
    pub graphs: Graphs<'p>,
    pub models: Models<'p>,
    pub findings: Findings<'p>,
    pub frontier: Frontier<'p>,
    /// Packages' classes and shells lead to most of the heap, and are entered last.
    pub enters_packages: bool,
    sorts: Map<Class<'p>, Sort>,
}

impl<'p> Walk<'p> {
    pub fn new(scene: Scene<'p>, blocks: Blocks<'p>) -> Self {
        let mut names = Names::new(scene.program);
        // A module's globals lead to the whole heap too.
        for module in &scene.program.modules {
            names.bar(module.namespace);
        }
        Self {
            scene,
            names,
            blocks,
            graphs: Graphs::default(),
            models: Models::default(),
            findings: Findings::default(),
            frontier: Frontier {
                exceptions: Some(Vec::new()),
                ..Frontier::default()
            },
            enters_packages: false,
            sorts: Map::default(),
        }
    }

    pub fn sort_of(&mut self, object: Object<'p>) -> Sort {
        let (class, torch) = (object.class(), self.scene.torch);
        *self.sorts.entry(class).or_insert_with(|| match class {
            _ if class.derives_from(torch.tensor) => Sort::Tensor,
            _ if class.derives_from(torch.storage) => Sort::Storage,
            _ if class.derives_from(torch.module) => Sort::Module,
            _ if class.derives_from(torch.optimizer) => Sort::Optimizer,
            _ if class.is_metaclass() => Sort::Class,
            _ if is_exception(class) => Sort::Exception,
            _ if SHELLS.contains(&class.package()) => Sort::Shell,
            _ => Sort::Plain,
        })
    }

    /// Its sort, if it is new and is to be entered.
    pub fn admit(&mut self, object: Object<'p>) -> Option<Sort> {
        if !object.may_refer() || self.names.has(object) {
            return None;
        }
        let (sort, program) = (self.sort_of(object), self.scene.program);
        let is_packages = match sort {
            Sort::Class => !object
                .as_class()
                .is_some_and(|it| program.is_users_class(it)),
            _ => sort == Sort::Shell,
        };
        (self.enters_packages || !is_packages).then_some(sort)
    }

    fn has_room(&mut self) -> bool {
        let has_room = self.names.count() < MOST_OBJECTS
            && self.names.make_room()
            && self.frontier.queue.try_reserve(1).is_ok();
        self.scene.budget.require(has_room) && self.scene.budget.has_a_moment()
    }

    /// A model goes before its own layers, whichever variable came first.
    pub fn start(&mut self, mut roots: Vec<Root<'p>>) {
        let is_new_model = |it| !self.names.has(it) && self.scene.torch.is_module(it);
        let size =
            |it| (is_new_model(it) && self.scene.budget.has_time()).then(|| descendants(it).len());
        roots.sort_by_cached_key(|root| Reverse(size(root.0)));
        for (object, holder) in roots {
            if let Some(sort) = self.admit(object).filter(|_| self.has_room()) {
                self.names.name(object, holder);
                self.enter(object, sort);
            }
        }
    }

    pub fn turn(&mut self, roots: Vec<Root<'p>>) {
        self.start(roots);
        self.run();
    }

    fn visit(&mut self, child: Object<'p>, parent: Object<'p>) {
        if let Some(sort) = self.admit(child).filter(|_| self.has_room()) {
            self.names.reached(child, parent);
            self.enter(child, sort);
        }
    }

    pub fn enter(&mut self, object: Object<'p>, sort: Sort) {
        match (sort, &mut self.frontier.exceptions) {
            (Sort::Exception, Some(waiting)) => waiting.push(object),
            (Sort::Module, _) => self.model(object),
            (Sort::Optimizer, _) => self.optimizer(object),
            (Sort::Storage, _) => {
                let address = self.scene.torch.storage_address(object);
                if let Some(block) = address.and_then(|address| self.blocks.at(address)) {
                    let holder = self.names.holder(object);
                    let holder = Some(self.holder_for(block, holder));
                    self.blocks.claim(
                        block,
                        Claim {
                            holder,
                            ..Claim::default()
                        },
                    );
                }
            }
            _ => {
                self.frontier.queue.push_back(object);
                if sort == Sort::Tensor {
                    self.loose_tensor(object);
                }
            }
        }
    }

    /// Visits an instance's public attributes, but for those to `skip`, and puts off its private
    /// ones. Returns all that its dictionary has, unless that is left to be walked like any other.
    pub fn visit_attributes(
        &mut self,
        instance: Object<'p>,
        skip: &[&str],
    ) -> Option<Set<Object<'p>>> {
        let table = instance
            .own_dict()
            .filter(|&table| !self.names.has(table))?;
        if table.items().nth(MOST_SORTED).is_some() {
            self.visit(table, instance);
            return None;
        }
        self.names.reached(table, instance);
        let (mut values, waiting) = (Set::default(), self.frontier.private.len());
        for (key, value) in table.items() {
            values.insert(value, ());
            // A module has a dozen tables of hooks, nearly always empty.
            let is_empty = value.class().is_dict() && value.items().next().is_none();
            let name = key.text().unwrap_or("");
            if !value.may_refer() || skip.contains(&name) || (is_empty && name.starts_with('_')) {
                continue;
            }
            if name.starts_with('_') {
                self.frontier.private.push_back((value, table));
            } else {
                self.visit(value, table);
            }
        }
        if self.frontier.private.len() > waiting {
            for value in self.names.through_properties(instance) {
                self.visit(value, instance);
            }
        }
        Some(values)
    }

    /// Says whether that was all that it refers to.
    fn expand(&mut self, parent: Object<'p>) -> bool {
        let class = parent.class();
        let is_instance = class.is_heap_type()
            && class.dict_offset().is_some()
            && self.frontier.sorted < MOST_SORTED
            && self.sort_of(parent) == Sort::Plain;
        self.frontier.sorted += usize::from(is_instance);
        let done = is_instance
            .then(|| self.visit_attributes(parent, &[]))
            .flatten();
        let (children, is_all) = parent.referents(WIDE);
        for child in children {
            // Their ways are spelled `__self__` and `__closure__`.
            if parent.is_exactly(c"method") || parent.is_exactly(c"function") {
                self.frontier.private.push_back((child, parent));
            } else if !done.as_ref().is_some_and(|done| done.contains_key(&child)) {
                self.visit(child, parent);
            }
        }
        is_all
    }

    /// Looks into a turn's worth of objects, and postpones the rest.
    pub fn run(&mut self) {
        let most = self.names.count() + TURN;
        loop {
            let frontier = &mut self.frontier;
            if let Some(parent) = frontier.queue.pop_front() {
                let has_turn = self.names.count() <= most && self.scene.budget.has_a_moment();
                if !(has_turn && self.expand(parent)) {
                    let has_room = self.frontier.postponed.try_reserve(1).is_ok();
                    self.frontier
                        .postponed
                        .extend(self.scene.budget.require(has_room).then_some(parent));
                }
            } else if let Some((child, parent)) = frontier.private.pop_front() {
                self.visit(child, parent);
            } else if frontier.optimizers.is_empty() {
                return self.follow_graphs();
            } else {
                frontier.queue.extend(frontier.optimizers.drain(..));
            }
        }
    }

    /// Goes through what was postponed, for as long as there is something left to find.
    pub fn finish(&mut self) {
        while self.blocks.unnamed > 0
            && let Some(parent) = self.frontier.postponed.pop_front()
        {
            let (budget, mut children) = (self.scene.budget, Vec::new());
            let is_all = parent.each_referent(|child| {
                let has_room = children.len() < MOST_OBJECTS && children.try_reserve(1).is_ok();
                children.extend((has_room && child.may_refer()).then_some(child));
                has_room && budget.has_a_moment()
            });
            budget.require(is_all);
            for some in children.chunks(WIDE) {
                if !self.has_room() {
                    return;
                }
                some.iter().for_each(|&child| self.visit(child, parent));
                self.run();
            }
        }
    }
}
