//! The report's figures on memory: by process, by GPU and by line.

use std::sync::Arc;

use foldhash::HashMap;
use gpuwatch_trace::{Kind, Ordinal};

use crate::fold::Usage;
use crate::frameworks::libraries::PYTORCH;
use crate::job::{Job, ProcId};
use crate::memory::{census, holders};
use crate::words::{distinct, file_name};
use crate::{
    Census, End, Frame, Gpu, Holder, Point, Process, ProcessGpu, RowKind, SiteUse, Span, Stack,
    Tensors, Trace,
};

const MOST_SITES: usize = 50;

/// The parts add up to what the driver has given, and a context's size if that is known.
fn kinds(trace: &Trace, usage: &Usage, live: &[Holder]) -> Vec<(RowKind, u64)> {
    let exe = trace.header.exe.as_deref().map(file_name);
    let is_librarys = |holder: &&Holder| {
        let library = holder.stack.as_ref().and_then(|stack| stack.library());
        holder.kind != Kind::Tensor
            && library.is_some_and(|name| name != PYTORCH && Some(name) != exe)
    };
    let totals = &usage.totals;
    let library = live
        .iter()
        .filter(is_librarys)
        .map(|holder| holder.bytes)
        .sum();
    let library = totals.live.min(library);
    let own = totals.live - library;
    let (tensors, reserved) = (totals.tensors.as_ref()).map_or((0, 0), |it| {
        (
            it.allocated.min(own),
            it.reserved.max(it.allocated).min(own),
        )
    });
    let context = usage.context_bytes().filter(|_| usage.contexts_open > 0);
    let measured = [
        (RowKind::Tensors, tensors),
        (RowKind::Cache, reserved - tensors),
        (RowKind::Allocations, own - reserved),
        (RowKind::Library, library),
    ];
    Vec::from_iter(
        measured
            .into_iter()
            .chain(context.map(|bytes| (RowKind::Context, bytes))),
    )
}

pub(super) fn process_gpu(job: &Job, id: ProcId, ordinal: Ordinal, usage: &Usage) -> ProcessGpu {
    let (proc, totals) = (&job[id], &usage.totals);
    let gpu = proc.gpus[&ordinal];
    let on_run_clock = |point: &Point| Point {
        at_us: proc.offset_us + point.at_us,
        ..*point
    };
    let live_holders = holders::live(proc.trace, usage);
    ProcessGpu {
        uuid: job.gpus[gpu].device.uuid.clone(),
        ordinal,
        contexts_opened: usage.contexts_opened,
        allocations: totals.allocations,
        frees: totals.frees,
        live_bytes: totals.live,
        peak_bytes: totals.peak,
        standing: proc.standing(ordinal),
        launches: totals.launches,
        context_bytes: usage.context_bytes(),
        context_basis: usage.context_cost.map(|(_, basis)| basis),
        context_site: job.site(id, proc.opening_stack(usage)),
        imported_bytes: totals.imported,
        tensors: totals.tensors.as_ref().map(|tensors| Tensors {
            allocated_bytes: tensors.allocated,
            reserved_bytes: tensors.reserved.min(totals.live.max(tensors.allocated)),
            peak_bytes: tensors.peak,
            allocations: tensors.allocations,
        }),
        refusals: usage.refusal_count,
        kinds: kinds(proc.trace, usage, &live_holders),
        gpu: job.place_of_gpu[&gpu],
        timeline: usage.timeline.points.iter().map(on_run_clock).collect(),
        spans: Vec::from_iter(usage.spans.all().map(|span| Span {
            until_us: span.until_us.saturating_add(proc.offset_us),
            ..span
        })),
        peak_holders: holders::at_peak(proc.trace, usage),
        live_holders,
    }
}

/// The most that some processes held at once, and when.
fn joint_peak(users: &[(&Process, &ProcessGpu)]) -> (u64, Option<u64>) {
    let mut steps: Vec<(u64, usize, u64, u64)> = Vec::new();
    for (user, (process, usage)) in users.iter().enumerate() {
        steps.extend(
            usage
                .timeline
                .iter()
                .map(|point| (point.at_us, user, point.high, point.live)),
        );
        if process.end != End::Running {
            steps.push((process.end_us + 1, user, 0, 0));
        }
    }
    steps.sort_by_key(|step| step.0);
    let (mut held, mut sum, mut peak) = (vec![0; users.len()], 0u64, (0, None));
    for (at_us, user, high, live) in steps {
        sum -= std::mem::replace(&mut held[user], live);
        if sum + high > peak.0 {
            peak = (sum + high, Some(at_us));
        }
        sum += live;
    }
    (
        users
            .iter()
            .map(|(_, usage)| usage.peak_bytes)
            .fold(peak.0, u64::max),
        peak.1,
    )
}

pub(super) fn gpus(job: &Job, processes: &[Process]) -> Vec<Gpu> {
    let mut users = vec![Vec::new(); job.listed_gpus.len()];
    for process in processes {
        process
            .gpus
            .iter()
            .for_each(|usage| users[usage.gpu].push((process, usage)));
    }
    let describe = |(&(gpu, seen_by), users): (&(usize, ProcId), Vec<_>)| {
        let physical = &job.gpus[gpu];
        let (peak_bytes, peak_at_us) = joint_peak(&users);
        Gpu {
            host: job[seen_by].trace.header.host.clone(),
            uuid: physical.device.uuid.clone(),
            name: physical.device.name.clone(),
            total_bytes: physical.device.total_bytes,
            memory: physical.device.memory,
            mps: physical.device.mps,
            peak_bytes,
            index: physical.index,
            label: physical.label.clone(),
            used: !users.is_empty(),
            node: job.nodes[&job[seen_by].node],
            full_label: job.gpu_name(gpu),
            number: physical.number,
            peak_at_us,
        }
    };
    job.listed_gpus.iter().zip(users).map(describe).collect()
}

pub(super) fn censuses(job: &Job) -> Vec<Census> {
    let mut all = Vec::new();
    for &id in &job.listed {
        for record in &job[id].trace.censuses {
            let gpus = distinct(record.rows.iter().map(|row| row.gpu)).into_iter();
            all.extend(gpus.map(|gpu| census::on_gpu(job, id, record, gpu)));
        }
    }
    all.sort_by_key(|census| census.at_us);
    all
}

type LineKey = (Kind, Option<*const Frame>);

fn line_key(kind: Kind, stack: Option<&Arc<Stack>>) -> LineKey {
    (
        kind,
        stack.and_then(|stack| stack.user_frame()).map(Arc::as_ptr),
    )
}

#[derive(Default)]
struct Tally<'a> {
    peak: u64,
    live: u64,
    allocations: u64,
    processes: usize,
    latest: Option<ProcId>,
    example: Option<(ProcId, &'a Arc<Stack>)>,
}

pub(super) fn top_sites(job: &Job, processes: &[Process]) -> Vec<SiteUse> {
    let mut tallies: HashMap<LineKey, Tally> = HashMap::default();
    for (&id, process) in job.listed.iter().zip(processes) {
        let trace = job[id].trace;
        for ((_, usage), figures) in trace.used().zip(&process.gpus) {
            let mut here: HashMap<LineKey, Tally> = HashMap::default();
            for holder in &figures.peak_holders {
                let tally = here
                    .entry(line_key(holder.kind, holder.stack.as_ref()))
                    .or_default();
                tally.peak += holder.bytes;
                tally.example = tally
                    .example
                    .or(holder.stack.as_ref().map(|stack| (id, stack)));
            }
            for (&key, row) in usage
                .rows
                .iter()
                .filter(|&(&key, _)| !holders::is_segment(trace, usage, key))
            {
                let tally = here.entry(line_key(key.0, trace.stack(key.1))).or_default();
                tally.live += row.live;
                tally.allocations += row.allocations;
            }
            for (key, own) in here {
                let tally = tallies.entry(key).or_default();
                if own.peak > tally.peak {
                    (tally.peak, tally.example) = (own.peak, own.example);
                }
                tally.live = tally.live.max(own.live);
                tally.allocations = tally.allocations.saturating_add(own.allocations);
                tally.processes += usize::from(tally.latest.replace(id) != Some(id));
            }
        }
    }
    let mut tallies: Vec<(LineKey, Tally)> = tallies
        .into_iter()
        .filter(|(_, tally)| tally.peak > 0)
        .collect();
    tallies.sort_by_cached_key(|(key, tally)| {
        (
            std::cmp::Reverse(tally.peak),
            tally.example.and_then(|(_, stack)| stack.site()),
            key.0,
        )
    });
    let describe = |((kind, _), tally): (LineKey, Tally)| SiteUse {
        site: tally
            .example
            .and_then(|(id, stack)| job.site(id, Some(stack))),
        kind,
        library: tally
            .example
            .and_then(|(_, stack)| stack.library())
            .map(str::to_owned),
        peak_bytes: tally.peak,
        live_bytes: tally.live,
        allocations: tally.allocations,
        processes: tally.processes,
        stack: tally.example.map(|(_, stack)| Arc::clone(stack)),
    };
    tallies.into_iter().take(MOST_SITES).map(describe).collect()
}
