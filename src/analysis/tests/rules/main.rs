//! The rules, on records that are built here.

mod homes;
mod host;
mod host_growth;
mod kit;
mod memory;
mod runs;
mod schema;
