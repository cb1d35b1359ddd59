//! Who holds a process's memory, what grows, and how a GPU was divided at a refusal.

mod batch;
mod births;
pub(crate) mod breakdown;
mod caps;
pub(crate) mod census;
pub(crate) mod evidence;
pub(crate) mod fits;
pub(crate) mod forward_pass;
pub(crate) mod growth;
pub(crate) mod holders;
pub(crate) mod need;
pub(crate) mod pools;
pub(crate) mod refusals;
pub(crate) mod step;
