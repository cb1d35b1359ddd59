//! CPython, as the census reads it: from C, with every other thread of Python standing still.
//!
//! Nothing here runs bytecode, raises an audit event or lets go of the GIL. So for as long as a
//! [`Pause`] lasts no object is freed or changed, and an [`Object`] can do without a reference.

/// Calls a function of the process's, declared by its arguments' types. `None` if it lacks it.
macro_rules! call {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {{
        use $crate::elf::{Scope, Symbol};
        static SYMBOL: Symbol = Symbol::new($name, Scope::Optional);
        match SYMBOL.function::<unsafe extern "C-unwind" fn($($type),*) -> $result>() {
            Some(function) => Some(function($($argument),*)),
            None => None,
        }
    }};
}
pub(crate) use call;

pub mod gil;
mod object;
mod pause;
mod threads;

pub use object::{Class, Code, Object, Owned};
pub use pause::{LARGEST_HEAP, Pause};
pub use threads::{Frame, Thread};

use crate::hash::Map;

pub type Set<T> = Map<T, ()>;
