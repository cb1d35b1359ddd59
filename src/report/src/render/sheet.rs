//! Wording and tables that several views share, in no medium yet.

use gpuwatch_analysis::words::{bytes, count, date, duration, grouped, signal};
use gpuwatch_analysis::{
    Comparison, End, Finding, FindingId, Mistake, Outcome, Process, Report, Severity, Site,
    SiteChange, SiteUse, Stack,
};

use super::text::page::{Column, Page};
use crate::terminal::Ink;

const NO_LINE: &str = "(no line)";

pub struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    pub fn lay_out(self, page: &mut Page) {
        if !self.rows.is_empty() {
            page.gap();
            let rows: Vec<_> = self.rows.into_iter().map(|row| (row, Ink::Plain)).collect();
            page.table(&self.columns, &rows);
        }
    }
}

pub fn text(title: &'static str) -> Column {
    Column::left(title, 0)
}

pub fn figures(title: &'static str) -> Column {
    Column::right(title, 0)
}

/// Such as "1 error, 2 warnings". Part of a job never gets a clean bill of health.
pub fn headline(report: &Report) -> String {
    let tally = Severity::ALL.iter().rev().filter_map(|&severity| {
        let verdicts = report
            .verdicts
            .iter()
            .filter(|verdict| report.lead(verdict).severity == severity);
        Some(verdicts.count())
            .filter(|&found| found > 0)
            .map(|found| count(found, severity.as_str()))
    });
    let tally = tally.collect::<Vec<_>>().join(", ");
    let clean = match (report.coverage.complete, report.run.outcome) {
        _ if report.worst() > Some(Severity::Note) => return tally,
        _ if report.gpus.iter().all(|gpu| !gpu.used) => {
            "No traced process opened a context on a GPU"
        }
        (false, _) | (_, Outcome::Unknown) => "No problem found in the part that was recorded",
        (true, Outcome::Running) if report.hang.is_some() => {
            "The job is waiting; no problem with its memory was found"
        }
        (true, Outcome::Running) => "No problem found so far",
        (true, Outcome::Failed) => "The job failed, but no problem with its memory was found",
        (true, Outcome::Finished) => "No problem found",
    };
    if tally.is_empty() {
        clean.to_owned()
    } else {
        format!("{clean} ({tally})")
    }
}

/// What ran, where, when and how it ended, in a few words each.
pub fn facts(report: &Report) -> Vec<String> {
    let (run, traced) = (&report.run, report.coverage.ranks_traced);
    let who = match run.world_size {
        Some(world) if world as usize != traced => {
            format!("{traced} of {}", count(world as usize, "rank"))
        }
        _ if traced > 0 => count(traced, "rank"),
        _ => count(run.processes, "process"),
    };
    let gpus = count(report.gpus.iter().filter(|gpu| gpu.used).count(), "GPU");
    let place = match report
        .processes
        .first()
        .and_then(|process| process.host.clone())
    {
        Some(host) if run.nodes == 1 => host,
        _ => count(run.nodes, "node"),
    };
    let length = duration(run.duration_us);
    let outcome = match run.outcome {
        Outcome::Running => format!("running for {length}"),
        Outcome::Unknown => format!("last seen after {length}"),
        ended => format!("{ended} after {length}"),
    };
    vec![
        format!("{who} on {gpus} of {place}"),
        outcome,
        date(run.started_unix_us),
        format!("run {}", run.id),
    ]
}

/// Each attempt's end, if there are several.
pub fn attempts(report: &Report) -> Vec<String> {
    let all = report
        .run
        .attempts
        .iter()
        .filter(|_| report.run.attempts.len() > 1);
    all.map(|attempt| format!("attempt {}: {}", attempt.number, attempt.summary))
        .collect()
}

/// What was not seen or could not be read.
pub fn gaps(report: &Report) -> Vec<String> {
    const MOST: usize = 10;
    let mut gaps = report.coverage.gaps.clone();
    gaps.extend(report.warnings.iter().take(MOST).cloned());
    let rest = report.warnings.len().saturating_sub(MOST);
    gaps.extend((rest > 0).then(|| format!("{} in the JSON report", count(rest, "more warning"))));
    gaps
}

pub fn other_runs(report: &Report) -> Option<String> {
    let others = report.other_runs.len();
    (others > 0).then(|| {
        format!(
            "The traces hold {}: see --list-runs.",
            count(others, "other run")
        )
    })
}

/// A process's name, with its attempt if the run has several.
pub fn process_label(report: &Report, process: &Process) -> String {
    match process.attempt.filter(|_| report.run.attempts.len() > 1) {
        Some(attempt) => format!("{}, attempt {attempt}", process.label),
        None => process.label.clone(),
    }
}

pub fn process_state(process: &Process) -> String {
    match (
        process.end,
        process.exit_status,
        process.signal,
        process.idle_us,
    ) {
        (End::Exited, Some(status @ 1..), ..) => format!("exited with {status}"),
        (End::Killed, _, Some(number), _) => format!("killed by {}", signal(number)),
        (End::Running, .., Some(idle)) => format!("idle for {}", duration(idle)),
        (End::Unknown, ..) => "end unknown".to_owned(),
        (end, ..) => end.to_string(),
    }
}

pub fn site_name(site: Option<&Site>) -> String {
    site.map(Site::brief).unwrap_or_default()
}

/// The name of what allocated. Autograd's threads have no line of the user's.
pub fn origin(site: Option<&Site>, stack: Option<&Stack>) -> String {
    match stack {
        Some(stack) if stack.is_backward_thread() => "the backward pass".to_owned(),
        _ => site_name(site),
    }
}

pub fn site_of(used: &SiteUse) -> String {
    let name = origin(used.site.as_ref(), used.stack.as_deref());
    if name.is_empty() {
        NO_LINE.to_owned()
    } else {
        name
    }
}

/// The library that asked for the memory, or else its kind.
pub fn sort_of(used: &SiteUse) -> String {
    let kind = || format!("{:?}", used.kind).to_lowercase();
    used.library.clone().unwrap_or_else(kind)
}

pub fn ledger_title(report: &Report, finding: &Finding) -> String {
    let gpu = finding
        .gpu_index
        .map_or("The GPU", |gpu| &report.gpus[gpu].full_label);
    let size = finding
        .evidence
        .ledger
        .as_ref()
        .and_then(|ledger| ledger.total_bytes);
    let size = size
        .map(|total| format!(" ({})", bytes(total)))
        .unwrap_or_default();
    format!("{gpu}{size} at the refusal")
}

pub fn sites(report: &Report, most: usize) -> Table {
    let rows = report.top_sites.iter().take(most).map(|used| {
        let site = site_of(used);
        let what = sort_of(used);
        let (allocations, processes) = (grouped(used.allocations), grouped(used.processes as u64));
        vec![
            site,
            what,
            bytes(used.peak_bytes),
            bytes(used.live_bytes),
            allocations,
            processes,
        ]
    });
    let sizes = [
        figures("At the peak"),
        figures("At the end"),
        figures("Allocations"),
        figures("Processes"),
    ];
    Table {
        columns: [text("Site"), text("Memory")]
            .into_iter()
            .chain(sizes)
            .collect(),
        rows: rows.collect(),
    }
}

/// Such as "+1.5 GiB".
pub fn change(before: u64, after: u64) -> String {
    match after.cmp(&before) {
        std::cmp::Ordering::Equal => "0".to_owned(),
        std::cmp::Ordering::Greater => format!("+{}", bytes(after - before)),
        std::cmp::Ordering::Less => format!("-{}", bytes(before - after)),
    }
}

/// A comparison with a baseline, as sentences and tables.
pub struct Changes {
    pub remarks: Vec<String>,
    pub tables: Vec<Table>,
}

pub fn changes(report: &Report, comparison: &Comparison, most: usize) -> Changes {
    let Comparison {
        run,
        complete,
        new,
        gone,
        unchanged,
        gpus,
        sites,
    } = comparison;
    let mut remarks = vec![format!(
        "Compared with run {} of {}: {}, {} gone, {} unchanged.",
        run.id,
        date(run.started_unix_us),
        count(new.len(), "new finding"),
        gone.len(),
        unchanged.len(),
    )];
    for (name, outcome, complete) in [
        ("The baseline", run.outcome, *complete),
        ("This run", report.run.outcome, report.coverage.complete),
    ] {
        if outcome != Outcome::Finished {
            remarks.push(format!(
                "{name} did not finish, so its peaks may fall short of a whole run's."
            ));
        }
        if !complete {
            remarks.push(format!(
                "{name} was recorded only in part, so findings may be missing from it."
            ));
        }
    }
    // A stray that only changed its line or its cause has won nothing back.
    let cost = |list: &[Mistake]| {
        let strays = list
            .iter()
            .filter(|mistake| mistake.id == FindingId::StrayContext);
        strays
            .filter_map(|mistake| mistake.bytes)
            .fold(0, u64::saturating_add)
    };
    let won = cost(gone).saturating_sub(cost(new));
    if won > 0 && report.coverage.complete {
        remarks.push(format!(
            "About {} won back from stray contexts and their memory.",
            bytes(won)
        ));
    }

    let mistakes = [("new", new), ("gone", gone), ("unchanged", unchanged)]
        .into_iter()
        .flat_map(|(state, list)| {
            list.iter().map(move |mistake| {
                let name = format!("{}[{}]", mistake.severity, mistake.id);
                vec![
                    state.to_owned(),
                    name,
                    site_name(mistake.site.as_ref()),
                    mistake.summary.clone(),
                ]
            })
        });
    let mut gpus = Vec::from_iter(gpus);
    if gpus.len() > most {
        remarks.push(format!(
            "Of {}, the {most} that changed most are listed.",
            count(gpus.len(), "GPU")
        ));
        gpus.sort_by_key(|gpu| {
            std::cmp::Reverse(
                gpu.before_bytes
                    .unwrap_or(0)
                    .abs_diff(gpu.after_bytes.unwrap_or(0)),
            )
        });
    }
    let peaks = gpus.into_iter().take(most).map(|gpu| {
        let peak = |peak: Option<u64>| peak.map_or("unused".to_owned(), bytes);
        let difference = change(gpu.before_bytes.unwrap_or(0), gpu.after_bytes.unwrap_or(0));
        vec![
            gpu.label.clone(),
            peak(gpu.before_bytes),
            peak(gpu.after_bytes),
            difference,
        ]
    });
    let moved = |line: &SiteChange| line.before_bytes.abs_diff(line.after_bytes);
    let least = sites.first().map_or(0, moved) / 100;
    let notable = sites.iter().filter(|line| moved(line) >= least);
    let lines = notable.take(most).map(|line| {
        let name = match (&line.site, &line.before_site) {
            (
                Some(own),
                Some(Site {
                    line: Some(old), ..
                }),
            ) if own.line != Some(*old) => format!("{} (was line {old})", own.brief()),
            (None, Some(old)) => format!("{} (baseline)", old.brief()),
            (None, None) => format!("{NO_LINE}, such as the backward pass"),
            (own, _) => site_name(own.as_ref()),
        };
        vec![
            name,
            bytes(line.before_bytes),
            bytes(line.after_bytes),
            change(line.before_bytes, line.after_bytes),
        ]
    });
    let sizes = |title| {
        vec![
            text(title),
            Column::right("Baseline", 2),
            Column::right("This run", 1),
            figures("Change"),
        ]
    };
    let tables = vec![
        Table {
            columns: vec![
                text("State"),
                text("Finding"),
                text("Site"),
                Column::left("Summary", 1),
            ],
            rows: mistakes.collect(),
        },
        Table {
            columns: sizes("Peak allocated"),
            rows: peaks.collect(),
        },
        Table {
            columns: sizes("Held at the peaks, all processes"),
            rows: lines.collect(),
        },
    ];
    Changes { remarks, tables }
}
