//! `host-memory`: pinned memory, `/dev/shm` or the cgroup's memory is near its limit, or a GPU's
//! memory has spilled to the host.

use std::collections::BTreeMap;

use gpuwatch_trace::{GpuMemory, Host, Kind};

use super::prelude::*;
use crate::fold::{HostHistory, Refused};
use crate::memory::refusals::went_on;

/// Pinned memory can be neither swapped nor dropped, so this share of the host's is already a risk.
const PINNED_SHARE: f64 = 0.5;
const NEARLY_FULL: f64 = 0.9;
/// NCCL and loader workers take `/dev/shm` in pieces that this much room may not hold.
const LEAST_SHM: u64 = 32 << 20;
const SIGBUS: i32 = 7;

words! {
    pub(super) enum Cause {
        Pinned = "pinned",
        SharedMemory = "shared-memory",
        Cgroup = "cgroup",
        Spill = "spill",
    }
}

/// One limit on one node.
pub(super) struct Pressure<'a> {
    pub cause: Cause,
    severity: Severity,
    /// The process with the best evidence comes first.
    pub ids: Vec<ProcId>,
    used: u64,
    limit: Option<u64>,
    t: u64,
    stack: Option<&'a Arc<Stack>>,
    refused: Option<&'a Refused>,
}

impl Occurrence for Pressure<'_> {
    const CAUSES: &'static [&'static str] = Cause::WORDS;

    fn subject(&self, _: Scope) -> Subject {
        Subject::new(self.severity, self.ids.iter().copied(), [])
    }

    fn mistake(&self, _: Scope) -> impl Ord {
        (self.cause, self.severity)
    }

    fn place(&self, scope: Scope) -> impl Ord {
        scope.nodes[&scope[self.ids[0]].node]
    }
}

fn pinned<'a>(scope: Scope<'_, 'a>, on_node: &[ProcId]) -> Option<Pressure<'a>> {
    let refusal = |id: ProcId| {
        let trace = scope.job[id].trace;
        let on_gpus = trace.gpus.values().flat_map(|usage| &usage.refusals);
        on_gpus
            .chain(&trace.off_gpu.refusals)
            .filter(|refused| refused.record.kind == Kind::Pinned)
            .max_by_key(|refused| refused.record.t)
    };
    let mut ids = on_node.to_vec();
    ids.retain(|&id| scope[id].trace.pinned_peak > 0 || refusal(id).is_some());
    ids.sort_by_key(|&id| std::cmp::Reverse((refusal(id).is_some(), scope[id].trace.pinned_peak)));
    let (proc, refused) = (&scope.job[*ids.first()?], refusal(ids[0]));
    ids.retain(|&id| scope[id].overlaps(proc));
    let used: u64 = ids.iter().map(|&id| scope[id].trace.pinned_peak).sum();
    let host = proc.trace.host.latest.as_deref();
    let limits = host
        .iter()
        .flat_map(|host| [host.memory_total_bytes, host.cgroup_memory_limit_bytes]);
    let limit = limits.flatten().min();
    let near = limit.is_some_and(|limit| used as f64 >= limit as f64 * PINNED_SHARE);
    let severity = match refused {
        Some(refused) if !went_on(proc, refused.when) => Severity::Error,
        _ if near => Severity::Warning,
        Some(_) => Severity::Note,
        None => return None,
    };
    let rows = proc
        .trace
        .off_gpu
        .rows
        .iter()
        .filter(|(key, _)| key.0 == Kind::Pinned);
    let largest = rows
        .max_by_key(|(_, row)| row.peak)
        .map(|(key, row)| (key.1, row.rises.last().map_or(0, |rise| rise.when.t)));
    let (site, t) = refused
        .map(|refused| (refused.record.site, refused.record.t))
        .or(largest)
        .unwrap_or_default();
    Some(Pressure {
        cause: Cause::Pinned,
        severity,
        ids,
        used,
        limit,
        t,
        stack: proc.trace.stack(site),
        refused,
    })
}

/// Under WSL2: the process that went furthest past its GPU's size. Managed memory is meant to.
fn spill<'a>(scope: Scope<'_, 'a>, on_node: &[ProcId]) -> Option<Pressure<'a>> {
    let uses = on_node.iter().flat_map(|&id| {
        let trace = scope.job[id].trace;
        trace.used().filter_map(move |(ordinal, usage)| {
            let device = trace
                .devices
                .get(&ordinal)
                .filter(|it| it.memory == GpuMemory::Wsl)?;
            let peak = usage.driver_peak.as_ref()?;
            let resident = || peak.sites.iter().filter(|site| site.kind != Kind::Managed);
            let (used, total) = (
                resident()
                    .map(|site| site.bytes)
                    .fold(0, u64::saturating_add),
                device.total_bytes?,
            );
            (used > total).then(|| Pressure {
                cause: Cause::Spill,
                severity: Severity::Warning,
                ids: vec![id],
                used,
                limit: Some(total),
                t: peak.at,
                stack: trace.stack(
                    resident()
                        .max_by_key(|site| site.bytes)
                        .and_then(|it| it.site),
                ),
                refused: None,
            })
        })
    });
    uses.max_by_key(Pressure::excess)
}

impl Pressure<'_> {
    fn excess(&self) -> u64 {
        self.used.saturating_sub(self.limit.unwrap_or(0))
    }
}

/// The share of `/dev/shm` in use. A small one runs out well before it is nine tenths full.
fn shm_pressure(host: &Host) -> Option<f64> {
    let share = HostHistory::shm_share(host)?;
    let cramped = share >= 0.5 && host.shm_free_bytes? < LEAST_SHM;
    Some(if cramped {
        share.max(NEARLY_FULL)
    } else {
        share
    })
}

/// `/dev/shm` or the cgroup, by its worst reading, if processes saw it nearly full.
fn nearly_full<'a>(scope: Scope<'_, 'a>, on_node: &[ProcId], cause: Cause) -> Option<Pressure<'a>> {
    let read = |&id: &ProcId| {
        let history = &scope.job[id].trace.host;
        let (share, used, limit, t) = if cause == Cause::SharedMemory {
            let host = history.fullest_shm.as_deref()?;
            let used = host.shm_total_bytes?.saturating_sub(host.shm_free_bytes?);
            (shm_pressure(host)?, used, host.shm_total_bytes, host.t)
        } else {
            let host = history.fullest_cgroup.as_deref()?;
            let (share, used) = (
                HostHistory::cgroup_share(host)?,
                HostHistory::cgroup_held(host)?,
            );
            (share, used, host.cgroup_memory_limit_bytes, host.t)
        };
        (share >= NEARLY_FULL).then_some((share, id, (used, limit, t)))
    };
    let mut readings: Vec<_> = on_node.iter().filter_map(read).collect();
    readings.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (used, limit, t) = readings.first()?.2;
    Some(Pressure {
        cause,
        severity: Severity::Warning,
        ids: readings.iter().map(|reading| reading.1).collect(),
        used,
        limit,
        t,
        stack: None,
        refused: None,
    })
}

pub(super) fn detect<'a>(scope: Scope<'_, 'a>) -> Vec<Pressure<'a>> {
    let mut nodes: BTreeMap<usize, Vec<ProcId>> = BTreeMap::new();
    for (id, proc) in scope.procs() {
        nodes.entry(scope.nodes[&proc.node]).or_default().push(id);
    }
    let mut all = Vec::new();
    for on_node in nodes.values() {
        let pinned = pinned(scope, on_node);
        // Pinned memory counts toward the cgroup's.
        let explained = pinned
            .as_ref()
            .is_some_and(|pinned| pinned.severity > Severity::Note);
        all.extend(pinned);
        all.extend(spill(scope, on_node));
        all.extend(nearly_full(scope, on_node, Cause::SharedMemory));
        all.extend(nearly_full(scope, on_node, Cause::Cgroup).filter(|_| !explained));
    }
    all
}

pub(super) fn describe(scope: Scope, hits: &[&Pressure], subject: &Subject, finding: &mut Finding) {
    let first = hits[0];
    let used = bytes(first.used);
    let of = first
        .limit
        .map_or(String::new(), |limit| format!(" of {}", bytes(limit)));
    let mut place = scope.on_node(first.ids[0]);
    if hits.len() > 1 {
        place += &format!(", and likewise on {}", count(hits.len() - 1, "other node"));
    }
    let (summary, why, fix) = match first.cause {
        Cause::Pinned => (
            match first.refused {
                Some(refused) => format!(
                    "{} was refused {} of pinned host memory, with {used} pinned{place}",
                    scope.name(first.ids[0]),
                    bytes(refused.record.bytes)
                ),
                None => format!(
                    "{} pinned {used}{of} of host memory{place}",
                    scope.who(&first.ids)
                ),
            },
            "pinned memory cannot be swapped or reclaimed; PyTorch also rounds each \
             pinned buffer up to a power of two, and caches it",
            "pin fewer or smaller buffers, in sizes just under a power \
             of two, or give the job more host memory",
        ),
        Cause::SharedMemory => (
            format!("/dev/shm is nearly full: {used}{of}{place}"),
            "loader workers and NCCL pass data through it, and \
             fail with a bus error when it is full",
            "give the container more: docker run --shm-size=8g, or in \
             Kubernetes an emptyDir with medium Memory at /dev/shm",
        ),
        Cause::Cgroup => (
            format!(
                "the job's cgroup is near its memory limit: {used}{of}, without page cache{place}"
            ),
            "at the limit the kernel kills a process of the job, with no message",
            "raise the job's memory limit, or use fewer loader workers and less prefetching",
        ),
        Cause::Spill => (
            format!(
                "{} held {used} on a GPU{of}{place}, so at least {} of it was in the host's RAM",
                scope.name(first.ids[0]),
                bytes(first.excess())
            ),
            "under WSL2, Windows pages out what does not fit instead of refusing it, and kernels \
             that touch it run many times slower",
            "use a smaller batch or model; to be refused instead, with a diagnosis, cap the job's \
             memory, in PyTorch with torch.cuda.set_per_process_memory_fraction(0.9)",
        ),
    };
    finding.summary = summary;
    finding.locate(scope, first.ids[0], first.stack, first.t);
    finding.set_cause(first.cause.as_str());
    finding.bytes = Some(match (first.cause, first.refused) {
        (Cause::Spill, _) => first.excess(),
        (_, Some(refused)) => refused.record.bytes,
        (_, None) => first.used,
    });
    finding.say(Label::Why, why);
    let children = subject
        .procs
        .iter()
        .flat_map(|&id| &scope.job[id].trace.host.children);
    let bus_errors = children
        .filter(|child| child.signal == Some(SIGBUS))
        .count();
    if first.cause == Cause::SharedMemory && bus_errors > 0 {
        let children = count(bus_errors, "child process");
        finding.say(Label::Note, format!("{children} died of a bus error"));
    }
    finding.advise(fix, None);
    finding.facts(json!({"used_bytes": first.used, "limit_bytes": first.limit}));
}
