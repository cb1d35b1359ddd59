//! A stretch of time in which no Python runs and nothing is collected.

use std::cell::RefCell;
use std::ffi::c_int;
use std::panic::{self, AssertUnwindSafe};

use super::gil::Gil;
use super::object::word;
use super::{Object, Owned, Set};
use crate::stack::python::{self, Version};

/// Of each generation. More cannot be searched within a census's time.
pub const LARGEST_HEAP: usize = 3_000_000;
/// `struct gc_generation`: the head of a ring of objects, a threshold and a count.
const GENERATION_BYTES: usize = 24;
const COUNT: usize = 20;
/// An object's links in its ring come just before it: the next, then the previous.
const LINKS_BYTES: usize = 16;
const FLAG_BITS: usize = 3;

pub struct Pause {
    pub version: Version,
    /// The objects that were made for the census, such as Python's side of an autograd node.
    kept: RefCell<Set<usize>>,
    heap: Heap,
    was_collecting: bool,
}

enum Heap {
    /// The youngest of the collector's three generations, and its count as the job left it.
    Rings { young: usize, count: c_int },
    /// Without a GIL there are no rings. These were listed while the world was stopped.
    Listed { objects: Vec<usize>, whole: bool },
}

/// Calls `visit` with the collector's objects until it says to stop, with all other threads stopped.
fn visit_objects(mut visit: &mut dyn FnMut(usize) -> bool) {
    type Visit<'a> = &'a mut dyn FnMut(usize) -> bool;
    type Callback = extern "C" fn(usize, &mut Visit) -> c_int;
    extern "C" fn each(object: usize, visit: &mut Visit) -> c_int {
        visit(object).into()
    }
    // SAFETY: that is its signature, and the callers' threads are attached.
    unsafe {
        call!(c"PyUnstable_GC_VisitObjects"(each => Callback, &mut visit => &mut Visit) -> ())
    };
}

impl Pause {
    /// Runs `work` in a pause. Without a GIL, up to `most_objects` are listed for [`Self::heap`].
    pub fn run<T>(_: Gil, most_objects: usize, work: impl FnOnce(&Self) -> T) -> Option<T> {
        let version = python::version()?;
        if !version.free_threaded {
            return Some(work(&Self::begin(version, Self::rings()?)));
        }
        // Only a visit stops the world, and it does not say which object is its last. So the work
        // is done within one, once it has come as far as an earlier visit did.
        let mut count = 0;
        visit_objects(&mut |_| {
            count += 1;
            count < most_objects
        });
        let (mut work, mut outcome) = (Some(work), None);
        for target in [count, count - count / 50, 1] {
            let mut objects = Vec::new();
            if outcome.is_some() || objects.try_reserve_exact(target).is_err() {
                continue;
            }
            visit_objects(&mut |object| {
                objects.push(object);
                if let Some(work) = work.take_if(|_| objects.len() >= target) {
                    let (objects, whole) = (std::mem::take(&mut objects), count < most_objects);
                    let whole = whole && target > 1;
                    let pause = Self::begin(version, Heap::Listed { objects, whole });
                    outcome = Some(panic::catch_unwind(AssertUnwindSafe(|| work(&pause))));
                }
                outcome.is_none()
            });
        }
        Some(outcome?.unwrap_or_else(|panic| panic::resume_unwind(panic)))
    }

    /// Finds the rings, and keeps the census's few allocations from starting a collection.
    fn rings() -> Option<Heap> {
        // SAFETY: the GIL is held. An object that is tracked anew comes last in the youngest ring,
        // just before its head. Making one could start a collection, so `sys.modules` serves.
        unsafe {
            let modules = call!(c"PyImport_GetModuleDict"() -> usize)?;
            call!(c"PyObject_GC_UnTrack"(modules => usize) -> ())?;
            call!(c"PyObject_GC_Track"(modules => usize) -> ())?;
            let young = word(modules - LINKS_BYTES) & !FLAG_BITS;
            let count = ((young + COUNT) as *mut c_int).replace(c_int::MIN);
            Some(Heap::Rings { young, count })
        }
    }

    fn begin(version: Version, heap: Heap) -> Self {
        Self {
            version,
            kept: RefCell::default(),
            heap,
            // From 3.12 a collection may already be due. No other thread can see it switched off.
            // SAFETY: the GIL is held, and that is its signature.
            was_collecting: unsafe { call!(c"PyGC_Disable"() -> c_int) } == Some(1),
        }
    }

    /// `sys.modules`.
    pub fn modules(&self) -> Option<Object<'_>> {
        // SAFETY: the GIL is held, and the interpreter keeps the dictionary.
        unsafe { Object::at(call!(c"PyImport_GetModuleDict"() -> usize)?) }
    }

    /// A module's global, if that module has been imported.
    pub fn global(&self, module: &str, name: &str) -> Option<Object<'_>> {
        self.modules()?.item(module)?.own_dict()?.item(name)
    }

    /// Holds an object until the pause ends.
    pub fn keep<'p>(&'p self, owned: Owned<'p>) -> Option<Object<'p>> {
        let (address, mut kept) = (owned.get().address(), self.kept.borrow_mut());
        kept.try_reserve(1).ok()?;
        if kept.insert(address, ()).is_none() {
            std::mem::forget(owned);
        }
        // SAFETY: the table has a reference to it.
        unsafe { Object::at(address) }
    }

    /// The same for an item of something short-lived.
    pub fn hold(&self, object: Object) -> Option<Object<'_>> {
        // SAFETY: the GIL is held, and this makes the reference that is given away.
        self.keep(unsafe {
            call!(c"Py_IncRef"(object.address() => usize) -> ())?;
            Owned::new(Some(object.address()))?
        })
    }

    pub fn keeps(&self, object: Object) -> bool {
        self.kept.borrow().contains_key(&object.address())
    }

    /// Up to `most` of each generation's newest objects, for as long as `go_on` says so, and
    /// whether those are all.
    pub fn heap(&self, most: usize, go_on: impl Fn() -> bool) -> (Vec<Object<'_>>, bool) {
        let mut found = Vec::new();
        let mut add = |address| {
            let has_room = go_on() && found.try_reserve(1).is_ok();
            // SAFETY: the collector lists only objects that are whole.
            let object = unsafe { Object::at(address) };
            // One without references is being freed, and passing it to a function would free it again.
            found.extend(object.filter(|it| has_room && it.references() > 0));
            has_room
        };
        let is_all = match &self.heap {
            Heap::Listed { objects, whole } => {
                objects.iter().take(most).all(|&object| add(object))
                    && *whole
                    && objects.len() <= most
            }
            Heap::Rings { young, .. } => {
                // SAFETY: a ring changes only under the GIL, and each link is followed by its object.
                let before = |link: &usize| Some(unsafe { word(link + 8) } & !FLAG_BITS);
                let mut list = |generation| {
                    let head = young + generation * GENERATION_BYTES;
                    let links = std::iter::successors(before(&head), before);
                    let mut links = links.take_while(|&link| link != head).enumerate();
                    links.all(|(count, link)| count < most && add(link + LINKS_BYTES))
                };
                [0, 1, 2].map(&mut list) == [true; 3]
            }
        };
        (found, is_all)
    }
}

impl Drop for Pause {
    /// The job's own references keep all that the census met, so this frees nothing of the job's.
    fn drop(&mut self) {
        // SAFETY: the GIL is held, each address has one reference of ours, and `young` is as found.
        unsafe {
            for (object, ()) in self.kept.take() {
                call!(c"Py_DecRef"(object => usize) -> ());
            }
            if let Heap::Rings { young, count } = self.heap {
                ((young + COUNT) as *mut c_int).write(count);
            }
            if self.was_collecting {
                call!(c"PyGC_Enable"() -> c_int);
            }
        }
    }
}
