//! Caps the figures of a damaged trace far above real ones, so that sums cannot overflow, and
//! takes out those that are known to be false.

use gpuwatch_trace::{Nvml, Record, StepSize, Widths};

/// 64 TiB, or as many events.
const LARGEST: u64 = 1 << 46;
/// Two thousand years, in microseconds.
pub(super) const LATEST: u64 = 1 << 56;

fn cap<'a>(figures: impl IntoIterator<Item = &'a mut u64>) {
    for figure in figures {
        *figure = (*figure).min(LARGEST);
    }
}

fn cap_known<'a>(figures: impl IntoIterator<Item = &'a mut Option<u64>>) {
    cap(figures.into_iter().flatten());
}

fn cap_nvml(nvml: &mut Nvml) {
    cap_known([
        &mut nvml.total_bytes,
        &mut nvml.reserved_bytes,
        &mut nvml.free_bytes,
        &mut nvml.held_bytes,
    ]);
    for process in nvml.processes.iter_mut().flatten() {
        // No process on a GPU holds nothing, but in a container some drivers say so of all.
        process.bytes.take_if(|bytes| *bytes == 0);
        cap_known([&mut process.bytes]);
    }
}

fn cap_size(size: &mut StepSize) {
    size.first.truncate(8);
    cap(&mut size.first);
    cap([
        &mut size.base,
        &mut size.forward,
        &mut size.peak,
        &mut size.largest,
    ]);
}

/// A refused request keeps its size: absurd ones are real.
pub(super) fn apply(record: &mut Record) {
    match record {
        Record::Alloc(b) | Record::Free(b) => {
            cap([
                &mut b.bytes,
                &mut b.live,
                &mut b.site_live,
                &mut b.allocations,
                &mut b.frees,
            ]);
        }
        Record::Sample(sample) => {
            cap([&mut sample.pinned, &mut sample.pinned_peak]);
            for g in &mut sample.gpus {
                cap([
                    &mut g.live,
                    &mut g.peak,
                    &mut g.high,
                    &mut g.allocations,
                    &mut g.frees,
                ]);
                cap([
                    &mut g.launches,
                    &mut g.managed,
                    &mut g.pool,
                    &mut g.imported,
                    &mut g.imports,
                ]);
                if let Some(t) = &mut g.tensors {
                    cap([&mut t.allocated, &mut t.reserved, &mut t.peak, &mut t.high]);
                    cap([&mut t.allocations]);
                }
            }
            for r in &mut sample.sites {
                cap([
                    &mut r.live,
                    &mut r.blocks,
                    &mut r.allocations,
                    &mut r.peak,
                    &mut r.low,
                    &mut r.steps,
                    &mut r.kept,
                ]);
            }
        }
        Record::Peak(peak) => cap(peak.sites.iter_mut().map(|site| &mut site.bytes)),
        Record::Census(census) => {
            if let Some(training) = &mut census.training {
                training.input.truncate(8);
                cap([&mut training.single_weights, &mut training.halvable]);
                cap(training
                    .optimizers
                    .iter_mut()
                    .flat_map(|it| [&mut it.weights, &mut it.state]));
            }
            if let Some(Widths {
                reached,
                left,
                last,
            }) = census.forward.as_mut().map(|it| &mut it.widths)
            {
                cap([reached, left, last]);
            }
            census.groups.truncate(64);
            for group in &mut census.groups {
                cap(group
                    .shape
                    .iter_mut()
                    .chain([&mut group.count, &mut group.bytes]));
            }
            census.rows.truncate(1 << 16);
            census.modules.truncate(1 << 12);
            cap(census
                .rows
                .iter_mut()
                .flat_map(|row| [&mut row.bytes, &mut row.tensors]));
        }
        Record::Fitted(fitted) => cap_size(&mut fitted.size),
        Record::Gpu(gpu) => cap_known([&mut gpu.total_bytes]),
        Record::Resident(resident) => cap([&mut resident.bytes]),
        Record::Exception(exception) => {
            if let Some(refusal) = &mut exception.refusal {
                cap_known([&mut refusal.used_bytes]);
                refusal.nvml.iter_mut().for_each(cap_nvml);
            }
        }
        Record::Nvml(nvml) => cap_nvml(nvml),
        Record::Context(context) => context.nvml.iter_mut().for_each(cap_nvml),
        Record::Refusal(r) => {
            cap_known([&mut r.free_bytes, &mut r.total_bytes, &mut r.pool_reserved]);
            cap_known([&mut r.allocated, &mut r.reserved]);
            let shares = r
                .backing
                .iter_mut()
                .flat_map(|b| b.within.iter_mut().chain(&mut b.outside));
            cap(shares.map(|share| &mut share.bytes));
            r.step
                .iter_mut()
                .flat_map(|step| &mut step.size)
                .for_each(cap_size);
            r.nvml.iter_mut().for_each(cap_nvml);
        }
        _ => {}
    }
}
