//! `memory-growth`: a call site grows step after step.

use gpuwatch_trace::Kind;

use super::{Mistake, Scope, agree, distinct, gather, line_of};
use crate::advice::Advice;
use crate::fold::Usage;
use crate::growth::{Climb, Shape, climbs};
use crate::holdings::{Line, by_line, is_segment};
use crate::job::{GpuId, ProcId};
use crate::words::{MIB, bytes, count, duration};
use crate::{Cause, End, Finding, FindingId, Holder, Severity, Trace};

/// A smaller gain, such as a list of losses, is not worth a warning.
const LEAST_GAIN: u64 = 16 * MIB;

struct Leak<'a> {
    id: ProcId,
    /// `None` for pinned memory.
    gpu: Option<GpuId>,
    climbs: Vec<Climb<'a>>,
    /// The place in `climbs` of the row that the finding points at.
    lead: usize,
    gained: u64,
    ran_out: bool,
    /// Whether it looks like a key-value cache, or like the loading of data that went well.
    by_design: bool,
}

impl<'a> Leak<'a> {
    fn lead(&self) -> &Climb<'a> {
        &self.climbs[self.lead]
    }

    fn steps(&self) -> u64 {
        self.lead().steps.max(1)
    }

    /// Bytes in each second.
    fn rate(&self) -> Option<f64> {
        let rates = self.climbs.iter().filter_map(|climb| climb.rate);
        Some(rates.sum()).filter(|&rate| rate > 0.0)
    }
}

fn lines(climbs: &[Climb]) -> Vec<Line> {
    let holder = |climb: &Climb| Holder {
        kind: climb.key.0,
        bytes: climb.gained,
        stack: climb.stack.cloned(),
    };
    by_line(&climbs.iter().map(holder).collect::<Vec<_>>())
}

/// The place of the largest row of the line that gained the most.
pub(super) fn leading(climbs: &[Climb]) -> usize {
    let top = lines(climbs).into_iter().next().and_then(|line| line.stack);
    let is_top = |climb: &Climb| climb.stack == top.as_ref();
    climbs.iter().position(is_top).unwrap_or(0)
}

/// Whether a model that is not being trained replaces its state with a longer one.
fn is_key_value_cache(climb: &Climb) -> bool {
    let stack = climb.stack.filter(|stack| stack.grad == Some(false));
    climb.shape == Shape::Lengthening && stack.is_some_and(|s| s.reading.module_call.is_some())
}

/// Why a row grows, and what to change. `ran_out` says that a request was refused there.
pub(super) fn advice(climb: &Climb, ran_out: bool) -> Advice {
    let grad = climb.stack.and_then(|stack| stack.grad) == Some(true);
    match climb.shape {
        _ if climb.key.0 == Kind::Imported => Advice::new(
            "memory that is imported from another process stays mapped, and its owner cannot free it",
            "close each imported handle when its work is done (cudaIpcCloseMemHandle; for a shareable handle, cuMemUnmap and cuMemRelease)",
            None,
        ),
        Shape::Communicators => Advice::new(
            "this line makes a new NCCL communicator again and again, and each keeps its buffers until it is destroyed",
            "make the process group once and reuse it, or destroy each one when its work is done, as in",
            Some("torch.distributed.destroy_process_group(group)".into()),
        ),
        Shape::Lengthening if is_key_value_cache(climb) => Advice::new(
            "the model replaces a few tensors with longer ones in each step, as a key-value cache does",
            match ran_out {
                true => "use shorter sequences, or fewer of them at once",
                false => "nothing, if the sequences end before the GPU is full",
            },
            None,
        ),
        Shape::Lengthening => Advice::new(
            "this line's memory is freed, but each step asks for more than the last, as when inputs lengthen or a result is extended by copying",
            "put a bound on that size, or collect the result in host memory",
            None,
        ),
        Shape::Training if grad => Advice::new(
            "something keeps these tensors from every step: a list, a cache, or a running total of a loss, which holds each step's whole graph",
            "keep only numbers, or detached copies on the CPU, from step to step, as in",
            Some("total += loss.item()  # or loss.detach().cpu()".into()),
        ),
        Shape::Inference if grad => Advice::new(
            "something keeps these tensors from every step; gradients are on, so a result that is kept holds its step's whole graph",
            "if no backward pass is meant, run the loop under torch.no_grad(); keep results with .item() or .detach().cpu()",
            None,
        ),
        Shape::Training | Shape::Inference => Advice::new(
            "something keeps this memory from every step, such as a list or a cache",
            "drop it when it is used, or move tensors that must be kept to the CPU with .cpu()",
            None,
        ),
        Shape::Plain | Shape::Filling => Advice::new(
            "a loop allocates here and keeps the memory: a leak, unless it is meant to load or build that much, which the trace cannot tell",
            match ran_out {
                true => {
                    "if it is a leak, free the memory in each step or reuse it; if all of it is needed, keep part of it in host memory"
                }
                false => {
                    "if it is a leak, free the memory in each step or reuse it; if it is meant, use --allow memory-growth"
                }
            },
            None,
        ),
    }
}

pub(super) fn find(scope: Scope, earlier: &[Mistake]) -> Vec<Mistake> {
    let refusals = earlier.iter().flat_map(|mistake| &mistake.findings);
    let fatal = refusals.filter(|finding| {
        finding.id == FindingId::OutOfMemory && finding.severity == Severity::Error
    });
    let causes: foldhash::HashMap<_, _> = fatal
        .flat_map(|f| {
            f.processes
                .iter()
                .map(|&process| ((process, f.gpu_index), f.cause))
        })
        .collect();
    let mut leaks = Vec::new();
    for (id, proc) in scope.procs() {
        let places = proc
            .trace
            .used()
            .map(|(ordinal, usage)| (Some(proc.gpus[&ordinal]), usage));
        for (gpu, usage) in places.chain([(None, &proc.trace.off_gpu)]) {
            let cause = causes.get(&(scope.place_of[&id], gpu.map(|gpu| scope.place_of_gpu[&gpu])));
            if cause == Some(&Some(Cause::RetainedActivations)) {
                continue;
            }
            let climbs = climbs(proc.trace, usage, proc.trace.progress, cause.is_some());
            let gained = climbs.iter().map(|climb| climb.gained).sum();
            if gained >= LEAST_GAIN {
                let finished = proc.end == End::Exited && !proc.exited_badly();
                let meant = |climb: &Climb| {
                    is_key_value_cache(climb) || climb.shape == Shape::Filling && finished
                };
                let by_design = cause.is_none() && climbs.iter().all(meant);
                leaks.push(Leak {
                    id,
                    gpu,
                    lead: leading(&climbs),
                    climbs,
                    gained,
                    ran_out: cause.is_some(),
                    by_design,
                });
            }
        }
    }
    let place = |leak: &Leak| (scope[leak.id].node, leak.gpu);
    gather(
        &leaks,
        |leak| {
            (
                leak.by_design,
                leak.lead().key.0,
                line_of(leak.lead().stack),
            )
        },
        place,
        |hits| describe(scope, hits),
    )
}

/// The most that a process needed. Tensors can grow into their allocator's unused cache.
fn needed(trace: &Trace, usage: &Usage, growing: Kind) -> u64 {
    let Some(tensors) = (usage.totals.tensors.as_ref()).filter(|_| growing == Kind::Tensor) else {
        return usage.totals.peak;
    };
    let rows = usage.rows.iter();
    let libraries = rows.filter(|&(&key, _)| key.0.is_device() && !is_segment(trace, usage, key));
    let own = libraries.fold(tensors.peak, |sum, (_, row)| sum.saturating_add(row.peak));
    own.min(usage.totals.peak.max(tensors.peak))
}

/// What is left of a GPU, going by every traced process that was on it at the leak's last line.
fn room(scope: Scope, leak: &Leak) -> Option<u64> {
    let (card, now) = (
        &scope.gpus[leak.gpu?],
        scope[leak.id].first() + leak.lead().until.t,
    );
    let present = card
        .users
        .iter()
        .filter(|user| (scope[user.0].first()..=scope[user.0].last_known()).contains(&now));
    let held = present.map(|&(id, ordinal)| {
        let usage = &scope[id].trace.gpus[&ordinal];
        let own = if id == leak.id {
            needed(scope[id].trace, usage, leak.lead().key.0)
        } else {
            usage.timeline.live_at(now - scope[id].first())
        };
        own + usage.context_bytes().unwrap_or(0)
    });
    let imported = leak
        .climbs
        .iter()
        .filter(|climb| climb.key.0 == Kind::Imported)
        .map(|climb| climb.gained);
    Some(
        card.device
            .total_bytes?
            .saturating_sub(held.sum::<u64>().max(imported.sum())),
    )
}

fn describe(scope: Scope, hits: &[&Leak]) -> Finding {
    let leak = hits
        .iter()
        .copied()
        .max_by_key(|leak| leak.gained)
        .unwrap_or(hits[0]);
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let gpus: Vec<GpuId> = hits.iter().filter_map(|hit| hit.gpu).collect();
    let lead = leak.lead();
    let (kind, steps) = (lead.key.0, leak.steps());
    let per_step = leak.gained / steps;
    let what = match kind {
        Kind::Imported => " of imports",
        Kind::Pinned => " of pinned host memory",
        _ => "",
    };
    let place = if gpus.is_empty() {
        String::new()
    } else {
        format!(" on {}", scope.gpu_names(gpus.iter().copied()))
    };
    let gains = agree(ids.len(), "gains", "each gain");
    let summary = format!(
        "{} {gains} about {}{what} a step{place}",
        scope.who(&ids),
        bytes(per_step)
    );
    let severity = if leak.by_design {
        Severity::Note
    } else {
        Severity::Warning
    };
    let mut finding = scope.finding(FindingId::MemoryGrowth, severity, &ids, &gpus, summary);
    scope.locate(&mut finding, leak.id, lead.stack, lead.from.t);
    finding.bytes = Some(hits.iter().map(|hit| hit.gained).sum());

    let rate = leak.rate();
    let per_minute = rate.map(|rate| (rate * 60.0) as u64);
    let pace = per_minute.map_or(String::new(), |rate| {
        format!(", about {} a minute", bytes(rate))
    });
    let whose = if hits.len() > 1 {
        format!(" in {}", scope.name(leak.id))
    } else {
        String::new()
    };
    finding.say(
        "cost",
        format!(
            "{}{whose} over about {}{pace}",
            bytes(leak.gained),
            count(steps as usize, "step")
        ),
    );
    // Managed memory moves to the host when the GPU is full.
    let room = room(scope, leak).filter(|_| !leak.ran_out && kind != Kind::Managed);
    // Ranks that leak onto one GPU fill it together.
    let beside = || hits.iter().filter(|hit| hit.gpu == leak.gpu);
    let joint_step: u64 = beside().map(|hit| hit.gained / hit.steps()).sum();
    let joint_rate = rate.map(|_| beside().filter_map(|hit| hit.rate()).sum::<f64>());
    let steps_left = room.map(|room| room / joint_step.max(1));
    let seconds_left = room.zip(joint_rate).map(|(room, rate)| room as f64 / rate);
    if let (Some(steps), Some(gpu)) = (steps_left, leak.gpu) {
        let time = seconds_left.map_or(String::new(), |seconds| {
            format!(" ({})", duration((seconds * 1e6) as u64))
        });
        finding.say(
            "next",
            format!(
                "if this goes on, {} is full in about {}{time}",
                scope.gpu_name(gpu),
                count(steps as usize, "more step")
            ),
        );
    }
    let lines = lines(&leak.climbs);
    for line in lines
        .iter()
        .skip(1)
        .take(2)
        .filter(|line| line.bytes >= leak.gained / 10)
    {
        finding.say_at(
            "also",
            format!("{} of that is from another line", bytes(line.bytes)),
            scope.site(leak.id, line.stack.as_ref()),
        );
    }
    finding.explain(advice(lead, leak.ran_out));

    finding.fact("kind", kind);
    finding.fact("steps", steps);
    finding.fact("bytes_per_step", per_step);
    finding.fact("bytes_per_minute", per_minute);
    finding.fact("steps_until_full", steps_left);
    finding.fact(
        "seconds_until_full",
        seconds_left.map(f64::round).map(|seconds| seconds as u64),
    );
    finding.list_sites(&lines);
    finding
}
