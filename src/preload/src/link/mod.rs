//! Finds the functions behind the hooks, and answers the program's own lookups.

pub mod dlsym;
pub mod objects;
mod symbol;
mod trampoline;

pub use symbol::{Scope, Symbol, unloads};
pub(crate) use trampoline::trampoline;
