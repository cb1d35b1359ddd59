//! Which traced processes were on the GPU, and which of NVML's entries is each one's.

use gpuwatch_trace::{NvmlProcess, Ordinal};

use super::Moment;
use crate::fold::{LARGEST_CONTEXT, Refused, Usage};
use crate::job::ProcId;
use crate::job::Scope;
use crate::words::{MIB, SECOND};
use crate::{Basis, End};

/// What a context is taken to cost, only to match processes to NVML's by size.
const USUAL_CONTEXT: u64 = 400 * MIB;
/// The inode of the host's own PID namespace, in which NVML's pids most often count.
const HOST_PID_NAMESPACE: u64 = 4_026_531_836;

/// A traced process that was, or may have been, on the GPU.
pub(super) struct Occupant<'a> {
    pub id: ProcId,
    pub ordinal: Ordinal,
    pub usage: &'a Usage,
    /// What it held from the driver.
    pub held: u64,
    /// Whether it is known to have been alive.
    pub certain: bool,
    pub entry: Option<(&'a NvmlProcess, Basis)>,
}

/// What the refused process held from the driver, resident on the GPU.
pub(super) fn held(refused: &Refused) -> u64 {
    let totals = &refused.totals;
    let pools = refused
        .record
        .pool_reserved
        .unwrap_or(0)
        .saturating_sub(totals.pool);
    totals.live.saturating_sub(totals.managed) + pools
}

pub(super) fn occupants<'a>(scope: Scope<'_, 'a>, moment: &Moment, now: u64) -> Vec<Occupant<'a>> {
    let users = &scope.gpus[scope[moment.id].gpus[&moment.ordinal]].users;
    let has_list = moment.list().is_some();
    let occupant = |(id, ordinal): (ProcId, Ordinal)| {
        let proc = &scope.job[id];
        // The driver takes a moment to give back a dead process's memory. Of one that has exited,
        // only NVML's list can show that.
        let certain = now <= proc.last_known();
        let has_gone = !certain && !has_list && proc.end == End::Exited;
        if has_gone || proc.called_exec() && now > proc.last() {
            return None;
        }
        let usage: &Usage = &proc.trace.gpus[&ordinal];
        let t = now.checked_sub(proc.first())?;
        let live = usage
            .timeline
            .live_at(t)
            .saturating_sub(usage.totals.managed);
        let opened = usage.opened_at().is_some_and(|at| at <= t + SECOND / 10);
        let present = live > 0 || opened && usage.closed_at.is_none_or(|closed| closed > t);
        let held = moment
            .refused
            .filter(|_| id == moment.id)
            .map_or(live, held);
        (present && now <= proc.last_possible().saturating_add(2 * SECOND)).then_some(Occupant {
            id,
            ordinal,
            usage,
            held,
            certain,
            entry: None,
        })
    };
    let lately = users.between(now.saturating_sub(2 * SECOND), now);
    lately.into_iter().filter_map(occupant).collect()
}

/// Gives each occupant its entry in NVML's list. Returns the entries that are left, and whether
/// their pids are those of the refused process's namespace.
pub(super) fn match_entries<'a>(
    scope: Scope,
    id: ProcId,
    occupants: &mut Vec<Occupant<'a>>,
    list: &'a [NvmlProcess],
) -> (Vec<&'a NvmlProcess>, bool) {
    let namespace = |id: ProcId| scope[id].trace.header.pid_ns;
    let listed = |occupant: &Occupant| {
        list.iter()
            .any(|entry| entry.pid == scope[occupant.id].pid())
    };
    let sized_by_pid = |usage: &Usage| matches!(usage.context_cost, Some((_, Basis::Estimated)));
    let neighbours = || {
        occupants
            .iter()
            .filter(|occupant| namespace(occupant.id) == namespace(id))
    };
    let own_pids = match neighbours().find(|occupant| occupant.id == id) {
        Some(own) => listed(own),
        None if neighbours().any(|occupant| occupant.certain) => neighbours().any(listed),
        None => {
            namespace(id) == Some(HOST_PID_NAMESPACE)
                || scope[id].trace.used().any(|(_, usage)| sized_by_pid(usage))
        }
    };
    let by_pid = |other| own_pids && namespace(other) == namespace(id);
    let mut left: Vec<&NvmlProcess> = list.iter().collect();
    for occupant in occupants.iter_mut().filter(|occupant| by_pid(occupant.id)) {
        let place = left
            .iter()
            .position(|entry| entry.pid == scope[occupant.id].pid());
        occupant.entry = place.map(|place| (left.remove(place), Basis::Measured));
    }
    // The rest are matched by size, the closest pairs first. Each process that was surely there
    // takes an entry whatever its size, so that none is called an outsider. But a list in a
    // container's own pids leaves out the processes of other containers.
    let lists_all = !own_pids || namespace(id) == Some(HOST_PID_NAMESPACE);
    let mut pairs = Vec::new();
    for (place, occupant) in occupants
        .iter()
        .enumerate()
        .filter(|(_, occupant)| !by_pid(occupant.id))
    {
        let expected = occupant.held + occupant.usage.context_bytes().unwrap_or(USUAL_CONTEXT);
        for entry in &left {
            let bytes = entry.bytes.unwrap_or(expected);
            let plausible = (occupant.held..=occupant.held + LARGEST_CONTEXT).contains(&bytes);
            if occupant.certain && lists_all || plausible && (lists_all || entry.local.is_none()) {
                pairs.push((
                    !entry.compute,
                    !occupant.certain,
                    !plausible,
                    bytes.abs_diff(expected),
                    place,
                    entry.pid,
                ));
            }
        }
    }
    pairs.sort_unstable();
    for (.., place, pid) in pairs {
        if let (None, Some(found)) = (
            occupants[place].entry,
            left.iter().position(|entry| entry.pid == pid),
        ) {
            occupants[place].entry = Some((left.remove(found), Basis::Inferred));
        }
    }
    occupants.retain(|occupant| occupant.entry.is_some() || occupant.id == id || occupant.certain);
    (left, own_pids)
}

/// The part of an occupant's memory that the driver's calls do not show.
pub(super) fn unseen(occupant: &Occupant, exact: bool) -> Option<u64> {
    let by_nvml = occupant
        .entry
        .and_then(|(entry, _)| entry.bytes?.checked_sub(occupant.held));
    let graphics = occupant.entry.is_some_and(|(entry, _)| entry.graphics);
    by_nvml
        .filter(|_| exact || graphics)
        .or(occupant.usage.context_bytes())
        .or(by_nvml)
}
