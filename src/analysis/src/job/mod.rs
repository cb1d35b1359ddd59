//! The model that the rules read: processes, their runs, their roles and their GPUs.

pub(crate) mod claim;
mod gpus;
mod homes;
mod naming;
mod process;
mod redact;
mod roles;
mod runs;

pub(crate) use gpus::{Card, GpuId, visible_entry, visible_list};
pub(crate) use homes::opening_stack;
pub(crate) use process::{Proc, ProcId};
pub(crate) use runs::Plan;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Index;

use foldhash::HashMap;

use crate::{Error, Input, Role, Site, SourceLine, Stack, Surroundings};

type SourceKey<'a> = (Option<&'a str>, String, u32);

/// Every traced process, with one run in view. The other runs' processes are its surroundings.
pub(crate) struct Job<'a> {
    pub procs: Vec<Proc<'a>>,
    pub gpus: Vec<Card>,
    /// The newest first.
    pub plans: Vec<Plan>,
    /// The run in view: an index into `plans`.
    pub run: usize,
    /// Its nodes, numbered in the order of their ranks.
    pub nodes: HashMap<usize, usize>,
    /// Its processes in the report's order, and each one's place in that.
    pub listed: Vec<ProcId>,
    pub place_of: HashMap<ProcId, usize>,
    /// Its GPUs in the report's order, each with a process that sees it, and each one's place.
    pub listed_gpus: Vec<(GpuId, ProcId)>,
    pub place_of_gpu: HashMap<GpuId, usize>,
    surroundings: &'a dyn Surroundings,
    sources: RefCell<HashMap<SourceKey<'a>, Option<SourceLine>>>,
}

impl<'a> Index<ProcId> for Job<'a> {
    type Output = Proc<'a>;

    fn index(&self, id: ProcId) -> &Proc<'a> {
        &self.procs[id]
    }
}

impl<'a> Job<'a> {
    /// Sorts the inputs into runs, and gives every process its role. No run is in view yet.
    pub fn new(inputs: &[Input<'a>], surroundings: &'a dyn Surroundings) -> Self {
        let mut procs = process::gather(inputs, surroundings.now_unix_us());
        let plans = runs::split(&mut procs);
        for plan in &plans {
            plan.attempts
                .iter()
                .for_each(|attempt| roles::assign(&mut procs, attempt));
            set_clock(&mut procs, &plan.members);
        }
        Self {
            gpus: gpus::gather(&mut procs),
            procs,
            plans,
            run: 0,
            nodes: HashMap::default(),
            listed: Vec::new(),
            place_of: HashMap::default(),
            listed_gpus: Vec::new(),
            place_of_gpu: HashMap::default(),
            surroundings,
            sources: RefCell::default(),
        }
    }

    /// The run with that id, or with the only id that starts so. The default is the newest.
    pub fn find_run(&self, asked: Option<&str>) -> Result<usize, Error> {
        if self.plans.is_empty() {
            return Err(Error::NoTraces);
        }
        let Some(asked) = asked else {
            // A process that only asked whether CUDA is there is not the job.
            let tried = |proc: &Proc| {
                !proc.trace.gpus.is_empty()
                    || !proc.trace.events.is_empty()
                    || !proc.trace.host.forks.is_empty()
                    || proc.trace.pinned_peak > 0
                    || matches!(proc.role, Role::Rank | Role::Launcher)
            };
            let is_job = |plan: &Plan| plan.members.iter().any(|&id| tried(&self[id]));
            return Ok(self.plans.iter().position(is_job).unwrap_or(0));
        };
        let starting =
            || (0..self.plans.len()).filter(|&run| self.plans[run].id.starts_with(asked));
        let exact = self.plans.iter().position(|plan| plan.id == asked);
        exact
            .or(starting().next().filter(|_| starting().count() == 1))
            .ok_or_else(|| {
                let known = self.plans.iter().map(|plan| plan.id.clone()).collect();
                Error::NoSuchRun {
                    asked: asked.to_owned(),
                    known,
                }
            })
    }

    /// Puts a run in view.
    pub fn view(&mut self, run: usize) {
        self.run = run;
        for attempt in &self.plans[run].attempts {
            homes::assign(&mut self.procs, attempt);
        }
        let procs = &self.procs;
        self.listed = self.plans[run].members.clone();
        self.listed.sort_by_key(|&id| {
            let proc = &procs[id];
            let last = self.plans[run].attempts.len() - 1;
            (
                proc.attempt.unwrap_or(last),
                !proc.is_worker(),
                proc.serves,
                proc.node,
                proc.pid(),
            )
        });
        self.place_of = self.listed.iter().copied().zip(0..).collect();
        let mut seen = BTreeMap::new();
        for &id in &self.listed {
            let next = self.nodes.len();
            self.nodes.entry(procs[id].node).or_insert(next);
            for (ordinal, &gpu) in &procs[id].gpus {
                let used = procs[id].standings.contains_key(ordinal);
                let witness = seen.entry(gpu).or_insert((id, used));
                if used && !witness.1 {
                    *witness = (id, used);
                }
            }
        }
        self.listed_gpus = seen.into_iter().map(|(gpu, (id, _))| (gpu, id)).collect();
        self.listed_gpus.sort_by_key(|&(gpu, id)| {
            let label = &self.gpus[gpu].label;
            (self.nodes[&procs[id].node], label.len(), label)
        });
        self.place_of_gpu = self
            .listed_gpus
            .iter()
            .map(|&(gpu, _)| gpu)
            .zip(0..)
            .collect();
    }

    pub fn plan(&self) -> &Plan {
        &self.plans[self.run]
    }

    /// How many ranks an attempt's launcher announced.
    pub fn world_size(&self, members: &[ProcId]) -> Option<u32> {
        let ranks = members
            .iter()
            .map(|&id| &self[id])
            .filter(|proc| proc.role == Role::Rank);
        // Under `mp.spawn` a scheduler's task count is that of the parents.
        let stated = |proc: &Proc| {
            let claim = proc.claim?;
            let own =
                proc.trace.spawn_index.is_none() || claim.rank.is_none() || claim.rank == proc.rank;
            claim.world.filter(|_| own)
        };
        let world = ranks.clone().filter_map(stated).max();
        let world = world.or_else(|| {
            ranks
                .clone()
                .find_map(|p| p.trace.var("WORLD_SIZE")?.parse().ok())
        });
        world.filter(|&world| ranks.clone().all(|proc| proc.rank < Some(world)))
    }

    /// The user's line in a stack of that process, with its source text if that is at hand.
    pub fn site(&self, id: ProcId, stack: Option<&std::sync::Arc<Stack>>) -> Option<Site> {
        let header = &self[id].trace.header;
        let cwd = header.cwd.as_deref();
        let mut site = stack?.site()?.seen_from(cwd);
        if let Some(line) = site.line.filter(|_| !self.surroundings.redacts()) {
            let mut sources = self.sources.borrow_mut();
            let found = (sources.entry((cwd, site.file.clone(), line)))
                .or_insert_with(|| self.surroundings.source(cwd, &site.file, line));
            if let Some(found) = found {
                site.source = Some(found.text.trim().to_owned());
                site.source_changed = found.modified_unix_us > Some(header.unix_us);
            }
        }
        Some(site)
    }
}

/// Puts a run's processes on one clock: exactly within a machine, by wall clocks between them.
fn set_clock(procs: &mut [Proc], members: &[ProcId]) {
    let mut starts: HashMap<usize, (u64, u64)> = HashMap::default();
    for proc in members.iter().map(|&id| &procs[id]) {
        let own = (proc.first(), proc.trace.header.unix_us);
        starts
            .entry(proc.machine)
            .and_modify(|start| *start = own.min(*start))
            .or_insert(own);
    }
    let earliest = starts.values().map(|start| start.1).min().unwrap_or(0);
    for &id in members {
        let (boot_us, unix_us) = starts[&procs[id].machine];
        procs[id].offset_us = procs[id].first() - boot_us + (unix_us - earliest);
    }
}
