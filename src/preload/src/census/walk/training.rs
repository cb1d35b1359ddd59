//! How the job trains: what the size of a whole step is estimated from, and what it leaves idle.

use std::cmp::Reverse;

use gpuwatch_trace::{CensusOptimizer, ForwardPass, HolderState, TensorRole, Training, Widths};

use super::Walk;
use super::models::{descendants, parameters};
use crate::census::calls::Calls;
use crate::census::holders::{HolderId, Step};
use crate::census::python::{Class, Object, Set};
use crate::hash::Map;

const MOST_NODES: usize = 20_000;
const MOST_OPTIMIZERS: usize = 8;
const MOST_DIMENSIONS: usize = 8;
/// Of a tuple or a dictionary that a model is given.
const MOST_ITEMS: usize = 16;
/// How deep an optimizer's state can nest its tensors.
const STATE_DEPTH: usize = 4;
const INPUTS: [&str; 4] = ["args", "kwargs", "inputs", "batch"];

struct Optimizer<'p> {
    class: Class<'p>,
    /// Its own, and its state's.
    holders: [HolderId; 2],
    weights: Vec<Object<'p>>,
    state_bytes: u64,
}

/// What the walk has come across.
#[derive(Default)]
pub struct Findings<'p> {
    optimizers: Vec<Optimizer<'p>>,
    /// The models' weights that need gradients, and those in float32, with their bytes.
    pub trainable: Map<Object<'p>, u64>,
    pub single_weights: Map<Object<'p>, u64>,
    pub has_halves: bool,
    batch_statistics: bool,
    idle_checkpointing: bool,
    activation_checkpointing: bool,
}

fn flag(module: Object, name: &str) -> Option<bool> {
    Some(module.field(name)?.number()? != 0)
}

impl<'p> Findings<'p> {
    pub fn note_module(&mut self, module: Object<'p>) {
        let method = module.class().lookup("activation_checkpointing_enable");
        self.activation_checkpointing |= method.is_some();
        match flag(module, "training") {
            Some(false) => {
                self.idle_checkpointing |= flag(module, "gradient_checkpointing") == Some(true)
            }
            _ => self.batch_statistics |= module.class().has_ancestor(|name| name == "_BatchNorm"),
        }
    }
}

impl<'p> Walk<'p> {
    /// Claims an optimizer's state, and notes its weights.
    pub fn optimizer(&mut self, optimizer: Object<'p>) {
        let (holder, torch) = (self.names.holder(optimizer), self.scene.torch);
        let holders = &mut self.names.holders;
        let collection = holders.collection(holder);
        let state = collection
            .unwrap_or_else(|| holders.then(holder, Some(Step::Attribute("state")), None));
        let whole = holders.then(collection.unwrap_or(holder), None, None);
        self.names.name(optimizer, whole);

        let inner = |value: Object<'p>| value.items().map(|item| item.1).chain(value.elements());
        let (mut values, mut state_bytes) = (Vec::from_iter(optimizer.field("state")), 0);
        let budget = self.scene.budget;
        for _ in 0..STATE_DEPTH {
            values = values
                .into_iter()
                .flat_map(inner)
                .take_while(|_| budget.has_a_moment())
                .collect();
            for &tensor in values
                .iter()
                .filter(|&&it| torch.is_tensor(it) && budget.has_a_moment())
            {
                state_bytes += self.claim(
                    &self.blocks_of(tensor),
                    state,
                    Some(TensorRole::Optimizer),
                    None,
                );
            }
        }
        let groups = optimizer
            .field("param_groups")
            .into_iter()
            .flat_map(Object::elements);
        let weights = groups
            .filter_map(|group| group.item("params"))
            .flat_map(Object::elements);
        self.findings.optimizers.push(Optimizer {
            class: optimizer.class(),
            holders: [whole, state],
            weights: weights.filter(|&it| torch.is_tensor(it)).collect(),
            state_bytes,
        });
        self.frontier.optimizers.push(optimizer);
    }

    /// Those among some values, and in the tuples and dictionaries among them.
    fn tensors_in(&self, values: &[Object<'p>]) -> Vec<Object<'p>> {
        let tuples = values.iter().filter(|it| it.is_exactly(c"tuple"));
        let tables = values.iter().filter(|it| it.is_exactly(c"dict"));
        let all = values
            .iter()
            .copied()
            .chain(tuples.flat_map(|it| it.elements().take(MOST_ITEMS)))
            .chain(tables.flat_map(|it| it.items().take(MOST_ITEMS).map(|item| item.1)));
        all.filter(|&it| self.scene.torch.is_tensor(it)).collect()
    }

    /// How often the graphs of some values lead to each leaf. Empty if they are too large.
    fn uses_of_weights(&self, values: &[Object<'p>]) -> Map<Object<'p>, i64> {
        let (torch, mut seen, mut uses) = (self.scene.torch, Map::default(), Map::default());
        let mut nodes = Vec::from_iter(
            self.tensors_in(values)
                .into_iter()
                .filter_map(|it| self.autograd(it).0),
        );
        while let Some(node) = nodes.pop() {
            if seen.len() >= MOST_NODES || !self.scene.budget.has_a_moment() {
                return Map::default();
            }
            let leaf = seen.entry(node).or_insert_with(|| {
                nodes.extend(torch.edges(node));
                torch.leaf(node)
            });
            leaf.iter()
                .for_each(|&leaf| *uses.entry(leaf).or_default() += 1);
        }
        uses
    }

    /// The output widths of a model's trained layers: those that its graph has reached, and not.
    fn widths(&self, model: Object<'p>, running: &[Object<'p>]) -> Widths {
        let (mut uses, mut widths) = (self.uses_of_weights(running), Widths::default());
        for module in descendants(model) {
            let looks_up = module.class().has_ancestor(|name| name == "Embedding");
            for weight in parameters(module).filter(|it| self.findings.trainable.contains_key(it)) {
                if let Some([rows, columns, ..]) = self.scene.torch.shape(weight).as_deref() {
                    let (width, left) = (
                        *if looks_up { columns } else { rows },
                        uses.entry(weight).or_default(),
                    );
                    *if *left > 0 {
                        &mut widths.reached
                    } else {
                        &mut widths.left
                    } += width;
                    widths.last = if *left > 0 { 0 } else { width };
                    *left -= 1;
                }
            }
        }
        widths
    }

    fn never_trains(&self, thread: &Calls<'p>) -> bool {
        let program = self.scene.program;
        let mut names = program.functions().iter().flat_map(|code| code.names());
        self.findings.optimizers.is_empty()
            && thread
                .callers()
                .iter()
                .all(|frame| program.is_users(frame.code))
            && !names.any(|name| matches!(name, "backward" | "grad"))
    }

    /// Facts about the call of a model that a thread is in.
    pub fn forward_pass(&self, thread: &Calls<'p>) -> Option<ForwardPass> {
        let (torch, trainable, model) = (
            self.scene.torch,
            &self.findings.trainable,
            thread.running_module()?,
        );
        let optimized = self.findings.optimizers.iter().flat_map(|it| &it.weights);
        let optimized = Set::from_iter(
            optimized
                .filter(|it| trainable.contains_key(it))
                .map(|&it| (it, ())),
        );
        let mut weights = Vec::from_iter(descendants(model).into_iter().flat_map(parameters));
        weights.retain(|weight| trainable.contains_key(weight));
        let arguments = thread
            .module_call?
            .variable("args")
            .into_iter()
            .flat_map(Object::elements);
        let tracked =
            Vec::from_iter(arguments.filter(|&it| torch.is_tensor(it) && torch.requires_grad(it)));
        let calls_backward = |&frame| self.scene.program.reader.calls_next(frame, "backward");
        // Some optimizers keep copies of the weights, and then say nothing of any model.
        let is_known = !weights.is_empty() && !optimized.is_empty();
        Some(ForwardPass {
            never_trains: self.never_trains(thread),
            training: flag(model, "training") != Some(false),
            backward_follows: thread.callers().iter().any(calls_backward)
                || tracked.iter().any(|&it| self.autograd(it).0.is_none()),
            optimized: is_known.then(|| {
                !tracked.is_empty() || weights.iter().any(|it| optimized.contains_key(it))
            }),
            widths: self.widths(model, &thread.running_values()),
        })
    }

    /// After the model's call has returned, only a framework's own variable says what it got.
    fn input(&self, threads: &[Calls<'p>]) -> Vec<u64> {
        let in_backward = threads.iter().any(|thread| thread.in_backward);
        let frames = threads.iter().flat_map(|thread| {
            let steps = thread
                .frames
                .iter()
                .filter(|frame| frame.code.name() == "training_step");
            steps.chain(thread.module_call.iter().filter(move |_| !in_backward))
        });
        let variables = frames.flat_map(|frame| frame.variables());
        let arguments =
            Vec::from_iter(variables.filter(|it| INPUTS.contains(&it.0)).map(|it| it.1));
        let mut shapes = self
            .tensors_in(&arguments)
            .into_iter()
            .filter_map(|it| self.scene.torch.shape(it));
        let shape = shapes.find(|shape| !shape.is_empty()).unwrap_or_default();
        shape.into_iter().take(MOST_DIMENSIONS).collect()
    }

    pub fn training(&self, threads: &[Calls<'p>]) -> Training {
        let findings = &self.findings;
        let describe = |it: &Optimizer<'p>| CensusOptimizer {
            name: it.class.name().into(),
            weights: it
                .weights
                .iter()
                .filter_map(|weight| findings.trainable.get(weight))
                .sum(),
            state: it.state_bytes,
        };
        let mut optimizers = Vec::from_iter(
            findings
                .optimizers
                .iter()
                .map(describe)
                .filter(|it| it.weights > 0),
        );
        optimizers.sort_by_key(|optimizer| Reverse((optimizer.weights, optimizer.state)));
        optimizers.truncate(MOST_OPTIMIZERS);
        let halvable = self.blocks.all.iter().filter(|block| {
            block.halvable == Some(true)
                && block
                    .claim
                    .is_some_and(|it| it.role == Some(TensorRole::Activations))
        });
        Training {
            optimizers,
            input: self.input(threads),
            single_weights: findings.single_weights.values().sum(),
            halvable: halvable.map(|block| block.live.bytes).sum(),
            has_halves: findings.has_halves,
            batch_statistics: findings.batch_statistics,
            idle_checkpointing: findings.idle_checkpointing,
            activation_checkpointing: findings.activation_checkpointing,
        }
    }

    /// The holders of an optimizer's weights.
    fn keepers(&self, optimizer: &Optimizer<'p>) -> impl Iterator<Item = Option<HolderId>> {
        let blocks = optimizer
            .weights
            .iter()
            .flat_map(|&weight| self.blocks_of(weight));
        blocks.map(|(block, _)| self.blocks[block].holder())
    }

    /// Whether nothing else has its weights. Other packages' optimizers keep copies of their own.
    fn is_orphan(&self, optimizer: &Optimizer<'p>) -> bool {
        let torch = self.scene.torch;
        let is_its_own = |&weight: &Object<'p>| {
            torch.is_parameter(weight)
                && !self.findings.trainable.contains_key(&weight)
                && torch.use_count(weight) == Some(1)
        };
        optimizer.class.package() == "torch"
            && optimizer.weights.iter().all(is_its_own)
            && self
                .keepers(optimizer)
                .all(|it| it.is_some_and(|it| optimizer.holders.contains(&it)))
    }

    /// The new states of optimizers, and of their models, that the `running` call has no use for.
    pub fn at_rest(&self, running: &[Object<'p>]) -> Map<HolderId, HolderState> {
        let (optimizers, mut found) = (&self.findings.optimizers, Map::default());
        let in_time = || {
            optimizers
                .iter()
                .take_while(|_| self.scene.budget.has_time())
        };
        if optimizers.len() > 1 && self.scene.reads_autograd {
            let mut used = self.uses_of_weights(running);
            let models = running.iter().filter(|&&it| self.scene.torch.is_module(it));
            let models = Set::from_iter(models.map(|&it| (it, ()))).into_keys();
            used.extend(
                models
                    .flat_map(descendants)
                    .flat_map(parameters)
                    .map(|it| (it, 1)),
            );
            let (busy, idle): (Vec<_>, Vec<_>) = in_time().partition(|optimizer| {
                running.iter().any(|it| it.class() == optimizer.class)
                    || optimizer.weights.iter().any(|it| used.contains_key(it))
            });
            let holders = |all: &[&Optimizer<'p>]| {
                Set::from_iter(
                    all.iter()
                        .flat_map(|it| self.keepers(it).flatten().chain(it.holders))
                        .map(|it| (it, ())),
                )
            };
            let (busy, idle) = (holders(&busy), holders(&idle));
            let is_idle = |it: &HolderId| !busy.is_empty() && !busy.contains_key(it);
            found.extend(
                idle.into_keys()
                    .filter(is_idle)
                    .map(|it| (it, HolderState::Idle)),
            );
        }
        let orphans = in_time().filter(|it| self.is_orphan(it));
        found.extend(
            orphans
                .flat_map(|it| it.holders)
                .map(|it| (it, HolderState::Orphaned)),
        );
        found
    }
}
