//! What the Python that runs inside the job has to tell: see `python/gpuwatch_fit/notes.py`.

use std::fs;
use std::path::Path;

use gpuwatch_analysis::words::{file_name, grouped};
use serde::Deserialize;

/// A file beside the notes: the job must be started again, with `library_loops` rewritten too.
pub const AGAIN: &str = "again";

/// Of all the job's processes.
#[derive(Default, Deserialize)]
pub struct Notes {
    pub steps: u64,
    pub backward_passes: u64,
    pub has_optimizer: bool,
    pub evaluated: bool,
    pub generated: bool,
    pub steered: bool,
    remarks: Vec<Remark>,
    /// What the passes that were skipped would have added to the tensors' peak.
    pub unseen_bytes: u64,
    pub growth: Option<Growth>,
    pub library_loops: Vec<String>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    file: String,
    line: u32,
}

/// The loop that gains the most memory.
#[derive(Deserialize)]
pub struct Growth {
    #[serde(flatten)]
    pub place: Place,
    /// Over all its passes.
    bytes: u64,
    /// If it does not train, a step is a pass.
    pub trains: bool,
    pub bytes_a_step: f64,
    /// Those that had been made when it was cut short or failed.
    pub steps: f64,
    pub has_failed: bool,
    pub is_endless: bool,
    /// Whether a value from the GPU can end it.
    pub hangs_on_value: bool,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Caught,
    Size,
    Path,
    Late,
    Sizes,
    Batches,
    Selection,
    Sampled,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Remark {
    kind: Kind,
    #[serde(flatten)]
    place: Place,
    count: u64,
}

impl Place {
    pub fn words(&self, is_redacted: bool) -> String {
        match is_redacted {
            true => format!("line {}", self.line),
            false => format!("{}:{}", file_name(&self.file), self.line),
        }
    }
}

impl Remark {
    fn is_doubt(&self) -> bool {
        self.kind < Kind::Selection
    }

    fn words(&self, is_redacted: bool) -> String {
        let (place, count) = (self.place.words(is_redacted), grouped(self.count));
        match self.kind {
            Kind::Caught => format!(
                "the job keeps running out of memory around {place} and catching the error, so some of its work was not seen; try a larger card"
            ),
            Kind::Size => format!(
                "a size at {place} hangs on a value from the GPU, which is made up here; put the largest that you expect in its place"
            ),
            Kind::Path => format!(
                "the path at {place} hangs on a value from the GPU, and only one side ran; make it take the costlier side"
            ),
            Kind::Late => format!(
                "the branch at {place} comes too late to be reached, and could not be forced; make it come early"
            ),
            Kind::Sizes => format!(
                "the loop at {place} had not repeated its highest peak after {count} passes; give it its largest input from the start"
            ),
            Kind::Batches => format!(
                "the first {count} inputs of the loop at {place} showed no largest size; raise --time-limit, or limit their length"
            ),
            Kind::Selection => format!(
                "how much {place} selects hangs on values from the GPU; it was taken to select everything"
            ),
            Kind::Sampled => format!(
                "only the first {count} inputs of the loop at {place} were read, and none of the rest is taken to be larger"
            ),
        }
    }
}

impl Notes {
    pub fn read(folder: &Path) -> Self {
        let files = fs::read_dir(folder).into_iter().flatten().flatten();
        let paths = files.map(|file| file.path());
        let own = paths.filter(|path| path.extension().is_some_and(|it| it == "json"));
        let each = own.filter_map(|path| serde_json::from_slice(&fs::read(path).ok()?).ok());
        let mut all = each.fold(Self::default(), Self::with);
        all.remarks.sort();
        all.remarks
            .dedup_by(|one, other| (&one.kind, &one.place) == (&other.kind, &other.place));
        all
    }

    fn with(mut self, other: Self) -> Self {
        self.steps = self.steps.max(other.steps);
        self.backward_passes = self.backward_passes.max(other.backward_passes);
        self.unseen_bytes = self.unseen_bytes.max(other.unseen_bytes);
        self.has_optimizer |= other.has_optimizer;
        self.evaluated |= other.evaluated;
        self.generated |= other.generated;
        self.steered |= other.steered;
        self.remarks.extend(other.remarks);
        self.library_loops.extend(other.library_loops);
        let both = self.growth.into_iter().chain(other.growth);
        self.growth = both.max_by_key(|growth| growth.bytes);
        self
    }

    /// A job that updates its weights by hand makes a step with each backward pass.
    pub fn steps_made(&self) -> u64 {
        match self.has_optimizer {
            true => self.steps,
            false => self.backward_passes,
        }
    }

    /// Why the job may need more than was seen.
    pub fn doubts(&self, is_redacted: bool) -> impl Iterator<Item = String> {
        let own = self.remarks.iter().filter(|it| it.is_doubt());
        own.map(move |it| it.words(is_redacted))
    }

    pub fn assumptions(&self, is_redacted: bool) -> impl Iterator<Item = String> {
        let own = self.remarks.iter().filter(|it| !it.is_doubt());
        own.map(move |it| it.words(is_redacted))
    }
}
