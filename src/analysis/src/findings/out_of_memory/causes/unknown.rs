//! `unknown`: much of the GPU is unexplained, or no one cause would have made room.

use super::prelude::*;
use crate::words::numbered;

pub(super) fn claim(evidence: &Evidence, _: &mut Unclaimed) -> Option<Claim> {
    // Where the free memory is not known, it is part of the unexplained.
    let competes = evidence.breakdown.free.is_some() && !evidence.is_capped;
    let share = evidence.unexplained().filter(|_| competes);
    let share = share.and_then(|bytes| Claim::share(evidence, bytes));
    share.or(Some(Claim::otherwise(evidence.unexplained())))
}

pub(super) fn explain(_: Scope, evidence: &Evidence, share: u64) -> Explanation {
    let breakdown = &evidence.breakdown;
    if let Some(more) = evidence.unseen_growth().filter(|_| share == 0) {
        return Explanation::new(
            format!(
                "it held {} more than ever before its history stopped",
                bytes(more)
            ),
            "without that history, gpuwatch cannot tell a leak from larger work",
            "look at the ledger's largest lines, or record again with a larger GPUWATCH_MAX_MB",
            None,
        );
    }
    let (pluggable, size) = (breakdown.allocator.pluggable_cache, bytes(share));
    let free = evidence.total().and(breakdown.free);
    let (why, fix) = match (free, evidence.size) {
        (None, _) => (
            "the driver did not say how much memory was free".into(),
            "watch the GPU while the job runs",
        ),
        _ if share > 0 && !breakdown.unsized_pids.is_empty() => (
            format!(
                "{size} of the GPU is unexplained, and NVML lists {} there without a size",
                numbered("pid", breakdown.unsized_pids.iter().copied())
            ),
            "look at those processes, from the host if this is a container",
        ),
        _ if share > 0 && evidence.memory == gpuwatch_trace::GpuMemory::Shared => {
            return Explanation::new(
                format!("{size} of the RAM that the GPU shares was in other use"),
                "the host's programs and its page cache take from the GPU, this job's included",
                "see what uses the host's memory, and stop it or drop the page cache",
                Some("free -h; ps -eo rss,pid,comm --sort=-rss | head".into()),
            );
        }
        _ if share > 0 => (
            format!("{size} of the GPU was in use, and neither the traces nor NVML say by whom"),
            "look for other users of the GPU, from the host if this is a container",
        ),
        (Some(free), None) => (
            format!(
                "{} does not say how much it needed, and {} was free",
                evidence.refused.record.call,
                bytes(free)
            ),
            "check what this call asks for, such as a stack size, and any limit on the process's \
             memory or address space",
        ),
        (_, Some(request)) if pluggable >= request.max(1) => (
            format!(
                "{} lay unused in pluggable pools, which serve only their own requests",
                bytes(pluggable)
            ),
            "delete memory pools that are finished with, or make this request in one of them",
        ),
        _ => (
            "no one share of the memory would have made room alone".into(),
            "reduce the largest rows of the ledger",
        ),
    };
    let look = (free.is_none() || share > 0).then(|| "nvidia-smi".into());
    Explanation::new("the evidence shows no clear cause", why, fix, look)
}

pub(super) fn mend(_: &Evidence, _: u64, fix: Remedy) -> Vec<Remedy> {
    vec![fix.named("look-further")]
}
