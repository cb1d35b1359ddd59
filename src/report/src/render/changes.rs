//! A comparison with a baseline, as sentences and tables.

use std::cmp::Reverse;

use gpuwatch_analysis::words::{bytes, count, date};
use gpuwatch_analysis::{
    ComparedFinding, Comparison, FindingId, GpuChange, Outcome, Report, SiteChange,
};

use super::summary::{NO_LINE, change, site_name};
use super::table::{Column, Table, figures, text};

pub struct Changes {
    pub remarks: Vec<String>,
    pub tables: [Table; 3],
}

impl Changes {
    /// GPUs and lines get `most` rows each.
    pub fn new(report: &Report, comparison: &Comparison, most: usize) -> Self {
        let mut remarks = remarks(report, comparison);
        if comparison.gpus.len() > most {
            let all = count(comparison.gpus.len(), "GPU");
            remarks.push(format!(
                "Of {all}, the {most} that changed most are listed."
            ));
        }
        let tables = [
            mistakes(comparison),
            peaks(&comparison.gpus, most),
            lines(&comparison.sites, most),
        ];
        Self { remarks, tables }
    }
}

fn remarks(report: &Report, comparison: &Comparison) -> Vec<String> {
    let Comparison { run, new, gone, .. } = comparison;
    let mut remarks = vec![format!(
        "Compared with run {} of {}: {}, {} gone, {} unchanged.",
        run.id,
        date(run.started_unix_us),
        count(Comparison::told(new).count(), "new finding"),
        Comparison::told(gone).count(),
        Comparison::told(&comparison.unchanged).count(),
    )];
    for (name, outcome, complete) in [
        ("The baseline", run.outcome, comparison.complete),
        ("This run", report.run.outcome, report.coverage.complete),
    ] {
        if outcome != Outcome::Finished {
            remarks.push(format!(
                "{name} did not finish, so it may lack a whole run's peaks and findings."
            ));
        }
        if !complete {
            remarks.push(format!(
                "{name} was recorded only in part, so findings may be missing from it."
            ));
        }
    }
    // A stray that only changed its line or its cause has won nothing back. Nor has one that the
    // run may not have reached.
    let cost = |list: &[ComparedFinding]| {
        let strays = list
            .iter()
            .filter(|each| each.id == FindingId::StrayContext);
        strays
            .filter_map(|each| each.bytes)
            .fold(0, u64::saturating_add)
    };
    let won = cost(gone).saturating_sub(cost(new));
    if won > 0 && report.coverage.complete && report.run.outcome == Outcome::Finished {
        remarks.push(format!(
            "About {} won back from stray contexts and their memory.",
            bytes(won)
        ));
    }
    remarks
}

fn mistakes(comparison: &Comparison) -> Table {
    let lists = [
        ("new", &comparison.new),
        ("gone", &comparison.gone),
        ("unchanged", &comparison.unchanged),
    ];
    let rows = lists.into_iter().flat_map(|(state, list)| {
        Comparison::told(list).map(move |mistake| {
            vec![
                state.to_owned(),
                format!("{}[{}]", mistake.severity, mistake.id),
                site_name(mistake.site.as_ref()),
                mistake.summary.clone(),
            ]
        })
    });
    let summary = Column::left("Summary", 1);
    Table {
        columns: vec![text("State"), text("Finding"), text("Site"), summary],
        rows: rows.collect(),
    }
}

fn sizes(title: &'static str, rows: impl Iterator<Item = Vec<String>>) -> Table {
    let columns = vec![
        text(title),
        Column::right("Baseline", 2),
        Column::right("This run", 1),
        figures("Change"),
    ];
    let rows = rows.collect();
    Table { columns, rows }
}

fn peaks(gpus: &[GpuChange], most: usize) -> Table {
    let both = |gpu: &GpuChange| (gpu.before_bytes.unwrap_or(0), gpu.after_bytes.unwrap_or(0));
    let mut gpus = Vec::from_iter(gpus);
    if gpus.len() > most {
        gpus.sort_by_key(|gpu| Reverse(both(gpu).0.abs_diff(both(gpu).1)));
    }
    let peak = |peak: Option<u64>| peak.map_or("unused".to_owned(), bytes);
    let rows = gpus.into_iter().take(most).map(|gpu| {
        vec![
            gpu.label.clone(),
            peak(gpu.before_bytes),
            peak(gpu.after_bytes),
            change(both(gpu).0, both(gpu).1),
        ]
    });
    sizes("Peak allocated", rows)
}

fn lines(sites: &[SiteChange], most: usize) -> Table {
    let moved = |line: &SiteChange| line.before_bytes.abs_diff(line.after_bytes);
    let least = sites.first().map_or(0, moved) / 100;
    let notable = sites.iter().filter(|line| moved(line) >= least);
    let rows = notable.take(most).map(|line| {
        let old_line = line.before_site.as_ref().and_then(|old| old.line);
        let name = match (&line.site, &line.before_site, old_line) {
            (Some(own), _, Some(old)) if own.line != Some(old) => {
                format!("{} (was line {old})", own.brief())
            }
            (Some(own), ..) => own.brief(),
            (None, Some(old), _) => format!("{} (baseline)", old.brief()),
            (None, None, _) => format!("{NO_LINE}, such as the backward pass"),
        };
        vec![
            name,
            bytes(line.before_bytes),
            bytes(line.after_bytes),
            change(line.before_bytes, line.after_bytes),
        ]
    });
    sizes("Held at the peaks, all processes", rows)
}
