//! The model that the detectors read: processes, their runs, their roles and their GPUs.
//!
//! It is built in four stages, each of which wraps the one before and only adds to it:
//! `Traced` (what a trace says), `Member` (of a run), `Placed` (with a role) and [`Proc`] (with
//! home GPUs).

mod gpus;
mod homes;
mod naming;
mod process;
pub(crate) mod rank_env;
mod roles;
mod runs;
mod scope;
mod users;

pub(crate) use gpus::{GpuId, PhysicalGpu, visible_entry, visible_list};
pub(crate) use homes::Proc;
pub(crate) use process::{ProcId, Traced};
pub(crate) use runs::RunMembers;
pub use runs::numbered_id;
pub(crate) use scope::Scope;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use gpuwatch_trace::variables::WORLD_SIZE;

use crate::fold::Redactor;
use crate::{Error, Frame, Input, Role, Site, SourceLine, Stack, Surroundings, Trace};
use roles::Placed;

/// No job has more ranks; a larger `WORLD_SIZE` means something else.
const LARGEST_WORLD: u32 = 1 << 20;

type SourceKey<'a> = (Option<&'a str>, String, u32);

/// Every traced process, with one run in view. The other runs' processes are its surroundings.
pub(crate) struct Job<'a> {
    pub procs: Vec<Proc<'a>>,
    /// Each parent with the pid of a child that has a trace.
    pub traced_children: HashSet<(ProcId, u32)>,
    pub gpus: Vec<PhysicalGpu>,
    /// The newest first.
    pub runs: Vec<RunMembers>,
    /// The run in view: an index into `runs`.
    pub run: usize,
    /// Its nodes, numbered in the order of their ranks.
    pub nodes: HashMap<usize, usize>,
    /// Its processes in the report's order, and each one's place in that.
    pub listed: Vec<ProcId>,
    pub place_of: HashMap<ProcId, usize>,
    /// Its GPUs in the report's order, each with a process that sees it, and each one's place.
    pub listed_gpus: Vec<(GpuId, ProcId)>,
    pub place_of_gpu: HashMap<GpuId, usize>,
    /// When each attempt began and ended on each machine.
    spans: HashMap<(usize, usize), (u64, u64)>,
    pub surroundings: &'a dyn Surroundings,
    sources: RefCell<HashMap<SourceKey<'a>, Option<SourceLine>>>,
}

impl<'a> Index<ProcId> for Job<'a> {
    type Output = Proc<'a>;

    fn index(&self, id: ProcId) -> &Proc<'a> {
        &self.procs[id]
    }
}

impl<'a> Job<'a> {
    /// `redacted` is only a place for copies of the traces, which must outlive the job.
    pub fn new(
        inputs: &[Input<'a>],
        run: Option<&str>,
        surroundings: &'a dyn Surroundings,
        redacted: &'a OnceCell<Vec<Trace>>,
    ) -> Result<Self, Error> {
        let traced = process::gather(inputs, surroundings.now_unix_us());
        let (gpus, ordinals) = gpus::identify(&traced);
        let (members, mut runs) = runs::split(traced);
        let placed = roles::assign(members, &runs);
        let run = find_run(&placed, &runs, run)?;
        let mut procs = homes::assign(placed, ordinals, &runs[run]);

        let mut listed = runs[run].members.clone();
        listed.sort_by_key(|&id| {
            let proc = &procs[id];
            let attempt = proc.attempt.unwrap_or(runs[run].attempts.len() - 1);
            (
                attempt,
                !proc.is_worker(),
                proc.serves,
                proc.node,
                proc.pid(),
            )
        });
        let (mut nodes, mut seen) = (HashMap::default(), BTreeMap::new());
        for &id in &listed {
            process::number(&mut nodes, procs[id].node);
            for (ordinal, &gpu) in &procs[id].gpus {
                let used = procs[id].standings.contains_key(ordinal);
                let seen_by = seen.entry(gpu).or_insert((id, used));
                if used && !seen_by.1 {
                    *seen_by = (id, used);
                }
            }
        }
        let mut listed_gpus = Vec::from_iter(seen.into_iter().map(|(gpu, (id, _))| (gpu, id)));
        listed_gpus.sort_by_key(|&(gpu, id)| {
            let label = &gpus[gpu].label;
            (nodes[&procs[id].node], label.len(), label)
        });
        let mut spans = HashMap::default();
        for (attempt, members) in runs[run].attempts.iter().enumerate() {
            for proc in members.iter().map(|&id| &procs[id]) {
                let span = spans
                    .entry((attempt, proc.machine))
                    .or_insert((u64::MAX, 0));
                *span = (proc.first().min(span.0), proc.last_possible().max(span.1));
            }
        }
        if surroundings.redacts() {
            redact(&mut procs, &mut runs, &listed, redacted);
        }
        let children = procs
            .iter()
            .filter_map(|proc| Some((proc.parent?, proc.pid())));
        Ok(Self {
            traced_children: children.collect(),
            place_of: listed.iter().copied().zip(0..).collect(),
            place_of_gpu: listed_gpus.iter().map(|&(gpu, _)| gpu).zip(0..).collect(),
            procs,
            gpus,
            runs,
            run,
            nodes,
            listed,
            listed_gpus,
            spans,
            surroundings,
            sources: RefCell::default(),
        })
    }

    /// The attempts of the run in view, the oldest first.
    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = Scope<'_, 'a>> + ExactSizeIterator {
        let all = self.runs[self.run].attempts.iter().enumerate();
        all.map(|(attempt, members)| Scope {
            job: self,
            attempt,
            members,
        })
    }

    /// How many ranks an attempt's launcher announced.
    pub fn world_size(&self, members: &[ProcId]) -> Option<u32> {
        let procs = members.iter().map(|&id| &self[id]);
        let ranks = procs.filter(|proc| proc.role == Role::Rank);
        // Under `mp.spawn` a scheduler's task count is that of the parents.
        let stated = |proc: &Proc| {
            let env = proc.rank_env?;
            let own =
                proc.trace.spawn_index.is_none() || env.rank.is_none() || env.rank == proc.rank;
            env.world.filter(|_| own)
        };
        let plain = |proc: &Proc| proc.trace.number(&[WORLD_SIZE]);
        let world = ranks.clone().filter_map(stated).max();
        let world = world.or_else(|| ranks.clone().find_map(plain));
        world.filter(|&world| ranks.clone().all(|proc| proc.rank < Some(world)))
    }

    /// The announced ranks of an attempt that left no trace.
    pub fn missing_ranks(&self, members: &[ProcId]) -> Vec<u32> {
        let world = self
            .world_size(members)
            .filter(|&size| size <= LARGEST_WORLD);
        let present: HashSet<u32> = members.iter().filter_map(|&id| self[id].serves).collect();
        Vec::from_iter((0..world.unwrap_or(0)).filter(|rank| !present.contains(rank)))
    }

    /// The user's line in a stack of that process.
    pub fn site(&self, id: ProcId, stack: Option<&Arc<Stack>>) -> Option<Site> {
        Some(self.site_of(id, stack?.user_frame()?))
    }

    /// A frame of that process as a place in the code, with its source text if that is at hand.
    pub fn site_of(&self, id: ProcId, frame: &Frame) -> Site {
        let header = &self[id].trace.header;
        let cwd = header.cwd.as_deref();
        let mut site = frame.site().seen_from(cwd);
        if let Some(line) = site.line.filter(|_| !self.surroundings.redacts()) {
            let mut sources = self.sources.borrow_mut();
            let found = sources
                .entry((cwd, site.file.clone(), line))
                .or_insert_with(|| self.surroundings.source(cwd, &site.file, line));
            if let Some(found) = found {
                site.source = Some(found.text.trim().to_owned());
                site.source_changed = found.modified_unix_us > Some(header.unix_us);
            }
        }
        site
    }
}

/// The run with that id, or with the only id that starts so. The default is the newest.
fn find_run(procs: &[Placed], runs: &[RunMembers], asked: Option<&str>) -> Result<usize, Error> {
    if runs.is_empty() {
        return Err(Error::NoTraces);
    }
    let Some(asked) = asked else {
        // A process that only asked whether CUDA is there is not the job.
        let tried = |proc: &Placed| {
            !proc.trace.gpus.is_empty()
                || !proc.trace.events.is_empty()
                || !proc.trace.host.forks.is_empty()
                || proc.trace.pinned_peak > 0
                || matches!(proc.role, Role::Rank | Role::Launcher)
        };
        let is_job = |run: &RunMembers| run.members.iter().any(|&id| tried(&procs[id]));
        return Ok(runs.iter().position(is_job).unwrap_or(0));
    };
    let starting = || (0..runs.len()).filter(|&run| runs[run].id.starts_with(asked));
    let exact = runs.iter().position(|run| run.id == asked);
    let found = exact.or(starting().next().filter(|_| starting().count() == 1));
    // A run that was seen before all of its traces were there had the id of another of them.
    let has_trace = |run: &RunMembers| {
        let mut ids = run.members.iter().map(|&id| &procs[id].trace.header.id);
        asked.len() >= 8 && ids.any(|id| id.starts_with(asked))
    };
    let found = found.or_else(|| runs.iter().position(has_trace));
    found.ok_or_else(|| Error::NoSuchRun {
        asked: asked.to_owned(),
        known: runs.iter().map(|run| run.id.clone()).collect(),
    })
}

/// Puts redacted copies in the place of the traces. Hosts are numbered in the order of `listed`.
fn redact<'a>(
    procs: &mut [Proc<'a>],
    runs: &mut [RunMembers],
    listed: &[ProcId],
    copies: &'a OnceCell<Vec<Trace>>,
) {
    let ids = listed.iter().copied().chain(0..procs.len());
    let mut redactor = Redactor::new(ids.map(|id| procs[id].trace));
    let copies = copies.get_or_init(|| {
        procs
            .iter()
            .map(|proc| redactor.trace(proc.trace))
            .collect()
    });
    for (proc, copy) in procs.iter_mut().zip(copies) {
        proc.placed.member.traced.trace = copy;
    }
    // The user or the launcher may have named a run. A trace's id is random.
    for run in runs {
        run.id = runs::trace_id(run.members.iter().map(|&id| &copies[id]));
    }
}
