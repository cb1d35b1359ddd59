//! What `gpuwatch fit` knows of a job that it has run to its end without a limit.
//!
//! A job that dies early shows too little of its step to weigh a remedy. So `fit` runs it once more,
//! on a card that refuses it only at its peak, and remedies are weighed for the card in question.

use gpuwatch_trace::StepSize;

use crate::Trace;

/// The lines outside the model that lead to a step's pass. They are the same in every run.
type Caller = Vec<Option<u32>>;

fn caller(trace: &Trace, size: &StepSize) -> Caller {
    let stack = trace.stack(size.site);
    let outside = stack.and_then(|it| it.python.get(it.traits.module_call? + 1..));
    Vec::from_iter(outside.into_iter().flatten().map(|frame| frame.line))
}

/// The most that a whole run had in tensors on one GPU, and the most in each caller's steps.
#[derive(Clone, Default)]
pub struct Peaks {
    pub(crate) highest: u64,
    by_caller: Vec<(Caller, u64)>,
}

impl Peaks {
    pub fn of<'a>(traces: impl IntoIterator<Item = &'a Trace>) -> Self {
        let mut all = Self::default();
        for trace in traces {
            let tensors = trace.used().filter_map(|it| it.1.totals.tensors.as_ref());
            all.highest = tensors.fold(all.highest, |most, it| most.max(it.peak));
            // A caller's largest step may be its first, from before there was optimizer state.
            let base = trace.fitted.iter().map(|it| it.base).max().unwrap_or(0);
            let peak = |it| (caller(trace, it), base + it.peak);
            all.by_caller.extend(trace.fitted.iter().map(peak));
        }
        all
    }

    /// The most in any step that has another caller than this one.
    pub(crate) fn beside(&self, trace: &Trace, size: &StepSize) -> u64 {
        let own = caller(trace, size);
        let others = self.by_caller.iter().filter(|it| it.0 != own);
        others.map(|it| it.1).max().unwrap_or(0)
    }
}

/// What a step was given.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Batch {
    /// The first dimension of the model's input.
    pub(crate) samples: u64,
    /// The size of that input, or 0 if it is not known.
    pub(crate) bytes: u64,
    /// The size of the pass's first tensor.
    pub(crate) first: Option<u64>,
}

/// A run on a larger card than the one in question.
#[derive(Clone)]
pub struct Rehearsal {
    /// By how many bytes it is larger.
    pub lent: u64,
    pub peaks: Peaks,
    /// The least room in which the allocator served the whole run, over its tensors' peak.
    pub gaps: f64,
    /// That of the refusal on the card in question.
    pub batch: Option<Batch>,
}
