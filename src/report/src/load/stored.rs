//! The traces as files on a disk, for the commands that look after many runs.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use gpuwatch_analysis::Observed;

use super::Traces;
use super::file::{Contents, Part};
use super::find::stamp;
use super::locks::{RunLock, has_writer};
use super::machine::Machine;

const NUMBER_MARK: &str = ".run-number-";

/// A file with traces in it.
pub struct Stored<'a> {
    pub path: &'a Path,
    contents: &'a Contents,
    machine: &'a Machine,
}

impl Stored<'_> {
    /// Each trace's id, and what was seen of its process.
    pub fn traces(&self) -> impl Iterator<Item = (&str, Observed)> {
        let parts = self.contents.parts.iter();
        parts.map(|part| (part.trace.header().id.as_str(), part.observed))
    }

    pub fn bytes(&self) -> u64 {
        self.contents.size.unwrap_or(0)
    }

    /// The time since it was written, by the file's clock or the traces' own, whichever is less.
    pub fn age(&self) -> Duration {
        let last_line =
            |part: &Part| UNIX_EPOCH + Duration::from_micros(part.trace.last_line_unix_us());
        let times = self
            .contents
            .parts
            .iter()
            .map(last_line)
            .chain(self.contents.modified);
        let latest = times.max().unwrap_or_else(SystemTime::now);
        latest.elapsed().unwrap_or_default()
    }

    /// Whether its recorder, or the command that started that, may still add to its run.
    pub fn is_in_progress(&self) -> bool {
        let real = fs::canonicalize(self.path).unwrap_or_default();
        let mut headers = self.contents.parts.iter().map(|part| part.trace.header());
        has_writer(self.path)
            || real.ancestors().skip(1).any(RunLock::is_held)
            || headers.any(|header| self.machine.goes_on_under_its_name(header))
    }

    /// Whether it holds nothing but lines of traces. Only the last may be cut off.
    pub fn is_only_traces(&self) -> bool {
        let Contents {
            problems,
            parts,
            loose_end,
            ..
        } = self.contents;
        problems.is_empty()
            && parts.iter().all(|part| part.problems.is_empty())
            && loose_end
                .as_ref()
                .is_none_or(|end| end.contains("is cut off"))
    }

    /// Whether the path is still the file that was read, and no link to it.
    pub fn is_unchanged(&self) -> bool {
        fs::symlink_metadata(self.path).is_ok_and(|now| stamp(&now) == self.contents.stamp())
    }
}

/// The empty file beside a trace that keeps its run's number, once older runs of its name are gone.
pub fn number_file(trace: &Path, id: &str, number: u32) -> Option<PathBuf> {
    let is_plain = id.chars().all(|c| c.is_ascii_alphanumeric());
    is_plain.then(|| trace.with_file_name(format!("{id}{NUMBER_MARK}{number}")))
}

impl Traces {
    pub fn stored(&self) -> Vec<Stored<'_>> {
        let with_traces = self
            .files
            .iter()
            .filter(|(_, contents)| !contents.parts.is_empty());
        Vec::from_iter(with_traces.map(|(found, contents)| Stored {
            path: &found.path,
            contents,
            machine: &self.machine,
        }))
    }

    /// What the links inside the searched directories point to.
    pub fn link_targets(&self) -> Vec<PathBuf> {
        Vec::from_iter(self.links.iter().flat_map(fs::canonicalize))
    }

    /// The numbers in [`number_file`]s, by the trace's id.
    pub(super) fn run_numbers(&self) -> HashMap<&str, u32> {
        let empty = self
            .files
            .iter()
            .filter(|(_, contents)| contents.size == Some(0));
        let names = empty
            .filter_map(|(found, _)| found.path.file_name()?.to_str()?.split_once(NUMBER_MARK));
        names
            .filter_map(|(id, number)| Some((id, number.parse().ok()?)))
            .collect()
    }

    /// Frees the memory of some traces. Their files are read again only if they change.
    pub fn forget(&mut self, ids: &HashSet<&str>) {
        self.files.retain(|(_, contents)| {
            let is_listed = |part: &Part| ids.contains(part.trace.header().id.as_str());
            let goes = !contents.parts.is_empty() && contents.parts.iter().all(is_listed);
            self.forgotten.extend(goes.then(|| contents.stamp()));
            !goes
        });
        self.shared.iter().for_each(|shared| shared.sweep());
    }
}
