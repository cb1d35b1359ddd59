//! A refusal in a library's own pool, which shows only in the exception that ends the process.

use gpuwatch_trace::{Exception, Kind, PoolRefusal, Refusal};

use super::{Refused, Trace};
use crate::words::SECOND;

/// XLA tries again for ten seconds before it gives up.
const LONGEST_RETRY: u64 = 15 * SECOND;

impl Trace {
    /// If the pool had asked the driver in vain, that refusal stands for it: its ledger is from
    /// before anything was unwound.
    pub(super) fn pool_refusal(&mut self, exception: &Exception) {
        let Some(found) = &exception.refusal else {
            return;
        };
        let pool = PoolRefusal {
            nvml: None,
            ..found.clone()
        };
        let now = self.progress;
        let is_cause = |refused: &&mut Refused| {
            let record = &refused.record;
            let is_alike = found
                .bytes
                .is_some_and(|it| it.abs_diff(record.bytes) <= it / 100);
            let is_recent = now.t.saturating_sub(record.t) < LONGEST_RETRY;
            record.kind.is_device() && (refused.when.work() == now.work() || is_alike && is_recent)
        };
        let latest = self
            .gpus
            .values_mut()
            .filter_map(|usage| usage.refusals.last_mut());
        if let Some(refused) = latest.filter(is_cause).max_by_key(|it| it.record.t) {
            (refused.pool, refused.driver_refused) = (Some(Box::new(pool)), true);
            refused.record.main_site = exception.site;
            return;
        }
        self.refusal(Box::new(Refusal {
            t: exception.t,
            gpu: found.gpu,
            kind: Kind::Other,
            bytes: found.bytes.unwrap_or(0),
            site: exception.site,
            nvml: found.nvml.clone(),
            ..Refusal::default()
        }));
        if let Some(refused) = self.usage(found.gpu).refusals.last_mut() {
            refused.pool = Some(Box::new(pool));
        }
    }
}
