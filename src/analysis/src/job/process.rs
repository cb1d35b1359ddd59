//! Processes: where each ran, who its parent is, and how it ended.

use std::sync::Arc;

use foldhash::HashMap;
use gpuwatch_trace::settings::HEARTBEAT_MS;
use gpuwatch_trace::{Child, Exception, ExitWay, Gap};

use super::rank_env::{RankEnv, run_name};
use crate::fold::Usage;
use crate::frameworks::python::INTERRUPT;
use crate::words::SECOND;
use crate::{End, Input, Observed, Stack, Trace};

/// An index into [`super::Job::procs`].
pub(crate) type ProcId = usize;

/// A process of any run, as its own trace and its parent's show it.
pub(crate) struct Traced<'a> {
    pub trace: &'a Trace,
    pub observed: Observed,
    /// Numbers boots. Processes of one machine share a clock and its GPUs.
    pub machine: usize,
    /// Numbers the host names of machines.
    pub node: usize,
    /// Its nearest ancestor with a trace, or the program that it was before `exec`.
    pub parent: Option<ProcId>,
    /// That earlier program in its place, if it had worked on a GPU: this is then a new attempt.
    pub restarts: Option<ProcId>,
    pub rank_env: Option<RankEnv>,
    pub end: End,
    /// What its parent collected.
    pub wait: Option<&'a Child>,
}

impl<'a> Traced<'a> {
    pub fn pid(&self) -> u32 {
        self.trace.header.pid
    }

    /// Its first line, on its machine's clock.
    pub fn first(&self) -> u64 {
        self.trace.header.boot_us
    }

    /// When it was started, on its machine's clock.
    pub fn born(&self) -> u64 {
        let ticks = self
            .trace
            .header
            .start_ticks
            .filter(|_| self.restarts.is_none());
        ticks.map_or(self.first(), |ticks| {
            ticks.saturating_mul(10_000).min(self.first())
        })
    }

    /// The latest that it can have been started, as the kernel counts in ticks.
    pub fn born_by(&self) -> u64 {
        self.born().saturating_add(10_000).min(self.first())
    }

    /// Whether it replaced itself with another program, which took all its memory.
    pub fn called_exec(&self) -> bool {
        (self.trace.exit.as_ref()).is_some_and(|exit| exit.how == ExitWay::Exec)
    }

    /// Orders processes by their start. Within one tick that is by pid, and pids wrap around.
    pub fn birth_order(&self) -> (u64, bool, u32) {
        let parent = self.trace.header.ancestors.first();
        let wrapped = parent.is_some_and(|parent| self.pid() < parent.pid);
        (self.born(), wrapped, self.pid())
    }

    /// Its last line, on its machine's clock.
    pub fn last(&self) -> u64 {
        self.first() + self.trace.progress.t
    }

    /// The latest that it can have been alive, on its machine's clock.
    pub fn last_possible(&self) -> u64 {
        match self.end {
            End::Running => u64::MAX,
            End::Exited => self.last(),
            End::Killed | End::Unknown => self.last() + self.heartbeat_us(),
        }
    }

    /// The latest that it is known to have been alive, on its machine's clock.
    pub fn last_known(&self) -> u64 {
        if self.end == End::Running {
            u64::MAX
        } else {
            self.last()
        }
    }

    pub fn heartbeat_us(&self) -> u64 {
        let stated = self.trace.header.heartbeat_ms;
        stated.unwrap_or(HEARTBEAT_MS).min(3_600_000) * 1000
    }

    pub fn has_context(&self) -> bool {
        self.trace.used().next().is_some()
    }

    /// Its allocations and launches.
    pub fn activity(&self) -> u64 {
        self.trace.used().map(|(_, usage)| usage.activity()).sum()
    }

    pub fn launches(&self) -> u64 {
        self.trace.progress.launches
    }

    pub fn status(&self) -> Option<i32> {
        let waited = self.wait.and_then(|child| child.status);
        self.trace
            .exit
            .as_ref()
            .and_then(|exit| exit.status)
            .or(waited)
    }

    pub fn signal(&self) -> Option<i32> {
        self.wait.and_then(|child| child.signal)
    }

    pub fn guard_aborted(&self) -> bool {
        self.trace
            .exit
            .as_ref()
            .is_some_and(|exit| exit.how == ExitWay::Guard)
    }

    /// Whether it ended itself in failure.
    pub fn exited_badly(&self) -> bool {
        let by_status = self.status().is_some_and(|status| status != 0) || self.guard_aborted();
        self.end == End::Exited && by_status
            || self.end != End::Running && self.exception().is_some()
    }

    /// The exception that the process exited over, even if the user's own handler did the exiting.
    pub fn last_exception(&self) -> Option<&'a Exception> {
        let (exception, when) = self.trace.exception.as_deref()?;
        let ended_it = match (self.status(), exception.exit_status) {
            (Some(status), Some(asked)) => status == asked,
            (Some(status), None) => status != 0,
            // `SystemExit` can be caught.
            (None, Some(_)) => when.work() == self.trace.progress.work(),
            (None, None) => true,
        };
        ended_it.then_some(exception)
    }

    /// The exception that ended it. One that a package caught counts if it came out of the user's code.
    pub fn exception(&self) -> Option<&'a Exception> {
        self.last_exception().filter(|exception| {
            let frames = self.trace.stack(exception.site).map(|stack| &stack.python);
            let escaped =
                frames
                    .and_then(|frames| frames.split_last())
                    .is_some_and(|(handler, inner)| {
                        !handler.is_users() && inner.iter().any(|it| it.is_users())
                    });
            exception.exit_status.is_none() || escaped
        })
    }

    /// Whether it ended itself because somebody asked it to: by Ctrl-C, or as a shell reports that
    /// or `SIGTERM`.
    pub fn was_interrupted(&self) -> bool {
        self.last_exception().is_some_and(|it| it.name == INTERRUPT)
            || matches!(self.status(), Some(130 | 143))
    }

    /// For how long it had done nothing on a GPU at its last line, if the recorder saw it idle.
    pub fn idle_us(&self) -> Option<u64> {
        let idle = self
            .trace
            .idle
            .as_ref()
            .filter(|_| self.end != End::Exited || self.was_interrupted())?;
        Some((self.trace.progress.t + self.unwritten_us()).saturating_sub(idle.since))
    }

    /// The time since a live process's last line. One that waits writes only now and then.
    pub fn unwritten_us(&self) -> u64 {
        let age = self
            .observed
            .file_age_us
            .filter(|_| self.end == End::Running);
        age.unwrap_or(0).min(self.heartbeat_us())
    }

    /// Whether it was alive at some moment when `other`, of the same machine, was.
    pub fn overlaps(&self, other: &Traced) -> bool {
        self.first() <= other.last_known() && other.first() <= self.last_known()
    }

    /// The stack that opened its first context on a GPU.
    pub fn opening_stack(&self, usage: &Usage) -> Option<&'a Arc<Stack>> {
        self.trace.stack(usage.opening.as_ref()?.site)
    }
}

/// A key's number, counting from 0 in the order of first sight.
pub(super) fn number<K: std::hash::Hash + Eq>(numbers: &mut HashMap<K, usize>, key: K) -> usize {
    let next = numbers.len();
    *numbers.entry(key).or_insert(next)
}

/// The processes of the inputs, by machine and in the order of their first lines.
pub(super) fn gather<'a>(inputs: &[Input<'a>], now_unix_us: u64) -> Vec<Traced<'a>> {
    let machine_of = |trace: &'a Trace| {
        trace
            .header
            .boot_id
            .as_deref()
            .or(trace.header.host.as_deref())
    };
    let mut inputs = inputs.to_vec();
    inputs.sort_by_key(|input| {
        let header = &input.trace.header;
        (
            machine_of(input.trace),
            header.boot_us,
            header.pid,
            &header.id,
        )
    });
    let (mut machines, mut nodes) = (HashMap::default(), HashMap::default());
    let mut procs: Vec<Traced> = inputs
        .iter()
        .map(|&Input { trace, observed }| {
            let machine = number(&mut machines, machine_of(trace));
            Traced {
                trace,
                observed,
                machine,
                node: number(&mut nodes, (machine, &trace.header.host)),
                parent: None,
                restarts: None,
                rank_env: RankEnv::of(trace),
                end: End::Unknown,
                wait: None,
            }
        })
        .collect();
    link_parents(&mut procs);
    let mut latest_line = vec![0; machines.len()];
    for proc in &procs {
        latest_line[proc.machine] = latest_line[proc.machine].max(proc.last());
    }
    for proc in &mut procs {
        proc.end = end_of(proc, latest_line[proc.machine], now_unix_us);
    }
    procs
}

fn link_parents(procs: &mut [Traced]) {
    let key = |proc: &Traced, pid, ticks| (proc.machine, proc.trace.header.pid_ns, pid, ticks);
    let mut known = HashMap::default();
    let mut before_exec = vec![None; procs.len()];
    for (id, proc) in procs.iter().enumerate() {
        let ticks = proc.trace.header.start_ticks;
        before_exec[id] = known
            .insert(key(proc, proc.pid(), ticks), id)
            .filter(|_| ticks.is_some());
    }
    let by_id: HashMap<&str, ProcId> = procs
        .iter()
        .enumerate()
        .map(|(id, proc)| (proc.trace.header.id.as_str(), id))
        .collect();
    for id in 0..procs.len() {
        let proc = &procs[id];
        let header = &proc.trace.header;
        let forked = header
            .forked_from
            .as_ref()
            .and_then(|from| by_id.get(from.id.as_str()));
        let mut ancestors = header.ancestors.iter();
        let ancestor = ancestors.find_map(|a| known.get(&key(proc, a.pid, a.start_ticks)));
        let restarts = before_exec[id].filter(|&before| procs[before].activity() > 0);
        let same_process = before_exec[id].filter(|_| restarts.is_none());
        let parent = same_process.or(forked.or(ancestor).copied());
        // A damaged trace must not make a process its own ancestor.
        let mut line = std::iter::successors(parent, |&above| procs[above].parent);
        let parent = parent.filter(|_| !line.any(|above| above == id));
        let wait = parent.and_then(|parent| {
            let parent = &procs[parent];
            let same_pids = parent.trace.header.pid_ns == header.pid_ns;
            parent.trace.host.children.iter().find(|child| {
                let at = parent.first().saturating_add(child.t);
                same_pids && child.pid == header.pid && at >= proc.first()
            })
        });
        // A parent that the user gave another run's name only started this run.
        let same_run = |&parent: &ProcId| {
            let names = run_name(proc.trace).zip(run_name(procs[parent].trace));
            names.is_none_or(|(own, parents)| own == parents)
        };
        let restarts = restarts.filter(same_run);
        (procs[id].parent, procs[id].wait) = (parent.filter(same_run), wait);
        procs[id].restarts = restarts;
        // The status that a parent collected is the last program's.
        restarts
            .into_iter()
            .for_each(|before| procs[before].wait = None);
    }
}

fn end_of(proc: &Traced, machine_latest: u64, now_unix_us: u64) -> End {
    let (trace, observed) = (proc.trace, proc.observed);
    if trace.exit.is_some() || proc.wait.is_some_and(|child| child.status.is_some()) {
        return End::Exited;
    }
    if proc.signal().is_some() {
        return End::Killed;
    }
    if observed.alive == Some(true) || observed.locked {
        return End::Running;
    }
    if observed.cut || trace.gaps.contains_key(&Gap::Stopped) {
        return End::Unknown;
    }
    if observed.alive == Some(false) {
        return End::Killed;
    }
    let fell_silent = trace.gaps.contains_key(&Gap::HistoryStopped) && !trace.has_provisional;
    if trace.header.heartbeat_ms.is_none() || fell_silent {
        return End::Unknown;
    }
    // Silence must show on two clocks, as a file system and a node can each be wrong about the
    // time.
    let silence = (6 * proc.heartbeat_us()).max(30 * SECOND);
    let by_own_clock = now_unix_us.saturating_sub(trace.header.unix_us + trace.progress.t);
    let by_file = observed.file_age_us.map(|age| age > silence);
    match (by_file, by_own_clock > silence) {
        _ if machine_latest > proc.last() + 2 * silence => End::Killed,
        (Some(true), true) => End::Killed,
        (Some(true), false) if observed.file_age_us > Some(20 * silence) => End::Killed,
        (Some(false), false) => End::Running,
        _ => End::Unknown,
    }
}
