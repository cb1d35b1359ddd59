//! The report for a terminal: the findings first, then the figures, then what was covered.

pub mod findings;
pub mod page;
mod tables;

use std::io::{self, Write};

use gpuwatch_analysis::words::{self, count, date, duration, grouped};
use gpuwatch_analysis::{Comparison, Fit, Outcome, Report, Run, Severity};

use super::changes::Changes;
use super::fit;
use super::summary::{self, RunStatus, extent};
use super::table::Column;
use crate::terminal::{Color, Style};
use page::Page;

const MOST_ATTEMPTS: usize = 6;
const MOST_ENDINGS: usize = 4;
const MOST_CHANGES: usize = 8;

pub fn write(report: &Report, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let mut page = Page::new(*style);
    let status = RunStatus::of(report);
    if let Some(fit) = &report.fit {
        write_fit(&mut page, report, fit);
        return out.write_all(page.text.as_bytes());
    }
    let stands = |page: &mut Page| {
        let only_waits = report.hang.is_some() && summary::latest_failure(report).is_none();
        let verdict = status.filter(|_| !only_waits);
        let said = verdict.map(|status| all_clear(page, report, status));
        endings(page, report, &said.unwrap_or_default());
        if let Some(hang) = &report.hang {
            tables::waiting(page, report, hang);
        }
    };
    status.inspect(|_| stands(&mut page));
    findings::write(&mut page, report);
    if status.is_none() {
        stands(&mut page);
    }
    if let Some(comparison) = &report.baseline {
        baseline(&mut page, report, comparison);
    }
    if let Some(census) = super::census::standalone(report) {
        page.census(census);
    }
    tables::memory(&mut page, report);
    // A ledger has shown the largest lines already.
    let has_ledger = report
        .findings
        .iter()
        .any(|finding| finding.evidence.ledger.is_some());
    if status.is_some() || !has_ledger {
        tables::top_sites(&mut page, report, if status.is_some() { 3 } else { 5 });
    }
    tables::tree(&mut page, report);
    page.gap();
    footer(&mut page, report);
    if let Some(command) = &report.fit_command {
        page.gap();
        page.say(fit::TRY_IT, Color::Plain);
        page.code(2, command);
    }
    out.write_all(page.text.as_bytes())
}

/// The verdict first, then the findings with their fixes, then what keeps the peak.
fn write_fit(page: &mut Page, report: &Report, answer: &Fit) {
    let color = match answer.fits {
        Some(true) if !answer.is_close => Color::Good,
        Some(false) => Color::Error,
        _ => Color::Warning,
    };
    page.verdict(
        &format!("{} (simulated): ", fit::verdict(answer)),
        color,
        &answer.summary,
    );
    for (label, text) in fit::remarks(answer) {
        page.remark(label, &text);
    }
    page.plain_table(fit::trials(answer));
    if !answer.output.is_empty() {
        page.heading("The end of the job's output");
        answer.output.iter().for_each(|line| page.code(2, line));
    }
    findings::write(page, report);
    answer.census.iter().for_each(|census| page.census(census));
}

/// The exceptions that ended processes, each with its line. The verdict may have `said` the first.
pub fn endings(page: &mut Page, report: &Report, said: &str) {
    for ending in report.endings.iter().take(MOST_ENDINGS) {
        if !said.contains(&ending.summary) {
            page.gap();
            page.verdict("failed: ", Color::Warning, &ending.summary);
        }
        ending.site.iter().for_each(|site| page.site(2, site));
    }
    if let Some(rest @ 1..) = report.endings.len().checked_sub(MOST_ENDINGS) {
        page.remark(
            "also",
            &format!("--format json has {}", count(rest, "more exception")),
        );
    }
}

/// Writes and returns the first line, when there is no error or warning.
fn all_clear(page: &mut Page, report: &Report, status: RunStatus) -> String {
    let extent = extent(report);
    let how = report.run.attempts.last().map_or("", |last| &last.summary);
    let (tag, color) = match status {
        RunStatus::Accepted => ("accepted: ", Color::Note),
        RunStatus::NoGpu => ("nothing to judge: ", Color::Note),
        RunStatus::FailedWithGaps | RunStatus::FailedOutOfSight | RunStatus::Failed => {
            ("failed: ", Color::Warning)
        }
        RunStatus::PartlyFailed => ("partly failed: ", Color::Warning),
        RunStatus::Gaps | RunStatus::EndUnknown => ("incomplete: ", Color::Warning),
        RunStatus::OutOfSight => ("partly seen: ", Color::Note),
        RunStatus::Running => ("ok so far: ", Color::Good),
        RunStatus::Finished => ("ok: ", Color::Good),
    };
    let allocators = match report.coverage.unseen_allocators.as_slice() {
        [] => "an allocator of the job's own".into(),
        known => words::some_of(known, 3),
    };
    let text = match status {
        RunStatus::FailedOutOfSight => format!(
            "{how}; {allocators} can run out of GPU memory without asking \
             the driver, so read the job's own error"
        ),
        RunStatus::OutOfSight => format!(
            "nothing shows in the driver's calls of {extent}, but \
             {allocators} can refuse memory unseen"
        ),
        RunStatus::Accepted => format!("--allow covers each problem found in {extent}"),
        RunStatus::NoGpu => "no traced process opened a context on a GPU".into(),
        RunStatus::FailedWithGaps => format!("{how}, and the traces have gaps that may hide why"),
        RunStatus::Failed | RunStatus::PartlyFailed => {
            let how = summary::latest_failure(report).unwrap_or_default();
            format!("{how}, and the traces show no problem with GPU memory behind it")
        }
        RunStatus::Gaps => {
            format!("no problem shows in what could be read of {extent}; see the gaps below")
        }
        RunStatus::EndUnknown => format!("no problem shows in {extent}, but {how}"),
        RunStatus::Running | RunStatus::Finished => format!("no problems in {extent}"),
    };
    page.verdict(tag, color, &text);
    text
}

fn baseline(page: &mut Page, report: &Report, comparison: &Comparison) {
    let Changes { remarks, tables } = Changes::new(report, comparison, MOST_CHANGES);
    page.heading("Against the baseline");
    for remark in &remarks {
        page.sentence(("  ", Color::Plain), (remark, Color::Plain), 2);
    }
    tables.into_iter().for_each(|table| page.plain_table(table));
}

fn footer(page: &mut Page, report: &Report) {
    let (run, coverage) = (&report.run, &report.coverage);
    let mut line = |label: &str, color: Color, text: &str| {
        page.sentence((&format!("{label:9}"), color), (text, Color::Plain), 9)
    };
    let launcher = run
        .launcher
        .as_ref()
        .map_or(String::new(), |launcher| format!(" under {launcher}"));
    let command = words::command(&run.command, 60);
    line(
        "run",
        Color::Faint,
        &format!(
            "{}: {command}{launcher}, {}, {}",
            run.id,
            date(run.started_unix_us),
            duration(run.duration_us)
        ),
    );
    let hidden = run.attempts.len().saturating_sub(MOST_ATTEMPTS);
    match run.attempts.as_slice() {
        [only] if only.outcome != Outcome::Finished && report.worst() < Some(Severity::Error) => {
            line("state", Color::Faint, &only.summary)
        }
        [_] => {}
        several => {
            for attempt in several
                .iter()
                .take(usize::from(hidden > 0))
                .chain(&several[hidden + usize::from(hidden > 0)..])
            {
                line(
                    "attempt",
                    Color::Faint,
                    &format!(
                        "{} of {}: {}",
                        attempt.number,
                        several.len(),
                        attempt.summary
                    ),
                );
            }
        }
    }
    let level = if coverage.tensors {
        "PyTorch's tensors and driver allocations"
    } else {
        "driver allocations (no tensors were seen)"
    };
    let stacks = if coverage.python_stacks {
        "Python lines"
    } else {
        "native stacks"
    };
    let inferred = if report.processes.iter().any(|process| process.rank_inferred) {
        " (ranks inferred from the order of processes)"
    } else {
        ""
    };
    let estimates = if coverage.nvml {
        "; ~ marks an estimate"
    } else {
        ""
    };
    line(
        "covered",
        Color::Faint,
        &format!(
            "{}{inferred}; {level}, with {stacks}{estimates}",
            extent(report)
        ),
    );
    for gap in summary::gaps(report) {
        line("gap", Color::Warning, &gap);
    }
    if !report.other_runs.is_empty() {
        line(
            "also",
            Color::Faint,
            &format!(
                "the traces hold {}: see --list-runs, and pick one with --run",
                count(report.other_runs.len(), "other run")
            ),
        );
    }
}

/// The answer to `--list-runs`.
pub fn write_runs(runs: &[Run], style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let row = |run: &Run| {
        let attempts = if run.attempts.len() > 1 {
            format!(", {}", count(run.attempts.len(), "attempt"))
        } else {
            String::new()
        };
        let cells = vec![
            run.id.clone(),
            date(run.started_unix_us),
            duration(run.duration_us),
            grouped(run.processes as u64),
            grouped(run.nodes as u64),
            format!("{}{attempts}", run.outcome),
            words::command(&run.command, 60),
        ];
        (cells, Color::Plain)
    };
    let columns = [
        Column::left("run", 0),
        Column::left("started", 1),
        Column::right("lasted", 4),
        Column::right("processes", 3),
        Column::right("nodes", 5),
        Column::left("state", 0),
        Column::left("command", 2),
    ];
    let mut page = Page::new(*style);
    page.table(&columns, &runs.iter().map(row).collect::<Vec<_>>());
    out.write_all(page.text.as_bytes())
}
