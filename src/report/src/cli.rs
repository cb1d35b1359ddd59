//! The report's arguments, and the commands that are too small for a module.

use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use crate::load::Traces;
use crate::output::emit;
use crate::view::{View, ViewArgs};
use crate::{Failure, library};

pub const REPORT_EXAMPLES: &str = "\
Examples:
  LD_PRELOAD=$(gpuwatch lib) torchrun train.py   record, into trace/
  gpuwatch-report                                report on the newest run there
  gpuwatch-report --list-runs                    list the runs, to pick with --run
  gpuwatch-report --format json node1/ node2/    one report on two nodes' traces
  gpuwatch-report --format html --redact -o report.html     for a bug report
  gpuwatch-report --baseline main/ --fail-on warning --fail-on-growth 5%

Exit status: 0 analysed, 1 a gate is met, 2 bad usage or no readable trace.";

/// The version and the commit.
pub fn version() -> &'static str {
    static TEXT: LazyLock<String> =
        LazyLock::new(|| format!("{} ({})", gpuwatch_trace::VERSION, gpuwatch_trace::COMMIT));
    &TEXT
}

#[derive(Clone, Debug, clap::Args)]
pub struct ReportArgs {
    /// Trace files, or directories to search recursively
    #[arg(value_name = "PATH", default_value = gpuwatch_trace::settings::DEFAULT_DIRECTORY, value_hint = clap::ValueHint::AnyPath)]
    paths: Vec<PathBuf>,

    /// List the runs in the traces, the newest first
    #[arg(long, conflicts_with_all = ["run", "fail_on", "baseline"])]
    list_runs: bool,

    /// Report on this run, not the newest; the start of its id is enough
    #[arg(long, value_name = "ID")]
    run: Option<String>,

    #[command(flatten)]
    view: ViewArgs,
}

/// A command's exit status. A failure is printed, and is status 2.
pub fn finish(outcome: Result<ExitCode, Failure>) -> ExitCode {
    outcome.unwrap_or_else(|failure| {
        failure.complain();
        ExitCode::from(2)
    })
}

pub fn report(arguments: &ReportArgs) -> Result<ExitCode, Failure> {
    let view = View::prepare(&arguments.view)?;
    let mut traces = Traces::new(arguments.paths.clone());
    traces.refresh(io::stderr().is_terminal())?;
    match arguments.list_runs {
        true => view.list_runs(&mut traces),
        false => view.show(&mut traces, arguments.run.as_deref()),
    }
}

pub fn print_library() -> Result<ExitCode, Failure> {
    let path = library::preloadable().map_err(Failure::new)?;
    emit(None, |out| {
        out.write_all(&[path.as_os_str().as_bytes(), b"\n"].concat())
    })?;
    Ok(ExitCode::SUCCESS)
}

pub fn print_completions(
    shell: clap_complete::Shell,
    mut command: clap::Command,
) -> Result<ExitCode, Failure> {
    // The generator panics on a closed pipe, so it writes to memory.
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, name, &mut script);
    emit(None, |out| out.write_all(&script))?;
    Ok(ExitCode::SUCCESS)
}
