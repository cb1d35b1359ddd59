//! The trace format: the records that the recorder writes, their writer and their reader.
//!
//! A trace is one file for each process, with one JSON object on each line. Records state facts
//! and hold no judgement. This crate is internal: the format is the public interface, and
//! `docs/trace-format.md` describes it.

#![forbid(unsafe_code)]

/// Declares plain data that is written to and read from traces.
macro_rules! data {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        $item
    )*};
}

/// Declares a set of names.
macro_rules! names {
    ($($item:item)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(rename_all = "kebab-case")]
        $item
    )*};
}

mod census;
mod device;
mod exception;
mod host;
mod memory;
mod process;
mod quick;
mod reader;
mod record;
pub mod results;
pub mod settings;
mod stack;
mod steps;
pub mod variables;
mod writer;

pub use census::*;
pub use device::*;
pub use exception::*;
pub use host::*;
pub use memory::*;
pub use process::*;
pub use reader::*;
pub use record::Record;
pub use stack::*;
pub use steps::*;
pub use writer::*;

/// The format version that this build writes, and the newest that it reads.
pub const FORMAT: u32 = 1;
/// The version of gpuwatch.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The commit that this build was made from, or `unknown`.
pub const COMMIT: &str = env!("GPUWATCH_COMMIT");

/// Microseconds since the process's first line, on a monotonic clock.
pub type Micros = u64;
/// A GPU as this process numbers it. A [`Gpu`] record gives its UUID.
pub type Ordinal = u32;
/// The id of an earlier [`Site`] record of the same process.
pub type SiteId = u32;
/// The id of an earlier [`Frame`] record of the same process.
pub type FrameId = u32;

/// Frequent records leave out fields that are zero, false, empty or null.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
