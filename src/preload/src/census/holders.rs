//! Holders: the expressions that lead to tensors. All the items of a list share one.

use std::ops::{Index, IndexMut};

use gpuwatch_trace::{HolderState, Through};

use super::python::{Class, Code};
use crate::hash::Map;

const MOST_STEPS: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Step<'p> {
    Variable(&'p str),
    /// A variable and its attribute, where that is what the user would delete.
    Member(&'p str, &'p str),
    Attribute(&'p str),
    AnyAttribute,
    Key(&'p str),
    AnyItem,
    /// A call that is running.
    Call,
    /// The unfinished result of a comprehension.
    Comprehension,
}

impl<'p> Step<'p> {
    pub fn spelling(self) -> String {
        match self {
            Self::Variable(name) => name.into(),
            Self::Member(owner, name) => format!("{owner}.{name}"),
            Self::Attribute(name) => format!(".{name}"),
            Self::AnyAttribute => ".*".into(),
            Self::Key(key) => format!("['{key}']"),
            Self::AnyItem => "[*]".into(),
            Self::Call => "(...)".into(),
            Self::Comprehension => "[...]".into(),
        }
    }

    pub fn name(self) -> Option<&'p str> {
        match self {
            Self::Variable(name)
            | Self::Member(_, name)
            | Self::Attribute(name)
            | Self::Key(name) => Some(name),
            _ => None,
        }
    }
}

pub fn spell(path: &[Step]) -> Vec<String> {
    path.iter().map(|step| step.spelling()).collect()
}

pub type Line<'p> = (Code<'p>, u32);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HolderId(u32);

#[derive(Default)]
pub struct Holder<'p> {
    pub path: Vec<Step<'p>>,
    pub through: Through,
    pub state: HolderState,
    /// What lies further on goes by this name too.
    pub closed: bool,
    /// The function whose local variable it is, and the class whose attribute it ends with.
    pub scope: Option<Code<'p>>,
    pub owner: Option<Class<'p>>,
    /// The line that stands for it, where no search for stores is needed.
    pub line: Option<Line<'p>>,
    pub cycle: Vec<&'p str>,
    pub link: Option<&'p str>,
    pub models: u32,
    pub scalar: bool,
    pub direct: bool,
    pub parent: Option<HolderId>,
}

impl<'p> Holder<'p> {
    pub fn at(path: &[Step<'p>]) -> Self {
        Self {
            path: path.to_vec(),
            ..Self::default()
        }
    }

    /// One that names all that lies behind it.
    pub fn whole(path: &[Step<'p>], through: Through, state: HolderState) -> Self {
        Self {
            through,
            state,
            closed: true,
            ..Self::at(path)
        }
    }

    pub fn is_plain(&self) -> bool {
        (self.through, self.state) == (Through::Reference, HolderState::Held)
    }

    /// Whether the job has finished with it.
    pub fn is_stale(&self) -> bool {
        matches!(self.through, Through::Exception | Through::Cycle)
            || matches!(self.state, HolderState::Replaced | HolderState::History)
    }
}

type Variant<'p> = (HolderId, Option<Step<'p>>, Through, HolderState);

#[derive(Default)]
pub struct Holders<'p> {
    all: Vec<Holder<'p>>,
    variants: Map<Variant<'p>, HolderId>,
}

impl<'p> Index<HolderId> for Holders<'p> {
    type Output = Holder<'p>;

    fn index(&self, id: HolderId) -> &Holder<'p> {
        &self.all[id.0 as usize]
    }
}

impl IndexMut<HolderId> for Holders<'_> {
    fn index_mut(&mut self, id: HolderId) -> &mut Self::Output {
        &mut self.all[id.0 as usize]
    }
}

impl<'p> Holders<'p> {
    pub fn add(&mut self, holder: Holder<'p>) -> HolderId {
        self.all.push(holder);
        HolderId(self.all.len() as u32 - 1)
    }

    /// One without a step is closed.
    fn variant(&mut self, key: Variant<'p>) -> HolderId {
        if let Some(&known) = self.variants.get(&key) {
            return known;
        }
        let (parent, step, through, state) = key;
        let path = Vec::from_iter(self[parent].path.iter().copied().chain(step));
        let id = self.add(Holder {
            closed: step.is_none() || path.len() >= MOST_STEPS,
            path,
            through,
            state,
            scope: self[parent].scope,
            owner: self[parent].owner,
            line: self[parent].line,
            parent: Some(parent),
            ..Holder::default()
        });
        self.variants.insert(key, id);
        id
    }

    /// One step further, from an instance of `owner`. `None` is a step that cannot be typed.
    pub fn then(
        &mut self,
        id: HolderId,
        step: Option<Step<'p>>,
        owner: Option<Class<'p>>,
    ) -> HolderId {
        if self[id].closed {
            return id;
        }
        let further = self.variant((id, step, self[id].through, self[id].state));
        if matches!(step, Some(Step::Attribute(_) | Step::AnyAttribute)) && owner.is_some() {
            self[further].owner = owner;
        }
        further
    }

    /// The same expression, for what it keeps in another way.
    pub fn through(&mut self, id: HolderId, through: Through) -> HolderId {
        match self[id].through {
            Through::Reference => self.variant((id, None, through, self[id].state)),
            _ => id,
        }
    }

    pub fn in_state(&mut self, id: HolderId, state: HolderState) -> HolderId {
        self.variant((id, None, self[id].through, state))
    }

    /// The same expression, for memory that something else keeps as well.
    pub fn not_stale(&mut self, id: HolderId) -> HolderId {
        let through = match self[id].through {
            _ if !self[id].is_stale() => return id,
            Through::Graph => Through::Graph,
            _ => Through::Reference,
        };
        self.variant((id, None, through, HolderState::Held))
    }

    /// The outermost container of many that it lies in.
    pub fn collection(&self, id: HolderId) -> Option<HolderId> {
        let chain = std::iter::successors(Some(id), |&it| self[it].parent);
        let many = chain.filter(|&it| self[it].path.last() == Some(&Step::AnyItem));
        many.last()
            .filter(|_| self[id].through == Through::Reference)
    }
}
