//! Who held a GPU's memory at one moment, in rows that add up to its size.

mod rows;
mod tenants;

use gpuwatch_trace::{Nvml, Ordinal};

use crate::findings::Scope;
use crate::fold::{LARGEST_CONTEXT, Refused};
use crate::holdings;
use crate::job::ProcId;
use crate::words::SECOND;
use crate::{Basis, End, Ledger, LedgerRow, RowKind};
use rows::{own_rows, row, stranger_row, tenant_row};
use tenants::{match_entries, tenants, unseen};

/// The moment that a ledger is about.
pub(crate) struct Moment<'a> {
    pub id: ProcId,
    pub ordinal: Ordinal,
    pub t: u64,
    pub nvml: Option<&'a Nvml>,
    /// `None` if it was a context that was refused.
    pub refused: Option<&'a Refused>,
}

/// A ledger, and what the rules need to know of it.
pub(crate) struct Account {
    pub ledger: Ledger,
    pub free: Option<u64>,
    /// The GPU's size as the driver told this process, if that is well under the true one.
    pub shown_total: Option<u64>,
    /// Contexts whose size is not known, and so lies in the unexplained row.
    pub unsized_contexts: u64,
    /// The other traced processes, the largest first, with their bytes.
    pub others: Vec<(ProcId, Ordinal, u64)>,
}

impl Account {
    pub fn rows(&self, kind: RowKind) -> impl Iterator<Item = &LedgerRow> {
        self.ledger.rows.iter().filter(move |row| row.kind == kind)
    }

    pub fn sum(&self, kind: RowKind) -> u64 {
        self.rows(kind)
            .fold(0, |sum, row| sum.saturating_add(row.bytes))
    }
}

/// The GPU's size and free memory, and the size that the process was shown if that is less.
fn size(scope: Scope, moment: &Moment) -> (Option<u64>, Option<u64>, Option<u64>) {
    let record = moment.refused.map(|refused| &refused.record);
    let card = &scope.gpus[scope[moment.id].gpus[&moment.ordinal]];
    let total = record
        .and_then(|record| record.total_bytes)
        .or(card.device.total_bytes);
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

pub(crate) fn account(scope: Scope, moment: &Moment) -> Account {
    let (id, proc) = (moment.id, &scope[moment.id]);
    let now = proc.first() + moment.t;
    let mut tenants = tenants(scope, moment, now);
    let list = moment.nvml.and_then(|nvml| nvml.processes.as_deref());
    let (strangers, own_pids) = match list {
        Some(list) => match_entries(scope, id, &mut tenants, list),
        None => {
            tenants.retain(|tenant| tenant.certain || scope[tenant.id].end != End::Exited);
            (Vec::new(), false)
        }
    };
    let (mut rows, mut holders, mut others, mut unsized_contexts) =
        (Vec::new(), Vec::new(), Vec::new(), 0);
    if let Some(refused) = moment.refused {
        holders = holdings::holders(
            proc.trace,
            &proc.trace.gpus[&moment.ordinal],
            refused.rows.iter().copied(),
        );
        rows = own_rows(scope, id, refused, &holders);
    }
    if let Some(own) = tenants.iter().find(|tenant| tenant.id == id) {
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
    for tenant in tenants.iter().filter(|tenant| tenant.id != id) {
        let row = tenant_row(scope, tenant, id, now);
        unsized_contexts += u64::from(row.context_bytes.is_none() && tenant.entry.is_none());
        others.push((tenant.id, tenant.ordinal, row.bytes));
        rows.push(row);
    }
    rows.extend(
        strangers
            .iter()
            .map(|entry| stranger_row(scope, id, entry, own_pids, now)),
    );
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
    rows.extend(free.map(|free| row(RowKind::Free, "", "free", free, Basis::Measured)));
    let sum = rows
        .iter()
        .fold(0u64, |sum, row| sum.saturating_add(row.bytes));
    match total {
        Some(total) if sum > total => trim(&mut rows, sum - total),
        Some(total) if sum < total => {
            let what = match (free, list) {
                (None, _) => "free or unexplained",
                (_, None) => "unexplained (no NVML: contexts, other jobs)",
                _ => "unexplained",
            };
            let place = rows.len() - usize::from(free.is_some());
            rows.insert(
                place,
                row(
                    RowKind::Unexplained,
                    "",
                    what,
                    total - sum,
                    Basis::Estimated,
                ),
            );
        }
        _ => {}
    }
    let free = rows
        .iter()
        .find(|row| row.kind == RowKind::Free)
        .map(|row| row.bytes);
    Account {
        ledger: Ledger {
            total_bytes: total,
            rows,
            holders,
        },
        free,
        shown_total,
        unsized_contexts,
        others,
    }
}
