//! What the simulated CUDA libraries share: their settings, one machine's GPU memory, and the
//! books that tests read as the truth.

pub mod books;
pub mod config;
pub mod ffi;
pub mod node;

pub const MIB: u64 = 1 << 20;
