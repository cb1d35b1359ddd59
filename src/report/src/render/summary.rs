//! Wording and tables that several views share, in no medium yet.

use gpuwatch_analysis::words::{bytes, count, date, duration, grouped, signal};
use gpuwatch_analysis::{
    End, Finding, FindingId, Outcome, Process, Remedy, Report, Severity, Site, SiteUse, Stack,
};

use super::table::{Table, figures, text};

pub const NO_LINE: &str = "(no line)";

/// How a run with no error or warning stands. Only a whole, sound one is `Finished`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunStatus {
    /// It has problems, and `--allow` has made notes of them.
    Accepted,
    NoGpu,
    FailedWithGaps,
    /// An allocator in the job may have refused it memory without asking the driver.
    FailedOutOfSight,
    Failed,
    /// A rank has failed while others run, or a helper or an earlier attempt has.
    PartlyFailed,
    Gaps,
    /// The job is known to use such an allocator.
    OutOfSight,
    EndUnknown,
    Running,
    Finished,
}

impl RunStatus {
    pub fn of(report: &Report) -> Option<Self> {
        Some(match (report.run.outcome, report.coverage.complete) {
            _ if report.worst() > Some(Severity::Note) => return None,
            _ if report.groups.iter().any(|group| group.accepted) => Self::Accepted,
            _ if report.gpus.iter().all(|gpu| !gpu.used) => Self::NoGpu,
            (Outcome::Failed, false) => Self::FailedWithGaps,
            (Outcome::Failed, true)
                if !report.coverage.sees_refusals && report.endings.is_empty() =>
            {
                Self::FailedOutOfSight
            }
            (Outcome::Failed, true) => Self::Failed,
            _ if latest_failure(report).is_some() => Self::PartlyFailed,
            (_, false) => Self::Gaps,
            (Outcome::Running | Outcome::Finished, true)
                if !report.coverage.unseen_allocators.is_empty() =>
            {
                Self::OutOfSight
            }
            (Outcome::Unknown, true) => Self::EndUnknown,
            (Outcome::Running, true) => Self::Running,
            (Outcome::Finished, true) => Self::Finished,
        })
    }
}

/// The latest failure of a process, with its attempt if that is not the last.
pub fn latest_failure(report: &Report) -> Option<String> {
    let mut attempts = report.run.attempts.iter().rev().enumerate();
    attempts.find_map(|(age, attempt)| match (age, attempt.failure.as_ref()?) {
        (0, failure) => Some(failure.clone()),
        (_, failure) => Some(format!("in attempt {}, {failure}", attempt.number)),
    })
}

/// Such as "1 error, 2 warnings".
pub fn headline(report: &Report) -> String {
    if let Some(fit) = &report.fit {
        return format!("{} (simulated)", super::fit::verdict(fit));
    }
    let tally = Severity::ALL.iter().rev().filter_map(|&severity| {
        let leads = report.told().into_iter().map(|group| report.lead(group));
        let found = leads.filter(|lead| lead.severity == severity).count();
        (found > 0).then(|| count(found, severity.as_str()))
    });
    let tally = tally.collect::<Vec<_>>().join(", ");
    let status = match RunStatus::of(report) {
        None => return tally,
        Some(RunStatus::Accepted) => "Each problem found is accepted by --allow",
        Some(RunStatus::NoGpu) => "No traced process opened a context on a GPU",
        Some(RunStatus::FailedWithGaps) => {
            "The job failed, and the traces have gaps that may hide why"
        }
        Some(RunStatus::FailedOutOfSight) => {
            "The job failed, and its own allocator may have refused it memory unseen"
        }
        Some(RunStatus::OutOfSight) => {
            "Nothing found in the driver's calls; the job's own allocator is out of sight"
        }
        Some(RunStatus::Failed) => "The job failed, but no problem with its memory was found",
        Some(RunStatus::PartlyFailed) => {
            "Part of the job failed, but no problem with its memory was found"
        }
        Some(RunStatus::Gaps | RunStatus::EndUnknown) => {
            "No problem found in the part that was recorded"
        }
        Some(RunStatus::Running) if report.hang.is_some() => {
            "The job is waiting; no problem with its memory was found"
        }
        Some(RunStatus::Running) => "No problem found so far",
        Some(RunStatus::Finished) => "No problem found",
    };
    if tally.is_empty() {
        status.to_owned()
    } else {
        format!("{status} ({tally})")
    }
}

/// The processes of the last attempt.
pub fn current(report: &Report) -> impl Iterator<Item = &Process> + Clone {
    let last = report.run.attempts.len() as u32;
    report
        .processes
        .iter()
        .filter(move |process| process.attempt.is_none_or(|attempt| attempt == last))
}

/// Such as "4 ranks on 4 GPUs of 2 nodes".
pub fn extent(report: &Report) -> String {
    let traced = report.coverage.ranks_traced;
    let who = match report.run.world_size.map(|world| world as usize) {
        _ if traced == 0 => count(current(report).count(), "process"),
        Some(world) if world > traced => {
            format!("{} of {}", grouped(traced as u64), count(world, "rank"))
        }
        _ => count(traced, "rank"),
    };
    let gpus = count(report.gpus.iter().filter(|gpu| gpu.used).count(), "GPU");
    match report.run.nodes {
        0 | 1 => format!("{who} on {gpus}"),
        nodes => format!("{who} on {gpus} of {}", count(nodes, "node")),
    }
}

/// What ran where, how it ended, when it began and its id, in a few words each.
pub fn facts(report: &Report) -> [String; 4] {
    let run = &report.run;
    let place = match report
        .processes
        .first()
        .and_then(|first| first.host.as_ref())
    {
        Some(host) if run.nodes == 1 => format!("{} of {host}", extent(report)),
        _ => extent(report),
    };
    let length = duration(run.duration_us);
    let outcome = match run.outcome {
        Outcome::Running => format!("running for {length}"),
        Outcome::Unknown => format!("last seen after {length}"),
        ended => format!("{ended} after {length}"),
    };
    let id = format!("run {}", run.id);
    [place, outcome, date(run.started_unix_us), id]
}

/// For each of the report's GPUs: the severity of its worst error or warning.
pub fn gpu_severities(report: &Report) -> Vec<Option<Severity>> {
    let mut worst = vec![None; report.gpus.len()];
    for finding in &report.findings {
        if let Some(gpu) = finding
            .gpu_index
            .filter(|_| finding.severity > Severity::Note)
        {
            worst[gpu] = worst[gpu].max(Some(finding.severity));
        }
    }
    worst
}

/// Each attempt's end, if there are several, and the exceptions that ended the last.
pub fn attempts(report: &Report) -> Vec<String> {
    let all = report
        .run
        .attempts
        .iter()
        .filter(|_| report.run.attempts.len() > 1);
    all.map(|attempt| format!("attempt {}: {}", attempt.number, attempt.summary))
        .chain(report.endings.iter().map(|ending| ending.summary.clone()))
        .collect()
}

/// What was not seen or could not be read.
pub fn gaps(report: &Report) -> Vec<String> {
    const MOST: usize = 8;
    let all = report.coverage.gaps.iter().chain(&report.warnings);
    let rest = all.clone().count().saturating_sub(MOST);
    let rest =
        (rest > 0).then(|| format!("and {}; --format json lists them", count(rest, "more gap")));
    all.take(MOST).cloned().chain(rest).collect()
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
    if let Some(exception) = &process.exception {
        return format!("raised {}", exception.name);
    }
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

/// A size that processes can use of a GPU, with the card's own where the report gives that too.
pub fn capacity(report: &Report, gpu: Option<usize>, usable: u64) -> String {
    let on_it = report.findings.iter().filter(|it| it.gpu_index == gpu);
    let ledgers = on_it.filter_map(|finding| finding.evidence.ledger.as_ref()?.total_bytes);
    let card = report.fit.as_ref().map(|fit| fit.capacity_bytes);
    match ledgers.chain(card).max() {
        Some(whole) if whole > usable && bytes(whole) != bytes(usable) => {
            format!("{} usable of {}", bytes(usable), bytes(whole))
        }
        _ => bytes(usable),
    }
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
        .map(|total| format!(" ({})", capacity(report, finding.gpu_index, total)))
        .unwrap_or_default();
    match finding.id {
        FindingId::ContextFailed => format!("{gpu} when the context was refused{size}"),
        _ => format!("{gpu} at the refusal{size}"),
    }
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

/// A finding's remedies, each with its label.
pub fn remedies(finding: &Finding) -> impl Iterator<Item = (&'static str, &Remedy)> {
    let other = if finding.fix.enough == Some(false) {
        "also"
    } else {
        "or"
    };
    let labels = std::iter::once("fix").chain(std::iter::repeat(other));
    labels.zip(&finding.remedies)
}
