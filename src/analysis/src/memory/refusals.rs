//! Refusals: which one stands for a process, what it asked for, and whether the process got past
//! it.

use std::sync::Arc;

use gpuwatch_trace::{Kind, Stage, Steps};

use super::holders::is_segment;
use crate::fold::{Progress, Refused, Usage};
use crate::frameworks::driver;
use crate::frameworks::libraries::PYTORCH;
use crate::job::Traced;
use crate::words::{SECOND, bytes};
use crate::{End, Stack, Trace};

/// More allocations and launches than a few last words take.
const SOME_WORK: u64 = 32;
/// A handler that looks into an error may run the model once or twice before the job dies.
const SOME_STEPS: u64 = 3;

/// What came of a refusal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Outcome {
    /// The allocator emptied its cache and tried again, and the job saw no error.
    Retried,
    /// The job went on to complete comparable work.
    Recovered,
    /// The job caught the error again and again, at no smaller a size.
    KeptFailing,
    Stopped,
}

impl Outcome {
    pub fn got_past(self) -> bool {
        self <= Self::Recovered
    }
}

fn has_died(proc: &Traced) -> bool {
    proc.end != End::Running && (proc.end != End::Exited || proc.exited_badly())
}

fn worked_for_long(proc: &Traced, refused: Progress) -> bool {
    proc.trace.progress.work() > refused.work() && proc.trace.last_work_t > refused.t + 10 * SECOND
}

/// Whether a process went on with its work after something was refused.
pub(crate) fn went_on(proc: &Traced, refused: Progress) -> bool {
    let work = proc.trace.progress.work().saturating_sub(refused.work());
    match has_died(proc) {
        // Handlers and other threads do a little more while a process dies.
        true => work >= SOME_WORK.max(refused.work() / 2) || worked_for_long(proc, refused),
        false => work > 0,
    }
}

/// Whether so many finished steps, and one that is `open`, show that the job went on.
fn are_enough(proc: &Traced, finished: u64, open: bool) -> bool {
    match has_died(proc) {
        true => finished >= SOME_STEPS,
        false => finished > 0 || open && (proc.end == End::Exited || proc.trace.idle.is_some()),
    }
}

/// For a request outside a step, or in a trace that records none: whether like work followed.
fn did_the_like(proc: &Traced, usage: &Usage, refused: &Refused) -> bool {
    let (trace, record) = (proc.trace, &refused.record);
    let line = |site| trace.stack(site).and_then(|stack| stack.user_frame());
    let later = || {
        let all = usage.rows.iter();
        all.filter(|(key, row)| key.0 == record.kind && row.last_active > refused.when.allocations)
    };
    let same_line =
        line(record.site).is_some() && later().any(|(key, _)| line(key.1) == line(record.site));
    let work = trace.progress.work().saturating_sub(refused.when.work());
    let finished = |steps: &Option<Steps>| steps.as_ref().map_or(0, |steps| steps.finished);
    let steps = finished(&trace.steps).saturating_sub(finished(&refused.steps));
    match (record.kind, has_died(proc)) {
        (_, true) if steps >= SOME_STEPS || same_line && work >= SOME_WORK => true,
        (Kind::Tensor, true) => worked_for_long(proc, refused.when),
        (Kind::Tensor, false) => {
            same_line || work >= SOME_WORK || later().any(|(_, row)| row.peak >= record.bytes / 64)
        }
        _ => went_on(proc, refused.when),
    }
}

/// The outcome of PyTorch's own error.
fn after_error(proc: &Traced, usage: &Usage, refused: &Refused) -> Outcome {
    let trace = proc.trace;
    // What follows a pass with gradients off need not be part of the model's work.
    let in_step = refused.record.step.as_ref().filter(|step| {
        let grad = trace.stack(step.site).and_then(|stack| stack.grad);
        step.begun && (step.stage != Stage::Other || grad == Some(true))
    });
    let (Some(_), Some(steps)) = (in_step, &trace.steps) else {
        return match did_the_like(proc, usage, refused) {
            true => Outcome::Recovered,
            false => Outcome::Stopped,
        };
    };
    let since = steps.finished.saturating_sub(steps.before_errors);
    if steps.repeats >= SOME_STEPS && steps.repeats.saturating_mul(10) >= since {
        Outcome::KeptFailing
    } else if are_enough(proc, steps.recovered, steps.recovering) {
        Outcome::Recovered
    } else {
        Outcome::Stopped
    }
}

/// `None` for one of the allocator's tries that ended in its error, which stands for them.
fn outcome(proc: &Traced, usage: &Usage, refused: &Refused) -> Option<Outcome> {
    let record = &refused.record;
    let raised_later =
        |later: &Refused| later.record.kind == Kind::Tensor && later.record.t > record.t;
    let is_allocators =
        record.kind != Kind::Pool && is_segment(proc.trace, usage, (record.kind, record.site));
    if (is_allocators || record.kind == Kind::Tensor) && usage.refusals.iter().any(raised_later) {
        return None;
    }
    let has_worked = proc.trace.progress.work() > refused.when.work();
    Some(if record.kind == Kind::Tensor {
        after_error(proc, usage, refused)
    } else if is_allocators && proc.trace.library(record.site).is_some() && has_worked {
        Outcome::Retried
    } else if did_the_like(proc, usage, refused) {
        Outcome::Recovered
    } else {
        Outcome::Stopped
    })
}

/// The refusal of GPU memory that stands for those of one process on one GPU, and its outcome.
/// PyTorch's own error, where there is one, has the figures that the user saw.
pub(crate) fn principal<'a>(proc: &Traced, usage: &'a Usage) -> Option<(&'a Refused, Outcome)> {
    let mut all = usage
        .refusals
        .iter()
        .filter(|refused| refused.record.kind != Kind::Pinned);
    if std::ptr::eq(usage, &proc.trace.off_gpu) {
        let last = all.next_back()?;
        return Some((last, outcome(proc, usage, last)?));
    }
    let judged = all.filter_map(|refused| Some((refused, outcome(proc, usage, refused)?)));
    judged
        .max_by_key(|(refused, outcome)| (!outcome.got_past(), refused.record.kind == Kind::Tensor))
}

/// The refusal's stack or, on a thread that runs only packages or generated code, the main thread's.
pub(crate) fn users_stack<'a>(trace: &'a Trace, refused: &Refused) -> Option<&'a Arc<Stack>> {
    let owner = |stack: &&Arc<Stack>| stack.python.iter().map(|frame| frame.owner).min();
    let sites = [refused.record.site, refused.record.main_site].into_iter();
    (sites.filter_map(|site| trace.stack(site))).min_by_key(|it| owner(it).unwrap_or_default())
}

/// Whether a refusal is of one chunk of an expandable segment, and so not of the whole request.
pub(crate) fn is_chunk(trace: &Trace, usage: &Usage, refused: &Refused) -> bool {
    let library = trace.library(refused.record.site);
    refused.record.kind == Kind::Virtual
        && library.map_or(usage.totals.tensors.is_some(), |library| library == PYTORCH)
}

/// `None` if the size is not known. An expandable segment takes a request chunk by chunk, so the
/// size is then that of the tensor which followed.
pub(crate) fn size(trace: &Trace, usage: &Usage, refused: &Refused) -> Option<u64> {
    // A pool asks the driver for a region, which need not have the request's size.
    let asked = refused.pool.as_ref().and_then(|pool| {
        let is_alike =
            |bytes: &u64| pool.rounded && bytes.abs_diff(refused.record.bytes) <= bytes / 100;
        pool.bytes
            .filter(|bytes| !refused.driver_refused || !is_alike(bytes))
    });
    match refused.record.kind {
        _ if asked.is_some() => asked,
        Kind::Driver => None,
        Kind::Other if refused.pool.is_some() => None,
        _ if is_chunk(trace, usage, refused) => refused.tensor_bytes,
        _ => Some(refused.record.bytes),
    }
}

/// Such as "2.0 GiB" or "memory to launch a kernel".
pub(crate) fn describe(size: Option<u64>, call: &str) -> String {
    match (size, driver::purpose(call)) {
        (Some(size), _) => bytes(size),
        (None, _) if call.is_empty() => "memory".into(),
        (None, Some(purpose)) => format!("memory {purpose}"),
        (None, None) => format!("memory for {call}"),
    }
}
