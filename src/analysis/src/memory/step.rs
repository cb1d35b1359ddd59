//! The step in which a refusal came: what the job was doing, and how that compares with what fitted.

use std::sync::Arc;

use gpuwatch_trace::{FailedStep, Kind, Ordinal, SiteId, Stage, StepSize};

use crate::fold::{Refused, Row, RowKey, Usage};
use crate::frameworks::Sign;
use crate::job::{ProcId, Scope};
use crate::{Stack, Trace};

/// An input this many times the largest that fitted is far larger.
const FAR_LARGER: f64 = 1.5;

words! {
    pub(crate) enum Phase {
        Loading = "loading",
        Training = "training",
        Evaluation = "evaluation",
        Generation = "generation",
        Inference = "inference",
    }
}

/// The largest step of the same model that had fitted.
#[derive(Clone, Copy)]
pub(crate) struct Fitted<'a> {
    pub size: &'a StepSize,
    /// The process in which it did: the refused one, or else another rank.
    pub id: ProcId,
    /// How many times as large the failed step's input is.
    pub times: f64,
}

#[derive(Default)]
pub(crate) struct Step<'a> {
    pub phase: Option<Phase>,
    pub record: Option<&'a FailedStep>,
    /// What it had taken, if that was on the refused GPU alone.
    pub size: Option<&'a StepSize>,
    pub steps_fitted: Option<u64>,
    pub fitted: Option<Fitted<'a>>,
}

impl<'a> Step<'a> {
    /// What had fitted, if this step's input is far larger and it had taken more already.
    pub fn outgrew(&self) -> Option<Fitted<'a>> {
        let size = self.size?;
        self.fitted
            .filter(|fitted| fitted.times >= FAR_LARGER && size.forward > fitted.size.forward)
    }

    pub fn stage(&self) -> Option<Stage> {
        Some(self.record.filter(|record| record.begun)?.stage)
    }
}

/// Passes that follow each other with no tensor between them look like one. A row then allocates
/// more often in a step than a model with so many tensors could make it.
pub(crate) fn has_whole_steps(trace: &Trace, usage: &Usage, row: &Row) -> bool {
    let weights = usage.rows.iter().filter(|(key, row)| {
        key.0 == Kind::Tensor && (trace.traits(key.1).building || row.steps == 0)
    });
    let blocks = weights.fold(2u64, |sum, (_, row)| sum.saturating_add(row.most_blocks));
    row.allocations / row.steps.max(1) <= 2 * blocks
}

/// Whether the pass that began at a site has gradients on. Its first tensor may have been made with
/// them off inside the model, as by a frozen backbone or by FSDP's gathering of weights.
pub(crate) fn gradients(trace: &Trace, site: Option<SiteId>) -> Option<bool> {
    let first = trace.stack(site)?;
    let Some(call) = first
        .traits
        .module_call
        .filter(|_| first.grad == Some(false))
    else {
        return first.grad;
    };
    let is_sibling =
        |it: &&Arc<Stack>| it.grad == Some(true) && it.python.ends_with(&first.python[call..]);
    let siblings = || trace.stacks().filter(is_sibling);
    // A caller that runs the model both ways has made that first tensor both ways.
    Some(siblings().next().is_some() && siblings().all(|it| it.python != first.python))
}

fn records_gradients(trace: &Trace, size: &StepSize) -> bool {
    gradients(trace, size.site) == Some(true)
}

fn steps_fitted(
    trace: &Trace,
    usage: &Usage,
    step: &FailedStep,
    phase: Option<Phase>,
) -> Option<u64> {
    let row = usage.rows.get(&(Kind::Tensor, Some(step.site?)));
    if trace.steps.as_ref()?.threads {
        return None;
    }
    if step.trained > 0 {
        return Some(step.trained);
    }
    let is_whole = row.is_none_or(|row| has_whole_steps(trace, usage, row));
    let is_sure = match (step.finished, step.stage) {
        // With gradients on, each pass may be a turn of a recurrent cell.
        (1.., _) if gradients(trace, step.site) == Some(true) => false,
        (0, _) if phase == Some(Phase::Training) => true,
        // What follows a pass may be part of its step, or the next one's input.
        (..10, Stage::Other) => false,
        // A model's first layers cannot be told from passes that follow each other.
        (0, _) => row.is_none_or(|row| row.allocations <= 1),
        _ => true,
    };
    (is_whole && is_sure).then_some(step.finished)
}

fn phase(trace: &Trace, stacks: [Option<&Stack>; 2], step: Option<&FailedStep>) -> Option<Phase> {
    let any = |test: &dyn Fn(&Stack) -> bool| stacks.into_iter().flatten().any(test);
    let step = step.filter(|step| step.begun);
    let grad = step.and_then(|step| gradients(trace, step.site));
    let has_trained = || trace.stacks().any(|stack| stack.traits.backward);
    let in_step = step.is_some_and(|step| step.stage != Stage::Other);
    Some(match (step, grad) {
        _ if any(&|stack| stack.has(Sign::Generation)) => Phase::Generation,
        _ if any(&|stack| stack.has(Sign::Evaluation)) => Phase::Evaluation,
        _ if !in_step && any(&|it| it.traits.building || it.traits.deserialiser) => Phase::Loading,
        _ if any(&|stack| stack.traits.backward || stack.has(Sign::Optimizer)) => Phase::Training,
        (Some(step), _) if step.trained > 0 => Phase::Training,
        (_, Some(true)) if any(&|stack| stack.has(Sign::TrainingStep)) => Phase::Training,
        (_, Some(false)) if has_trained() => Phase::Evaluation,
        (_, Some(false)) => Phase::Inference,
        _ => return None,
    })
}

/// Of several steps, the one with the largest input.
fn largest<'a>(
    id: ProcId,
    size: &StepSize,
    all: impl Iterator<Item = &'a StepSize>,
) -> Option<Fitted<'a>> {
    let compare = |other| Fitted {
        size: other,
        id,
        times: size.times(other),
    };
    all.map(compare).min_by(|a, b| a.times.total_cmp(&b.times))
}

fn fitted<'a>(scope: Scope<'_, 'a>, id: ProcId, size: &StepSize) -> Option<Fitted<'a>> {
    let trace = scope[id].trace;
    let (stack, gradients) = (trace.stack(size.site), records_gradients(trace, size));
    // Only passes that begin with the same tensor can be compared by its size.
    let start = |it: &StepSize| trace.stack(it.site).and_then(|stack| stack.python.first());
    // An evaluation that fitted says nothing of training. A larger model can get a freed one's number.
    let own = trace.fitted.iter().filter(|other| {
        (other.gpu, other.model) == (size.gpu, size.model)
            && records_gradients(trace, other) >= gradients
            && start(other) == start(size)
    });
    let on_other_ranks = || {
        let ranks = scope
            .workers()
            .filter(|(other, proc)| *other != id && proc.rank.is_some());
        let each = ranks.filter_map(|(other, proc)| {
            let is_alike = |theirs: &&StepSize| {
                let frames = proc
                    .trace
                    .stack(theirs.site)
                    .map(|it| (&it.python, it.grad));
                frames == stack.map(|it| (&it.python, it.grad))
                    && theirs.base.abs_diff(size.base)
                        <= size.base / 4 + size.first.first().unwrap_or(&0)
            };
            largest(other, size, proc.trace.fitted.iter().filter(is_alike))
        });
        each.take(8).min_by(|a, b| a.times.total_cmp(&b.times))
    };
    largest(id, size, own).or_else(|| scope[id].rank.and(stack).and_then(|_| on_other_ranks()))
}

/// Whether only the request sets a step apart from one that fitted, and comes from a line that has
/// made no tensor before. It then says nothing of the model's input.
fn is_unrelated(trace: &Trace, refused: &Refused, size: &StepSize, fitted: Fitted) -> bool {
    let mut before = size.clone();
    before
        .first
        .pop_if(|last| Some(*last) == refused.tensor_bytes);
    let line = |site| trace.stack(site).and_then(|stack| stack.python.first());
    let mut rows = trace.used().flat_map(|(_, usage)| usage.rows.iter());
    let is_its_line =
        |key: &RowKey| key.0 == Kind::Tensor && line(key.1) == line(refused.record.site);
    before.times(fitted.size) < FAR_LARGER
        && fitted.times >= FAR_LARGER
        && !rows.any(|(key, row)| row.allocations > 0 && is_its_line(key))
        && trace
            .fitted
            .iter()
            .any(|own| std::ptr::eq(own, fitted.size))
}

/// `will_train` is a census's word that a backward pass follows the one under way.
pub(crate) fn at<'a>(
    scope: Scope<'_, 'a>,
    id: ProcId,
    ordinal: Ordinal,
    refused: &'a Refused,
    will_train: bool,
) -> Step<'a> {
    let (trace, refusal) = (scope[id].trace, &refused.record);
    let record = refusal.step.as_ref();
    let stacks = [refusal.site, refusal.main_site].map(|site| trace.stack(site).map(|it| &**it));
    let size = record.and_then(|record| record.size.as_ref());
    let size = size.filter(|size| size.gpu == ordinal);
    let trains = will_train && size.is_some_and(|size| records_gradients(trace, size));
    let phase = phase(trace, stacks, record).or(trains.then_some(Phase::Training));
    let size = size.filter(|_| phase != Some(Phase::Loading));
    Step {
        phase,
        record,
        size,
        steps_fitted: record.and_then(|it| steps_fitted(trace, &trace.gpus[&ordinal], it, phase)),
        fitted: size
            .and_then(|size| fitted(scope, id, size))
            .map(|fitted| Fitted {
                times: if size.is_some_and(|it| is_unrelated(trace, refused, it, fitted)) {
                    1.0
                } else {
                    fitted.times
                },
                ..fitted
            }),
    }
}
