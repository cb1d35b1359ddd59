//! `gpuwatch run`: records a command, and then reports on it.

mod supervise;

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};
use std::{env, fs, panic, thread};

use gpuwatch_trace::settings;

use crate::load::{RunLock, Traces};
use crate::terminal::complain;
use crate::view::{Shown, View, ViewArgs};
use crate::{Failure, library, output};

pub const EXAMPLES: &str = "\
Examples:
  gpuwatch run -- torchrun --nproc-per-node 4 train.py
  gpuwatch run --guard abort -- torchrun train.py       stop at a context on a second GPU
  gpuwatch run --fail-on warning -- python train.py     fail a CI job on a finding
  gpuwatch run --format html -o report.html -- python train.py

Exit status: that of COMMAND. If that is 0, then 1 when a gate is met. 2 for bad usage, 126 or 127 \
when COMMAND cannot be started.";

/// How long the job's other processes get to follow it, before the report calls them alive.
const LINGER: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, clap::Args)]
pub struct RunArgs {
    /// Make the run's own trace directory in DIR [default: GPUWATCH_DIR, or trace]
    #[arg(long, value_name = "DIR", value_hint = clap::ValueHint::DirPath)]
    dir: Option<PathBuf>,

    /// When a process opens a context on a second GPU, print both stacks, or that and abort
    #[arg(long, value_name = "MODE", value_parser = ["warn", "abort"])]
    guard: Option<String>,

    /// When to look at what keeps the tensors [default: GPUWATCH_CENSUS, or refusal]
    #[arg(long, value_name = "WHEN", value_parser = ["off", "refusal", "peaks"])]
    census: Option<String>,

    #[command(flatten)]
    view: ViewArgs,

    /// The program to record, and its arguments
    #[arg(
        required = true,
        trailing_var_arg = true,
        value_hint = clap::ValueHint::CommandWithArguments,
    )]
    command: Vec<OsString>,
}

pub fn run(arguments: &RunArgs) -> Result<ExitCode, Failure> {
    // Whatever can be refused is refused before the job starts.
    let library = library::preloadable().map_err(Failure::new)?;
    let view = View::prepare(&arguments.view)?;
    let parent = arguments
        .dir
        .clone()
        .unwrap_or_else(library::trace_directory);
    let locked = |directory: PathBuf| Ok((RunLock::take(&directory)?, directory));
    let (lock, directory) = fresh_directory(&parent).and_then(locked).map_err(|error| {
        Failure::new(format!(
            "cannot make a directory in {}: {error}; name another with --dir",
            parent.display()
        ))
    })?;
    let outcome = record(arguments, view, &library, &directory);
    drop(lock);
    // This removes only an empty directory.
    let _ = fs::remove_dir(&directory);
    outcome.map(|(status, code)| match status {
        Some(status) if !status.success() => supervise::end_as(status),
        _ => code,
    })
}

/// The job's status, if it started, and the status for a job that succeeded or did not start.
fn record(
    arguments: &RunArgs,
    mut view: View,
    library: &Path,
    directory: &Path,
) -> Result<(Option<ExitStatus>, ExitCode), Failure> {
    if let Some(file) = &arguments.view.output {
        output::check_writable(file)?;
    }

    let mut command = Command::new(&arguments.command[0]);
    let preloads = library::preload_list(library, &env::var_os("LD_PRELOAD").unwrap_or_default());
    command
        .args(&arguments.command[1..])
        .env("LD_PRELOAD", preloads)
        .env(settings::DIRECTORY, directory);
    command.envs(arguments.guard.iter().map(|mode| (settings::GUARD, mode)));
    command.envs(arguments.census.iter().map(|mode| (settings::CENSUS, mode)));
    let status = supervise::supervise(&mut command);
    let nothing_recorded = fs::read_dir(directory).is_ok_and(|entries| entries.count() <= 1)
        && RunLock::is_held(directory);
    let status = match status {
        Ok(status) => status,
        Err(error) => {
            Failure::new(format!(
                "cannot run {}: {error}",
                arguments.command[0].display()
            ))
            .complain();
            let is_absent = error.kind() == io::ErrorKind::NotFound;
            return Ok((None, ExitCode::from(if is_absent { 127 } else { 126 })));
        }
    };

    view.failure = (!status.success()).then(|| format!("the command ended with {status}"));
    let verdict = if nothing_recorded {
        complain("gpuwatch: no report: no process used CUDA with the recorder loaded and on");
        None
    } else {
        // Not even a fault of ours may change the job's status.
        let made = panic::catch_unwind(panic::AssertUnwindSafe(|| report(view, directory)));
        let verdict = made
            .ok()
            .and_then(|made| made.inspect_err(Failure::complain).ok());
        complain(&format!(
            "gpuwatch: the traces are in {}",
            directory.display()
        ));
        verdict
    };
    // A gate that saw nothing must not pass.
    let gate = verdict.unwrap_or(ExitCode::from(if arguments.view.has_gate() {
        2
    } else {
        0
    }));
    Ok((Some(status), gate))
}

fn fresh_directory(parent: &Path) -> io::Result<PathBuf> {
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(parent)?;
    let stamp = jiff::Timestamp::now().strftime("%Y%m%d-%H%M%S").to_string();
    let mut number = 1;
    loop {
        let suffix = if number > 1 {
            format!("-{number}")
        } else {
            String::new()
        };
        let directory = std::path::absolute(parent)?.join(format!("run-{stamp}{suffix}"));
        match fs::DirBuilder::new().mode(0o700).create(&directory) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => number += 1,
            made => return made.map(|()| directory),
        }
    }
}

fn report(view: View, directory: &Path) -> Result<ExitCode, Failure> {
    let mut traces = Traces::new(vec![directory.to_owned()]);
    traces.refresh(io::stderr().is_terminal())?;
    let start = Instant::now();
    while start.elapsed() < LINGER && traces.any_alive() {
        thread::sleep(LINGER / 20);
        traces.refresh(false)?;
    }
    if io::stdout().is_terminal() {
        complain("");
    }
    // A script can start one job after another, and a sound last one must not hide the rest.
    view.show(&mut traces, Shown::Worst)
}
