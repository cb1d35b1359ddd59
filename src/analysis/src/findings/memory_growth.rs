//! `memory-growth`: a call site grows step after step.

use std::sync::Arc;

use gpuwatch_trace::Kind;
use serde_json::json;

use super::{Mistake, Scope, agree, distinct, gather, line_of};
use crate::advice::Advice;
use crate::fold::{Row, Usage};
use crate::growth::{Climb, climbs};
use crate::holdings::{Line, by_line};
use crate::job::{GpuId, ProcId};
use crate::words::{MIB, bytes, count, duration};
use crate::{Cause, Finding, FindingId, Holder, Severity, Stack};

/// A smaller gain, such as a list of losses, is not worth a warning.
const LEAST_GAIN: u64 = 16 * MIB;

struct Leak<'a> {
    id: ProcId,
    /// `None` for pinned memory.
    gpu: Option<GpuId>,
    climbs: Vec<Climb<'a>>,
    stack: Option<Arc<Stack>>,
    gained: u64,
    ran_out: bool,
    /// Whether it looks like a key-value cache, which grows by design until its sequence ends.
    by_design: bool,
}

fn lines(climbs: &[Climb]) -> Vec<Line> {
    let holder = |climb: &Climb| Holder {
        kind: climb.key.0,
        bytes: climb.gained,
        stack: climb.stack.cloned(),
    };
    by_line(&climbs.iter().map(holder).collect::<Vec<_>>())
}

/// The stack of the line that gained the most, and the steps that it took.
pub(super) fn leading_line<'a>(climbs: &[Climb<'a>]) -> (Option<&'a Arc<Stack>>, u64) {
    let top = lines(climbs).into_iter().next().and_then(|line| line.stack);
    let climb = climbs.iter().find(|climb| climb.stack == top.as_ref());
    climb.map_or((None, 0), |climb| (climb.stack, climb.steps))
}

pub(super) fn advice(stack: Option<&Arc<Stack>>, kind: Kind) -> Advice {
    match stack.and_then(|stack| stack.grad) {
        _ if kind == Kind::Imported => Advice::new(
            "memory that is imported from another process stays mapped, and its owner cannot free it",
            "close each imported handle when its work is done (cudaIpcCloseMemHandle)",
            None,
        ),
        Some(true) => Advice::new(
            "something keeps these tensors from every step: a list, a cache, or a running total of a loss, which holds each step's whole graph",
            "keep only numbers or detached tensors from step to step, as in",
            Some("total += loss.item()  # or loss.detach()".into()),
        ),
        Some(false) => Advice::new(
            "something keeps these tensors from every step, such as a list or a cache",
            "drop them when they are used, or move those that must be kept to the CPU with .cpu()",
            None,
        ),
        None => Advice::new(
            "this line allocates in every step, and the memory is not freed",
            "free it in each step, or allocate it once and reuse it",
            None,
        ),
    }
}

/// Whether a model that is not being trained replaces a few tensors with ever longer ones.
fn lengthens_state(usage: &Usage, climb: &Climb) -> bool {
    let inferring =
        |stack: &Arc<Stack>| stack.reading.module_call.is_some() && stack.grad == Some(false);
    let few_blocks = |row: &Row| row.most_blocks <= row.allocations / 8;
    climb.stack.is_some_and(inferring) && usage.rows.get(&climb.key).is_some_and(few_blocks)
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
                let stack = leading_line(&climbs).0.cloned();
                let by_design =
                    cause.is_none() && climbs.iter().all(|climb| lengthens_state(usage, climb));
                leaks.push(Leak {
                    id,
                    gpu,
                    climbs,
                    stack,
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
                leak.climbs[0].key.0,
                line_of(leak.stack.as_ref()),
            )
        },
        place,
        |hits| describe(scope, hits),
    )
}

/// What is left of a GPU, going by every traced process that was on it at the leak's last line.
fn room(scope: Scope, leak: &Leak) -> Option<u64> {
    let (card, now) = (
        &scope.gpus[leak.gpu?],
        scope[leak.id].first() + leak.climbs[0].until.t,
    );
    let present = card
        .users
        .iter()
        .filter(|user| (scope[user.0].first()..=scope[user.0].last_known()).contains(&now));
    let held = present.map(|&(id, ordinal)| {
        let usage = &scope[id].trace.gpus[&ordinal];
        let own = if id == leak.id {
            usage.totals.peak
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
    let (kind, steps) = (leak.climbs[0].key.0, leading_line(&leak.climbs).1.max(1));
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
    scope.locate(
        &mut finding,
        leak.id,
        leak.stack.as_ref(),
        leak.climbs[0].from.t,
    );
    finding.bytes = Some(hits.iter().map(|hit| hit.gained).sum());

    let rate = leak
        .climbs
        .iter()
        .filter_map(|climb| climb.rate)
        .reduce(|a, b| a + b)
        .filter(|&rate| rate > 0.0);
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
    let room = room(scope, leak).filter(|_| !leak.ran_out);
    let steps_left = room.map(|room| room / per_step.max(1));
    let seconds_left = room.zip(rate).map(|(room, rate)| room as f64 / rate);
    if let (Some(steps), Some(gpu)) = (steps_left, leak.gpu) {
        let time = seconds_left.map_or(String::new(), |seconds| {
            format!(" ({})", duration((seconds * 1e6) as u64))
        });
        finding.say(
            "next",
            format!(
                "at this rate {} is full in about {}{time}",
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
    let advice = match leak.by_design {
        true => Advice::new(
            "the model replaces a few tensors with longer ones in each step, as a key-value cache does",
            "nothing, if the sequences end before the GPU is full",
            None,
        ),
        false => advice(leak.stack.as_ref(), kind),
    };
    finding.say("why", advice.why);
    finding.advise(advice.fix, advice.code);

    finding.fact("kind", kind);
    finding.fact("steps", steps);
    finding.fact("bytes_per_step", per_step);
    finding.fact("bytes_per_minute", per_minute);
    finding.fact("steps_until_full", steps_left);
    finding.fact(
        "seconds_until_full",
        seconds_left.map(f64::round).map(|seconds| seconds as u64),
    );
    let sites = lines
        .iter()
        .take(10)
        .map(|line| json!({"site": line_of(line.stack.as_ref()), "bytes": line.bytes}));
    finding.fact("sites", sites.collect::<Vec<_>>());
    finding
}
