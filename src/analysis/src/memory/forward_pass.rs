//! Tells a forward pass that is trained on from one whose activations nothing will use.

use std::sync::Arc;

use gpuwatch_trace::{ForwardPass, Kind, Stage};

use crate::fold::{Refused, Row, RowKey, Usage};
use crate::memory::growth::counts_backward_calls;
use crate::{Census, Frame, Stack, Trace};

/// A forward pass that records gradients, though no backward pass follows it.
pub(crate) struct Untrained<'a> {
    /// The user's call of the model.
    pub caller: &'a Arc<Frame>,
    /// No optimizer has the model's weights, as with a teacher's.
    pub unoptimized: bool,
    /// What the pass held at the refusal.
    pub retained: u64,
    /// The rows that it had filled.
    pub rows: Vec<RowKey>,
    /// Whether training stood still while the pass ran.
    pub apart: bool,
    /// How often `backward()` had been called, if that can be counted.
    pub backward_calls: Option<u64>,
}

/// The frames that lead to a forward pass: those outside the model, or else outside the last call.
fn path(stack: &Stack) -> &[Arc<Frame>] {
    let inner = stack.traits.module_call.or(stack
        .traits
        .user
        .filter(|&user| user + 1 < stack.python.len()));
    &stack.python[inner.map_or(0, |place| place + 1)..]
}

/// Whether a function's name speaks of evaluation.
fn speaks_of_evaluation(text: &str) -> bool {
    let text = text.to_lowercase();
    let is_word = |word: &str| {
        matches!(word, "val" | "test")
            || ["valid", "eval", "predict", "infer"]
                .iter()
                .any(|stem| word.starts_with(stem))
    };
    let words = || text.split(|c: char| !c.is_alphanumeric());
    words().any(is_word) && !words().any(|word| word == "train")
}

/// Whether a model that only predicts is called with gradients on. Without a census, that goes by
/// the caller's name.
pub(crate) fn predicts_with_gradients(stack: &Stack, seen: Option<&ForwardPass>) -> bool {
    // A unit test may well train.
    let named = |frame: &Arc<Frame>| {
        speaks_of_evaluation(frame.name()) && !frame.name().starts_with("test")
    };
    stack.grad == Some(true)
        && stack.traits.module_call.is_some()
        && match seen {
            Some(pass) => (!pass.training || pass.never_trains) && !pass.backward_follows,
            None => path(stack).first().is_some_and(named),
        }
}

fn stacks<'a>(
    trace: &'a Trace,
    usage: &'a Usage,
) -> impl Iterator<Item = (&'a RowKey, &'a Row, &'a Arc<Stack>)> {
    usage
        .rows
        .iter()
        .filter_map(|(key, row)| Some((key, row, trace.stack(key.1)?)))
}

/// Whether training has fitted elsewhere, and this stack is not just another way into it.
fn is_apart_from_training(
    trace: &Trace,
    usage: &Usage,
    stack: &Stack,
    seen: Option<&ForwardPass>,
) -> bool {
    let own = path(stack);
    let forward = stacks(trace, usage)
        .filter(|(_, _, stack)| !stack.traits.backward && !stack.python.is_empty());
    let trained: Vec<_> = forward
        .filter(|(_, row, _)| row.backward_frees > 0)
        .collect();
    let trained_tensors = trained.iter().map(|(_, row, _)| row.allocations).min();
    if trained_tensors < Some(2)
        || trained
            .iter()
            .any(|(_, _, other)| other.python.ends_with(own))
    {
        return false;
    }
    if let Some(pass) = seen {
        return !pass.training || !pass.backward_follows;
    }
    // The same call of the model, reached another way, may be training with a larger batch.
    let same_function = |a: &Frame, b: &Frame| (&a.file, &a.function) == (&b.file, &b.function);
    let steps = stacks(trace, usage)
        .filter(|(_, _, stack)| stack.traits.backward)
        .filter_map(|(_, _, stack)| stack.user_frame());
    let steps: Vec<_> = steps.collect();
    let in_a_step = |frame: &Arc<Frame>| steps.iter().any(|step| same_function(step, frame));
    let same_call = trained.iter().any(|(_, _, other)| {
        own.first()
            .is_some_and(|caller| other.python.contains(caller))
    });
    // Only the frames that training never passed through can say that this is something else.
    let is_new = |frame: &&Arc<Frame>| {
        !trained
            .iter()
            .any(|(_, _, other)| other.python.contains(frame))
    };
    let is_named = |frame: &Arc<Frame>| {
        let mut trained_frames = trained.iter().flat_map(|(_, _, other)| &other.python);
        !trained_frames.any(|other| same_function(other, frame))
            && speaks_of_evaluation(frame.name())
    };
    let named = own.iter().filter(is_new).any(is_named);
    let stepped_here = trained
        .iter()
        .any(|(_, _, other)| own.iter().any(|f| in_a_step(f) && other.python.contains(f)));
    if !named && same_call && (steps.is_empty() || stepped_here) {
        return false;
    }
    stack.traits.module_call.is_some()
        || named
        || trained
            .iter()
            .any(|(_, _, other)| other.user_frame() == stack.user_frame())
}

/// The pass that a refusal came in, if it is untrained while training elsewhere fitted, or if it is
/// of a model that nothing trains.
pub(crate) fn untrained<'a>(
    trace: &'a Trace,
    usage: &Usage,
    refused: &Refused,
    census: Option<&Census>,
) -> Option<Untrained<'a>> {
    let seen = census.and_then(|census| census.forward.as_ref());
    let stack = trace.stack(refused.record.site)?;
    // What an evaluation does with the model's output is part of its pass.
    let step = refused
        .record
        .step
        .as_ref()
        .filter(|it| it.begun && it.stage == Stage::Other);
    let pass = step.and_then(|step| trace.stack(step.site)).filter(|pass| {
        let is_shared =
            |it: &Arc<Frame>| stack.python.iter().any(|own| own.function == it.function);
        path(pass)
            .iter()
            .any(|it| speaks_of_evaluation(it.name()) && is_shared(it))
    });
    let stack = pass.unwrap_or(stack);
    if stack.grad != Some(true)
        || stack.traits.backward
        || stack.traits.building
        || stack.traits.deserialiser
    {
        return None;
    }
    let own = path(stack);
    let caller = own.first()?;
    let unoptimized = seen.is_some_and(|pass| pass.optimized == Some(false));
    if !unoptimized && !is_apart_from_training(trace, usage, stack, seen) {
        return None;
    }
    let in_pass = |key: &RowKey| {
        matches!(key.0, Kind::Tensor | Kind::Pool)
            && trace
                .stack(key.1)
                .is_some_and(|other| other.python.ends_with(own))
    };
    let held: Vec<(RowKey, u64)> = refused
        .rows
        .iter()
        .filter(|(key, _)| in_pass(key))
        .map(|&(key, bytes)| {
            (
                key,
                bytes.saturating_sub(census.map_or(0, |census| census.graphless(key))),
            )
        })
        .filter(|&(_, bytes)| bytes > 0)
        .collect();
    let start = |key: &RowKey| Some(usage.rows.get(key)?.rises.first()?.when.allocations);
    let began = held.iter().filter_map(|(key, _)| start(key)).min()?;
    let since: u64 = usage
        .rows
        .iter()
        .filter(|(key, _)| start(key) >= Some(began))
        .map(|(_, row)| row.allocations)
        .sum();
    Some(Untrained {
        caller,
        unoptimized,
        retained: held.iter().map(|row| row.1).sum(),
        rows: held.into_iter().map(|row| row.0).collect(),
        apart: since * 10 >= refused.when.allocations.saturating_sub(began) * 7,
        backward_calls: stacks(trace, usage)
            .filter(|(key, _, _)| counts_backward_calls(trace, **key))
            .map(|(_, row, _)| row.allocations)
            .max(),
    })
}
