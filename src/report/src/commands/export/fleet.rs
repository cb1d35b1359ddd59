//! Follows the runs in a directory, and forgets those that are over.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use gpuwatch_analysis::{End, Outcome, Run, numbered_id};
use rustix::time::{ClockId, clock_gettime};

use super::metrics;
use crate::Failure;
use crate::load::{Traces, is_job};

/// After a look, the answer is kept for this many times the processor time that it took.
const REST: u32 = 15;
const LONGEST_REST: Duration = Duration::from_secs(60);
const MOST_NAMES: usize = 10_000;

pub struct Fleet {
    traces: Traces,
    linger: Duration,
    most_series: usize,
    /// The highest number of a forgotten run, by its launcher's name for it.
    forgotten: HashMap<String, u32>,
    /// The numbers of the runs that are followed, by one of their traces.
    numbers: HashMap<String, u32>,
    /// The ids under which runs have been published, by each of their traces.
    published: HashMap<String, String>,
    /// The latest metrics, and until when they serve.
    latest: Option<(String, Instant)>,
}

fn processor_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

impl Fleet {
    pub fn new(path: PathBuf, linger: Duration, most_series: usize) -> Self {
        Self {
            traces: Traces::for_fleet(vec![path]),
            linger,
            most_series,
            forgotten: HashMap::new(),
            numbers: HashMap::new(),
            published: HashMap::new(),
            latest: None,
        }
    }

    /// Gives each run the id that a report would, though that sees the forgotten runs too.
    fn name(&mut self, runs: &mut [Run]) {
        let (known, mut highest) = (std::mem::take(&mut self.numbers), HashMap::new());
        for run in runs.iter_mut().rev() {
            let Some((name, number)) = &mut run.numbered else {
                continue;
            };
            let before = self.forgotten.get(name).copied().unwrap_or(0);
            let highest = highest.entry(name.clone()).or_insert(before);
            let old = run.traces.iter().find_map(|(id, _)| known.get(id));
            *number = old.map_or((*number).max(*highest + 1), |&old| old);
            *highest = (*number).max(*highest);
            run.id = numbered_id(name, *number);
            self.numbers.insert(run.traces[0].0.clone(), *number);
        }
    }

    /// The runs that have series. A failed one stays a little, so that an alert can see why.
    fn follow(&mut self) -> Vec<Run> {
        // Until a job has started there are no traces, and no series.
        let _ = self.traces.refresh(false);
        let mut runs = self.traces.runs();
        self.name(&mut runs);
        let stored = self.traces.stored();
        let recent = stored.iter().filter(|file| file.age() < self.linger);
        let recent: HashSet<&str> = recent
            .flat_map(|file| file.traces().map(|it| it.0))
            .collect();
        let (followed, over): (Vec<Run>, Vec<Run>) = runs.into_iter().partition(|run| {
            let lingers = |id: &str| run.outcome != Outcome::Finished && recent.contains(id);
            run.traces
                .iter()
                .any(|(id, end)| *end == End::Running || lingers(id))
        });
        if self.forgotten.len() > MOST_NAMES {
            self.forgotten.clear();
        }
        for (name, number) in over.iter().filter_map(|run| run.numbered.clone()) {
            let highest = self.forgotten.entry(name).or_default();
            *highest = number.max(*highest);
        }
        let ids = over
            .iter()
            .flat_map(|run| &run.traces)
            .map(|(id, _)| id.as_str());
        self.traces.forget(&ids.collect());
        followed
    }

    /// The metrics now or, where looking is costly, as they were a moment ago.
    pub fn metrics(&mut self) -> Result<String, Failure> {
        if let Some((text, _)) = self.latest.as_ref().filter(|it| Instant::now() < it.1) {
            return Ok(text.clone());
        }
        let (start, runs) = (processor_time(), self.follow());
        let reports = runs.iter().zip(self.traces.reports(&runs));
        let (before, mut taken) = (std::mem::take(&mut self.published), HashSet::new());
        let reports = reports.filter_map(|(run, report)| {
            // A launcher alone has nothing to show, and its ranks have yet to name the run.
            let report = report.filter(is_job)?;
            // A trace that comes late, as from another node, can change a report's id for the run.
            let kept = run.traces.iter().filter_map(|(trace, _)| before.get(trace));
            let id = kept.chain([&run.id]).find(|id| taken.insert(*id))?;
            let traces = run
                .traces
                .iter()
                .map(|(trace, _)| (trace.clone(), id.clone()));
            self.published.extend(traces);
            Some((id.clone(), report))
        });
        let text = metrics::encode(reports, self.most_series)
            .map_err(|error| Failure::new(format!("cannot make the metrics: {error}")))?;
        // The first look reads every old trace, and says nothing of the next.
        let cost = self
            .latest
            .as_ref()
            .map_or(Duration::ZERO, |_| processor_time() - start);
        self.latest = Some((
            text.clone(),
            Instant::now() + (cost * REST).min(LONGEST_REST),
        ));
        Ok(text)
    }
}
