//! The trees of `nn.Module`s, with repeated layers folded into one entry.

use gpuwatch_trace::{CensusModule, CodeRange, HolderState, TensorRole};

use super::Walk;
use crate::census::blocks::Claim;
use crate::census::bytecode::Reader;
use crate::census::holders::{HolderId, Step, spell};
use crate::census::python::{Class, Code, Object, Set};
use crate::hash::Map;

const MOST_ENTRIES: usize = 1000;
const MOST_FORWARDS: usize = 16;
const SHARDED: [&str; 3] = ["DTensor", "FlatParameter", "ShardedTensor"];
const PARTS: [&str; 3] = ["_parameters", "_buffers", "_modules"];

/// What a module has in one of its [`PARTS`], with the keys.
fn part<'p>(
    module: Object<'p>,
    name: &str,
) -> impl Iterator<Item = (&'p str, Object<'p>)> + use<'p> {
    let items = module.field(name).into_iter().flat_map(Object::items);
    items
        .filter(|item| !item.1.is_none())
        .map(|(key, value)| (key.text().unwrap_or(""), value))
}

pub fn parameters(module: Object<'_>) -> impl Iterator<Item = Object<'_>> {
    part(module, "_parameters").map(|item| item.1)
}

/// A module, and all that are in it.
pub fn descendants(root: Object<'_>) -> Vec<Object<'_>> {
    let (mut found, mut seen, mut next) = (vec![root], Set::from_iter([(root, ())]), 0);
    while let Some(&module) = found.get(next) {
        let children = part(module, "_modules").map(|item| item.1);
        found.extend(children.filter(|&child| seen.insert(child, ()).is_none()));
        next += 1;
    }
    found
}

/// All the modules that go by one name, such as `model.blocks.*.mlp`.
#[derive(Default)]
struct Entry<'p> {
    path: Vec<Step<'p>>,
    parent: Option<u32>,
    classes: Vec<Class<'p>>,
    trained: bool,
    frozen: bool,
    sharded: bool,
    copy_of: Option<u32>,
    count: u32,
}

impl<'p> Entry<'p> {
    fn forwards(&self) -> impl Iterator<Item = Code<'p>> {
        let all = self
            .classes
            .iter()
            .filter_map(|class| class.lookup("forward")?.unwrapped_code());
        all.filter(|code| code.name() != "_forward_unimplemented")
            .take(MOST_FORWARDS)
    }
}

#[derive(Default)]
pub struct Models<'p> {
    entries: Vec<Entry<'p>>,
    by_path: Map<(Option<u32>, Vec<Step<'p>>), u32>,
    by_module: Map<Object<'p>, u32>,
    /// By a model's class and the size of each weight.
    first_alike: Map<(Class<'p>, Vec<u64>), u32>,
}

impl<'p> Models<'p> {
    pub fn path_of(&self, module: Object<'p>) -> Option<Vec<Step<'p>>> {
        let parent = |&place: &u32| self.entries[place as usize].parent;
        let chain = Vec::from_iter(std::iter::successors(
            Some(*self.by_module.get(&module)?),
            parent,
        ));
        Some(
            chain
                .iter()
                .rev()
                .flat_map(|&it| self.entries[it as usize].path.clone())
                .collect(),
        )
    }

    /// Past the limit, a module counts toward its parent.
    fn add(&mut self, module: Object<'p>, parent: Option<u32>, path: Vec<Step<'p>>) -> u32 {
        let key = (parent, path);
        let place = match (self.by_path.get(&key), parent) {
            (Some(&known), _) => known,
            (None, Some(parent)) if self.entries.len() >= MOST_ENTRIES => {
                self.by_module.insert(module, parent);
                return parent;
            }
            (None, _) => {
                self.entries.push(Entry {
                    path: key.1.clone(),
                    parent,
                    ..Entry::default()
                });
                *self
                    .by_path
                    .entry(key)
                    .or_insert(self.entries.len() as u32 - 1)
            }
        };
        let entry = &mut self.entries[place as usize];
        entry.count += 1;
        if entry.classes.len() < 4 * MOST_FORWARDS && !entry.classes.contains(&module.class()) {
            entry.classes.push(module.class());
        }
        self.by_module.insert(module, place);
        place
    }

    /// Children of one class have the same frames. Their parent's line tells them apart.
    fn calling_lines(&self, forwards: &[Vec<Code<'p>>], reader: &Reader<'p>) -> Vec<Vec<u32>> {
        let mut siblings = Map::<_, Vec<usize>>::default();
        for (place, entry) in self.entries.iter().enumerate() {
            for (parent, &code) in forwards[place]
                .iter()
                .filter_map(|code| entry.parent.zip(Some(code)))
            {
                siblings.entry((parent, code)).or_default().push(place);
            }
        }
        let mut alike = Map::<u32, Map<&str, usize>>::default();
        for ((parent, _), places) in siblings.into_iter().filter(|group| group.1.len() > 1) {
            let name = |place: usize| Some((self.entries[place].path.last()?.name()?, place));
            alike
                .entry(parent)
                .or_default()
                .extend(places.into_iter().filter_map(name));
        }
        let mut found = vec![Vec::new(); self.entries.len()];
        for (parent, children) in alike {
            let methods = self.entries[parent as usize]
                .classes
                .iter()
                .flat_map(|class| class.methods());
            let uses_one = |code: &Code| {
                code.name() != "__init__" && code.names().iter().any(|it| children.contains_key(it))
            };
            for (name, line) in methods
                .filter(uses_one)
                .flat_map(|code| reader.attribute_loads(code))
            {
                if let Some(&place) = children.get(name) {
                    found[place].push(line);
                }
            }
        }
        found
    }

    pub fn describe(&self, reader: &Reader<'p>) -> Vec<CensusModule> {
        let forwards = Vec::from_iter(
            self.entries
                .iter()
                .map(|it| it.forwards().collect::<Vec<_>>()),
        );
        let range = |code: &Code| CodeRange {
            file: code.recorded_file(),
            first: code.first_line(),
            last: code
                .lines()
                .into_iter()
                .filter_map(|stretch| stretch.1)
                .max()
                .unwrap_or(0),
        };
        let reduces = |class: &Class| class.has_ancestor(|name| name == "DistributedDataParallel");
        let all = self
            .entries
            .iter()
            .zip(&forwards)
            .zip(self.calling_lines(&forwards, reader));
        all.map(|((entry, forwards), called_at)| CensusModule {
            path: spell(&entry.path),
            parent: entry.parent,
            forwards: forwards.iter().map(range).collect(),
            called_at,
            count: entry.count,
            frozen: entry.frozen && !entry.trained,
            sharded: entry.sharded,
            reduces: entry.parent.is_none() && entry.classes.iter().any(reduces),
            copy_of: entry.copy_of,
        })
        .collect()
    }
}

impl<'p> Walk<'p> {
    /// Claims a model's weights and buffers, and goes on to its modules' other attributes.
    pub fn model(&mut self, root: Object<'p>) {
        let holder = self.names.holder(root);
        let whole = self.names.holders.collection(holder).unwrap_or(holder);
        let top = self
            .models
            .add(root, None, self.names.holders[holder].path.clone());
        let (mut modules, mut next, mut sizes) = (vec![(root, holder, top)], 0, Vec::new());
        while let Some(&(module, path, entry)) =
            modules.get(next).filter(|_| self.scene.budget.has_time())
        {
            next += 1;
            let (torch, class) = (self.scene.torch, module.class());
            for weight in parameters(module).filter(|&it| torch.is_tensor(it)) {
                sizes.push(self.weight(weight, whole, entry));
            }
            for (name, buffer) in part(module, "_buffers").filter(|it| torch.is_tensor(it.1)) {
                // It counts under its model, unless it has gained a graph, as a running mean can.
                let mut holder = whole;
                if self.autograd(buffer).0.is_some() {
                    let step = self.names.attribute(class, name);
                    holder = self.names.holders.then(path, Some(step), Some(class));
                    self.mark_direct(holder);
                }
                self.tensor(buffer, holder, Some(TensorRole::Other), None);
            }
            for (name, child) in part(module, "_modules") {
                if !self.models.by_module.contains_key(&child) {
                    let step = self.names.attribute(class, name);
                    let further = self.names.holders.then(path, Some(step), None);
                    self.names.name(child, further);
                    modules.push((
                        child,
                        further,
                        self.models.add(child, Some(entry), vec![step]),
                    ));
                }
            }
            self.findings.note_module(module);
            self.visit_attributes(module, &PARTS);
        }
        self.names.holders[whole].models += u32::from(sizes.iter().any(|&bytes| bytes > 0));
        if !sizes.is_empty() {
            let first = *self
                .models
                .first_alike
                .entry((root.class(), sizes))
                .or_insert(top);
            self.models.entries[top as usize].copy_of = (first != top).then_some(first);
        }
    }

    /// A weight goes by its model's name, though a list of parameters may have come first.
    fn weight(&mut self, weight: Object<'p>, model: HolderId, place: u32) -> u64 {
        if !self.names.has(weight) {
            self.names.name(weight, model);
        }
        for (block, _) in self.blocks_of(weight) {
            let (holders, block) = (&self.names.holders, &mut self.blocks[block]);
            if let Some(Claim {
                holder: Some(earlier),
                module: None,
                ..
            }) = block.claim
                && holders[earlier].state == HolderState::Held
                && holders[model].is_plain()
            {
                block.claim = Some(Claim {
                    holder: Some(model),
                    ..Claim::default()
                });
            }
        }
        let bytes = self.tensor(weight, model, Some(TensorRole::Weights), Some(place));
        let (trained, is_single) = (
            self.scene.torch.requires_grad(weight),
            self.is_single(weight),
        );
        let entry = &mut self.models.entries[place as usize];
        (entry.trained, entry.frozen) = (entry.trained || trained, entry.frozen || !trained);
        entry.sharded |= SHARDED.contains(&weight.class().name());
        self.findings
            .trainable
            .extend(trained.then_some((weight, bytes)));
        self.findings
            .single_weights
            .extend(is_single.then_some((weight, bytes)));
        bytes
    }
}
