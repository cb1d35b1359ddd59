//! From traces to a shown report and a verdict on it: what every command that reports shares.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use gpuwatch_analysis::words::some_of;
use gpuwatch_analysis::{Report, Severity, compare};

use crate::baseline::{self, Pair};
use crate::gate::{self, Allowance, Growth};
use crate::load::{self, Traces};
use crate::render::{self, Format};
use crate::terminal::{Style, complain};
use crate::{Failure, output};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum FailOn {
    Error,
    Warning,
}

#[derive(Clone, Debug, clap::Args)]
pub struct ViewArgs {
    /// The form of the report
    #[arg(long, value_enum, default_value_t)]
    format: Format,

    /// Write the report to FILE, not to standard output
    #[arg(short, long, value_name = "FILE", value_hint = clap::ValueHint::FilePath)]
    pub output: Option<PathBuf>,

    /// Leave out host names, user names, directories, arguments and source text
    #[arg(long)]
    redact: bool,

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

    /// Compare with the same job's newest run in these traces; if they hold this run, with an earlier one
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

    fn style(&self) -> Style {
        if self.output.is_some() {
            Style::plain()
        } else {
            Style::of_stdout()
        }
    }
}

/// Refuses a place where a report in that format must not go.
pub fn check_output(format: Format, file: Option<&Path>) -> Result<(), Failure> {
    let for_a_program = matches!(format, Format::Html | Format::Perfetto);
    match file {
        None if for_a_program && io::stdout().is_terminal() => Err(Failure::new(
            "this format is not for a terminal; name a file with -o",
        )),
        Some(file) if load::is_trace(file) => Err(Failure::new(format!(
            "{} is a trace, and -o would overwrite it",
            file.display()
        ))),
        _ => Ok(()),
    }
}

/// The run that is shown. Unless one is named, the gates cover every job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shown<'a> {
    Run(&'a str),
    Newest,
    /// One that fails a gate, has the most severe error or warning, or failed; of equals, the newest.
    Worst,
}

/// The ids of a run, which is the newest by default, and of the baseline's run for it.
type Ids = (Option<String>, Option<String>);

/// Arguments that have been checked, with their baseline read.
pub struct View<'a> {
    arguments: &'a ViewArgs,
    baseline: Option<Traces>,
    /// How the recorded command failed. The process that failed need not have a trace.
    pub failure: Option<String>,
}

impl<'a> View<'a> {
    pub fn prepare(arguments: &'a ViewArgs) -> Result<Self, Failure> {
        check_output(arguments.format, arguments.output.as_deref())?;
        let read = |path: &PathBuf| {
            let mut traces = Traces::new(vec![path.clone()]);
            traces.refresh(io::stderr().is_terminal())?;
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
            failure: None,
        })
    }

    pub fn list_runs(self, traces: &mut Traces) -> Result<ExitCode, Failure> {
        let arguments = self.arguments;
        if !matches!(arguments.format, Format::Text | Format::Json) {
            return Err(Failure::new("--list-runs has the formats text and json"));
        }
        traces.set_redacted(arguments.redact);
        warn(&traces.warnings(None));
        let runs = traces.runs();
        output::emit(arguments.output.as_deref(), |out| match arguments.format {
            Format::Json => render::json::write_runs(&runs, out),
            _ => render::text::write_runs(&runs, &arguments.style(), out),
        })?;
        Ok(ExitCode::SUCCESS)
    }

    /// The runs to look at, the newest first, and the id of the baseline's run for each.
    fn pairs(&mut self, traces: &mut Traces, shown: Shown) -> Result<Vec<Ids>, Failure> {
        let asked = match shown {
            Shown::Run(id) => Some(id),
            Shown::Newest | Shown::Worst => None,
        };
        let wants_all = shown == Shown::Worst || self.arguments.has_gate();
        if self.baseline.is_none() && (asked.is_some() || !wants_all) {
            return Ok(vec![(asked.map(str::to_owned), None)]);
        }
        let mut runs = if asked.is_some() {
            Vec::new()
        } else {
            traces.jobs()
        };
        if runs.is_empty() {
            runs.push(traces.report(asked)?.run);
        }
        let Some(baseline) = &mut self.baseline else {
            return Ok(Vec::from_iter(
                runs.into_iter().map(|run| (Some(run.id), None)),
            ));
        };
        let (jobs, chosen) = (baseline.jobs(), self.arguments.baseline_run.as_deref());
        let chosen = chosen.map(|id| baseline.report(Some(id))).transpose()?;
        let pairs = baseline::pair(&runs, &jobs, chosen.as_ref().map(|report| &report.run));
        let ids = |(run, other): Pair| (Some(run.id.clone()), other.map(|it| it.id.clone()));
        let most = if wants_all { usize::MAX } else { 1 };
        let mut pairs = Vec::from_iter(pairs.into_iter().map(ids).take(most));
        if let [(_, other @ None)] = &mut pairs[..]
            && !self.arguments.has_gate()
            && let Some(own) = jobs.iter().find(|it| it.traces == runs[0].traces)
        {
            complain(
                "gpuwatch: the baseline holds no earlier run, so this run is compared with itself",
            );
            *other = Some(own.id.clone());
        }
        Ok(pairs)
    }

    /// The report on one run, with its comparison and the gates that it fails.
    fn judge(&mut self, traces: &mut Traces, (run, other): &Ids) -> Result<Report, Failure> {
        let arguments = self.arguments;
        let mut report = analyse(arguments, traces, run.as_deref())?;
        // A run that used no GPU would pass any comparison.
        if let (Some(baseline), Some(other)) = (&mut self.baseline, other)
            && (load::is_job(&report) || !arguments.has_gate())
        {
            let before = analyse(arguments, baseline, Some(other))?;
            report.baseline = Some(compare(&before, &report));
        }
        let least = arguments.fail_on.map(|least| match least {
            FailOn::Error => Severity::Error,
            FailOn::Warning => Severity::Warning,
        });
        let findings = least.and_then(|least| gate::findings(&report, least));
        let growth = report.baseline.as_ref().zip(arguments.fail_on_growth);
        let growth = growth.and_then(|(comparison, limit)| gate::growth(comparison, limit));
        report.failed_gates = findings.into_iter().chain(growth).collect();
        Ok(report)
    }

    /// Writes the report on one run, and says whether all that the gates cover pass them.
    pub fn show(mut self, traces: &mut Traces, shown: Shown) -> Result<ExitCode, Failure> {
        let (arguments, pairs) = (self.arguments, self.pairs(traces, shown)?);
        let (mut chosen, mut failed, mut uncompared) = (None::<Report>, Vec::new(), Vec::new());
        let badness = |report: &Report| {
            let worst = report.worst().filter(|&worst| worst > Severity::Note);
            let has_failed = render::summary::latest_failure(report).is_some();
            (!report.failed_gates.is_empty(), worst, has_failed)
        };
        for pair in &pairs {
            let report = self.judge(traces, pair)?;
            let id = &report.run.id;
            failed.extend(report.failed_gates.iter().map(|reason| match pairs.len() {
                1 => reason.clone(),
                _ => format!("{reason} in run {id}"),
            }));
            if self.baseline.is_some() && report.baseline.is_none() {
                uncompared.push(id.clone());
            }
            let is_worse =
                |kept: &Report| shown == Shown::Worst && badness(&report) > badness(kept);
            if chosen.as_ref().is_none_or(is_worse) {
                chosen = Some(report);
            }
        }
        let mut report = chosen.unwrap_or_else(Report::empty);
        if shown == Shown::Worst && pairs.len() > 1 {
            let which = match badness(&report) {
                (false, None, false) => "the last job",
                (false, None, true) => "one that failed",
                _ => "the one with the worst finding",
            };
            let runs = pairs.len();
            complain(&format!(
                "gpuwatch: the command made {runs} runs; this report is on {which}"
            ));
        }
        if let Some(last) = report.run.attempts.last_mut() {
            last.failure = last.failure.take().or(self.failure.take());
        }
        // With no comparison at all, nothing is known to be new.
        if uncompared.len() == pairs.len() {
            failed.clear();
        }
        let is_open = arguments.has_gate() && !uncompared.is_empty();
        let undecided = format!(
            "nothing to compare with run {}: the baseline has no earlier run of that job, or the \
             run used no GPU",
            some_of(&uncompared, 5)
        );
        report.failed_gates = failed.clone();
        report
            .failed_gates
            .extend(is_open.then(|| undecided.clone()));

        // The text report has the warnings too, and a terminal need not show them twice.
        let on_screen = arguments.output.is_none() && io::stdout().is_terminal();
        if arguments.format != Format::Text || !on_screen {
            warn(&report.warnings);
        }
        let style = arguments.style();
        output::emit(arguments.output.as_deref(), |out| {
            render::write(arguments.format, &report, &style, out)
        })?;
        let lines = failed
            .iter()
            .chain((!uncompared.is_empty()).then_some(&undecided));
        lines.for_each(|line| complain(&format!("gpuwatch: {line}")));
        Ok(ExitCode::from(match (failed.is_empty(), is_open) {
            (false, _) => 1,
            (true, true) => 2,
            (true, false) => 0,
        }))
    }
}

fn analyse(
    arguments: &ViewArgs,
    traces: &mut Traces,
    run: Option<&str>,
) -> Result<Report, Failure> {
    traces.set_redacted(arguments.redact);
    let mut report = traces.report(run)?;
    gate::allow(&mut report, &arguments.allow);
    Ok(report)
}

fn warn(warnings: &[String]) {
    load::first_few(warnings).for_each(|warning| complain(&format!("gpuwatch: {warning}")));
}
