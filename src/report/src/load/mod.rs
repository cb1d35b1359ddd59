//! Finds traces, reads them in parallel, and hands them to the analysis.

mod decode;
mod file;
mod find;
mod locks;
mod machine;
mod request;
mod stored;
mod warning;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpuwatch_analysis::words::{count, grouped, some_of};
use gpuwatch_analysis::{End, Input, Observed, Peaks, Rehearsal, Report, Run, Shared};

use crate::Failure;
use file::{Contents, Part};
use find::{Found, Stamp};
pub use locks::RunLock;
use machine::Machine;
pub use request::askable;
pub use stored::{Stored, number_file};
use warning::Warning;
pub use warning::first_few;

/// Each has one file open at a time.
const MOST_THREADS: usize = 16;
const PROGRESS_EVERY: Duration = Duration::from_millis(100);

/// The traces under some paths, as far as they have been read.
pub struct Traces {
    paths: Vec<PathBuf>,
    shared: Option<Arc<Shared>>,
    files: Vec<(Found, Contents)>,
    forgotten: HashSet<Stamp>,
    /// The symbolic links among the paths' contents.
    links: Vec<PathBuf>,
    /// Trouble in finding the files.
    search_warnings: Vec<Warning>,
    machine: Machine,
}

/// The part that is kept of the copies of one trace.
struct Kept<'a> {
    found: &'a Found,
    part: &'a Part,
    loose_end: Option<&'a str>,
    cut_by_kill: bool,
}

impl Traces {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self {
            paths,
            shared: None,
            files: Vec::new(),
            forgotten: HashSet::new(),
            links: Vec::new(),
            search_warnings: Vec::new(),
            machine: Machine::new(),
        }
    }

    /// Reads new files, and what was appended to known ones. It fails while there is no trace.
    pub fn refresh(&mut self, progress: bool) -> Result<(), Failure> {
        self.search_warnings.clear();
        self.links.clear();
        let found = find::files(
            &self.paths,
            &mut self.forgotten,
            &mut self.links,
            &mut self.search_warnings,
        );
        let mut known: HashMap<PathBuf, Contents> = self
            .files
            .drain(..)
            .map(|(found, contents)| (found.path, contents))
            .collect();
        let with_contents = |found: Found| {
            let contents = known.remove(&found.path).unwrap_or_default();
            (found, contents)
        };
        self.files = found.into_iter().map(with_contents).collect();
        if !self.files.is_empty() {
            let shared = Arc::clone(
                self.shared
                    .get_or_insert_with(|| Shared::new(self.files.len())),
            );
            self.read_all(&shared, progress);
        }
        if self
            .files
            .iter()
            .all(|(_, contents)| contents.parts.is_empty())
        {
            return Err(self.nothing_found());
        }
        Ok(())
    }

    fn read_all(&mut self, shared: &Arc<Shared>, progress: bool) {
        let (total, machine) = (self.files.len(), &self.machine);
        let queue = Mutex::new((self.files.iter_mut().enumerate(), Instant::now(), false));
        let next = || {
            let (files, due, shown) = &mut *queue.lock().unwrap_or_else(PoisonError::into_inner);
            let (done, file) = files.next()?;
            if progress && due.elapsed() >= PROGRESS_EVERY {
                (*due, *shown) = (Instant::now(), true);
                let _ = write!(
                    io::stderr(),
                    "\rreading traces: {} of {}",
                    grouped(done as u64),
                    count(total, "file")
                );
            }
            Some(file)
        };
        let work = || {
            while let Some((found, contents)) = next() {
                read_and_observe(found, contents, shared, machine);
            }
        };
        let threads = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(MOST_THREADS)
            .min(total);
        std::thread::scope(|scope| {
            // A host at its limit of processes starts no thread, and is where a report is wanted.
            (1..threads).for_each(|_| drop(std::thread::Builder::new().spawn_scoped(scope, work)));
            work();
        });
        if queue.into_inner().unwrap_or_else(PoisonError::into_inner).2 {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }

    /// One part for each trace: of copies, the longest.
    fn kept(&self) -> Vec<Kept<'_>> {
        let mut by_id: BTreeMap<_, Kept> = BTreeMap::new();
        for (found, contents) in &self.files {
            for (place, part) in contents.parts.iter().enumerate() {
                let loose_end = contents
                    .loose_end
                    .as_deref()
                    .filter(|_| place + 1 == contents.parts.len());
                let (copy, header) = (
                    Kept {
                        found,
                        part,
                        loose_end,
                        cut_by_kill: contents.cut_by_kill,
                    },
                    part.trace.header(),
                );
                let worth = |kept: &Kept| {
                    let age = kept.part.observed.file_age_us;
                    (
                        kept.part.trace.records(),
                        kept.loose_end.is_none(),
                        std::cmp::Reverse(age),
                    )
                };
                let key = (&header.id, header.pid, &header.host, &header.boot_id);
                if by_id
                    .get(&key)
                    .is_none_or(|other| worth(other) < worth(&copy))
                {
                    by_id.insert(key, copy);
                }
            }
        }
        by_id.into_values().collect()
    }

    /// Whether a traced process of this machine was alive at the last refresh.
    pub fn any_alive(&self) -> bool {
        self.kept()
            .iter()
            .any(|kept| kept.part.observed.alive == Some(true))
    }

    /// The traces, as the analysis takes them.
    fn inputs(&self) -> Vec<Input<'_>> {
        let numbers = self.run_numbers();
        let input = |kept: Kept<'_>| Observed {
            cut: kept.part.ends_damaged || kept.loose_end.is_some() && !kept.cut_by_kill,
            run_number: numbers.get(kept.part.trace.header().id.as_str()).copied(),
            ..kept.part.observed
        };
        self.kept()
            .into_iter()
            .map(|kept| Input {
                trace: &kept.part.trace,
                observed: input(kept),
            })
            .collect()
    }

    /// Whether runs and reports leave out what names a machine, a person or their files.
    pub fn set_redacted(&mut self, redacted: bool) {
        self.machine.redacts = redacted;
    }

    pub fn set_rehearsal(&mut self, rehearsal: Option<Rehearsal>) {
        self.machine.rehearsal = rehearsal;
    }

    pub fn peaks(&self) -> Peaks {
        Peaks::of(self.inputs().iter().map(|input| input.trace))
    }

    /// The runs, the newest first.
    pub fn runs(&self) -> Vec<Run> {
        gpuwatch_analysis::list_runs(&self.inputs(), &self.machine)
    }

    /// The report on one run; by default the newest.
    pub fn report(&self, run: Option<&str>) -> Result<Report, Failure> {
        let analysed = gpuwatch_analysis::analyse(&self.inputs(), run, &self.machine);
        let mut report = analysed.map_err(|error| Failure::new(error.to_string()))?;
        report.warnings = self.warnings(Some(&report));
        report.coverage.complete &= report.warnings.is_empty();
        Ok(report)
    }

    /// For traces that come and go for ever: it keeps little history of each.
    pub fn for_fleet(paths: Vec<PathBuf>) -> Self {
        let shared = Some(Shared::new(usize::MAX));
        Self {
            shared,
            ..Self::new(paths)
        }
    }

    /// The report on each of some runs, from its own traces alone.
    pub fn reports<'a>(&'a self, runs: &'a [Run]) -> impl Iterator<Item = Option<Report>> {
        let by_id = |input: Input<'a>| (input.trace.header().id.as_str(), input);
        let inputs: HashMap<&str, Input> = self.inputs().into_iter().map(by_id).collect();
        runs.iter().map(move |run| {
            let own = run
                .traces
                .iter()
                .filter_map(|(id, _)| inputs.get(id.as_str()));
            gpuwatch_analysis::analyse(&Vec::from_iter(own.copied()), None, &self.machine).ok()
        })
    }

    /// The runs that are jobs, the newest first, under the ids that `--run` takes.
    pub fn jobs(&mut self) -> Vec<Run> {
        self.set_redacted(false);
        let runs = self.runs();
        let reports = runs.iter().zip(self.reports(&runs));
        let jobs = reports.filter(|(_, report)| report.as_ref().is_some_and(is_job));
        Vec::from_iter(jobs.map(|(run, _)| run.clone()))
    }

    /// Trouble with a report's traces, and with files whose run is not known.
    pub fn warnings(&self, report: Option<&Report>) -> Vec<String> {
        let processes = || report.iter().flat_map(|report| &report.processes);
        let in_run: HashSet<&str> = processes()
            .map(|process| process.trace_id.as_str())
            .collect();
        let running: HashSet<&str> = processes()
            .filter(|p| p.end == End::Running)
            .map(|p| p.trace_id.as_str())
            .collect();
        let mut all = self.search_warnings.clone();
        let mut add = |found: &Found, problem: String| {
            all.push(Warning {
                file: found.name.clone(),
                problem,
            })
        };
        for (found, contents) in self.files.iter().filter(|(_, contents)| contents.is_trace) {
            let loose_end = contents
                .loose_end
                .clone()
                .filter(|_| contents.parts.is_empty());
            contents
                .problems
                .sentences()
                .chain(loose_end)
                .for_each(|problem| add(found, problem));
        }
        let mut kept = self.kept();
        kept.sort_by_key(|kept| &kept.found.name);
        for Kept {
            found,
            part,
            loose_end,
            ..
        } in kept
        {
            let id = part.trace.header().id.as_str();
            if in_run.contains(id) {
                // A live process may be in the middle of writing its last line.
                let loose_end = loose_end
                    .filter(|_| !running.contains(id))
                    .map(str::to_owned);
                part.problems
                    .sentences()
                    .chain(loose_end)
                    .for_each(|problem| add(found, problem));
            }
        }
        if self.machine.redacts {
            warning::redact(&mut all);
        }
        let sentence = |Warning { file, problem }| format!("{file}: {problem}");
        all.into_iter().map(sentence).collect()
    }

    fn nothing_found(&self) -> Failure {
        let names: Vec<String> = self
            .paths
            .iter()
            .map(|path| path.display().to_string())
            .collect();
        let names = some_of(&names, 3);
        let absent = |path: &PathBuf| {
            std::fs::symlink_metadata(path)
                .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        let mut failure = match self.paths.iter().all(absent) {
            true => Failure::new(format!(
                "no traces: {names} {} not exist",
                if self.paths.len() == 1 { "does" } else { "do" }
            )),
            false => Failure {
                message: format!("no readable trace in {names}"),
                hints: first_few(&self.warnings(None)).collect(),
            },
        };
        failure.hints.extend(
            [
                "To record a job, run one of:",
                "    gpuwatch run -- python train.py",
                "    LD_PRELOAD=/path/to/libgpuwatch.so python train.py",
                "Each process that uses CUDA then writes a trace to \
                 GPUWATCH_DIR (default: trace/).",
            ]
            .map(String::from),
        );
        failure
    }
}

/// A process that only asked whether CUDA is there is no job.
pub fn is_job(report: &Report) -> bool {
    report.gpus.iter().any(|gpu| gpu.used) || !report.findings.is_empty()
}

fn read_and_observe(
    found: &Found,
    contents: &mut Contents,
    shared: &Arc<Shared>,
    machine: &Machine,
) {
    contents.update(found, shared);
    for part in contents
        .parts
        .iter_mut()
        .filter(|part| part.observed.alive != Some(false))
    {
        (part.observed.alive, part.observed.parent) = match part.trace.exited() {
            true => (None, None),
            false => machine.look_for(part.trace.header()),
        };
    }
    // A process that is gone now may have written its exit since the file was read.
    if contents
        .parts
        .iter()
        .any(|part| part.observed.alive == Some(false))
    {
        contents.update(found, shared);
    }
    let age = contents
        .modified
        .map(|modified| modified.elapsed().unwrap_or_default().as_micros() as u64);
    for part in &mut contents.parts {
        part.observed.file_age_us = age;
        let is_in_doubt = part.observed.alive.is_none() && !part.trace.exited();
        part.observed.locked = is_in_doubt && locks::has_writer(&found.path);
    }
}

/// Whether a path leads to a trace, readable or not.
pub fn is_trace(path: &Path) -> bool {
    let found = Found {
        path: path.to_owned(),
        name: path.display().to_string(),
        named: false,
    };
    let mut contents = Contents::default();
    if path.is_file() {
        contents.update(&found, &Shared::new(1));
    }
    contents.is_trace
}
