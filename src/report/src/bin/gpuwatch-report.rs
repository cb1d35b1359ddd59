//! Reads gpuwatch traces, and says what went wrong.

use std::process::ExitCode;

use clap::Parser;
use gpuwatch_report::cli::{self, ReportArgs};

/// Reads gpuwatch traces and says what went wrong, at which line, and how to fix it.
#[derive(Parser)]
#[command(name = "gpuwatch-report", version = cli::version(), after_help = cli::REPORT_EXAMPLES)]
struct Cli {
    #[command(flatten)]
    report: ReportArgs,
}

fn main() -> ExitCode {
    cli::report(&Cli::parse().report)
}
