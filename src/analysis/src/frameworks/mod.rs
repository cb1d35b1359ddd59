//! What is known of other people's software, as tables. No other module matches on a path, a
//! function's name or a library's.

pub(crate) mod allocators;
pub(crate) mod cards;
pub(crate) mod driver;
mod generated;
pub(crate) mod holders;
pub(crate) mod launchers;
pub(crate) mod libraries;
pub(crate) mod machines;
pub(crate) mod pools;
pub(crate) mod python;
pub(crate) mod pytorch;
mod signs;
pub(crate) mod training;

pub(crate) use generated::is_generated;
pub(crate) use signs::{Sign, native_signs, python_signs};
