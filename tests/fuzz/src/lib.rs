//! What must hold for any input. Each check takes arbitrary bytes, and panics if it does not.
//!
//! `tests/` runs them on seeded input, and `scripts/fuzz` under coverage guidance.

pub mod analysis;
mod heap;
pub mod line_tables;
pub mod reader;

/// A small job recorded on simulated GPUs and then edited to hold every kind of line: three
/// processes, joined into one file.
pub const SEED: &str = include_str!("../seed.jsonl");
