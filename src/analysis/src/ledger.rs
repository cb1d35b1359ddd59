//! Who held a GPU's memory at one moment, in rows that add up to its size.

use gpuwatch_trace::{Kind, Nvml, NvmlProcess, Ordinal};

use crate::findings::Scope;
use crate::fold::{LARGEST_CONTEXT, Refused, Usage};
use crate::holdings::{self, by_line};
use crate::job::{ProcId, opening_stack};
use crate::words::{self, MIB, SECOND};
use crate::{Basis, End, Holder, Ledger, LedgerRow, RowKind, Standing};

/// The lines of the refused process that get a row of their own.
const MOST_LINES: usize = 6;
/// What a context is taken to cost, only to match processes to NVML's by size.
const USUAL_CONTEXT: u64 = 400 * MIB;
/// The inode of the host's own PID namespace, in which NVML's pids most often count.
const HOST_PID_NAMESPACE: u64 = 4_026_531_836;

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

/// A traced process that was, or may have been, on the GPU.
struct Tenant<'a> {
    id: ProcId,
    ordinal: Ordinal,
    usage: &'a Usage,
    /// What it held from the driver.
    held: u64,
    /// Whether it is known to have been alive.
    certain: bool,
    entry: Option<(&'a NvmlProcess, Basis)>,
}

fn row(kind: RowKind, owner: &str, what: impl Into<String>, bytes: u64, basis: Basis) -> LedgerRow {
    LedgerRow {
        kind,
        owner: owner.into(),
        what: what.into(),
        bytes,
        basis,
        pid: None,
        rank: None,
        site: None,
        library: None,
        context_bytes: None,
        command: None,
        age_seconds: None,
        run: None,
        process: None,
        stack: None,
    }
}

/// What the refused process held from the driver, resident on the GPU.
fn held(refused: &Refused) -> u64 {
    let totals = &refused.totals;
    let pools = refused
        .record
        .pool_reserved
        .unwrap_or(0)
        .saturating_sub(totals.pool);
    totals.live.saturating_sub(totals.managed) + pools
}

fn tenants<'a>(scope: Scope<'_, 'a>, moment: &Moment, now: u64) -> Vec<Tenant<'a>> {
    let users = &scope.gpus[scope[moment.id].gpus[&moment.ordinal]].users;
    let tenant = |&(id, ordinal): &(ProcId, Ordinal)| {
        let proc = &scope.job[id];
        let usage: &Usage = &proc.trace.gpus[&ordinal];
        let t = now.checked_sub(proc.first())?;
        let live = usage
            .timeline
            .live_at(t)
            .saturating_sub(usage.totals.managed);
        let opened = usage
            .opening
            .as_ref()
            .is_some_and(|opening| opening.t <= t + SECOND / 10);
        let present = live > 0 || opened && usage.closed_at.is_none_or(|closed| closed > t);
        // The driver takes a moment to give back a dead process's memory.
        let certain = now <= proc.last_known();
        let held = moment
            .refused
            .filter(|_| id == moment.id)
            .map_or(live, held);
        (present && now <= proc.last_possible().saturating_add(2 * SECOND)).then_some(Tenant {
            id,
            ordinal,
            usage,
            held,
            certain,
            entry: None,
        })
    };
    users.iter().filter_map(tenant).collect()
}

/// Gives each tenant its entry in NVML's list. Returns the entries that are left, and whether
/// their pids are those of the refused process's namespace.
fn match_entries<'a>(
    scope: Scope,
    id: ProcId,
    tenants: &mut Vec<Tenant<'a>>,
    list: &'a [NvmlProcess],
) -> (Vec<&'a NvmlProcess>, bool) {
    let namespace = |id: ProcId| scope[id].trace.header.pid_ns;
    let listed = |tenant: &Tenant| list.iter().any(|entry| entry.pid == scope[tenant.id].pid());
    let sized_by_pid = |usage: &Usage| matches!(usage.context_cost, Some((_, Basis::Estimated)));
    let neighbours = || {
        tenants
            .iter()
            .filter(|tenant| namespace(tenant.id) == namespace(id))
    };
    let own_pids = match neighbours().find(|tenant| tenant.id == id) {
        Some(own) => listed(own),
        None if neighbours().any(|tenant| tenant.certain) => neighbours().any(listed),
        None => {
            namespace(id) == Some(HOST_PID_NAMESPACE)
                || scope[id].trace.used().any(|(_, usage)| sized_by_pid(usage))
        }
    };
    let by_pid = |other| {
        if own_pids {
            namespace(other) == namespace(id)
        } else {
            false
        }
    };
    let mut left: Vec<&NvmlProcess> = list.iter().collect();
    for tenant in tenants.iter_mut().filter(|tenant| by_pid(tenant.id)) {
        let place = left
            .iter()
            .position(|entry| entry.pid == scope[tenant.id].pid());
        tenant.entry = place.map(|place| (left.remove(place), Basis::Measured));
    }
    // The rest are matched by size, the closest pairs first. Each process that was surely there
    // takes an entry whatever its size, so that none is called an outsider.
    let mut pairs = Vec::new();
    for (place, tenant) in tenants
        .iter()
        .enumerate()
        .filter(|(_, tenant)| !by_pid(tenant.id))
    {
        let expected = tenant.held + tenant.usage.context_bytes().unwrap_or(USUAL_CONTEXT);
        for entry in &left {
            let bytes = entry.bytes.unwrap_or(expected);
            let plausible = (tenant.held..=tenant.held + LARGEST_CONTEXT).contains(&bytes);
            if tenant.certain || plausible {
                pairs.push((
                    !entry.compute,
                    !tenant.certain,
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
            tenants[place].entry,
            left.iter().position(|entry| entry.pid == pid),
        ) {
            tenants[place].entry = Some((left.remove(found), Basis::Inferred));
        }
    }
    tenants.retain(|tenant| {
        tenant.entry.is_some() || tenant.id == id || tenant.certain && !by_pid(tenant.id)
    });
    (left, own_pids)
}

fn own_rows(scope: Scope, id: ProcId, refused: &Refused, holders: &[Holder]) -> Vec<LedgerRow> {
    let owner = scope.name(id);
    let mut rows = Vec::new();
    let mut lines = |kind, noun: &str, total: u64, holders: Vec<&Holder>| {
        let (lines, mut left) = (by_line(holders), total);
        let shown = if lines.len() == MOST_LINES + 1 {
            lines.len()
        } else {
            MOST_LINES
        };
        for line in lines.iter().take(shown) {
            let bytes = line.bytes.min(left);
            left -= bytes;
            let library = line
                .stack
                .as_ref()
                .and_then(|stack| stack.library())
                .map(str::to_owned);
            let (site, stack) = (scope.site(id, line.stack.as_ref()), line.stack.clone());
            rows.push(LedgerRow {
                site,
                stack,
                library,
                ..row(kind, &owner, noun, bytes, Basis::Measured)
            });
        }
        let rest = if lines.is_empty() {
            noun.into()
        } else {
            format!("other {noun}")
        };
        rows.push(row(kind, &owner, rest, left, Basis::Measured));
    };
    let totals = &refused.totals;
    let resident = totals.live.saturating_sub(totals.managed);
    let from_driver = holders
        .iter()
        .filter(|holder| holder.kind.is_device() && holder.kind != Kind::Managed);
    // A library that the program calls directly, or that holds the most, is the framework.
    let mut libraries: Vec<(&str, u64, &Holder)> = Vec::new();
    for holder in from_driver.clone() {
        let name = holder
            .stack
            .as_ref()
            .and_then(|stack| stack.library())
            .unwrap_or("");
        match libraries.iter_mut().find(|known| known.0 == name) {
            Some(known) => known.1 += holder.bytes,
            None => libraries.push((name, holder.bytes, holder)),
        }
    }
    let tensors = totals.tensors.as_ref();
    let allocated = refused
        .record
        .allocated
        .or(tensors.map(|tensors| tensors.allocated));
    let mut rest = resident;
    if let Some(allocated) =
        allocated.filter(|_| tensors.is_some() || refused.record.kind == Kind::Tensor)
    {
        lines(
            RowKind::Tensors,
            "tensors",
            allocated,
            holders.iter().filter(|h| h.kind == Kind::Tensor).collect(),
        );
        // The allocator does not report when it empties its cache, so the driver's count bounds it.
        let others: u64 = libraries.iter().map(|library| library.1).sum();
        let told = refused
            .record
            .reserved
            .or(tensors.map(|tensors| tensors.reserved))
            .unwrap_or(allocated);
        let reserved = if refused.record.kind == Kind::Tensor {
            told
        } else {
            told.min(resident.saturating_sub(others))
        };
        rows.push(row(
            RowKind::Cache,
            &owner,
            "unused cache",
            reserved.saturating_sub(allocated),
            Basis::Measured,
        ));
        rest = resident.saturating_sub(reserved.max(allocated));
    } else {
        let exe = scope[id].trace.header.exe.as_deref().map(words::file_name);
        let is_own =
            |name: &str| name.is_empty() || name == crate::stack::PYTORCH || Some(name) == exe;
        libraries.retain(|library| !is_own(library.0));
        rest = rest.min(libraries.iter().map(|library| library.1).sum());
        let own = from_driver.filter(|h| {
            is_own(
                h.stack
                    .as_ref()
                    .and_then(|stack| stack.library())
                    .unwrap_or(""),
            )
        });
        lines(
            RowKind::Allocations,
            "allocations",
            resident - rest,
            own.collect(),
        );
    }
    let pools = held(refused) - resident;
    rows.push(row(
        RowKind::Cache,
        &owner,
        "unused pool",
        pools,
        Basis::Measured,
    ));
    libraries.sort_by_key(|library| std::cmp::Reverse(library.1));
    for (name, bytes, largest) in libraries {
        let bytes = bytes.min(rest);
        rest -= bytes;
        let (site, stack) = (
            scope.site(id, largest.stack.as_ref()),
            largest.stack.clone(),
        );
        rows.push(LedgerRow {
            site,
            stack,
            library: Some(name.into()),
            ..row(RowKind::Library, &owner, name, bytes, Basis::Measured)
        });
    }
    rows.push(row(
        RowKind::Library,
        &owner,
        "other driver allocations",
        rest,
        Basis::Measured,
    ));
    rows
}

/// The part of a tenant's memory that the driver's calls do not show.
fn unseen(tenant: &Tenant, exact: bool) -> Option<u64> {
    let by_nvml = tenant
        .entry
        .and_then(|(entry, _)| entry.bytes?.checked_sub(tenant.held));
    let graphics = tenant.entry.is_some_and(|(entry, _)| entry.graphics);
    by_nvml
        .filter(|_| exact || graphics)
        .or(tenant.usage.context_bytes())
        .or(by_nvml)
}

fn tenant_row(scope: Scope, tenant: &Tenant, refused_id: ProcId, now: u64) -> LedgerRow {
    let proc = &scope[tenant.id];
    let context = unseen(tenant, false);
    let (bytes, basis) = match tenant.entry {
        Some((
            NvmlProcess {
                bytes: Some(bytes), ..
            },
            basis,
        )) => (*bytes, basis),
        _ => (
            tenant.held + context.unwrap_or(0),
            if context.is_some() {
                Basis::Estimated
            } else {
                Basis::Inferred
            },
        ),
    };
    let left_over = |id: ProcId| {
        scope[id]
            .trace
            .reparented_at
            .is_some_and(|t| scope[id].first() + t < now)
    };
    let outside = !scope.has(tenant.id) || left_over(tenant.id) && !left_over(refused_id);
    let lines = by_line(&holdings::at_peak(proc.trace, tenant.usage));
    let top = lines
        .into_iter()
        .next()
        .filter(|_| tenant.held > 0)
        .and_then(|line| line.stack);
    let stack = top.or_else(|| opening_stack(proc, tenant.usage).cloned());
    let base = LedgerRow {
        pid: Some(proc.pid()),
        site: scope.site(tenant.id, stack.as_ref()),
        stack,
        context_bytes: context.map(|context| context.min(bytes)),
        process: scope.place_of.get(&tenant.id).copied(),
        ..row(
            RowKind::JobProcess,
            &scope.name(tenant.id),
            "",
            bytes,
            basis,
        )
    };
    if outside {
        return LedgerRow {
            kind: RowKind::OutsideProcess,
            owner: format!("process {}", proc.pid()),
            what: words::command(&proc.trace.header.command, 40),
            command: Some(proc.trace.header.command.join(" ")),
            age_seconds: Some(now.saturating_sub(proc.born()) / SECOND),
            run: Some(scope.plans[proc.run].id.clone()),
            ..base
        };
    }
    let what = match proc.standing(tenant.ordinal) {
        Standing::Stray => "stray",
        Standing::PeerCopy => "context from a copy",
        Standing::Home => "works here",
        Standing::Import | Standing::Unknown => "",
    };
    LedgerRow {
        rank: proc.rank,
        what: what.into(),
        ..base
    }
}

fn stranger_row(
    scope: Scope,
    id: ProcId,
    entry: &NvmlProcess,
    own_pids: bool,
    now: u64,
) -> LedgerRow {
    let local = entry.local.as_ref().filter(|_| own_pids);
    let command = local.and_then(|local| match local.command.is_empty() {
        true => local.name.clone(),
        false => Some(local.command.join(" ")),
    });
    let mut what = local
        .map(|local| words::command(&local.command, 40))
        .unwrap_or_default();
    if !entry.compute {
        what = format!("{what} (graphics, seen by NVML only)")
            .trim_start()
            .to_owned();
    } else if what.is_empty() {
        what = "seen by NVML only".into();
    }
    // A child of the job that was not recorded is still of the job.
    let parent = local.and_then(|local| local.parent);
    let is_parent = |(other, proc): (ProcId, &crate::job::Proc)| {
        scope[other].node == scope[id].node && Some(proc.pid()) == parent
    };
    let kind = if parent.is_some() && scope.procs().any(is_parent) {
        RowKind::JobProcess
    } else {
        RowKind::OutsideProcess
    };
    let owner = if own_pids {
        format!("process {}", entry.pid)
    } else {
        format!("host process {}", entry.pid)
    };
    let born = local
        .and_then(|local| local.start_ticks)
        .map(|ticks| ticks.saturating_mul(10_000));
    LedgerRow {
        pid: Some(entry.pid),
        command,
        age_seconds: born.map(|born| now.saturating_sub(born) / SECOND),
        ..row(
            kind,
            &owner,
            what,
            entry.bytes.unwrap_or(0),
            Basis::Measured,
        )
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
