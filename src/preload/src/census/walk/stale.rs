//! Checks that dropping a stale holder would really free its memory.
//!
//! C++ and packages keep tensors too, and the walk cannot see them do it. But each reference is
//! counted, so an object with more of them than the stale objects explain is kept by something else.

use super::{MOST_OBJECTS, Root, Sort, Walk};
use crate::census::python::{LARGEST_HEAP, Object, Set};
use crate::hash::Map;

/// Whose references do not keep an object from being stale.
#[derive(PartialEq)]
pub enum Referrers {
    Stale,
    /// A shell has its history in several places, and clears them together.
    AnyObject,
}

/// The references to an object that are explained.
#[derive(Clone, Copy, Default)]
struct Explained {
    python: i64,
    native: u64,
    is_node: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Python,
    /// From C++ to a tensor.
    Native,
    /// From C++ to an autograd node, whose count cannot be read.
    Node,
}

type Region<'p> = Map<Object<'p>, Explained>;

impl<'p> Walk<'p> {
    fn links(&mut self, object: Object<'p>, is_node: bool) -> Vec<(Object<'p>, Link)> {
        let torch = self.scene.torch;
        let mut found = Vec::from_iter(
            object
                .referents(MOST_OBJECTS)
                .0
                .into_iter()
                .map(|it| (it, Link::Python)),
        );
        if is_node {
            let saved = torch
                .saved(object)
                .into_iter()
                .map(|it| it.0)
                .chain(torch.leaf(object));
            found.extend(saved.map(|it| {
                (
                    it,
                    if torch.is_tensor(it) {
                        Link::Native
                    } else {
                        Link::Python
                    },
                )
            }));
            found.extend(torch.edges(object).into_iter().map(|it| (it, Link::Node)));
        } else if self.sort_of(object) == Sort::Tensor {
            let (node, gradient) = self.autograd(object);
            found.extend(
                torch
                    .base(object)
                    .into_iter()
                    .chain(gradient)
                    .map(|it| (it, Link::Native)),
            );
            found.extend(node.map(|it| (it, Link::Node)));
        }
        found
    }

    /// All that some objects lead to and that is not in use. `None` if that is too much.
    fn region(&mut self, starts: impl Iterator<Item = Object<'p>>) -> Option<Region<'p>> {
        let budget = self.scene.budget;
        let mut region = Region::from_iter(starts.map(|start| (start, Explained::default())));
        let mut waiting = Vec::from_iter(region.keys().map(|&start| (start, false)));
        while let Some((object, is_node)) = waiting.pop() {
            for (child, link) in self.links(object, is_node) {
                let is_known = region.contains_key(&child);
                let is_new = match link {
                    Link::Node => {
                        !self.graphs.seen.contains_key(&child)
                            && !region.get(&child).is_some_and(|it| it.is_node)
                    }
                    _ => !is_known && self.admit(child).is_some(),
                };
                if is_known || is_new {
                    let has_room = region.len() < MOST_OBJECTS
                        && region.try_reserve(1).and(waiting.try_reserve(1)).is_ok();
                    (budget.require(has_room) && budget.has_a_moment()).then_some(())?;
                    waiting.extend(is_new.then_some((child, link == Link::Node)));
                    let explained = region.entry(child).or_default();
                    explained.python += i64::from(link == Link::Python);
                    explained.native += u64::from(link == Link::Native);
                    explained.is_node |= link == Link::Node;
                }
            }
        }
        Some(region)
    }

    fn count_all_referrers(&self, region: &mut Region<'p>) {
        let budget = self.scene.budget;
        region
            .values_mut()
            .for_each(|explained| explained.python = 0);
        let (heap, _) = self
            .scene
            .pause
            .heap(LARGEST_HEAP, || budget.has_a_moment());
        for object in heap.into_iter().take_while(|_| budget.has_a_moment()) {
            object.each_referent(|child| {
                let explained = child.class().is_collected().then(|| region.get_mut(&child));
                explained
                    .flatten()
                    .into_iter()
                    .for_each(|it| it.python += 1);
                true
            });
        }
    }

    fn is_kept_elsewhere(&mut self, object: Object<'p>, explained: Explained) -> bool {
        let (pause, torch, sort) = (self.scene.pause, self.scene.torch, self.sort_of(object));
        // The interpreter's own references to an exception and its frames end with the `except`.
        if explained.is_node
            || matches!(sort, Sort::Exception | Sort::Storage)
            || object.is_exactly(c"frame")
        {
            return false;
        }
        let natives = (sort == Sort::Tensor)
            .then(|| torch.use_count(object))
            .flatten()
            .unwrap_or(1);
        let unseen =
            i64::from(pause.keeps(object)) + i64::from(natives > 1 && torch.keeps_python_objects());
        natives > 1 + explained.native || object.references() > explained.python + unseen
    }

    /// Marks the blocks that some `variables` and `others` lead to, but that are kept without them.
    pub fn mark_shared(
        &mut self,
        variables: &[Root<'p>],
        others: &[Object<'p>],
        referrers: Referrers,
    ) {
        let mut starts = Vec::from_iter(variables.iter().map(|root| root.0));
        starts.retain(|&start| self.admit(start).is_some());
        let Some(mut region) = self.region(starts.into_iter().chain(others.iter().copied())) else {
            return self
                .blocks
                .all
                .iter_mut()
                .for_each(|block| block.shared = true);
        };
        let mut tensors = Map::<_, Vec<_>>::default();
        for &object in region
            .keys()
            .take_while(|_| self.scene.budget.has_a_moment())
        {
            let blocks = self
                .scene
                .torch
                .is_tensor(object)
                .then(|| self.blocks_of(object));
            for (block, _) in blocks
                .into_iter()
                .flatten()
                .filter(|it| it.1.tensor == object)
            {
                tensors.entry(block).or_default().push(object);
            }
        }
        tensors.retain(|&block, _| self.blocks[block].claim.is_none());
        if tensors.is_empty() {
            return;
        }
        if referrers == Referrers::AnyObject {
            self.count_all_referrers(&mut region);
        }
        for (object, holder) in variables {
            let is_counted =
                referrers == Referrers::AnyObject && self.names.holders[*holder].scope.is_none();
            region
                .entry(*object)
                .and_modify(|it| it.python += i64::from(!is_counted));
        }
        let kept = self.kept_elsewhere(&region);
        for (block, tensors) in tensors {
            let is_aliased =
                || self.scene.torch.storage_use_count(tensors[0]) > Some(tensors.len() as u64);
            let is_shared = !self.scene.budget.has_a_moment()
                || tensors.iter().any(|it| kept.contains_key(it))
                || is_aliased();
            self.blocks[block].shared = is_shared;
        }
    }

    /// The objects with references that are not explained, and all that they lead to.
    fn kept_elsewhere(&mut self, region: &Region<'p>) -> Set<Object<'p>> {
        let budget = self.scene.budget;
        let all = region.iter().take_while(|_| budget.has_a_moment());
        let mut waiting = Vec::from_iter(
            all.filter(|it| self.is_kept_elsewhere(*it.0, *it.1))
                .map(|it| *it.0),
        );
        let mut kept = Set::default();
        while let Some(object) = waiting.pop().filter(|_| budget.has_a_moment()) {
            if let Some(explained) = region.get(&object)
                && budget.require(kept.try_reserve(1).is_ok())
                && kept.insert(object, ()).is_none()
            {
                waiting.extend(
                    self.links(object, explained.is_node)
                        .into_iter()
                        .map(|link| link.0),
                );
            }
        }
        kept
    }
}
