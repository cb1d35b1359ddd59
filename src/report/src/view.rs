//! From traces to a shown report and a verdict on it: what every command that reports shares.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use gpuwatch_analysis::{Report, Severity, compare};

use crate::gate::{self, Allowance, Growth};
use crate::load::Traces;
use crate::render::{self, Format};
use crate::terminal::{Style, complain};
use crate::{Failure, cli};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum FailOn {
    Error,
    Warning,
}

#[derive(Clone, Debug, Default, clap::Args)]
pub struct ViewArgs {
    /// The form of the report
    #[arg(long, value_enum, default_value_t)]
    pub format: Format,

    /// Write the report to FILE, not to standard output
    #[arg(short, long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    pub output: Option<PathBuf>,

    /// Leave out host names, user names, directories, arguments and source text
    #[arg(long)]
    pub redact: bool,

    /// Exit with 1 if a finding is at least this severe; with --baseline, a new finding
    #[arg(long, value_name = "SEVERITY", help_heading = "Gates")]
    fail_on: Option<FailOn>,

    /// Accept a finding, which is then listed as a note; may be repeated
    #[arg(
        long,
        value_name = "ID[:CAUSE]",
        value_delimiter = ',',
        help_heading = "Gates"
    )]
    allow: Vec<Allowance>,

    /// Compare with the newest other run in these traces
    #[arg(long, value_name = "PATH", value_hint = clap::ValueHint::AnyPath, help_heading = "Gates")]
    baseline: Option<PathBuf>,

    /// Compare with this run of the baseline's traces
    #[arg(long, value_name = "ID", requires = "baseline", help_heading = "Gates")]
    baseline_run: Option<String>,

    /// Exit with 1 if a GPU's peak rose by more than LIMIT, such as 5% or 200MiB
    #[arg(
        long,
        value_name = "LIMIT",
        requires = "baseline",
        help_heading = "Gates"
    )]
    fail_on_growth: Option<Growth>,
}

impl ViewArgs {
    pub fn has_gate(&self) -> bool {
        self.fail_on.is_some() || self.fail_on_growth.is_some()
    }

    pub fn style(&self) -> Style {
        if self.output.is_some() {
            Style::plain()
        } else {
            Style::of_stdout()
        }
    }

    /// Refuses an output file that is one of these traces.
    pub fn spare(&self, traces: &Traces) -> Result<(), Failure> {
        match self
            .output
            .as_ref()
            .filter(|output| traces.has_file(output))
        {
            Some(output) => Err(Failure::new(format!(
                "{} is a trace, and -o would overwrite it",
                output.display()
            ))),
            None => Ok(()),
        }
    }
}

/// Arguments that have been checked, with their baseline read.
pub struct View<'a> {
    arguments: &'a ViewArgs,
    baseline: Option<Traces>,
}

impl<'a> View<'a> {
    pub fn prepare(arguments: &'a ViewArgs) -> Result<Self, Failure> {
        let for_a_program = matches!(arguments.format, Format::Html | Format::Perfetto);
        if for_a_program && arguments.output.is_none() && io::stdout().is_terminal() {
            return Err(Failure::new(
                "this format is not for a terminal; name a file with -o",
            ));
        }
        let read = |path: &PathBuf| {
            let mut traces = Traces::new(vec![path.clone()]);
            traces.refresh(io::stderr().is_terminal())?;
            arguments.spare(&traces)?;
            if let Some(run) = &arguments.baseline_run {
                traces.report(Some(run))?;
            }
            Ok(traces)
        };
        let baseline = arguments.baseline.as_ref().map(read).transpose();
        let blame = |failure: Failure| Failure {
            message: format!("--baseline: {}", failure.message),
            ..failure
        };
        Ok(Self {
            arguments,
            baseline: baseline.map_err(blame)?,
        })
    }

    /// Writes the report on one run, and says whether it passes the gates.
    pub fn show(self, traces: &mut Traces, run: Option<&str>) -> Result<ExitCode, Failure> {
        let Self {
            arguments,
            baseline,
        } = self;
        arguments.spare(traces)?;
        let analyse = |traces: &mut Traces, run: Option<&str>| {
            traces.set_redacted(arguments.redact);
            let mut report = traces.report(run)?;
            gate::allow(&mut report, &arguments.allow);
            Ok(report)
        };
        let mut report = analyse(traces, run)?;
        if let Some(mut traces) = baseline {
            let named = arguments.baseline_run.clone();
            let before = analyse_baseline(&mut traces, named, &report, analyse)?;
            report.baseline = Some(compare(&before, &report));
        }
        // The text report has the warnings too, and a terminal need not show them twice.
        if arguments.format != Format::Text
            || arguments.output.is_some()
            || !io::stdout().is_terminal()
        {
            report
                .warnings
                .iter()
                .for_each(|warning| complain(&format!("gpuwatch: {warning}")));
        }
        let style = arguments.style();
        cli::emit(arguments.output.as_deref(), |out| {
            render::write(arguments.format, &report, &style, out)
        })?;

        let least = arguments.fail_on.map(|least| match least {
            FailOn::Error => Severity::Error,
            FailOn::Warning => Severity::Warning,
        });
        let findings = least.and_then(|least| gate::findings(&report, least));
        let growth = report.baseline.as_ref().zip(arguments.fail_on_growth);
        let growth = growth.and_then(|(comparison, limit)| gate::growth(comparison, limit));
        let reasons: Vec<String> = findings.into_iter().chain(growth).collect();
        reasons
            .iter()
            .for_each(|reason| complain(&format!("gpuwatch: {reason}")));
        Ok(ExitCode::from(u8::from(!reasons.is_empty())))
    }
}

/// The baseline's newest run or, where that is the run in `report` itself, the one before it.
fn analyse_baseline(
    traces: &mut Traces,
    named: Option<String>,
    report: &Report,
    analyse: impl Fn(&mut Traces, Option<&str>) -> Result<Report, Failure>,
) -> Result<Report, Failure> {
    let chosen = analyse(traces, named.as_deref())?;
    let start = report.run.started_unix_us;
    if named.is_some() || chosen.run.started_unix_us != start {
        return Ok(chosen);
    }
    traces.set_redacted(false);
    match traces
        .runs()
        .into_iter()
        .find(|run| run.started_unix_us < start)
    {
        Some(earlier) => analyse(traces, Some(&earlier.id)),
        None => {
            complain(
                "gpuwatch: the baseline holds no earlier run, so this run is compared with itself",
            );
            Ok(chosen)
        }
    }
}
