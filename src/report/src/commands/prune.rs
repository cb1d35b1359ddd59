//! `gpuwatch prune`: deletes whole runs. In doubt it keeps them.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use gpuwatch_analysis::words::{bytes, count};
use gpuwatch_analysis::{End, Run};

use crate::load::{RunLock, Stored, Traces, number_file};
use crate::render::text::page::Page;
use crate::terminal::{Color, Style};
use crate::{Failure, output, units};

pub const EXAMPLES: &str = "\
Examples:
  gpuwatch prune /trace --older-than 30d --dry-run     show what would go
  gpuwatch prune /trace --keep-runs 20
  gpuwatch prune /trace --max-size 10GB --keep-runs 3  the oldest first, but never the last three";

/// Not every file system shows another machine's locks. A process there that has been silent for
/// less may only be stalled.
const LONG_SILENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, clap::Args)]
#[command(group(clap::ArgGroup::new("limit").required(true).multiple(true)))]
pub struct PruneArgs {
    /// The directory, which is searched recursively
    #[arg(
        default_value = gpuwatch_trace::settings::DEFAULT_DIRECTORY,
        value_hint = clap::ValueHint::DirPath,
    )]
    path: PathBuf,

    /// Delete the runs that ended longer ago than AGE, such as 12h or 30d
    #[arg(long, value_name = "AGE", group = "limit", value_parser = units::duration)]
    older_than: Option<Duration>,

    /// Keep the N runs that started last; with no other limit, delete the rest
    #[arg(long, value_name = "N", group = "limit")]
    keep_runs: Option<usize>,

    /// Delete the oldest runs until the traces take no more than SIZE, such as 10GB
    #[arg(long, value_name = "SIZE", group = "limit", value_parser = units::size)]
    max_size: Option<u64>,

    /// Only say what would be deleted
    #[arg(long)]
    dry_run: bool,
}

/// A run and its files.
struct OnDisk<'a> {
    run: &'a Run,
    files: Vec<&'a Stored<'a>>,
}

impl OnDisk<'_> {
    fn bytes(&self) -> u64 {
        self.files.iter().map(|file| file.bytes()).sum()
    }

    fn age(&self) -> Duration {
        self.files
            .iter()
            .map(|file| file.age())
            .min()
            .unwrap_or_default()
    }

    /// Why it stays, whatever the limits are.
    fn reason_to_keep(&self, link_targets: &[PathBuf]) -> Option<&'static str> {
        let ends: HashMap<&str, End> = self
            .run
            .traces
            .iter()
            .map(|(id, end)| (&**id, *end))
            .collect();
        let traces = || self.files.iter().flat_map(|file| file.traces());
        let may_live = traces().any(|(id, observed)| match ends.get(id) {
            Some(End::Unknown) => observed.alive != Some(false),
            Some(End::Killed) => observed.alive.is_none() && self.age() < LONG_SILENCE,
            _ => false,
        });
        let is_linked = |file: &&Stored| {
            let real = fs::canonicalize(file.path).unwrap_or_default();
            link_targets.iter().any(|target| real.starts_with(target))
        };
        if ends.values().any(|&end| end == End::Running) {
            Some("it is still running")
        } else if self.files.iter().any(|file| file.is_in_progress()) {
            Some("the command that started it is still running")
        } else if may_live {
            Some("it may still be running on another machine")
        } else if self.files.iter().any(is_linked) {
            Some("a symbolic link points to it")
        } else if traces().any(|(id, _)| !ends.contains_key(id)) {
            Some("it shares a file with another run")
        } else if !self.files.iter().all(|file| file.is_only_traces()) {
            Some("one of its files holds more than a trace")
        } else if !self.files.iter().all(|file| file.is_unchanged()) {
            Some("its files are changing")
        } else {
            None
        }
    }

    /// The files that may keep its number, of which the first is the one to make.
    fn number_files(&self) -> impl Iterator<Item = PathBuf> {
        let number = self.run.numbered.as_ref().map_or(1, |numbered| numbered.1);
        let files = self.files.iter().filter(move |_| number > 1);
        files.flat_map(move |file| {
            file.traces()
                .filter_map(move |(id, _)| number_file(file.path, id, number))
        })
    }

    fn delete(&self, root: &Path) -> io::Result<()> {
        self.files
            .iter()
            .try_for_each(|file| fs::remove_file(file.path))?;
        self.number_files()
            .for_each(|path| _ = fs::remove_file(path));
        // `gpuwatch run` made these, and they go only if they are empty.
        let is_own = |folder: &&Path| {
            let name = folder.file_name().unwrap_or_default();
            *folder != root && name.as_encoded_bytes().starts_with(b"run-")
        };
        let folders = self.files.iter().filter_map(|file| file.path.parent());
        for folder in folders.filter(is_own) {
            RunLock::clear(folder);
            let _ = fs::remove_dir(folder);
        }
        Ok(())
    }
}

/// The oldest first.
fn on_disk<'a>(runs: &'a [Run], stored: &'a [Stored]) -> Vec<OnDisk<'a>> {
    let mut places: HashMap<&str, Vec<usize>> = HashMap::new();
    for (place, file) in stored.iter().enumerate() {
        file.traces()
            .for_each(|(id, _)| places.entry(id).or_default().push(place));
    }
    let with_files = |run: &'a Run| {
        let own = run
            .traces
            .iter()
            .filter_map(|(id, _)| places.get(id.as_str()));
        let own = BTreeSet::from_iter(own.flatten());
        let files = own.into_iter().map(|&place| &stored[place]).collect();
        OnDisk { run, files }
    };
    let mut all = Vec::from_iter(runs.iter().rev().map(with_files));
    all.sort_by_key(|one| one.run.started_unix_us);
    all
}

/// The runs to delete. One that is over a limit and must stay gets a line.
fn choose<'r, 'a>(
    all: &'r [OnDisk<'a>],
    mut total: u64,
    arguments: &PruneArgs,
    link_targets: &[PathBuf],
    page: &mut Page,
) -> Vec<&'r OnDisk<'a>> {
    let PruneArgs {
        older_than,
        keep_runs,
        max_size,
        ..
    } = *arguments;
    let mut doomed = Vec::new();
    for one in &all[..all.len().saturating_sub(keep_runs.unwrap_or(0))] {
        let is_over = older_than.is_none() && max_size.is_none()
            || older_than.is_some_and(|most| one.age() > most)
            || max_size.is_some_and(|most| total > most);
        match is_over.then(|| one.reason_to_keep(link_targets)) {
            Some(Some(reason)) => page.say(&format!("kept {}: {reason}", one.run.id), Color::Plain),
            Some(None) => {
                total -= one.bytes();
                doomed.push(one);
            }
            None => {}
        }
    }
    doomed
}

/// Runs of one name are numbered by age, so those that stay must be told their numbers.
fn keep_numbers(
    all: &[OnDisk],
    doomed: &[&OnDisk],
    link_targets: &[PathBuf],
) -> Result<(), Failure> {
    let name = |one: &OnDisk<'_>| one.run.numbered.as_ref().map(|numbered| numbered.0.clone());
    let names: BTreeSet<String> = doomed.iter().filter_map(|one| name(one)).collect();
    let ids: BTreeSet<&str> = doomed.iter().map(|one| one.run.id.as_str()).collect();
    let is_affected = |one: &&OnDisk| {
        !ids.contains(&*one.run.id) && name(one).is_some_and(|it| names.contains(&it))
    };
    let is_inside = |path: &PathBuf| {
        let folder = path
            .parent()
            .and_then(|it| it.canonicalize().ok())
            .unwrap_or_default();
        !link_targets.iter().any(|target| folder.starts_with(target))
    };
    for path in all
        .iter()
        .filter(is_affected)
        .filter_map(|one| one.number_files().find(is_inside))
    {
        match File::create_new(&path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(Failure::new(format!(
                    "cannot write {}: {error}; nothing was deleted",
                    path.display()
                )));
            }
            _ => {}
        }
    }
    Ok(())
}

pub fn prune(arguments: &PruneArgs) -> Result<ExitCode, Failure> {
    let root = &arguments.path;
    if !root.is_dir() {
        return Err(Failure::new(format!(
            "{} is not a directory",
            root.display()
        )));
    }
    let mut traces = Traces::for_fleet(vec![root.clone()]);
    // A directory without traces needs no pruning.
    let _ = traces.refresh(io::stderr().is_terminal());
    let (runs, stored, link_targets) = (traces.runs(), traces.stored(), traces.link_targets());
    let (all, total) = (
        on_disk(&runs, &stored),
        stored.iter().map(Stored::bytes).sum(),
    );
    let mut page = Page::new(Style::of_stdout());
    let doomed = choose(&all, total, arguments, &link_targets, &mut page);
    if !arguments.dry_run {
        keep_numbers(&all, &doomed, &link_targets)?;
    }

    let deleted = if arguments.dry_run {
        "would delete"
    } else {
        "deleted"
    };
    let (mut gone, mut freed, mut status) = (0, 0, ExitCode::SUCCESS);
    for one in doomed {
        let id = &one.run.id;
        match (!arguments.dry_run).then(|| one.delete(root)) {
            Some(Err(error)) => {
                Failure::new(format!("cannot delete all of run {id}: {error}")).complain();
                status = ExitCode::FAILURE;
            }
            _ => {
                let (files, size) = (count(one.files.len(), "file"), bytes(one.bytes()));
                page.say(&format!("{deleted} {id}: {files}, {size}"), Color::Plain);
                (gone, freed) = (gone + 1, freed + one.bytes());
            }
        }
    }
    let (of, left) = (count(all.len(), "run"), bytes(total - freed));
    page.say(
        &format!(
            "{deleted} {gone} of {of} ({}), leaving {left}",
            bytes(freed)
        ),
        Color::Strong,
    );
    output::emit(None, |out| out.write_all(page.text.as_bytes()))?;
    Ok(status)
}
