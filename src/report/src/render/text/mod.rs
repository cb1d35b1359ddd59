//! The report for a terminal: the verdict first, then the figures, then what was covered.

mod baseline;
pub mod page;
mod tables;
pub(crate) mod verdicts;

use std::io::{self, Write};

use gpuwatch_analysis::words::{self, count, date, duration, grouped};
use gpuwatch_analysis::{Outcome, Report, Run, Severity};

use crate::terminal::{Ink, Style};
use page::{Column, Page};

const MOST_ATTEMPTS: usize = 6;
const MOST_GAPS: usize = 8;

pub fn write(report: &Report, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let mut page = Page::new(*style);
    let quiet = report.worst() <= Some(Severity::Note);
    if let Some(hang) = report.hang.as_ref().filter(|_| quiet) {
        tables::waiting(&mut page, report, hang);
    } else if quiet {
        all_clear(&mut page, report);
    }
    verdicts::write(&mut page, report);
    if let Some(hang) = report.hang.as_ref().filter(|_| !quiet) {
        tables::waiting(&mut page, report, hang);
    }
    if let Some(comparison) = &report.baseline {
        baseline::write(&mut page, report, comparison);
    }
    tables::memory(&mut page, report);
    // A ledger has shown the largest lines already.
    if quiet
        || report
            .findings
            .iter()
            .all(|finding| finding.evidence.ledger.is_none())
    {
        tables::top_sites(&mut page, report, if quiet { 3 } else { 5 });
    }
    tables::tree(&mut page, report);
    page.gap();
    footer(&mut page, report);
    out.write_all(page.text.as_bytes())
}

/// Such as "4 ranks on 4 GPUs of 2 nodes".
fn extent(report: &Report) -> String {
    let traced = report.coverage.ranks_traced;
    let who = match report.run.world_size {
        _ if traced == 0 => count(tables::current(report).count(), "process"),
        Some(world) if world as usize > traced => format!(
            "{} of {}",
            grouped(traced as u64),
            count(world as usize, "rank")
        ),
        _ => count(traced, "rank"),
    };
    let nodes = if report.run.nodes > 1 {
        format!(" of {}", count(report.run.nodes, "node"))
    } else {
        String::new()
    };
    format!(
        "{who} on {}{nodes}",
        count(report.gpus.iter().filter(|gpu| gpu.used).count(), "GPU")
    )
}

/// The verdict when there is no error or warning. Only a whole, sound run is called "ok".
fn all_clear(page: &mut Page, report: &Report) {
    let (extent, run) = (extent(report), &report.run);
    let how = run.attempts.last().map_or("", |attempt| &attempt.summary);
    let (tag, ink, text) = match run.outcome {
        _ if report.gpus.iter().all(|gpu| !gpu.used) => (
            "nothing to judge: ",
            Ink::Note,
            "no traced process opened a context on a GPU".into(),
        ),
        Outcome::Failed if !report.coverage.complete => (
            "failed: ",
            Ink::Warning,
            format!("{how}, and the traces have gaps that may hide why"),
        ),
        Outcome::Failed => (
            "failed: ",
            Ink::Warning,
            format!("{how}, and the traces show no problem with GPU memory behind it"),
        ),
        _ if !report.coverage.complete => (
            "incomplete: ",
            Ink::Warning,
            format!("no problem shows in what could be read of {extent}; see the gaps below"),
        ),
        Outcome::Unknown => (
            "incomplete: ",
            Ink::Warning,
            format!("no problem shows in {extent}, but {how}"),
        ),
        Outcome::Running => ("ok so far: ", Ink::Good, format!("no problems in {extent}")),
        Outcome::Finished => ("ok: ", Ink::Good, format!("no problems in {extent}")),
    };
    page.sentence((tag, ink), (&text, Ink::Strong), 2);
}

fn footer(page: &mut Page, report: &Report) {
    let (run, coverage) = (&report.run, &report.coverage);
    let mut line = |label: &str, ink: Ink, text: &str| {
        page.sentence((&format!("{label:9}"), ink), (text, Ink::Plain), 9)
    };
    let launcher = run
        .launcher
        .as_ref()
        .map_or(String::new(), |launcher| format!(" under {launcher}"));
    let command = words::command(&run.command, 60);
    line(
        "run",
        Ink::Faint,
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
            line("state", Ink::Faint, &only.summary)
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
                    Ink::Faint,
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
        Ink::Faint,
        &format!(
            "{}{inferred}; {level}, with {stacks}{estimates}",
            extent(report)
        ),
    );
    let gaps: Vec<&String> = coverage.gaps.iter().chain(&report.warnings).collect();
    gaps.iter()
        .take(MOST_GAPS)
        .for_each(|gap| line("gap", Ink::Warning, gap));
    if gaps.len() > MOST_GAPS {
        line(
            "gap",
            Ink::Warning,
            &format!(
                "and {} more; --format json lists them",
                gaps.len() - MOST_GAPS
            ),
        );
    }
    if !report.other_runs.is_empty() {
        line(
            "also",
            Ink::Faint,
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
        (cells, Ink::Plain)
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
