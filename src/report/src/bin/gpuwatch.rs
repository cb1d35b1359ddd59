//! A flight recorder for GPU memory.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpuwatch_report::cli::{self, ReportArgs};

/// A flight recorder for GPU memory.
#[derive(Parser)]
#[command(name = "gpuwatch", version = cli::version())]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Report on recorded traces, as gpuwatch-report does
    Report(ReportArgs),
}

fn main() -> ExitCode {
    match Cli::parse().command {
        Command::Report(arguments) => cli::report(&arguments),
    }
}
