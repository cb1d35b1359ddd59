//! The report's arguments, and the steps from them to its output.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use crate::Failure;
use crate::load::Traces;
use crate::render::{self, Format};
use crate::terminal::{self, Style};

pub const REPORT_EXAMPLES: &str = "\
Examples:
  LD_PRELOAD=libgpuwatch.so torchrun train.py    record, into trace/
  gpuwatch-report                                report on the newest run there
  gpuwatch-report --list-runs                    list the runs, then pick one with --run
  gpuwatch-report --format json node1/ node2/    one report on traces from two nodes

Exit status: 0 analysed, 1 --fail-on met, 2 bad usage or no readable trace.";

/// The version and the commit.
pub fn version() -> &'static str {
    static TEXT: LazyLock<String> =
        LazyLock::new(|| format!("{} ({})", gpuwatch_trace::VERSION, gpuwatch_trace::COMMIT));
    &TEXT
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct ReportArgs {
    /// Trace files, or directories to search recursively
    #[arg(value_name = "PATH", default_value = "trace")]
    pub paths: Vec<PathBuf>,

    /// The form of the report
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,

    /// Write the report to FILE, not to standard output
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// List the runs in the traces, the newest first
    #[arg(long, conflicts_with = "run")]
    pub list_runs: bool,

    /// Report on this run, not the newest; the start of its id is enough
    #[arg(long, value_name = "ID")]
    pub run: Option<String>,
}

/// Makes the report, and gives the program's exit status.
pub fn report(arguments: &ReportArgs) -> ExitCode {
    try_report(arguments).unwrap_or_else(|failure| {
        failure.complain();
        ExitCode::from(2)
    })
}

fn try_report(arguments: &ReportArgs) -> Result<ExitCode, Failure> {
    let mut traces = Traces::new(arguments.paths.clone());
    traces.refresh(io::stderr().is_terminal())?;
    if let Some(output) = arguments
        .output
        .as_ref()
        .filter(|output| traces.has_file(output))
    {
        return Err(Failure::new(format!(
            "{} is a trace, and -o would overwrite it",
            output.display()
        )));
    }
    let style = if arguments.output.is_some() {
        Style::plain()
    } else {
        Style::of_stdout()
    };
    if arguments.list_runs {
        let runs = traces.runs();
        emit(arguments, |out| match arguments.format {
            Format::Json => render::json::write_runs(&runs, out),
            _ => render::text::write_runs(&runs, &style, out),
        })?;
        return Ok(ExitCode::SUCCESS);
    }
    let report = traces.report(arguments.run.as_deref())?;
    // The text report has the warnings too, and a terminal need not show them twice.
    if arguments.format != Format::Text || arguments.output.is_some() || !io::stdout().is_terminal()
    {
        report
            .warnings
            .iter()
            .for_each(|warning| terminal::complain(&format!("gpuwatch: {warning}")));
    }
    emit(arguments, |out| {
        render::write(arguments.format, &report, &style, out)
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Writes to `-o` or stdout. A reader that has gone away, as `head` does, is no failure.
fn emit(
    arguments: &ReportArgs,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), Failure> {
    let sink: io::Result<Box<dyn Write>> = match &arguments.output {
        Some(path) => File::create(path).map(|file| Box::new(file) as _),
        None => Ok(Box::new(io::stdout().lock())),
    };
    let outcome = sink
        .map(BufWriter::new)
        .and_then(|mut out| write(&mut out).and_then(|()| out.flush()));
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            let place = arguments
                .output
                .as_ref()
                .map_or("standard output".into(), |path| path.display().to_string());
            Err(Failure::new(format!(
                "cannot write the report to {place}: {error}"
            )))
        }
        _ => Ok(()),
    }
}
