//! Packages' properties that only return an attribute, such as `trainer.lightning_module`. They
//! are the public way to much that is kept privately. Their code is read, and never run.

use std::rc::Rc;

use super::program::Program;
use super::python::{Class, Code, Object};
use crate::hash::Map;

/// A getter with more names than this does more than return an attribute.
const MOST_NAMES: usize = 3;
const DEEPEST: u32 = 4;

/// A property's name, and the attributes that its getter reads in turn.
type Plain<'p> = (&'p str, Vec<&'p str>);

/// Those that a class defines itself.
pub fn getters(class: Class<'_>) -> impl Iterator<Item = (&str, Code<'_>)> {
    let members = class.dict().into_iter().flat_map(Object::named_items);
    let properties = members.filter(|member| member.1.is_exactly(c"property"));
    properties.filter_map(|(name, it)| Some((name, it.slot("fget")?.unwrapped_code()?)))
}

pub struct Properties<'p> {
    program: &'p Program<'p>,
    known: Map<Class<'p>, Rc<[Plain<'p>]>>,
}

impl<'p> Properties<'p> {
    pub fn new(program: &'p Program<'p>) -> Self {
        let known = Map::default();
        Self { program, known }
    }

    /// The user's own are left out, as the lines that store into an attribute use its own name.
    fn of(&mut self, class: Class<'p>) -> Rc<[Plain<'p>]> {
        let program = self.program;
        let plain = |(name, getter): (&'p str, Code<'p>)| {
            let is_public = !name.starts_with('_') && !program.is_users(getter);
            let is_short = is_public && getter.names().len() <= MOST_NAMES;
            let attributes = is_short.then(|| program.reader.returned_attributes(getter))??;
            let is_in_force = class.lookup(name)?.slot("fget")?.unwrapped_code() == Some(getter);
            is_in_force.then_some((name, attributes))
        };
        let find = || {
            class
                .ancestors()
                .flat_map(getters)
                .filter_map(plain)
                .collect()
        };
        self.known.entry(class).or_insert_with(find).clone()
    }

    fn follow(&mut self, from: Object<'p>, path: &[&str], depth: u32) -> Option<Object<'p>> {
        path.iter().try_fold(from, |object, &name| {
            let own = self.of(object.class());
            match own.iter().find(|property| property.0 == name) {
                Some((_, path)) => self.follow(object, path, depth.checked_sub(1)?),
                None if object.class().lookup(name).is_some_and(|it| it.may_refer()) => None,
                None => object.field(name),
            }
        })
    }

    /// What an instance's plain properties would return.
    pub fn values(&mut self, instance: Object<'p>) -> Vec<(&'p str, Object<'p>)> {
        let own = self.of(instance.class());
        let value = |(name, path): &Plain<'p>| Some((*name, self.follow(instance, path, DEEPEST)?));
        own.iter().filter_map(value).collect()
    }
}
