//! The loaded objects, and the functions behind the hooks.

pub mod objects;
mod rebind;
mod symbol;
pub mod tables;
mod trampoline;

pub use rebind::rebind;
pub use symbol::{Scope, Symbol, unloads};
pub(crate) use trampoline::trampoline;
