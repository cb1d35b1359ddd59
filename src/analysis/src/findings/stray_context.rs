//! `stray-context`: a process opened a context on a GPU that is not its own.

use std::sync::Arc;

use gpuwatch_trace::Ordinal;
use serde_json::json;

use super::{Mistake, Scope, agree, distinct, gather, line_of};
use crate::advice::Stray;
use crate::fold::Usage;
use crate::job::{GpuId, ProcId, opening_stack};
use crate::stack::NCCL;
use crate::words::{bytes, count};
use crate::{Cause, Finding, FindingId, Role, Severity, Stack, Standing, holdings};

/// One process on one GPU that is not its home.
struct Visit<'a> {
    id: ProcId,
    ordinal: Ordinal,
    gpu: GpuId,
    usage: &'a Usage,
    stack: Option<&'a Arc<Stack>>,
    cause: Cause,
    /// The contexts that a copy from this stray opened on other GPUs.
    dragged: Vec<(GpuId, &'a Usage)>,
}

fn visits<'a>(scope: Scope<'_, 'a>, standing: Standing) -> Vec<Visit<'a>> {
    let mut all = Vec::new();
    for (id, proc) in scope.procs() {
        let with = |wanted| {
            proc.trace
                .used()
                .filter(move |&(ordinal, _)| proc.standing(ordinal) == wanted)
        };
        let fullest = with(Standing::Stray).max_by_key(|(_, usage)| usage.totals.peak);
        if standing == Standing::PeerCopy && fullest.is_some() {
            continue;
        }
        for (ordinal, usage) in with(standing) {
            let stack = opening_stack(proc, usage);
            let dragged = with(Standing::PeerCopy)
                .filter(|_| fullest.is_some_and(|(source, _)| source == ordinal));
            all.push(Visit {
                id,
                ordinal,
                gpu: proc.gpus[&ordinal],
                usage,
                stack,
                cause: Stray::new(&scope, id, ordinal, stack).cause(),
                dragged: dragged
                    .map(|(other, usage)| (proc.gpus[&other], usage))
                    .collect(),
            });
        }
    }
    all
}

/// Whether a process group went to the free GPU that the launcher meant for the rank, while the rank
/// works on another's. The mistake is then the sharing, which `shared-gpu` tells.
fn follows_from_sharing(scope: Scope, visit: &Visit) -> bool {
    let proc = &scope[visit.id];
    let ranks_at_home = |gpu: GpuId| {
        let users = scope.gpus[gpu].users.iter();
        users
            .filter(|&&(id, ordinal)| {
                scope.has(id)
                    && scope[id].role == Role::Rank
                    && scope[id].standing(ordinal) == Standing::Home
            })
            .count()
    };
    visit.cause == Cause::Collective
        && proc.local_rank == Some(visit.ordinal)
        && matches!(proc.homes.as_deref(), Some([home]) if ranks_at_home(proc.gpus[home]) > 1)
        && ranks_at_home(visit.gpu) == 0
}

pub(super) fn find(scope: Scope) -> Vec<Mistake> {
    let place = |visit: &Visit| scope.place_of_gpu[&visit.gpu];
    let mut strays = visits(scope, Standing::Stray);
    strays.retain(|visit| !follows_from_sharing(scope, visit));
    let mut found = gather(
        &strays,
        |v| (v.cause, line_of(v.stack)),
        place,
        |hits| stray(scope, hits),
    );
    found.sort_by_key(|mistake| std::cmp::Reverse(mistake.lead().bytes));
    let copies = visits(scope, Standing::PeerCopy);
    found.extend(gather(
        &copies,
        |v| line_of(v.stack),
        place,
        |hits| peer_copy(scope, hits),
    ));
    let doubts = visits(scope, Standing::Unknown);
    found.extend(gather(
        &doubts,
        |_| (),
        |v| scope[v.id].node,
        |hits| undecided(scope, hits),
    ));
    found
}

/// The cost of some contexts, and how many of them could not be sized.
fn context_cost<'u>(usages: impl Iterator<Item = &'u Usage>) -> (u64, usize) {
    usages.fold((0, 0), |(known, unknown), usage| {
        match usage.context_bytes() {
            Some(cost) => (known + cost, unknown),
            None => (known, unknown + 1),
        }
    })
}

fn begin(scope: Scope, hits: &[&Visit], severity: Severity, summary: String) -> Finding {
    let ids: Vec<ProcId> = hits.iter().map(|hit| hit.id).collect();
    let gpus: Vec<GpuId> = hits.iter().map(|hit| hit.gpu).collect();
    let mut finding = scope.finding(FindingId::StrayContext, severity, &ids, &gpus, summary);
    let first = hits[0];
    let opened = first.usage.opening.as_ref().map_or(0, |opening| opening.t);
    scope.locate(&mut finding, first.id, first.stack, opened);
    finding.cause = Some(Cause::Unknown);
    finding
}

/// Such as ", which is rank 0's".
fn whose(scope: Scope, hits: &[&Visit], gpus: &[GpuId]) -> String {
    let users = gpus.iter().flat_map(|&gpu| &scope.gpus[gpu].users);
    let at_home = |&&(id, ordinal): &&(ProcId, Ordinal)| {
        scope.has(id) && scope[id].is_worker() && scope[id].standing(ordinal) == Standing::Home
    };
    let owners = distinct(users.filter(at_home).map(|&(id, _)| id));
    match owners.as_slice() {
        _ if hits[0].cause == Cause::HelperProcess => {
            format!(
                ", and {} {} GPU work",
                agree(distinct(hits.iter().map(|hit| hit.id)).len(), "does", "do"),
                if hits.iter().all(|hit| hit.usage.totals.launches == 0) {
                    "no"
                } else {
                    "next to no"
                }
            )
        }
        [] if gpus.len() == 1 => format!(
            ", but {} on {}",
            agree(hits.len(), "works", "work"),
            homes(scope, hits)
        ),
        [] => ", where no rank works".into(),
        [owner] if scope[*owner].rank.is_some() => format!(", which is {}'s", scope.name(*owner)),
        _ => format!(", the home of {}", scope.who(&owners)),
    }
}

fn homes(scope: Scope, hits: &[&Visit]) -> String {
    let of = |hit: &&Visit| {
        let proc = &scope.job[hit.id];
        proc.homes
            .iter()
            .flatten()
            .filter_map(|home| proc.gpus.get(home).copied())
    };
    scope.gpu_names(hits.iter().flat_map(of))
}

fn stray(scope: Scope, hits: &[&Visit]) -> Finding {
    let first = hits[0];
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let gpus = distinct(hits.iter().map(|hit| hit.gpu));
    let (who, place) = (scope.who(&ids), scope.gpu_names(gpus.iter().copied()));
    let whose = whose(scope, hits, &gpus);
    let summary = match (ids.len(), hits.len() > ids.len()) {
        (1, false) => format!("{who} opened a context on {place}{whose}"),
        (_, false) => format!("{who} each opened a context on {place}{whose}"),
        (1, true) => format!("{who} opened contexts on {place}{whose}"),
        (_, true) => format!(
            "{who} opened {} on GPUs that are not their own ({place})",
            count(hits.len(), "context")
        ),
    };
    let mut finding = begin(scope, hits, Severity::Warning, summary);
    finding.cause = Some(first.cause);

    let allocated: u64 = hits.iter().map(|hit| hit.usage.totals.peak).sum();
    let (contexts, unsized_contexts) = context_cost(hits.iter().map(|hit| hit.usage));
    let dragged: Vec<(GpuId, &Usage)> = hits
        .iter()
        .flat_map(|hit| hit.dragged.iter().copied())
        .collect();
    let (elsewhere, _) = context_cost(dragged.iter().map(|&(_, usage)| usage));
    let here = allocated + contexts;
    finding.bytes = Some(here + elsewhere).filter(|&total| total > 0);
    let of = if gpus.len() == 1 {
        format!("of {place}")
    } else {
        format!("over {}", count(gpus.len(), "GPU"))
    };
    let in_contexts = format!("in {}", agree(hits.len(), "the context", "contexts"));
    let mut cost = match (allocated, contexts) {
        (0, 0) => String::new(),
        (0, _) => format!("about {} {of}, all {in_contexts}", bytes(here)),
        (_, 0) => format!("{} allocated {}", bytes(here), of.replacen("of", "on", 1)),
        _ => format!(
            "{} {of} ({} allocated, about {} {in_contexts})",
            bytes(here),
            bytes(allocated),
            bytes(contexts)
        ),
    };
    if unsized_contexts > 0 {
        let joint = if cost.is_empty() { "" } else { ", and " };
        let each = agree(unsized_contexts, "", " each");
        cost += &format!(
            "{joint}{} of unmeasured size (typically 300-600 MiB{each})",
            count(unsized_contexts, "context")
        );
    }
    finding.say("cost", cost);
    if !dragged.is_empty() {
        let size = if elsewhere > 0 {
            format!(" (about {})", bytes(elsewhere))
        } else {
            String::new()
        };
        let others = scope.gpu_names(dragged.iter().map(|&(gpu, _)| gpu));
        let more = count(dragged.len(), "more context");
        finding.say(
            "also",
            format!("copying from there made the framework open {more}{size} on {others}"),
        );
    }

    finding.explain(Stray::new(&scope, first.id, first.ordinal, first.stack).advice());
    // Mending the line that opened the context would only hand it to the next one.
    let lines = holdings::by_line(&holdings::at_peak(scope[first.id].trace, first.usage));
    if let Some(most) = lines
        .first()
        // A library's own threads work for the line that opened the context.
        .filter(|line| {
            line.stack
                .as_ref()
                .is_some_and(|stack| !stack.python.is_empty() || stack.library() != Some(NCCL))
        })
        .filter(|line| line_of(line.stack.as_ref()) != line_of(first.stack))
    {
        let text = format!(
            "{} put {} there from another line",
            scope.name(first.id),
            bytes(most.bytes)
        );
        finding.say_at("also", text, scope.site(first.id, most.stack.as_ref()));
    }
    let closed_early = |hit: &&Visit| {
        let usages = scope[hit.id].trace.used().map(|(_, usage)| usage);
        let opened = usages
            .filter_map(|usage| usage.opening.as_ref())
            .map(|opening| opening.t);
        hit.usage
            .closed_at
            .is_some_and(|closed| opened.max() > Some(closed))
    };
    if hits.iter().all(closed_early) {
        let them = agree(hits.len(), "it was", "they were");
        finding.say(
            "note",
            format!("{them} closed again, so that cost did not last"),
        );
    }
    if first
        .usage
        .opening
        .as_ref()
        .is_some_and(|opening| opening.inferred)
    {
        finding.say(
            "note",
            "the opening itself was not seen; the line is the context's first use",
        );
    }

    finding.fact("allocated_bytes", allocated);
    finding.fact(
        "context_bytes",
        Some(contexts).filter(|_| unsized_contexts < hits.len()),
    );
    finding.fact("contexts", hits.len());
    finding.fact("ordinal", first.ordinal);
    finding.fact(
        "launches",
        hits.iter()
            .map(|hit| hit.usage.totals.launches)
            .sum::<u64>(),
    );
    finding.fact(
        "thread",
        first.stack.and_then(|stack| stack.thread.as_deref()),
    );
    finding.fact("library", first.stack.and_then(|stack| stack.library()));
    let uuids = distinct(dragged.iter().map(|&(gpu, _)| &scope.gpus[gpu].device.uuid));
    let peers = json!({"contexts": dragged.len(), "gpus": uuids, "bytes": Some(elsewhere).filter(|&b| b > 0)});
    finding.fact("peer_copy", Some(peers).filter(|_| !dragged.is_empty()));
    finding
}

fn peer_copy(scope: Scope, hits: &[&Visit]) -> Finding {
    let who = scope.who(&distinct(hits.iter().map(|hit| hit.id)));
    let place = scope.gpu_names(hits.iter().map(|hit| hit.gpu));
    let summary = format!(
        "a copy between the GPUs of {who} made the framework open {} on {place}",
        count(hits.len(), "context")
    );
    let mut finding = begin(scope, hits, Severity::Note, summary);
    finding.bytes = Some(context_cost(hits.iter().map(|hit| hit.usage)).0).filter(|&cost| cost > 0);
    if let Some(cost) = finding.bytes {
        finding.say("cost", format!("about {}", bytes(cost)));
    }
    finding.advise(
        "show each process only the GPUs that it uses, with CUDA_VISIBLE_DEVICES",
        None,
    );
    finding.fact("contexts", hits.len());
    finding
}

fn undecided(scope: Scope, hits: &[&Visit]) -> Finding {
    let ids = distinct(hits.iter().map(|hit| hit.id));
    let (who, place) = (
        scope.who(&ids),
        scope.gpu_names(hits.iter().map(|hit| hit.gpu)),
    );
    let no_home = scope[hits[0].id].homes.is_none();
    let summary = match no_home {
        true => format!("{who} used {place}, and the evidence cannot tell which GPU is home"),
        false => format!(
            "{who} kept memory on {place} and ran little there; the evidence cannot tell whether that is meant"
        ),
    };
    let mut finding = begin(scope, hits, Severity::Note, summary);
    if no_home {
        (finding.site, finding.evidence.stack) = (None, None);
    }
    for hit in hits.iter().filter(|hit| hit.id == ids[0]).take(4) {
        let (launches, peak) = (
            count(hit.usage.totals.launches as usize, "kernel"),
            bytes(hit.usage.totals.peak),
        );
        let text = format!(
            "{} on {}: {peak}, {launches}, opened here",
            scope.name(hit.id),
            scope.gpus[hit.gpu].label
        );
        finding.say_at("seen", text, scope.site(hit.id, hit.stack));
    }
    finding.advise("check that each of these GPUs is meant; a run that gets as far as its real work usually settles it", None);
    finding
}
