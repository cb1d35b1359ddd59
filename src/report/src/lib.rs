//! What `gpuwatch-report` and `gpuwatch` share: loading traces, and rendering the analysis.

#![deny(unsafe_code)]

mod baseline;
pub mod commands;
mod failure;
mod gate;
mod library;
mod load;
mod output;
pub mod render;
pub mod terminal;
mod units;
mod view;

pub use failure::{Failure, finish};
