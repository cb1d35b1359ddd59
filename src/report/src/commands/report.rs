//! `gpuwatch-report`, which is also `gpuwatch report`.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use crate::Failure;
use crate::load::Traces;
use crate::view::{Shown, View, ViewArgs};

pub const EXAMPLES: &str = "\
Examples:
  LD_PRELOAD=$(gpuwatch lib) torchrun train.py   record, into trace/
  gpuwatch-report                                report on the newest run there
  gpuwatch-report --list-runs                    list the runs, to pick with --run
  gpuwatch-report --format json node1/ node2/    one report on two nodes' traces
  gpuwatch-report --format html --redact -o report.html     for a bug report
  gpuwatch-report --baseline main/ --fail-on warning --fail-on-growth 5%

Exit status: 0 analysed, 1 a gate is met, 2 bad usage, no readable trace or no \
baseline run to compare with.";

#[derive(Clone, Debug, clap::Args)]
pub struct ReportArgs {
    /// Trace files, or directories to search recursively
    #[arg(
        value_name = "PATH",
        default_value = gpuwatch_trace::settings::DEFAULT_DIRECTORY,
        value_hint = clap::ValueHint::AnyPath,
    )]
    paths: Vec<PathBuf>,

    /// List the runs in the traces, the newest first
    #[arg(long, conflicts_with_all = ["run", "fail_on", "baseline"])]
    list_runs: bool,

    /// Report on this run, not the newest, and gate it alone; the start of its id is enough
    #[arg(long, value_name = "ID")]
    run: Option<String>,

    #[command(flatten)]
    view: ViewArgs,
}

pub fn report(arguments: &ReportArgs) -> Result<ExitCode, Failure> {
    let view = View::prepare(&arguments.view)?;
    let mut traces = Traces::new(arguments.paths.clone());
    traces.refresh(io::stderr().is_terminal())?;
    match arguments.list_runs {
        true => view.list_runs(&mut traces),
        false => {
            let shown = arguments.run.as_deref().map_or(Shown::Newest, Shown::Run);
            view.show(&mut traces, shown)
        }
    }
}
