//! Reads gpuwatch traces, and says what went wrong.

use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use gpuwatch_report::commands::{self, report};
use gpuwatch_report::finish;

/// Reads gpuwatch traces and says what went wrong, at which line, and how to fix it.
#[derive(Parser)]
#[command(name = "gpuwatch-report", version = commands::version(), after_help = report::EXAMPLES)]
struct Cli {
    /// Print a completion script for this shell
    #[arg(long, value_name = "SHELL", exclusive = true)]
    completions: Option<clap_complete::Shell>,

    #[command(flatten)]
    report: report::ReportArgs,
}

fn main() -> ExitCode {
    let arguments = Cli::parse();
    finish(match arguments.completions {
        Some(shell) => commands::print_completions(shell, Cli::command()),
        None => report::report(&arguments.report),
    })
}
