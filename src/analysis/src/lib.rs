//! Turns trace records into a model of the job, and the model into findings.
//!
//! Data moves one way: records are folded into a [`Trace`] for each process, traces are sorted
//! into runs, one run becomes a job with roles and home GPUs, and the rules in `findings` read the
//! job. The result is a [`Report`]. Nothing here does I/O: what only the machine knows comes in as
//! [`Observed`] and [`Surroundings`].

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
    ($($(#[$doc:meta])* pub enum $name:ident {
        $($(#[$word_doc:meta])* $variant:ident = $word:literal,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        pub enum $name {
            $($(#[$word_doc])* #[serde(rename = $word)] $variant,)*
        }

        impl $name {
            /// Every value, in order.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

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

mod advice;
mod assemble;
mod compare;
mod findings;
mod fold;
mod growth;
mod holdings;
mod input;
mod job;
mod ledger;
mod passes;
mod report;
mod rewrite;
mod stack;
pub mod words;

pub use assemble::{analyse, list_runs};
pub use compare::{Comparison, GpuChange, Mistake, SiteChange, compare};
pub use fold::{Shared, Trace};
pub use input::*;
pub use report::*;
pub use stack::{Frame, Site, Stack};
