//! Reads gpuwatch traces, and says what went wrong.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use gpuwatch_report::cli::{self, ReportArgs};

/// Reads gpuwatch traces and says what went wrong, at which line, and how to fix it.
#[derive(Parser)]
#[command(name = "gpuwatch-report", version = cli::version(), after_help = cli::REPORT_EXAMPLES)]
struct Cli {
    /// Print a completion script for this shell
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<clap_complete::Shell>,

    #[command(flatten)]
    report: ReportArgs,
}

fn main() -> ExitCode {
    let arguments = Cli::parse();
    cli::finish(match arguments.completions {
        Some(shell) => cli::print_completions(shell, Cli::command()),
        None => cli::report(&arguments.report),
    })
}
