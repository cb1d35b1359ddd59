//! `host-memory`: pinned memory, `/dev/shm` or the cgroup's memory is near its limit.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuwatch_trace::{Host, Kind};

use super::out_of_memory::went_on;
use super::{Mistake, Scope, distinct, gather};
use crate::fold::{HostSide, Refused};
use crate::job::ProcId;
use crate::words::{bytes, count};
use crate::{Cause, Finding, FindingId, Severity, Stack};

/// Pinned memory can be neither swapped nor dropped, so this share of the host's is already a risk.
const PINNED_SHARE: f64 = 0.5;
const NEARLY_FULL: f64 = 0.9;
/// NCCL and loader workers take `/dev/shm` in pieces that this much room may not hold.
const LEAST_SHM: u64 = 32 << 20;
const SIGBUS: i32 = 7;

/// One limit on one node.
struct Pressure<'a> {
    cause: Cause,
    severity: Severity,
    /// The process with the best evidence comes first.
    ids: Vec<ProcId>,
    used: u64,
    limit: Option<u64>,
    t: u64,
    stack: Option<&'a Arc<Stack>>,
    refused: Option<&'a Refused>,
}

fn pinned<'a>(scope: Scope<'_, 'a>, on_node: &[ProcId]) -> Option<Pressure<'a>> {
    let refusal = |id: ProcId| {
        let trace = scope.job[id].trace;
        let all = trace
            .gpus
            .values()
            .flat_map(|usage| &usage.refusals)
            .chain(&trace.off_gpu.refusals);
        all.filter(|refused| refused.record.kind == Kind::Pinned)
            .max_by_key(|refused| refused.record.t)
    };
    let mut ids: Vec<ProcId> = on_node
        .iter()
        .copied()
        .filter(|&id| scope[id].trace.pinned_peak > 0 || refusal(id).is_some())
        .collect();
    ids.sort_by_key(|&id| std::cmp::Reverse((refusal(id).is_some(), scope[id].trace.pinned_peak)));
    let (proc, refused) = (&scope.job[*ids.first()?], refusal(ids[0]));
    ids.retain(|&id| {
        scope[id].first() <= proc.last_known() && proc.first() <= scope[id].last_known()
    });
    let used: u64 = ids.iter().map(|&id| scope[id].trace.pinned_peak).sum();
    let host = proc.trace.host.latest.as_deref();
    let limit = host.and_then(|host| {
        [host.memory_total_bytes, host.cgroup_memory_limit_bytes]
            .into_iter()
            .flatten()
            .min()
    });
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

/// The share of `/dev/shm` in use. A small one runs out well before it is nine tenths full.
fn shm_pressure(host: &Host) -> Option<f64> {
    let share = HostSide::shm_share(host)?;
    let cramped = share >= 0.5 && host.shm_free_bytes? < LEAST_SHM;
    Some(if cramped {
        share.max(NEARLY_FULL)
    } else {
        share
    })
}

/// The processes that saw a limit nearly reached, and the worst reading.
fn fullest<'a>(
    scope: Scope<'_, 'a>,
    on_node: &[ProcId],
    reading: impl Fn(&'a HostSide) -> Option<&'a Host>,
    share: impl Fn(&Host) -> Option<f64>,
) -> Option<(Vec<ProcId>, &'a Host)> {
    let seen = |&id: &ProcId| {
        let host = reading(&scope.job[id].trace.host)?;
        Some((share(host).filter(|&share| share >= NEARLY_FULL)?, id, host))
    };
    let mut all: Vec<_> = on_node.iter().filter_map(seen).collect();
    all.sort_by(|a, b| b.0.total_cmp(&a.0));
    Some((all.iter().map(|seen| seen.1).collect(), all.first()?.2))
}

pub(super) fn find(scope: Scope, earlier: &[Mistake]) -> Vec<Mistake> {
    let mut nodes: BTreeMap<usize, Vec<ProcId>> = BTreeMap::new();
    scope
        .procs()
        .for_each(|(id, proc)| nodes.entry(scope.nodes[&proc.node]).or_default().push(id));
    let findings = earlier.iter().flat_map(|mistake| &mistake.findings);
    let kernel_killed = findings
        .into_iter()
        .any(|f| f.evidence.facts.get("oom_killer") == Some(&true.into()));
    let mut all = Vec::new();
    for on_node in nodes.values() {
        let pressure = |cause, ids, used, limit, t| Pressure {
            cause,
            severity: Severity::Warning,
            ids,
            used,
            limit,
            t,
            stack: None,
            refused: None,
        };
        let pinned = pinned(scope, on_node);
        let explained = kernel_killed
            || pinned
                .as_ref()
                .is_some_and(|pinned| pinned.severity > Severity::Note);
        all.extend(pinned);
        if let Some((ids, host)) = fullest(
            scope,
            on_node,
            |side| side.fullest_shm.as_deref(),
            shm_pressure,
        ) {
            let used = host
                .shm_total_bytes
                .unwrap_or(0)
                .saturating_sub(host.shm_free_bytes.unwrap_or(0));
            all.push(pressure(
                Cause::SharedMemory,
                ids,
                used,
                host.shm_total_bytes,
                host.t,
            ));
        }
        let cgroup = fullest(
            scope,
            on_node,
            |side| side.fullest_cgroup.as_deref(),
            HostSide::cgroup_share,
        );
        if let Some((ids, host)) = cgroup.filter(|_| !explained) {
            let used = HostSide::cgroup_held(host).unwrap_or(0);
            all.push(pressure(
                Cause::Cgroup,
                ids,
                used,
                host.cgroup_memory_limit_bytes,
                host.t,
            ));
        }
    }
    gather(
        &all,
        |p| (p.cause, p.severity),
        |p| scope.nodes[&scope[p.ids[0]].node],
        |hits| describe(scope, hits),
    )
}

fn describe(scope: Scope, hits: &[&Pressure]) -> Finding {
    let first = hits[0];
    let ids = distinct(hits.iter().flat_map(|hit| hit.ids.iter().copied()));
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
            "pinned memory cannot be swapped or reclaimed; PyTorch also rounds each pinned buffer up to a power of two, and caches it",
            "pin fewer or smaller buffers, in sizes just under a power of two, or give the job more host memory",
        ),
        Cause::SharedMemory => (
            format!("/dev/shm is nearly full: {used}{of}{place}"),
            "loader workers and NCCL pass data through it, and fail with a bus error when it is full",
            "give the container more: docker run --shm-size=8g, or in Kubernetes an emptyDir with medium Memory at /dev/shm",
        ),
        _ => (
            format!(
                "the job's cgroup is near its memory limit: {used}{of}, without page cache{place}"
            ),
            "at the limit the kernel kills a process of the job, with no message",
            "raise the job's memory limit, or use fewer loader workers and less prefetching",
        ),
    };
    let mut finding = scope.finding(FindingId::HostMemory, first.severity, &ids, &[], summary);
    scope.locate(&mut finding, first.ids[0], first.stack, first.t);
    finding.cause = Some(first.cause);
    finding.bytes = Some(
        first
            .refused
            .map_or(first.used, |refused| refused.record.bytes),
    );
    finding.say("why", why);
    let children = ids
        .iter()
        .flat_map(|&id| &scope.job[id].trace.host.children);
    let bus_errors = children
        .filter(|child| child.signal == Some(SIGBUS))
        .count();
    if first.cause == Cause::SharedMemory && bus_errors > 0 {
        finding.say(
            "note",
            format!("{} died of a bus error", count(bus_errors, "child process")),
        );
    }
    finding.advise(fix, None);
    finding.fact("used_bytes", first.used);
    finding.fact("limit_bytes", first.limit);
    finding
}
