//! What the analysis is given besides records: the facts that only the reading machine has.

use crate::{Rehearsal, Trace};

/// One process's trace, and what the reader saw of the process and its file.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub trace: &'a Trace,
    pub observed: Observed,
}

/// What the reader saw of a process and its file. The default is "nothing".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Observed {
    /// Whether the process is alive; `None` if it is of another boot or PID namespace.
    pub alive: Option<bool>,
    /// Its parent now, if it is alive.
    pub parent: Option<u32>,
    /// Whether its recorder holds the file's lock, and so is alive wherever it is.
    pub locked: bool,
    /// How long ago the file was last written.
    pub file_age_us: Option<u64>,
    /// Whether the trace's end could not be read, so that a missing `exit` proves nothing.
    pub cut: bool,
    /// Its run's number among those of one name, from before older ones were deleted.
    pub run_number: Option<u32>,
}

/// The reading machine.
pub trait Surroundings {
    /// The wall clock, in microseconds since 1970.
    fn now_unix_us(&self) -> u64;

    /// A line of a source file, if the file is at hand. A relative `file` counts from `cwd`.
    fn source(&self, cwd: Option<&str>, file: &str, line: u32) -> Option<SourceLine>;

    /// Whether host names, user names, directories, arguments and source text are left out.
    fn redacts(&self) -> bool {
        false
    }

    /// For traces from a larger card than the one that remedies are for.
    fn rehearsal(&self) -> Option<&Rehearsal> {
        None
    }
}

/// A line of source text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceLine {
    pub text: String,
    /// When its file was last changed, in microseconds since 1970.
    pub modified_unix_us: Option<u64>,
}

/// Why no report could be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Error {
    /// There was no trace.
    NoTraces,
    /// No run, or more than one, goes by the name asked for.
    NoSuchRun { asked: String, known: Vec<String> },
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NoTraces => write!(f, "there is no trace to analyse"),
            Self::NoSuchRun { asked, known } => write!(
                f,
                "no run is named \"{asked}\"; the traces hold {} (see --list-runs)",
                crate::words::some_of(known, 5)
            ),
        }
    }
}

impl std::error::Error for Error {}
