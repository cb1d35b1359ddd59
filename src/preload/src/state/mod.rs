//! The parts of the recorder. Each keeps its own lock, and hands out no guard.
//!
//! The order of locks: a thread that holds a part's lock may take the journal's, and no other.
//! The journal's notes come before its queue. What a signal handler or a forked child needs is in
//! atomics.

pub mod call_sites;
pub mod captures;
pub mod censuses;
pub mod contexts;
pub mod identity;
pub mod launches;
pub mod ledger_state;
pub mod life;
pub mod making;
pub mod mappings;
pub mod pools;
pub mod surveys;
pub mod thread;
