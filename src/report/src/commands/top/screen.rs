//! What the live view says about a report.

use std::cmp::Reverse;

use gpuwatch_analysis::words::{bytes, count};
use gpuwatch_analysis::{End, Gpu, Outcome, Process, ProcessGpu, Report, Standing};

use crate::render::history;
use crate::render::summary;
use crate::render::table::{Column, Table, figures, text};
use crate::render::text::page::{Page, bar};
use crate::render::text::{endings, findings};
use crate::terminal::Color;

const MOST_GPUS: usize = 32;
const MOST_PER_GPU: usize = 16;
const MOST_SITES: usize = 8;
const MINUTE: u64 = 60_000_000;
const BAR: usize = 20;

type User<'a> = (&'a Process, &'a ProcessGpu);

pub fn write(page: &mut Page, report: &Report) {
    let [extent, outcome, ..] = summary::facts(report);
    page.sentence(
        ("gpuwatch top  ", Color::Strong),
        (&format!("{outcome}, {extent}"), Color::Plain),
        2,
    );
    page.say(&summary::headline(report), Color::Plain);
    page.gap();
    for group in report.told() {
        let lead = report.lead(group);
        findings::headline(page, lead, group);
        lead.site.iter().for_each(|site| page.site(2, site));
    }
    endings(page, report, "");
    report
        .hang
        .iter()
        .for_each(|hang| page.verdict("waiting: ", Color::Note, &hang.summary));
    gpus(page, report);
    report
        .censuses
        .last()
        .into_iter()
        .for_each(|census| page.census(census));
    if let Some(reason) = report
        .processes
        .iter()
        .find_map(|process| process.census_problem)
    {
        page.gap();
        page.say(&format!("No census, because {reason}."), Color::Warning);
    }
    page.plain_table(sites(report));
    page.gap();
    for gap in summary::gaps(report)
        .into_iter()
        .chain(summary::other_runs(report))
    {
        page.say(&gap, Color::Faint);
    }
}

fn gpus(page: &mut Page, report: &Report) {
    let mut all: Vec<_> = history::users(report)
        .into_iter()
        .enumerate()
        .filter(|(_, users)| !users.is_empty())
        .collect();
    let left_out = all.len().saturating_sub(MOST_GPUS);
    if left_out > 0 {
        let worst = summary::gpu_severities(report);
        all.sort_by_key(|&(gpu, _)| Reverse((worst[gpu], report.gpus[gpu].peak_bytes)));
    }
    let (mut levels, mut rows) = (Vec::new(), Vec::new());
    for (gpu, users) in all.into_iter().take(MOST_GPUS) {
        let gpu = &report.gpus[gpu];
        let mut users: Vec<User> = users
            .into_iter()
            .map(|(process, used)| (&report.processes[process], used))
            .collect();
        users.sort_by_key(|(process, used)| (process.end != End::Running, used.standing));
        levels.push(level(gpu, &users, report.run.outcome == Outcome::Running));
        rows.extend(
            users
                .iter()
                .take(MOST_PER_GPU)
                .map(|&user| row(report, gpu, user)),
        );
        if users.len() > MOST_PER_GPU {
            let mut cells = vec![
                gpu.full_label.clone(),
                format!("{} more", users.len() - MOST_PER_GPU),
            ];
            cells.resize(COLUMNS.len(), String::new());
            rows.push((cells, Color::Faint));
        }
    }
    if levels.is_empty() {
        return;
    }
    page.plain_table(Table {
        columns: vec![
            text(""),
            Column::left("", 2),
            figures(""),
            Column::left("", 1),
        ],
        rows: levels,
    });
    if left_out > 0 {
        page.say(
            &format!("  and {}", count(left_out, "more GPU")),
            Color::Faint,
        );
    }
    page.gap();
    page.table(&COLUMNS, &rows);
}

/// What the job holds on a GPU now or, after its end, held at the peak.
fn level(gpu: &Gpu, users: &[User], running: bool) -> Vec<String> {
    let alive = || {
        users
            .iter()
            .filter(|(process, _)| process.end == End::Running)
            .map(|(_, used)| used)
    };
    let live: u64 = alive().map(|used| used.live_bytes).sum();
    let (held, about, what) = match alive().filter_map(|used| used.context_bytes).sum() {
        _ if !running => (gpu.peak_bytes, "", "allocated at the peak"),
        0 => (live, "", "allocated"),
        contexts => (live + contexts, "~", "with contexts"),
    };
    let gauge = gpu
        .total_bytes
        .map(|total| format!("[{:BAR$}]", bar(held, total, BAR as u64)));
    let of = gpu
        .total_bytes
        .map(|total| format!(" of {}", bytes(total)))
        .unwrap_or_default();
    vec![
        gpu.full_label.clone(),
        gauge.unwrap_or_default(),
        format!("{about}{}{of}", bytes(held)),
        what.to_owned(),
    ]
}

const COLUMNS: [Column; 9] = [
    Column::left("GPU", 0),
    Column::left("Process", 0),
    Column::left("Here", 0),
    Column::right("Live", 0),
    Column::right("Peak", 3),
    Column::right("Context", 4),
    Column::right("Last min", 2),
    Column::left("State", 1),
    Column::left("Last line", 5),
];

fn row(report: &Report, gpu: &Gpu, (process, used): User) -> (Vec<String>, Color) {
    let earlier = used
        .timeline
        .iter()
        .rfind(|point| point.at_us + MINUTE <= process.end_us);
    let cells = vec![
        gpu.full_label.clone(),
        summary::process_label(report, process),
        used.standing.to_string(),
        bytes(used.live_bytes),
        bytes(used.peak_bytes),
        used.context_bytes
            .map(|size| format!("~{}", bytes(size)))
            .unwrap_or_default(),
        match process.end {
            End::Running => summary::change(earlier.map_or(0, |point| point.live), used.live_bytes),
            _ => String::new(),
        },
        summary::process_state(process),
        process
            .last_site
            .as_ref()
            .map(|site| site.brief())
            .unwrap_or_default(),
    ];
    (
        cells,
        if used.standing == Standing::Stray {
            Color::Warning
        } else {
            Color::Plain
        },
    )
}

fn sites(report: &Report) -> Table {
    let mut sites = Vec::from_iter(&report.top_sites);
    sites.sort_by_key(|site| Reverse((site.live_bytes, site.peak_bytes)));
    let rows = sites.into_iter().take(MOST_SITES).map(|used| {
        vec![
            summary::site_of(used),
            summary::sort_of(used),
            bytes(used.live_bytes),
            bytes(used.peak_bytes),
            used.processes.to_string(),
        ]
    });
    let columns = vec![
        text("Site"),
        Column::left("Memory", 3),
        figures("Live"),
        Column::right("Peak", 1),
        Column::right("Processes", 2),
    ];
    Table {
        columns,
        rows: rows.collect(),
    }
}
