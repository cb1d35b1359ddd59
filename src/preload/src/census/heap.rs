//! The last resort: tensors that no variable of the job's leads to.
//!
//! They are in a cycle that awaits collection, on the interpreter's stack, or in a package's own
//! tables. The collector is never run, as that would free them and run their finalisers.

use gpuwatch_trace::{HolderState, TensorRole, Through};

use super::blocks::Claim;
use super::bytecode::Statement;
use super::calls::Calls;
use super::holders::{Holder, HolderId, Step};
use super::program::is_name;
use super::python::{LARGEST_HEAP, Object, Set};
use super::walk::{Referrers, Sort, Walk};
use crate::hash::Map;

/// Most cycles are young, and among a few objects they are found in a tenth of the time.
const RECENT: usize = 30_000;
/// The share of the bytes that must be unnamed for a search to be worth the pause.
const WORTH_A_SEARCH: f64 = 0.03;
/// At a peak the running operator has its result to itself, and the job pays for every search.
const WORTH_AT_PEAKS: u64 = 1 << 30;
const MOST_CLASSES: usize = 4;

type Edges<'p> = Map<Object<'p>, Vec<Object<'p>>>;

/// All that an object leads to, the nearest first, each with the one that led to it.
fn reach<'p>(
    start: Object<'p>,
    next: impl Fn(Object<'p>) -> Vec<Object<'p>>,
) -> Vec<(Object<'p>, usize)> {
    let (mut found, mut seen, mut place) = (vec![(start, 0)], Set::from_iter([(start, ())]), 0);
    while let Some(&(object, _)) = found.get(place) {
        let new = next(object)
            .into_iter()
            .filter(|&it| seen.insert(it, ()).is_none());
        found.extend(new.map(|it| (it, place)));
        place += 1;
    }
    found
}

pub struct Search<'p, 'w> {
    pub walk: &'w mut Walk<'p>,
    /// The thread that waits, and the holder of its running call.
    pub paused: Option<(&'w Calls<'p>, HolderId)>,
    pub in_backward: bool,
}

impl<'p> Search<'p, '_> {
    fn is_worth_it(&self) -> bool {
        self.walk.blocks.share_left(self.in_backward) > WORTH_A_SEARCH
    }

    pub fn run(mut self, at_peak: bool) {
        // A model that is being built reaches one peak after another, and no search would name it.
        let mut frames = self.paused.iter().flat_map(|paused| &paused.0.frames);
        if !self.is_worth_it() || (at_peak && frames.any(|frame| frame.code.name() == "__init__")) {
            return;
        }
        let (pause, budget) = (self.walk.scene.pause, self.walk.scene.budget);
        self.walk.frontier.postponed.clear();
        let mut lost = self.among(&pause.heap(RECENT, || true).0);
        if self.is_worth_it() && (self.walk.blocks.unnamed > WORTH_AT_PEAKS || !at_peak) {
            let (everything, is_all) = pause.heap(LARGEST_HEAP, || budget.has_a_moment());
            budget.require(is_all);
            lost = self.among(&everything);
            if !lost.is_empty() && self.is_worth_it() {
                self.in_packages();
            }
        }
        // A model that is still being built is only on the interpreter's stack.
        for weight in lost
            .into_iter()
            .filter(|&it| self.walk.scene.torch.is_parameter(it))
        {
            for (block, _) in self.walk.blocks_of(weight) {
                self.walk.blocks.claim(
                    block,
                    Claim {
                        role: Some(TensorRole::Weights),
                        ..Claim::default()
                    },
                );
            }
        }
    }

    fn is_lost(&mut self, object: Object<'p>) -> bool {
        let walk = &mut *self.walk;
        walk.sort_of(object) == Sort::Tensor
            && !walk.names.has(object)
            && walk
                .blocks_of(object)
                .iter()
                .any(|it| walk.blocks[it.0].claim.is_none())
    }

    /// Names what it can of the tensors among some objects, and returns the rest.
    fn among(&mut self, objects: &[Object<'p>]) -> Vec<Object<'p>> {
        let budget = self.walk.scene.budget;
        let all = objects
            .iter()
            .copied()
            .take_while(|_| budget.has_a_moment());
        let mut lost = Vec::from_iter(all.filter(|&it| self.is_lost(it)));
        if let Some(outside) = (!lost.is_empty())
            .then(|| self.outside_references(objects))
            .flatten()
        {
            self.on_stack(objects, &outside);
            lost.retain(|&it| budget.has_a_moment() && self.is_lost(it));
            if !lost.is_empty() && self.is_worth_it() {
                let garbage = self.garbage(outside);
                self.in_cycles(&garbage, &lost);
                lost.retain(|&it| budget.has_a_moment() && self.is_lost(it));
            }
        }
        lost
    }

    /// For each object that has not been reached, the references that the others do not explain.
    fn outside_references(&self, objects: &[Object<'p>]) -> Option<Map<Object<'p>, i64>> {
        let (walk, mut counts) = (&*self.walk, Map::default());
        let budget = walk.scene.budget;
        budget
            .require(counts.try_reserve(objects.len()).is_ok())
            .then_some(())?;
        let unreached = || objects.iter().copied().filter(|&it| !walk.names.has(it));
        for object in unreached() {
            budget
                .has_a_moment()
                .then(|| counts.insert(object, object.references()))?;
        }
        for object in unreached() {
            budget.has_a_moment().then_some(())?;
            object.each_referent(|child| {
                let count = child.class().is_collected().then(|| counts.get_mut(&child));
                count.flatten().into_iter().for_each(|count| *count -= 1);
                true
            });
        }
        Some(counts)
    }

    /// Those that nothing outside leads to, as the collector would find them. None if time ran out.
    fn garbage(&self, mut counts: Map<Object<'p>, i64>) -> Set<Object<'p>> {
        let (budget, mut waiting) = (self.walk.scene.budget, Vec::new());
        if !budget.require(waiting.try_reserve_exact(counts.len()).is_ok()) {
            return Set::default();
        }
        waiting.extend(
            counts
                .extract_if(|_, count| *count > 0)
                .map(|entry| entry.0),
        );
        while let Some(object) = waiting.pop() {
            if !budget.has_a_moment() {
                return Set::default();
            }
            object.each_referent(|child| {
                let is_new = child.class().is_collected() && counts.remove(&child).is_some();
                waiting.extend(is_new.then_some(child));
                true
            });
        }
        counts.into_keys().map(|object| (object, ())).collect()
    }

    /// The unfinished result of a comprehension, and operands such as `y` in `model(x).sum()`.
    fn on_stack(&mut self, objects: &[Object<'p>], outside: &Map<Object<'p>, i64>) {
        let Some((thread, running)) = self.paused else {
            return;
        };
        let (scene, walk) = (self.walk.scene, &mut *self.walk);
        let stacks = Vec::from_iter(thread.frames.iter().map(|frame| frame.operands()));
        let any = Set::from_iter(
            stacks
                .iter()
                .flat_map(|stack| stack.keys().map(|&it| (it, ()))),
        );
        let mut operands = Vec::from_iter(
            objects
                .iter()
                .copied()
                .filter(|it| any.contains_key(&it.address())),
        );
        operands.retain(|it| outside.get(it) == Some(&it.references()));
        for (&frame, stack) in thread.callers().iter().zip(&stacks).rev() {
            let is_building =
                |ahead: &[Statement]| ahead.first().is_some_and(|it| it.in_comprehension);
            if scene.program.is_users(frame.code) && scene.program.reader.ahead(frame, is_building)
            {
                let line = Some((frame.code, frame.line()));
                let holder = walk.names.holders.add(Holder {
                    line,
                    ..Holder::at(&[Step::Comprehension])
                });
                let own = operands
                    .iter()
                    .filter(|it| stack.contains_key(&it.address()));
                let results = own.filter(|it| it.is_exactly(c"list") || it.is_exactly(c"dict"));
                walk.turn(results.map(|&it| (it, holder)).collect());
                walk.finish();
            }
        }
        if !self.in_backward {
            operands.retain(|&it| scene.torch.is_tensor(it) && walk.autograd(it).0.is_some());
            walk.turn(operands.into_iter().map(|it| (it, running)).collect());
        }
    }

    /// The cycle that keeps a tensor and that no other keeps, from its instance nearest to the
    /// tensor. An instance of the user's own class goes before a package's.
    fn cycle_above(
        &self,
        tensor: Object<'p>,
        garbage: &Set<Object<'p>>,
        referrers: &Edges<'p>,
    ) -> Option<Vec<Object<'p>>> {
        let (program, budget) = (self.walk.scene.program, self.walk.scene.budget);
        let up = |object| {
            referrers
                .get(&object)
                .filter(|_| budget.has_a_moment())
                .cloned()
                .unwrap_or_default()
        };
        let down = |object: Object<'p>| {
            let children = budget
                .has_a_moment()
                .then(|| object.referents(usize::MAX).0);
            Vec::from_iter(
                children
                    .into_iter()
                    .flatten()
                    .filter(|it| garbage.contains_key(it)),
            )
        };
        let members = |start, next: &dyn Fn(Object<'p>) -> Vec<Object<'p>>| {
            Set::from_iter(reach(start, next).into_iter().map(|it| (it.0, ())))
        };
        let ancestors = Vec::from_iter(reach(tensor, up).into_iter().map(|it| it.0));
        let mut top = *ancestors.last()?;
        let cycle = loop {
            let (above, below) = (members(top, &up), members(top, &down));
            match ancestors
                .iter()
                .rfind(|it| above.contains_key(it) && !below.contains_key(it))
            {
                Some(&higher) => top = budget.has_time().then_some(higher)?,
                None => break above,
            }
        };
        let rank = |object: &&Object<'p>| {
            (
                !program.is_users_class(object.class()),
                !is_instance(object),
            )
        };
        let first = *ancestors
            .iter()
            .filter(|it| cycle.contains_key(it))
            .min_by_key(rank)?;
        let tree = reach(first, |object| {
            Vec::from_iter(down(object).into_iter().filter(|it| cycle.contains_key(it)))
        });
        let last = tree.iter().position(|it| down(it.0).contains(&first))?;
        let back = std::iter::successors(Some(last), |&place| (place > 0).then(|| tree[place].1));
        let mut path = Vec::from_iter(back.map(|place| tree[place].0));
        path.reverse();
        Some(path)
    }

    fn cycle_holder(
        &mut self,
        cycle: &[Object<'p>],
        known: &mut Map<Vec<&'p str>, HolderId>,
    ) -> HolderId {
        let mut classes = Vec::new();
        for object in cycle
            .iter()
            .filter(|it| is_instance(it) || !is_instance(&cycle[0]))
        {
            let name = Some(object.class().name())
                .filter(|name| is_name(name))
                .unwrap_or("object");
            classes
                .extend((classes.len() < MOST_CLASSES && !classes.contains(&name)).then_some(name));
        }
        let names = &mut self.walk.names;
        *known.entry(classes).or_insert_with_key(|classes| {
            let first = Some(cycle[0]).filter(is_instance);
            // The next may be its dictionary.
            let mut next = cycle.iter().cycle().skip(1).take(2);
            let link = first.and_then(|first| next.find_map(|&it| names.field(first, it)?.name()));
            names.holders.add(Holder {
                cycle: classes.clone(),
                owner: first.map(Object::class),
                link,
                ..Holder::whole(
                    &[Step::Variable(classes[0])],
                    Through::Cycle,
                    HolderState::Held,
                )
            })
        })
    }

    fn in_cycles(&mut self, garbage: &Set<Object<'p>>, lost: &[Object<'p>]) {
        let (budget, mut referrers) = (self.walk.scene.budget, Edges::default());
        if !budget.require(referrers.try_reserve(garbage.len() + lost.len()).is_ok()) {
            return;
        }
        for &object in garbage.keys().take_while(|_| budget.has_a_moment()) {
            for child in object.referents(usize::MAX).0 {
                if garbage.contains_key(&child) || self.walk.sort_of(child) == Sort::Tensor {
                    referrers.entry(child).or_default().push(object);
                }
            }
        }
        let lost = Vec::from_iter(lost.iter().copied().filter(|it| referrers.contains_key(it)));
        if lost.is_empty() {
            return;
        }
        self.walk.mark_shared(
            &[],
            &Vec::from_iter(garbage.keys().copied()),
            Referrers::Stale,
        );
        let mut known = Map::default();
        for tensor in lost.into_iter().take_while(|_| budget.has_a_moment()) {
            if let Some(cycle) = self
                .is_lost(tensor)
                .then(|| self.cycle_above(tensor, garbage, &referrers))
                .flatten()
            {
                let holder = self.cycle_holder(&cycle, &mut known);
                self.walk
                    .turn(cycle.into_iter().map(|object| (object, holder)).collect());
                self.walk.finish();
            }
        }
    }

    /// Goes on from the globals of every package.
    fn in_packages(&mut self) {
        let walk = &mut *self.walk;
        walk.enters_packages = true;
        for module in walk
            .scene
            .program
            .modules
            .iter()
            .filter(|module| !module.is_users)
        {
            let holder = walk
                .names
                .holders
                .add(Holder::at(&[Step::Variable(module.name)]));
            walk.names.name(module.object, holder);
            walk.names.reached(module.namespace, module.object);
            walk.enter(module.namespace, Sort::Plain);
        }
        walk.run();
        walk.finish();
    }
}

fn is_instance(object: &Object) -> bool {
    !matches!(object.class().package(), "builtins" | "collections")
}
