//! Which module made an activation, going by the `forward` frames in its stack.

use gpuwatch_trace::CensusModule;

use super::output::{Blocks, Roles};
use crate::{Frame, Stack};

pub(super) struct Tree<'a> {
    modules: &'a [CensusModule],
    /// For each module, those that it may call: its children, and theirs if they are containers.
    callees: Vec<Vec<usize>>,
    pub names: Vec<String>,
    pub roots: Vec<usize>,
}

impl<'a> Tree<'a> {
    pub fn new(modules: &'a [CensusModule]) -> Self {
        let mut tree = Self {
            modules,
            callees: vec![Vec::new(); modules.len()],
            names: Vec::new(),
            roots: Vec::new(),
        };
        for (place, module) in modules.iter().enumerate() {
            let parent = tree.parent(place);
            let above = parent.map_or("", |parent| &tree.names[parent]);
            tree.names.push(crate::words::shorten(
                &(above.to_owned() + &module.path.concat()),
                400,
            ));
            tree.roots
                .push(parent.map_or(place, |parent| tree.roots[parent]));
            let mut ancestors = std::iter::successors(parent, |&above| tree.parent(above));
            if let Some(caller) = ancestors.find(|&above| !modules[above].forwards.is_empty()) {
                tree.callees[caller].push(place);
            }
        }
        tree
    }

    /// A damaged trace must not make a module its own ancestor.
    fn parent(&self, place: usize) -> Option<usize> {
        let parent = self.modules[place].parent? as usize;
        (parent < place).then_some(parent)
    }

    /// A row of plain layers is no such thing: each would keep its input, and save nothing.
    pub fn largest_blocks(&self, own: &[Roles]) -> Option<Blocks> {
        let mut within = Vec::from_iter(own.iter().map(|roles| roles.activations));
        for place in (0..within.len()).rev() {
            if let Some(parent) = self.parent(place) {
                within[parent] += within[place];
            }
        }
        let blocks = |place: usize| {
            let list = self.names[place]
                .strip_suffix(".*")
                .filter(|list| !list.contains('*'))?;
            let count = self.modules[place].count.into();
            (count > 1 && !self.callees[place].is_empty()).then(|| Blocks {
                list: list.to_owned(),
                count,
                are_alike: self.modules[place].forwards.len() <= 1,
                activations: within[place],
            })
        };
        (0..within.len())
            .filter_map(blocks)
            .max_by_key(|blocks| blocks.activations)
    }

    fn runs(&self, place: usize, frame: &Frame) -> bool {
        self.modules[place].forwards.iter().any(|range| {
            frame
                .line
                .is_some_and(|line| (range.first..=range.last).contains(&line))
                && frame.file.as_ref() == Some(&range.file)
        })
    }

    /// The innermost module that a stack is surely in. `running` is the name of the model whose
    /// call is under way: it decides between models of one class.
    pub fn find(&self, stack: &Stack, running: Option<&str>) -> Option<usize> {
        let (mut inside, mut lines): (Option<usize>, _) = (None, Vec::new());
        for frame in stack.python.iter().rev() {
            let mut candidates = match inside {
                Some(module) => self.callees[module].clone(),
                None => Vec::from_iter(0..self.modules.len()),
            };
            candidates.retain(|&place| self.runs(place, frame));
            let mut prefer = |test: &dyn Fn(usize) -> bool| {
                if candidates.iter().any(|&place| test(place)) {
                    candidates.retain(|&place| test(place));
                }
            };
            if inside.is_none() {
                prefer(&|place| self.roots[place] == place);
                prefer(&|place| Some(self.names[place].as_str()) == running);
            }
            let is_called = |place: usize| {
                self.modules[place]
                    .called_at
                    .iter()
                    .any(|line| lines.contains(line))
            };
            prefer(&is_called);
            match candidates[..] {
                [] => {}
                [only] => (inside, lines) = (Some(only), Vec::new()),
                _ => break,
            }
            let in_class = |module: usize| {
                self.modules[module]
                    .forwards
                    .iter()
                    .any(|range| frame.file.as_ref() == Some(&range.file))
            };
            lines.extend(frame.line.filter(|_| inside.is_some_and(in_class)));
        }
        inside
    }
}
