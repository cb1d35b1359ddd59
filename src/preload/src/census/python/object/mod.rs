//! Any object: what it refers to, and the contents of the built-in ones.

mod class;
mod code;
mod native;

use std::ffi::{CStr, c_int};
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::stack::python;
pub use class::Class;
pub use code::Code;

/// An object that lives as long as the pause `'p`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Object<'p>(NonNull<u8>, PhantomData<&'p ()>);

impl Hash for Object<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.address() as u64);
    }
}

/// # Safety
/// The address must be that of an aligned word.
pub(super) unsafe fn word(address: usize) -> usize {
    // SAFETY: the caller vouches for it.
    unsafe { (address as *const usize).read_volatile() }
}

fn clear_error() {
    // SAFETY: it is called only where there is an `Object`, and so the GIL.
    unsafe { call!(c"PyErr_Clear"() -> ()) };
}

/// A new reference, which C has just returned.
pub struct Owned<'p>(Object<'p>);

impl Owned<'_> {
    /// `None` for Python's `None`, and for an error, which is cleared.
    ///
    /// # Safety
    /// The GIL is held, and `result` is a new reference or null.
    pub unsafe fn new(result: Option<usize>) -> Option<Self> {
        // SAFETY: the reference keeps it.
        let Some(object) = result.and_then(|result| unsafe { Object::at(result) }) else {
            clear_error();
            return None;
        };
        Some(Self(object)).filter(|owned| !owned.0.is_none())
    }

    pub fn get(&self) -> Object<'_> {
        self.0
    }
}

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        // SAFETY: the GIL is held, and the reference is ours.
        unsafe { call!(c"Py_DecRef"(self.0.address() => usize) -> ()) };
    }
}

impl<'p> Object<'p> {
    /// # Safety
    /// The address must be 0, or that of an object which something keeps throughout a pause `'p`.
    pub unsafe fn at(address: usize) -> Option<Self> {
        NonNull::new(address as *mut u8).map(|pointer| Self(pointer, PhantomData))
    }

    pub fn address(self) -> usize {
        self.0.as_ptr() as usize
    }

    /// The address of what follows the header that all objects have.
    pub fn body(self) -> usize {
        self.address() + python::object_header()
    }

    /// # Safety
    /// The word at that place after the header must be null or a reference.
    pub unsafe fn reference(self, place: usize) -> Option<Self> {
        // SAFETY: the caller vouches for it, and this object keeps the other.
        unsafe { Self::at(word(self.body() + 8 * place)) }
    }

    pub fn class(self) -> Class<'p> {
        // SAFETY: the header ends with the object's type, which it keeps.
        unsafe { Class::at(word(self.body() - 8)) }
    }

    /// Whether its class is this one of the interpreter's own, and no subclass.
    pub fn is_exactly(self, name: &CStr) -> bool {
        !self.class().is_heap_type() && self.class().full_name() == name
    }

    pub fn is_none(self) -> bool {
        self.is_exactly(c"NoneType")
    }

    pub fn references(self) -> i64 {
        let address = self.address();
        // SAFETY: these are the counts in the header. Without a GIL there are two, and flags.
        unsafe {
            match python::object_header() > 16 {
                true => {
                    i64::from(*((address + 12) as *const u32)) + (word(address + 16) as i64 >> 2)
                }
                false => i64::from(word(address) as u32),
            }
        }
    }

    /// Whether it can lead to other objects that can.
    pub fn may_refer(self) -> bool {
        // SAFETY: the GIL is held, and that is its signature.
        let is_tracked = || unsafe {
            call!(c"PyObject_GC_IsTracked"(self.address() => usize) -> c_int) == Some(1)
        };
        // Without a GIL, 3.13 takes classes out of the collector's lists.
        let is_class = || self.as_class().is_some_and(Class::is_heap_type);
        self.class().is_collected() && (is_tracked() || is_class())
    }

    /// Calls `visit` with what the collector would see it refer to, until that returns false.
    /// `visit` is called from C, and must not panic. Says whether it saw them all.
    pub fn each_referent(self, mut visit: impl FnMut(Self) -> bool) -> bool {
        type Visit<'a> = &'a mut dyn FnMut(usize) -> bool;
        extern "C" fn each(object: usize, visit: usize) -> c_int {
            // SAFETY: the state is the closure below, which outlives the traversal.
            c_int::from(!unsafe { (*(visit as *mut Visit))(object) })
        }
        let Some(traverse) = self.class().traverse().filter(|_| self.may_refer()) else {
            return true;
        };
        // SAFETY: a traversal passes objects that this one keeps.
        let mut visit: Visit = &mut |child| unsafe { Self::at(child) }.is_none_or(&mut visit);
        // SAFETY: the collector tracks the object, so it is whole, and this is its class's function.
        unsafe { traverse(self.address(), each, &raw mut visit as usize) == 0 }
    }

    /// Those of its first `most` referents that can lead further, and whether it has no more.
    pub fn referents(self, most: usize) -> (Vec<Self>, bool) {
        let (mut found, mut count) = (Vec::new(), 0);
        let is_all = self.each_referent(|child| {
            count += 1;
            let has_room = count <= most && found.try_reserve(1).is_ok();
            found.extend((has_room && child.may_refer()).then_some(child));
            has_room
        });
        (found, is_all)
    }

    /// For a `str` itself, and no subclass.
    pub fn text(self) -> Option<&'p str> {
        if !self.class().is_text() || self.class().is_heap_type() {
            return None;
        }
        let mut length = 0usize;
        // SAFETY: it is a `str`, which keeps its UTF-8 form.
        unsafe {
            let start = call!(c"PyUnicode_AsUTF8AndSize"(self.address() => usize, &mut length => &mut usize) -> *const u8)?;
            if start.is_null() {
                clear_error();
                return None;
            }
            Some(str::from_utf8_unchecked(std::slice::from_raw_parts(
                start, length,
            )))
        }
    }

    pub fn bytes(self) -> Option<&'p [u8]> {
        // SAFETY: a `bytes` has its length, its hash and then its data.
        let data =
            || unsafe { std::slice::from_raw_parts((self.body() + 16) as _, word(self.body())) };
        self.is_exactly(c"bytes").then(data)
    }

    /// For an `int` or a `bool` that is not negative.
    pub fn number(self) -> Option<u64> {
        // SAFETY: the GIL is held, and it is an `int`.
        let read =
            || unsafe { call!(c"PyLong_AsUnsignedLongLong"(self.address() => usize) -> u64) };
        let number = self.class().is_integer().then(read)??;
        if number == u64::MAX {
            clear_error();
        }
        Some(number).filter(|&number| number != u64::MAX)
    }

    /// The items of a list or a tuple. Anything else has none.
    pub fn elements(self) -> impl Iterator<Item = Self> {
        let (class, body) = (self.class(), self.body());
        // SAFETY: each has its length first, and a list then points to its items.
        let length = (class.is_list() || class.is_tuple()).then(|| unsafe { word(body) });
        // SAFETY: the place is within the length. An item is null while the object is being filled.
        let item = move |place| unsafe {
            Self::at(match class.is_list() {
                true => word(word(body + 8) + 8 * place),
                false => {
                    call!(c"PyTuple_GetItem"(self.address() => usize, place => usize) -> usize)?
                }
            })
        };
        (0..length.unwrap_or(0)).filter_map(item)
    }

    /// The keys and values of a dictionary. Anything else has none.
    pub fn items(self) -> impl Iterator<Item = (Self, Self)> {
        let (is_dict, mut place) = (self.class().is_dict(), 0usize);
        // SAFETY: the GIL is held, it is a dictionary, and it keeps its keys and values.
        std::iter::from_fn(move || unsafe {
            let (mut key, mut value) = (0usize, 0usize);
            let found = is_dict
                && call!(c"PyDict_Next"(
                    self.address() => usize,
                    &mut place => &mut usize,
                    &mut key => &mut usize,
                    &mut value => &mut usize
                ) -> c_int)?
                    != 0;
            found.then(|| Self::at(key).zip(Self::at(value)))?
        })
    }

    /// Those of a dictionary's items whose keys are text.
    pub fn named_items(self) -> impl Iterator<Item = (&'p str, Self)> {
        self.items()
            .filter_map(|(key, value)| Some((key.text()?, value)))
    }

    /// Goes through the keys: a look-up could call the `__eq__` of one.
    pub fn item(self, name: &str) -> Option<Self> {
        self.named_items()
            .find(|item| item.0 == name)
            .map(|item| item.1)
    }

    pub fn as_class(self) -> Option<Class<'p>> {
        // SAFETY: it is a type.
        self.class()
            .is_metaclass()
            .then(|| unsafe { Class::at(self.address()) })
    }

    /// Its `__dict__`, whatever its class has put under that name. From 3.11 an instance gets one
    /// only when it is asked for, so this is for the few objects that are being named.
    pub fn own_dict(self) -> Option<Self> {
        // SAFETY: the GIL is held, an offset is that of a reference, and the object keeps its dictionary.
        unsafe {
            match self.class().dict_offset()? {
                offset @ 1.. => Self::at(word(self.address() + offset as usize)),
                _ => {
                    let dict = call!(c"PyObject_GenericGetDict"(self.address() => usize, 0 => usize) -> usize);
                    Self::at(Owned::new(dict)?.get().address())
                }
            }
        }
    }

    /// An attribute in its own dictionary.
    pub fn field(self, name: &str) -> Option<Self> {
        self.own_dict()?.item(name)
    }

    /// What it keeps outside its dictionary, by the names of those attributes.
    pub fn slots(self) -> Vec<(&'p str, Self)> {
        let (address, mut found) = (self.address(), Vec::new());
        let mut add = |name, value: Option<Self>| found.extend(value.map(|value| (name, value)));
        // SAFETY: its classes declare a reference at each offset. The functions take a function,
        // and return what it keeps.
        unsafe {
            for (name, offset) in self.class().ancestors().flat_map(Class::members) {
                add(name, Self::at(word(address + offset)));
            }
            add("cell_contents", self.cell_contents());
            if self.is_exactly(c"function") {
                let plain = call!(c"PyFunction_GetDefaults"(address => usize) -> usize);
                let named = call!(c"PyFunction_GetKwDefaults"(address => usize) -> usize);
                add("__defaults__", plain.and_then(|it| Self::at(it)));
                add("__kwdefaults__", named.and_then(|it| Self::at(it)));
            }
        }
        found
    }

    pub fn slot(self, name: &str) -> Option<Self> {
        self.slots()
            .into_iter()
            .find(|slot| slot.0 == name)
            .map(|slot| slot.1)
    }

    pub fn cell_contents(self) -> Option<Self> {
        let cell = self.is_exactly(c"cell").then_some(self)?;
        // SAFETY: a cell is one reference.
        unsafe { cell.reference(0) }
    }

    pub fn as_code(self) -> Option<Code<'p>> {
        self.is_exactly(c"code").then_some(Code(self))
    }

    /// A function's code, under its decorators.
    pub fn unwrapped_code(self) -> Option<Code<'p>> {
        let layers = std::iter::successors(Some(self), |outer| outer.field("__wrapped__"));
        let function = layers
            .take(8)
            .take_while(|it| it.is_exactly(c"function"))
            .last()?;
        // SAFETY: it is a function, which keeps its code.
        unsafe { Self::at(call!(c"PyFunction_GetCode"(function.address() => usize) -> usize)?) }?
            .as_code()
    }

    /// A traceback's links with their frames, outermost first. `tb_frame` would raise an audit event.
    pub fn traceback(self) -> impl Iterator<Item = (Self, Self)> {
        let first = self.is_exactly(c"traceback").then_some(self);
        // SAFETY: a traceback has the next one and then its frame. Python lets none be a loop.
        let field = |link: Self, place| unsafe { link.reference(place) };
        let links = std::iter::successors(first, move |&link| field(link, 0));
        links.filter_map(move |link| Some((link, field(link, 1)?)))
    }

    pub fn frame_code(self) -> Option<Code<'p>> {
        let frame = self.is_exactly(c"frame").then_some(self.address())?;
        // SAFETY: the GIL is held, and it is a frame, which keeps its code.
        unsafe {
            let code = Owned::new(call!(c"PyFrame_GetCode"(frame => usize) -> usize))?;
            Self::at(code.get().address())?.as_code()
        }
    }

    /// For an exception: where the frame that caught it now stands.
    pub fn caught_at(self) -> Option<(Code<'p>, u32)> {
        // SAFETY: the GIL is held, and each function is given the type that it takes. The
        // exception keeps its traceback, and that its frame.
        unsafe {
            let error = self.class().is_exception().then_some(self.address())?;
            let traceback =
                Owned::new(call!(c"PyException_GetTraceback"(error => usize) -> usize))?;
            let frame = traceback.get().traceback().next()?.1.address();
            let line = call!(c"PyFrame_GetLineNumber"(frame => usize) -> c_int)?;
            Some((Self::at(frame)?.frame_code()?, line.try_into().ok()?))
        }
    }
}
