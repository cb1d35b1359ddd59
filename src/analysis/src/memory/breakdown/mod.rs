//! Who held a GPU's memory at one moment, in rows that add up to its size.

mod allocator;
mod ledger;
mod occupants;
mod rows;

pub(crate) use allocator::Allocator;
pub use ledger::{Contents, Ledger, LedgerRow, RowKind};

use gpuwatch_trace::{GpuMemory, Kind, Nvml, NvmlProcess, Ordinal};

use crate::fold::{LARGEST_CONTEXT, Refused, RowKey, Usage};
use crate::frameworks::machines;
use crate::job::ProcId;
use crate::job::Scope;
use crate::memory::{census, holders};
use crate::words::{SECOND, numbered};
use crate::{Basis, Holder, Trace};
use occupants::{match_entries, occupants, unseen};
use rows::{occupant_row, own_rows, row, untraced_row};

/// The moment that a ledger is about.
pub(crate) struct Moment<'a> {
    pub id: ProcId,
    pub ordinal: Ordinal,
    pub t: u64,
    pub nvml: Option<&'a Nvml>,
    /// `None` if it was a context that was refused.
    pub refused: Option<&'a Refused>,
}

impl<'a> Moment<'a> {
    /// NVML's list of the processes on the GPU.
    fn list(&self) -> Option<&'a [NvmlProcess]> {
        self.nvml?.processes.as_deref()
    }
}

/// A ledger, and what the detectors need to know of it.
pub(crate) struct Breakdown {
    pub ledger: Ledger,
    pub free: Option<u64>,
    /// The GPU's size as the driver told this process, if that is well under the true one.
    pub shown_total: Option<u64>,
    /// Contexts whose size is not known, and so lies in the unexplained row.
    pub unsized_contexts: u64,
    /// The processes without a trace that NVML lists with no size. They too lie in that row.
    pub unsized_pids: Vec<u32>,
    pub allocator: Allocator,
    /// The other traced processes, the largest first, with their bytes.
    pub others: Vec<(ProcId, Ordinal, u64)>,
}

impl Breakdown {
    pub fn rows(&self, kind: RowKind) -> impl Iterator<Item = &LedgerRow> {
        self.ledger.rows.iter().filter(move |row| row.kind == kind)
    }

    /// What the refused process held, its context included.
    pub fn own(&self) -> u64 {
        use RowKind::*;
        let kinds = [Tensors, Allocations, Cache, Library, Context];
        kinds.into_iter().map(|kind| self.sum(kind)).sum()
    }

    /// What backward passes had allocated of that.
    pub fn made_by_backward(&self) -> u64 {
        let is_backward = |it: &&Holder| it.stack.as_ref().is_some_and(|it| it.traits.backward);
        let own = self.ledger.holders.iter().filter(is_backward);
        own.map(|holder| holder.bytes).sum()
    }

    pub fn sum(&self, kind: RowKind) -> u64 {
        self.rows(kind)
            .fold(0, |sum, row| sum.saturating_add(row.bytes))
    }
}

/// The GPU's size and free memory, and the size that the process was shown if that is less.
fn size(scope: Scope, moment: &Moment) -> (Option<u64>, Option<u64>, Option<u64>) {
    let record = moment.refused.map(|refused| &refused.record);
    let physical = &scope.gpus[scope[moment.id].gpus[&moment.ordinal]];
    let total = record
        .and_then(|record| record.total_bytes)
        .or(physical.device.total_bytes);
    let free = record.and_then(|record| record.free_bytes);
    let Some(Nvml {
        total_bytes: Some(whole),
        free_bytes: Some(spare),
        index,
        t,
        ..
    }) = moment.nvml
    else {
        return (total, free, None);
    };
    match (total, free) {
        (Some(total), _) if index.is_some() && *whole > total + total / 8 => {
            (Some(*whole), Some(*spare), Some(total))
        }
        // A limit can also hide free memory from the process.
        (Some(total), Some(free))
            if t.abs_diff(moment.t) < SECOND / 2
                && index.is_some()
                && *spare > free + total / 8 =>
        {
            (Some(total), Some(*spare), None)
        }
        _ => (total.or(Some(*whole)), free.or(Some(*spare)), None),
    }
}

/// Rows are read at slightly different moments. If they exceed the GPU, the least sure give way.
fn trim(rows: &mut [LedgerRow], mut excess: u64) {
    let mut order: Vec<&mut LedgerRow> = rows.iter_mut().collect();
    order.sort_by_key(|row| {
        let foreign = matches!(
            row.kind,
            RowKind::JobProcess | RowKind::OutsideProcess | RowKind::Free
        );
        std::cmp::Reverse((
            foreign && row.basis != Basis::Measured,
            row.kind == RowKind::Free,
            foreign,
            row.basis,
            row.bytes,
        ))
    });
    for row in order {
        let cut = excess.min(row.bytes);
        if cut > row.bytes / 50 {
            row.basis = Basis::Estimated;
        }
        (row.bytes, excess) = (row.bytes - cut, excess - cut);
    }
}

/// The refused process's holders, without the tensors whose memory has been unmapped.
fn holders_at(
    trace: &Trace,
    usage: &Usage,
    refused: &Refused,
    allocator: Option<Allocator>,
) -> Vec<Holder> {
    let backing = refused
        .record
        .backing
        .iter()
        .filter(|_| allocator.is_some_and(|allocator| allocator.unmapped > 0));
    let unmapped: foldhash::HashMap<_, _> = backing
        .flat_map(|backing| &backing.outside)
        .map(|share| ((Kind::Tensor, share.site), share.bytes))
        .collect();
    let mapped = |&(key, bytes): &(RowKey, u64)| {
        (
            key,
            bytes.saturating_sub(unmapped.get(&key).copied().unwrap_or(0)),
        )
    };
    holders::holders(trace, usage, refused.rows.iter().map(mapped))
}

/// What the driver keeps for itself of a GPU of this size. CUDA's size most often leaves it out.
fn reserved_within(usage: &Usage, nvml: Option<&Nvml>, total: u64) -> u64 {
    let now = nvml.and_then(|nvml| nvml.reserved_bytes.zip(nvml.total_bytes));
    let (reserved, whole) = now.or(usage.reserved).unwrap_or_default();
    // The two libraries differ by a few MiB on what is reserved.
    Some(reserved.saturating_sub(whole.saturating_sub(total)))
        .filter(|&within| within > reserved / 2)
        .unwrap_or(0)
}

pub(crate) fn at(scope: Scope, moment: &Moment) -> Breakdown {
    let (id, proc) = (moment.id, &scope[moment.id]);
    let now = proc.first() + moment.t;
    let mut occupants = occupants(scope, moment, now);
    let list = moment.list();
    let (untraced, own_pids) = match list {
        Some(list) => match_entries(scope, id, &mut occupants, list),
        None => (Vec::new(), false),
    };
    let (mut rows, mut holders, mut others, mut unsized_contexts) =
        (Vec::new(), Vec::new(), Vec::new(), 0);
    let (usage, mut allocator) = (&proc.trace.gpus[&moment.ordinal], None);
    if let Some(refused) = moment.refused {
        allocator = Allocator::at(proc.trace, usage, refused);
        holders = holders_at(proc.trace, usage, refused, allocator);
        rows = own_rows(scope, id, refused, &holders, allocator);
    }
    if let Some(own) = occupants.iter().find(|occupant| occupant.id == id) {
        let context = unseen(
            own,
            moment.nvml.is_some_and(|nvml| nvml.held_bytes.is_some()),
        );
        let more =
            own.entry.is_some_and(|(entry, _)| entry.graphics) || context > Some(LARGEST_CONTEXT);
        let what = if more {
            "context, and memory seen by NVML only"
        } else {
            "context"
        };
        rows.push(row(
            RowKind::Context,
            &scope.name(id),
            what,
            context.unwrap_or(0),
            Basis::Estimated,
        ));
        unsized_contexts += u64::from(context.is_none());
    }
    rows.retain(|row| row.bytes > 0);
    for row in &mut rows {
        (row.pid, row.rank, row.process) = (
            Some(proc.pid()),
            proc.rank,
            scope.place_of.get(&id).copied(),
        );
    }
    let own = rows.len();
    for occupant in occupants.iter().filter(|occupant| occupant.id != id) {
        let row = occupant_row(scope, occupant, id, now);
        let sized = occupant
            .entry
            .is_some_and(|(entry, _)| entry.bytes.is_some());
        unsized_contexts += u64::from(row.context_bytes.is_none() && !sized);
        others.push((occupant.id, occupant.ordinal, row.bytes));
        rows.push(row);
    }
    let mut unsized_pids = Vec::new();
    for entry in untraced {
        match entry.bytes {
            Some(bytes) => rows.push(untraced_row(scope, id, (entry, bytes), own_pids, now)),
            None => unsized_pids.push(entry.pid),
        }
    }
    rows[own..].sort_by_key(|row| {
        (
            row.kind,
            row.rank.is_none(),
            row.rank,
            std::cmp::Reverse(row.bytes),
        )
    });
    others.sort_by_key(|other| std::cmp::Reverse(other.2));

    let (total, free, shown_total) = size(scope, moment);
    let reserved = total
        .map(|total| reserved_within(usage, moment.nvml, total))
        .filter(|&bytes| bytes > 0);
    let what = "reserved by the driver";
    rows.extend(reserved.map(|bytes| row(RowKind::Reserved, "", what, bytes, Basis::Measured)));
    rows.extend(free.map(|free| row(RowKind::Free, "", "free", free, Basis::Measured)));
    let sum = rows
        .iter()
        .fold(0u64, |sum, row| sum.saturating_add(row.bytes));
    let memory = scope.gpus[proc.gpus[&moment.ordinal]].device.memory;
    match total {
        // What has spilled to the host is held all the same.
        Some(total) if sum > total && memory != GpuMemory::Wsl => trim(&mut rows, sum - total),
        Some(total) if sum < total => {
            let reason = match (free, list) {
                (None, _) => None,
                _ if memory != GpuMemory::Dedicated => {
                    machines::unexplained(memory).map(Into::into)
                }
                (_, None) => Some("no NVML: contexts, other jobs".into()),
                _ if !unsized_pids.is_empty() => {
                    let pids = numbered("pid", unsized_pids.iter().copied());
                    Some(format!("NVML gives no size for {pids}"))
                }
                _ => (unsized_contexts > 0).then(|| "contexts that NVML gives no size for".into()),
            };
            let name = free.map_or("free or unexplained", |_| "unexplained").into();
            let what = Contents { name, reason };
            let place = rows.len() - usize::from(free.is_some());
            let rest = row(
                RowKind::Unexplained,
                "",
                what,
                total - sum,
                Basis::Estimated,
            );
            rows.insert(place, rest);
        }
        _ => {}
    }
    let free = rows
        .iter()
        .find(|row| row.kind == RowKind::Free)
        .map(|row| row.bytes);
    Breakdown {
        ledger: Ledger {
            total_bytes: total,
            rows,
            census: moment
                .refused
                .and_then(|refused| census::at_refusal(&scope, id, refused)),
            holders,
        },
        free,
        shown_total,
        unsized_contexts,
        unsized_pids,
        allocator: allocator.unwrap_or_default(),
        others,
    }
}
