//! The rules, on records that are built here.

mod homes;
mod host;
mod kit;
mod memory;
mod runs;
mod schema;
