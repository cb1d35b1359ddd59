//! Turns trace records into a model of the job, and the model into findings.
//!
//! Records are folded into a [`Trace`] for each process, traces are sorted into runs, one run
//! becomes a job with roles and home GPUs, and the detectors in `findings` read the job. The result
//! is a [`Report`]. Nothing here does I/O: what only the machine knows comes in as [`Observed`] and
//! [`Surroundings`].

#![forbid(unsafe_code)]

/// Declares data that is part of the JSON report.
macro_rules! output {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq, serde::Serialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        $item
    )*};
}

/// Declares sets of words that are part of the JSON report.
macro_rules! words {
    ($($(#[$doc:meta])* $visibility:vis enum $name:ident {
        $($(#[$word_doc:meta])* $variant:ident = $word:literal,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        $visibility enum $name {
            $($(#[$word_doc])* #[serde(rename = $word)] $variant,)*
        }

        #[allow(dead_code, reason = "not every set needs all three")]
        impl $name {
            /// Every value, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The same, as words.
            pub const WORDS: &[&str] = &[$($word),*];

            /// As the report spells it.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)*
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    )*};
}

mod assemble;
mod findings;
mod fold;
mod frameworks;
mod input;
mod job;
mod memory;
mod model;
mod rehearsal;
mod remedies;
mod report;
mod stack;
pub mod words;

pub use assemble::{analyse, compare, list_runs};
pub use findings::{Cause, Detail, Evidence, Finding, FindingId, Label};
pub use fold::{Shared, Trace};
pub use frameworks::cards::{CARDS, Card};
pub use frameworks::launchers::Launcher;
pub use frameworks::python::is_spawned;
pub use input::*;
pub use job::numbered_id;
pub use memory::breakdown::{Contents, Ledger, LedgerRow, RowKind};
pub use memory::census::{Census, ModuleUse, NamedHolder, Request, Roles, TensorGroup, TensorKind};
pub use memory::fits::{fits, margin};
pub use memory::holders::Holder;
pub use model::*;
pub use rehearsal::{Batch, Peaks, Rehearsal};
pub use remedies::Remedy;
pub use report::*;
pub use stack::{Frame, Site, Stack};
