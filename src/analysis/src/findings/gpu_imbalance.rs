//! `gpu-imbalance`: one GPU holds far more than its peers.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::{Mistake, Scope, agree, distinct, gather, line_of};
use crate::fold::Usage;
use crate::holdings::{self, Line};
use crate::job::{GpuId, ProcId};
use crate::words::{GIB, bytes};
use crate::{Finding, FindingId, Severity, Stack, Standing};

/// The size that a gap is held against, if the driver does not give the GPU's.
const USUAL_GPU: u64 = 40 * GIB;

/// One process on one of its home GPUs.
#[derive(Clone, Copy)]
struct Load<'a> {
    id: ProcId,
    gpu: GpuId,
    usage: &'a Usage,
    peak: u64,
}

struct Excess<'a> {
    heavy: Load<'a>,
    /// A GPU in the middle of the others.
    typical: Load<'a>,
    /// What each line holds beyond its share on that one, the most first.
    lines: Vec<Line>,
}

/// Those of `loads` that hold half as much again as all the usual ones, and `part` of a GPU more.
fn outliers<'a>(scope: Scope<'_, 'a>, mut loads: Vec<Load<'a>>, part: f64) -> Vec<Excess<'a>> {
    loads.sort_by_key(|load| load.peak);
    let Some(&typical) = loads.get(loads.len().saturating_sub(1) / 2) else {
        return Vec::new();
    };
    let size = |load: &Load| scope.gpus[load.gpu].device.total_bytes;
    let far_above = |load: &Load, other: &Load| {
        let least = size(load).unwrap_or(USUAL_GPU) as f64 * part;
        let enough = load.peak.saturating_sub(other.peak) as f64 >= least;
        enough && load.peak * 2 >= other.peak * 3 && size(load) <= size(other)
    };
    let (heavy, usual): (Vec<Load>, Vec<Load>) =
        loads.iter().partition(|load| far_above(load, &typical));
    let stands_out = heavy
        .first()
        .zip(usual.last())
        .is_some_and(|(least, most)| least.peak * 4 >= most.peak * 5);
    if !stands_out || heavy.len() > (loads.len() / 4).max(1) {
        return Vec::new();
    }
    let lines =
        |load: &Load| holdings::by_line(&holdings::at_peak(scope[load.id].trace, load.usage));
    let frame = |line: &Line| {
        line.stack
            .as_ref()
            .and_then(|stack| stack.user_frame())
            .map(Arc::as_ptr)
    };
    let usual: HashMap<_, u64> = lines(&typical)
        .iter()
        .map(|line| (frame(line), line.bytes))
        .collect();
    let excess = |heavy: Load<'a>| {
        let mut lines = lines(&heavy);
        lines.iter_mut().for_each(|line| {
            line.bytes = line
                .bytes
                .saturating_sub(usual.get(&frame(line)).copied().unwrap_or(0))
        });
        lines.sort_by_key(|line| std::cmp::Reverse(line.bytes));
        lines.retain(|line| line.bytes >= (heavy.peak - typical.peak) / 20);
        // The backward pass has no line to point at, so the largest line of the user's leads.
        if let Some(first) = lines.iter().position(|line| frame(line).is_some()) {
            lines[..=first].rotate_right(1);
        }
        Excess {
            heavy,
            typical,
            lines,
        }
    };
    heavy.into_iter().map(excess).collect()
}

pub(super) fn find(scope: Scope, earlier: &[Mistake]) -> Vec<Mistake> {
    let problems = || {
        earlier
            .iter()
            .flat_map(|mistake| &mistake.findings)
            .filter(|f| f.severity > Severity::Note)
    };
    let explains = |finding: &&Finding| {
        finding.id != FindingId::OutOfMemory || finding.cause != Some(crate::Cause::WorkingSet)
    };
    let explained: HashSet<Option<usize>> = problems()
        .filter(explains)
        .map(|finding| finding.gpu_index)
        .collect();
    let (mut found, mut ranks) = (Vec::new(), Vec::new());
    for (id, proc) in scope.workers() {
        let at_home = proc.trace.used().filter(|&(ordinal, usage)| {
            proc.standing(ordinal) == Standing::Home && usage.activity() > 0
        });
        let loads: Vec<Load> = at_home
            .map(|(ordinal, usage)| Load {
                id,
                gpu: proc.gpus[&ordinal],
                usage,
                peak: usage.working_peak(),
            })
            .collect();
        match loads.as_slice() {
            [only] => ranks.push(*only),
            _ => found.extend(outliers(scope, loads, 0.05)),
        }
    }
    // Ranks that a failure cut short never reached their peaks, and two ranks show no norm.
    if problems().all(|finding| finding.severity < Severity::Error) {
        let part = if ranks.len() > 2 { 0.1 } else { 0.25 };
        found.extend(outliers(scope, ranks, part));
    }
    found.retain(|excess| !explained.contains(&Some(scope.place_of_gpu[&excess.heavy.gpu])));
    let same = |excess: &Excess| line_of(excess.lines.first().and_then(|line| line.stack.as_ref()));
    gather(
        &found,
        same,
        |excess| scope.place_of_gpu[&excess.heavy.gpu],
        |hits| describe(scope, hits),
    )
}

fn is_data_parallel(stack: &Arc<Stack>) -> bool {
    stack
        .python
        .iter()
        .any(|frame| frame.path().ends_with("parallel/data_parallel.py"))
}

fn describe(scope: Scope, hits: &[&Excess]) -> Finding {
    let Excess {
        heavy,
        typical,
        lines,
    } = hits[0];
    let ids = distinct(hits.iter().map(|hit| hit.heavy.id));
    let gpus = distinct(hits.iter().map(|hit| hit.heavy.gpu));
    let (place, peaks) = (
        scope.gpu_names(gpus.iter().copied()),
        agree(gpus.len(), "peaks", "peak"),
    );
    let peers = if heavy.id == typical.id {
        format!("the other GPUs of {}", scope.name(heavy.id))
    } else {
        "the other ranks' GPUs".into()
    };
    let summary = format!(
        "{place} {peaks} at {}, against {} on {peers}",
        bytes(heavy.peak),
        bytes(typical.peak)
    );
    let mut finding = scope.finding(
        FindingId::GpuImbalance,
        Severity::Warning,
        &ids,
        &gpus,
        summary,
    );
    let peak = heavy
        .usage
        .tensor_peak
        .as_ref()
        .or(heavy.usage.driver_peak.as_ref());
    scope.locate(
        &mut finding,
        heavy.id,
        lines.first().and_then(|line| line.stack.as_ref()),
        peak.map_or(0, |peak| peak.at),
    );
    finding.bytes = Some(
        hits.iter()
            .map(|hit| hit.heavy.peak - hit.typical.peak)
            .sum(),
    );
    let first = lines.first().map_or(String::new(), |line| {
        format!(
            ", {} of it from {}",
            bytes(line.bytes.min(heavy.peak - typical.peak)),
            if finding.site.is_some() {
                "this line"
            } else {
                "a thread with no Python"
            }
        )
    });
    finding.say(
        "cost",
        format!(
            "{} more than its peers{first}; the fullest GPU limits the batch on all",
            bytes(heavy.peak - typical.peak)
        ),
    );
    for line in lines.iter().skip(1).take(3) {
        let site = scope.site(heavy.id, line.stack.as_ref());
        let thread = line
            .stack
            .as_ref()
            .filter(|stack| stack.is_backward_thread());
        match thread {
            Some(_) => finding.say(
                "also",
                format!("{} more from the backward pass", bytes(line.bytes)),
            ),
            None => finding.say_at(
                "also",
                format!("{} more from this line", bytes(line.bytes)),
                site,
            ),
        }
    }
    if scope[heavy.id].trace.stacks().any(is_data_parallel) {
        finding.say("why", "DataParallel gathers the outputs, and keeps the loss, the gradients and the optimizer, on its first GPU");
        finding.advise("use DistributedDataParallel with one process for each GPU, or compute the loss inside the model's forward", None);
    } else {
        finding.advise("spread what these lines hold over the GPUs, or keep it on the CPU; if it is meant, use --allow gpu-imbalance", None);
    }
    finding.fact("peak_bytes", heavy.peak);
    finding.fact("typical_bytes", typical.peak);
    finding.list_sites(lines);
    finding
}
