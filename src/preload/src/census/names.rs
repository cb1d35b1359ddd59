//! The way by which each object was reached, and what the user would type to get there.
//!
//! A name can be the user's data, as in `sessions[customer]`. So only what code spells out is told.

use gpuwatch_trace::{HolderState, Through};

use super::holders::{HolderId, Holders, Step};
use super::program::{Program, is_name};
use super::properties::{Properties, getters};
use super::python::{Class, Object, Set};
use crate::hash::Map;

/// A dictionary with more keys than this holds data, and is not a record with named fields.
const MOST_KEYS: usize = 12;
/// Likewise for an object's attributes, or a package's globals.
const MOST_ATTRIBUTES: usize = 2000;

/// An object with neither is one that the walk must not enter.
#[derive(Clone, Copy, Default)]
struct Way<'p> {
    parent: Option<Object<'p>>,
    holder: Option<HolderId>,
}

pub struct Names<'p> {
    pub holders: Holders<'p>,
    program: &'p Program<'p>,
    ways: Map<Object<'p>, Way<'p>>,
    /// The names in the user's functions, and in the methods of the classes that were asked about.
    spelled: Set<&'p str>,
    classes: Set<Class<'p>>,
    properties: Properties<'p>,
    by_property: Map<(Object<'p>, Object<'p>), &'p str>,
}

pub fn is_exception(class: Class) -> bool {
    class.is_exception() || class.full_name() == c"traceback"
}

fn is_thread_local(object: Object) -> bool {
    object
        .class()
        .ancestors()
        .any(|it| it.full_name() == c"_thread._local")
}

impl<'p> Names<'p> {
    pub fn new(program: &'p Program<'p>) -> Self {
        let names = program.functions().iter().flat_map(|code| code.names());
        Self {
            holders: Holders::default(),
            program,
            ways: Map::default(),
            spelled: names.map(|name| (name, ())).collect(),
            classes: Set::default(),
            properties: Properties::new(program),
            by_property: Map::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.ways.len()
    }

    pub fn has(&self, object: Object<'p>) -> bool {
        self.ways.contains_key(&object)
    }

    pub fn make_room(&mut self) -> bool {
        self.ways.try_reserve(1).is_ok()
    }

    /// Keeps the walk out of an object, if it has not been there.
    pub fn bar(&mut self, object: Object<'p>) {
        self.ways.entry(object).or_default();
    }

    pub fn forget(&mut self, object: Object<'p>) {
        self.ways.remove(&object);
    }

    pub fn reached(&mut self, object: Object<'p>, parent: Object<'p>) {
        let way = Way {
            parent: Some(parent),
            holder: None,
        };
        self.ways.insert(object, way);
    }

    /// Gives an object its holder outright, as for a variable's value.
    pub fn name(&mut self, object: Object<'p>, holder: HolderId) -> HolderId {
        let holder = self.for_sort(holder, object);
        self.ways.entry(object).or_default().holder = Some(holder);
        holder
    }

    /// Works out the name of an object that has been reached.
    pub fn holder(&mut self, object: Object<'p>) -> HolderId {
        let (mut chain, mut parent) = (Vec::new(), object);
        let mut holder = loop {
            match self.ways[&parent] {
                Way {
                    holder: Some(holder),
                    ..
                } => break holder,
                Way { parent: above, .. } => {
                    chain.push(parent);
                    parent = above.expect("the walk goes on only from what it has reached");
                }
            }
        };
        for child in chain.into_iter().rev() {
            if !self.holders[holder].closed {
                holder = self.step(holder, parent, child);
            }
            (holder, parent) = (self.name(child, holder), child);
        }
        holder
    }

    fn for_sort(&mut self, holder: HolderId, object: Object<'p>) -> HolderId {
        let class = object.class();
        if is_exception(class) {
            self.holders.through(holder, Through::Exception)
        } else if class.full_name() == c"functools._lru_cache_wrapper"
            && !self.holders[holder].closed
        {
            let cache = self.holders.in_state(holder, HolderState::Cache);
            let code = object.field("__wrapped__").and_then(Object::unwrapped_code);
            self.holders[cache].line = code.map(|code| (code, code.first_line()));
            cache
        } else {
            holder
        }
    }

    fn step(&mut self, holder: HolderId, parent: Object<'p>, child: Object<'p>) -> HolderId {
        if let Some(&name) = self.by_property.get(&(parent, child)) {
            return self
                .holders
                .then(holder, Some(Step::Attribute(name)), Some(parent.class()));
        }
        let above = |object| self.ways.get(&object).and_then(|way| way.parent);
        let (grandparent, is_table) = (above(parent), parent.is_exactly(c"dict"));
        // An instance's dictionary has no name of its own, nor have a thread-local's.
        let is_unnamed = child.is_exactly(c"dict")
            && (parent.own_dict() == Some(child)
                || is_thread_local(parent)
                || is_table && grandparent.is_some_and(is_thread_local));
        if is_unnamed {
            return holder;
        }
        let instance = grandparent
            .filter(|_| is_table)
            .and_then(|it| match it.own_dict() {
                Some(table) if table == parent => Some(it),
                _ => above(it).filter(|&it| is_thread_local(it)),
            });
        let step = match instance {
            // A generator's frame, before 3.11.
            _ if child.is_exactly(c"frame") => None,
            Some(instance) => Some(
                self.in_table(instance, parent, child)
                    .unwrap_or(Step::AnyAttribute),
            ),
            None => self
                .field(parent, child)
                .or_else(|| self.item(parent, child)),
        };
        self.holders
            .then(holder, step, Some(instance.unwrap_or(parent).class()))
    }

    fn in_table(
        &mut self,
        instance: Object<'p>,
        table: Object<'p>,
        child: Object<'p>,
    ) -> Option<Step<'p>> {
        let (key, _) = table
            .items()
            .take(MOST_ATTRIBUTES)
            .find(|item| item.1 == child)?;
        let class = instance.class();
        Some(match key.text() {
            // Code assigns the globals of a module.
            Some(name) if class.full_name() == c"module" && is_name(name) => Step::Attribute(name),
            Some(name) => self.attribute(instance.as_class().unwrap_or(class), name),
            None => Step::AnyAttribute,
        })
    }

    /// The attribute of `parent` that is `child`.
    pub fn field(&mut self, parent: Object<'p>, child: Object<'p>) -> Option<Step<'p>> {
        if parent.is_exactly(c"list") || parent.is_exactly(c"tuple") || parent.is_exactly(c"dict") {
            return None;
        }
        let own = parent
            .own_dict()
            .and_then(|table| self.in_table(parent, table, child));
        let slot = || parent.slots().into_iter().find(|slot| slot.1 == child);
        own.or_else(|| slot().map(|(name, _)| Step::Attribute(name)))
    }

    /// The step to an attribute, which has no name if that could be data.
    pub fn attribute(&mut self, class: Class<'p>, name: &'p str) -> Step<'p> {
        match is_name(name) && self.is_spelled(class, name) {
            true => Step::Attribute(name),
            false => Step::AnyAttribute,
        }
    }

    /// What an instance's plain properties give and has not been reached. It will go by their names.
    pub fn through_properties(&mut self, instance: Object<'p>) -> Vec<Object<'p>> {
        let mut values = self.properties.values(instance);
        values.retain(|it| it.1.may_refer() && !self.has(it.1));
        for &(name, value) in &values {
            self.by_property.entry((instance, value)).or_insert(name);
        }
        values.into_iter().map(|it| it.1).collect()
    }

    fn is_spelled(&mut self, class: Class<'p>, name: &'p str) -> bool {
        for base in class.ancestors() {
            if !self.spelled.contains_key(name) && self.classes.insert(base, ()).is_none() {
                let declared = base.dict().into_iter().flat_map(Object::named_items);
                let words = base
                    .own_methods()
                    .chain(getters(base).map(|getter| getter.1))
                    .flat_map(|code| code.constant_texts().chain(code.names()));
                self.spelled
                    .extend(words.chain(declared.map(|it| it.0)).map(|word| (word, ())));
            }
        }
        self.spelled.contains_key(name) || self.program.has_constant(name)
    }

    fn item(&self, parent: Object<'p>, child: Object<'p>) -> Option<Step<'p>> {
        let class = parent.class();
        let is_container = class.is_list()
            || class.is_tuple()
            || class.is_dict()
            || class.has_ancestor(|name| matches!(name, "set" | "frozenset" | "deque"));
        is_container.then(|| self.key(parent, child).map_or(Step::AnyItem, Step::Key))
    }

    /// A key is told if it is a constant of the user's code and a field's name: the code picks
    /// items by it, or the dictionary is a record of lists or of unlike things.
    fn key(&self, table: Object<'p>, child: Object<'p>) -> Option<&'p str> {
        let items = Vec::from_iter(table.items().take(MOST_KEYS + 1));
        let key = items.iter().find(|item| item.1 == child)?.0.text()?;
        let is_record =
            || child.is_exactly(c"list") || items.iter().any(|it| it.1.class() != child.class());
        let is_field = items.len() <= MOST_KEYS
            && self.program.has_constant(key)
            && (is_record() || self.program.picks_by(key));
        is_field.then_some(key)
    }
}
