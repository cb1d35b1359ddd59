//! Tells a limit on a process from a full GPU.

use gpuwatch_trace::{Kind, Ordinal};

use super::breakdown::{Breakdown, Moment};
use crate::job::{ProcId, Scope};
use crate::words::{MIB, SECOND};

/// Another process may free memory this long after a refusal, before the free memory is read.
const READ_WITHIN: u64 = SECOND / 10;
const LATELY: u64 = SECOND / 2;
/// The driver rounds requests up and keeps some memory back: this much, or 2% of the GPU.
const LEAST_SPARE: u64 = 32 * MIB;

/// What another process gave back around a moment.
fn released(scope: Scope, (id, ordinal): (ProcId, Ordinal), now: u64) -> u64 {
    let (proc, timeline) = (&scope[id], &scope[id].trace.gpus[&ordinal].timeline);
    if proc.last_possible().saturating_add(LATELY) < now {
        return 0;
    }
    let t = now.saturating_sub(proc.first());
    let left = match proc.last_known() < now + READ_WITHIN {
        true => 0,
        false => timeline.live_at(t + READ_WITHIN),
    };
    let most = timeline.high_between(t.saturating_sub(LATELY), t);
    most.saturating_sub(left)
}

/// Whether a request for `needed` bytes was refused though the GPU had room for it.
pub(super) fn was_hit(scope: Scope, at: &Moment, needed: Option<u64>, ledger: &Breakdown) -> bool {
    if (at.refused).is_some_and(|it| it.pool.is_some() && !it.driver_refused) {
        return true;
    }
    let Some(spare) = ledger.free.and_then(|free| free.checked_sub(needed?)) else {
        return false;
    };
    if (at.refused).is_some_and(|it| it.record.kind == Kind::Tensor && !it.driver_refused) {
        return true;
    }
    let (proc, now) = (&scope[at.id], scope[at.id].first() + at.t);
    let users = &scope.gpus[proc.gpus[&at.ordinal]].users;
    let others = users.between(now.saturating_sub(LATELY), now).into_iter();
    let others = others.filter(|user| user.0 != at.id);
    let released: u64 = others.map(|user| released(scope, user, now)).sum();
    spare >= released + LEAST_SPARE.max(ledger.ledger.total_bytes.unwrap_or(0) / 50)
}
