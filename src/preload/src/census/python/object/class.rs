//! Classes, read from their structures: asking one would run its metaclass.

use std::ffi::{CStr, c_char, c_int};

use super::Object;
use super::code::Code;

type Visit = extern "C" fn(usize, usize) -> c_int;
type Traverse = unsafe extern "C" fn(usize, Visit, usize) -> c_int;
type DescriptorGet = unsafe extern "C" fn(usize, usize, usize) -> usize;
type Describe = unsafe extern "C" fn(usize) -> usize;

/// `PyTypeObject` after the header, as it is from 3.9 to 3.14.
#[repr(C)]
struct Type {
    _size: usize,
    name: *const c_char,
    _before_str: [usize; 13],
    describe: Option<Describe>,
    _before_flags: [usize; 3],
    flags: u64,
    _doc: usize,
    traverse: Option<Traverse>,
    _before_members: [usize; 6],
    members: *const Member,
    _before_dict: [usize; 2],
    dict: usize,
    descriptor_get: Option<DescriptorGet>,
    _descriptor_set: usize,
    dict_offset: isize,
    _before_mro: [usize; 6],
    mro: usize,
}

/// `PyMemberDef`.
#[repr(C)]
struct Member {
    name: *const c_char,
    kind: c_int,
    offset: usize,
    _rest: [usize; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class<'p>(Object<'p>);

macro_rules! flags {
    ($($name:ident = $bit:literal,)*) => {$(
        pub fn $name(self) -> bool {
            self.fields().flags & 1 << $bit != 0
        }
    )*};
}

impl<'p> Class<'p> {
    /// # Safety
    /// The address must be that of a type which something keeps throughout the pause.
    pub(super) unsafe fn at(address: usize) -> Self {
        // SAFETY: the caller vouches for it, so it is not 0.
        Self(unsafe { Object::at(address).unwrap_unchecked() })
    }

    fn fields(self) -> &'p Type {
        // SAFETY: it is a type, and none of these fields changes during a pause.
        unsafe { &*(self.0.body() as *const Type) }
    }

    flags! {
        has_managed_dict = 4,
        is_heap_type = 9,
        is_collected = 14,
        is_integer = 24,
        is_list = 25,
        is_tuple = 26,
        is_text = 28,
        is_dict = 29,
        is_exception = 30,
        is_metaclass = 31,
    }

    pub(super) fn traverse(self) -> Option<Traverse> {
        self.fields().traverse
    }

    pub(super) fn descriptor_get(self) -> Option<DescriptorGet> {
        self.fields().descriptor_get
    }

    pub(super) fn describer(self) -> Option<Describe> {
        self.fields().describe.filter(|_| !self.is_heap_type())
    }

    /// Where its instances have their dictionaries, if they have any. Not positive if that varies.
    pub fn dict_offset(self) -> Option<isize> {
        let offset = self.fields().dict_offset;
        match self.has_managed_dict() {
            true => Some(0),
            false => (offset != 0).then_some(offset),
        }
    }

    /// With its module, for one that is written in C.
    pub fn full_name(self) -> &'p CStr {
        // SAFETY: every type has a name.
        unsafe { CStr::from_ptr(self.fields().name) }
    }

    pub fn name(self) -> &'p str {
        let full = self.full_name().to_str().unwrap_or("object");
        full.rsplit('.').next().unwrap_or(full)
    }

    /// The first part of its module's name.
    pub fn package(self) -> &'p str {
        let declared = self.dict().and_then(|dict| dict.item("__module__")?.text());
        let in_name = || Some(self.full_name().to_str().ok()?.rsplit_once('.')?.0);
        let module = declared.or_else(in_name).unwrap_or("builtins");
        module.split('.').next().unwrap_or(module)
    }

    /// From 3.12 the interpreter's own classes have none here.
    pub fn dict(self) -> Option<Object<'p>> {
        // SAFETY: it is null, or a dictionary that the type keeps.
        unsafe { Object::at(self.fields().dict) }
    }

    /// Itself and its bases, in the order in which attributes are looked up.
    pub fn ancestors(self) -> impl Iterator<Item = Self> {
        // SAFETY: it is null, or a tuple that the type keeps.
        let order = unsafe { Object::at(self.fields().mro) };
        order
            .into_iter()
            .flat_map(Object::elements)
            .filter_map(Object::as_class)
    }

    pub fn derives_from(self, base: Self) -> bool {
        self == base || self.ancestors().any(|ancestor| ancestor == base)
    }

    pub fn has_ancestor(self, test: impl Fn(&str) -> bool) -> bool {
        self.ancestors().any(|ancestor| test(ancestor.name()))
    }

    /// An attribute as it is stored.
    pub fn lookup(self, name: &str) -> Option<Object<'p>> {
        self.ancestors().find_map(|base| base.dict()?.item(name))
    }

    /// The code of the functions that it defines itself.
    pub fn own_methods(self) -> impl Iterator<Item = Code<'p>> {
        let values = self.dict().into_iter().flat_map(Object::items);
        values.filter_map(|(_, value)| value.unwrapped_code())
    }

    pub fn methods(self) -> impl Iterator<Item = Code<'p>> {
        self.ancestors().flat_map(Self::own_methods)
    }

    /// The names and offsets of the references that it adds to its instances.
    pub(super) fn members(self) -> Vec<(&'p str, usize)> {
        const REFERENCES: [c_int; 2] = [6, 16];
        let (mut next, mut found) = (self.fields().members, Vec::new());
        // SAFETY: the array is null, or ends with an entry that has no name.
        unsafe {
            while let Some(member) = next.as_ref().filter(|member| !member.name.is_null()) {
                let name = CStr::from_ptr(member.name).to_str().ok();
                let name = name.filter(|_| REFERENCES.contains(&member.kind));
                found.extend(name.map(|name| (name, member.offset)));
                next = next.add(1);
            }
        }
        found
    }
}
