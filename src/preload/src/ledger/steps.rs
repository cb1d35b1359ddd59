//! Follows the job's steps through the order of its tensors. `gpuwatch_trace::Steps` defines them.

use gpuwatch_trace::{FailedStep, Ordinal, SiteId, Stage, StepSize, Steps};

use crate::hash::Map;
use crate::stack::Place;

const MOST_CALLERS: usize = 1024;
const MOST_PASSES: usize = 256;
const FIRST_TENSORS: usize = 8;

/// A tensor that is being allocated, or was refused.
#[derive(Clone, Copy)]
pub struct Tensor {
    pub place: Place,
    pub site: Option<SiteId>,
    pub gpu: Ordinal,
    pub bytes: u64,
    /// The bytes in the GPU's tensors before it.
    pub level: u64,
}

/// What only the thread itself can say, and is asked where a pass may begin.
#[derive(Clone, Copy, Default)]
pub struct Callee {
    pub model: u32,
    pub tid: u32,
}

#[derive(Clone, Copy, Default)]
struct Pass {
    place: Place,
    site: Option<SiteId>,
    model: u32,
    first: [u64; FIRST_TENSORS],
    tensors: usize,
    base: u64,
    gain: u64,
}

#[derive(Default)]
struct Caller {
    finished: u64,
    trained: u64,
    optimized: u64,
    largest: Option<StepSize>,
    written: bool,
}

/// The step under way. Its levels are bytes in tensors.
#[derive(Clone, Copy, Default)]
struct Step {
    /// `None` once it has used two.
    gpu: Option<Ordinal>,
    /// The latest pass, and the one before it that took the most.
    pass: Pass,
    lead: Pass,
    base: u64,
    /// The highest level in a pass, before a backward pass, and before an optimizer.
    in_passes: u64,
    forward: u64,
    peak: u64,
    largest: u64,
    trained: bool,
    optimized: bool,
    /// An error was raised in it, and caught inside PyTorch.
    has_failed: bool,
}

#[derive(Default)]
pub struct Tracker {
    pub counts: Steps,
    /// Counts the steps that have begun.
    pub number: u64,
    step: Step,
    /// The callers and modules of its passes; none between steps.
    passes: Vec<(u32, u32)>,
    /// The caller of the pass under way, or 0.
    inside: u32,
    callers: Map<u32, Caller>,
    tid: u32,
    /// The tensor that was just refused, until the next shows whether the step goes on.
    raised: Option<Tensor>,
    /// The latest step that failed, and the repeats since a step last finished.
    failed: Option<Step>,
    in_a_row: u64,
}

impl Step {
    fn lead(&self) -> &Pass {
        match self.pass.gain > self.lead.gain {
            true => &self.pass,
            false => &self.lead,
        }
    }

    #[inline(always)]
    fn add(&mut self, tensor: &Tensor) {
        let (stage, level) = (
            tensor.place.stage,
            tensor.level.saturating_add(tensor.bytes),
        );
        self.gpu = self.gpu.filter(|&gpu| gpu == tensor.gpu);
        self.trained |= stage == Stage::Backward;
        self.optimized |= stage == Stage::Optimizer && self.trained;
        if !self.trained {
            self.forward = self.forward.max(level);
            self.largest = self.largest.max(tensor.bytes);
        }
        if !self.trained || stage == Stage::Backward {
            self.peak = self.peak.max(level);
        }
        if stage == Stage::Forward {
            let pass = &mut self.pass;
            self.in_passes = self.in_passes.max(level);
            pass.gain = pass.gain.max(level.saturating_sub(pass.base));
            if let Some(slot) = pass.first.get_mut(pass.tensors) {
                (*slot, pass.tensors) = (tensor.bytes, pass.tensors + 1);
            }
        }
    }

    fn size(&self) -> Option<StepSize> {
        let lead = self.lead();
        Some(StepSize {
            gpu: self.gpu?,
            site: lead.site,
            model: lead.model,
            first: lead.first[..lead.tensors].to_vec(),
            base: self.base,
            forward: self.forward.saturating_sub(self.base),
            peak: self.peak.saturating_sub(self.base),
            largest: self.largest,
            trained: self.trained,
        })
    }

    fn is_smaller_than(&self, other: &Self) -> bool {
        let sizes = self.size().zip(other.size());
        sizes.is_some_and(|(own, other)| own.times(&other) < 0.98)
    }

    /// A search may build its model anew, and then call it from another line.
    fn has_model_of(&self, failed: &Self) -> bool {
        let (own, other) = (&self.pass, failed.lead());
        own.model == other.model
            || own.place.line == other.place.line
            || own.place.inside == other.place.inside && self.base >= failed.base / 2
    }
}

impl Tracker {
    #[inline(always)]
    pub fn allocate(&mut self, tensor: &Tensor, callee: Callee) {
        if self.raised.is_some() || tensor.place.caller != self.inside {
            self.turn(tensor, callee);
        }
        if !self.passes.is_empty() {
            self.step.add(tensor);
        }
    }

    #[inline(never)]
    fn turn(&mut self, tensor: &Tensor, callee: Callee) {
        let place = tensor.place;
        if let Some(raised) = self.raised.take() {
            // cuDNN catches the error and tries another engine, with every tensor still there.
            let goes_on = (place.stage, place.caller) == (raised.place.stage, raised.place.caller)
                && matches!(place.stage, Stage::Forward | Stage::Backward)
                && tensor.level >= raised.level - raised.level / 10;
            self.counts.recovering = goes_on;
            if !goes_on {
                self.passes.clear();
                self.inside = 0;
            }
        }
        let is_aside = match place.stage {
            Stage::Forward => place.caller == 0,
            Stage::Other => place.main != self.step.pass.place.main,
            _ => false,
        };
        match place.caller {
            caller if caller == self.inside || is_aside => {}
            0 => self.inside = 0,
            _ => self.begin_pass(tensor, callee),
        }
    }

    fn begin_pass(&mut self, tensor: &Tensor, Callee { model, tid }: Callee) {
        let key = (tensor.place.caller, model);
        if self.step.trained || self.passes.contains(&key) {
            self.finish();
        }
        if self.passes.is_empty() {
            self.number += 1;
            self.step = Step {
                gpu: Some(tensor.gpu),
                base: tensor.level,
                ..Step::default()
            };
        }
        if self.passes.len() < MOST_PASSES {
            self.passes.push(key);
        }
        self.counts.threads |= std::mem::replace(&mut self.tid, tid) != tid && self.number > 1;
        self.step.lead = *self.step.lead();
        self.step.pass = Pass {
            place: tensor.place,
            site: tensor.site,
            model,
            base: tensor.level,
            ..Pass::default()
        };
        self.inside = key.0;
        let failed = self.failed.as_ref();
        self.counts.recovering |= failed.is_some_and(|failed| self.step.has_model_of(failed));
    }

    fn finish(&mut self) {
        if self.passes.is_empty() {
            return;
        }
        let (step, counts) = (&mut self.step, &mut self.counts);
        if !step.trained {
            // What followed its passes may be any other work.
            (step.forward, step.peak) = (step.in_passes, step.in_passes);
        }
        counts.finished += 1;
        if std::mem::take(&mut counts.recovering) {
            counts.recovered += 1;
            let in_a_row = std::mem::take(&mut self.in_a_row);
            if in_a_row > 1 && self.failed.is_some_and(|it| !step.is_smaller_than(&it)) {
                counts.repeats -= in_a_row - 1;
            }
        }
        self.passes.sort_unstable();
        self.passes.dedup_by_key(|pass| pass.0);
        for (key, _) in self.passes.drain(..) {
            if self.callers.len() == MOST_CALLERS && !self.callers.contains_key(&key) {
                continue;
            }
            let (caller, lead) = (self.callers.entry(key).or_default(), step.lead());
            caller.finished += 1;
            caller.trained += u64::from(step.trained);
            caller.optimized += u64::from(step.optimized);
            let is_largest = |known: &StepSize| {
                known.model != lead.model
                    || step.forward.saturating_sub(step.base) > known.forward + known.forward / 50
            };
            if key == lead.place.caller && caller.largest.as_ref().is_none_or(is_largest) {
                (caller.largest, caller.written) = (step.size(), false);
            }
        }
    }

    /// PyTorch has raised out-of-memory. `None` if the process has run no module.
    pub fn raise(&mut self, tensor: &Tensor, callee: Callee) -> Option<FailedStep> {
        let stage = tensor.place.stage;
        self.turn(tensor, callee);
        if stage == Stage::Other && self.step.trained {
            self.finish();
        }
        let (mut step, begun) = (self.step, !self.passes.is_empty());
        let counts = &mut self.counts;
        if counts.errors == 0 {
            counts.before_errors = counts.finished;
        }
        (counts.errors, counts.recovered, counts.recovering) = (counts.errors + 1, 0, false);
        self.raised = Some(*tensor);
        if begun {
            step.add(tensor);
            let is_repeat = |earlier: Step| !step.has_failed && !step.is_smaller_than(&earlier);
            let repeats = u64::from(self.failed.is_some_and(is_repeat));
            (counts.repeats, self.in_a_row) = (counts.repeats + repeats, self.in_a_row + repeats);
            self.step.has_failed = true;
        }
        if self.number == 0 {
            return None;
        }
        self.failed = Some(step);
        let (lead, none) = (step.lead(), Caller::default());
        let caller = self.callers.get(&lead.place.caller);
        let is_counted = caller.is_some() || self.callers.len() < MOST_CALLERS;
        let caller = caller.unwrap_or(&none);
        Some(FailedStep {
            stage,
            begun,
            size: step.size().filter(|_| begun),
            site: lead.site.filter(|_| is_counted),
            finished: caller.finished,
            trained: caller.trained,
            optimized: caller.optimized,
        })
    }

    /// The figures that go on rising while the same steps are repeated.
    pub(super) fn counters(&mut self) -> impl Iterator<Item = &mut u64> {
        let callers = self.callers.values_mut();
        let counts = &mut self.counts;
        callers
            .flat_map(|it| [&mut it.finished, &mut it.trained, &mut it.optimized])
            .chain([
                &mut self.number,
                &mut counts.finished,
                &mut counts.recovered,
            ])
    }

    /// Offers `write` each caller's largest step, if that has not been written.
    pub fn write_fitted(&mut self, mut write: impl FnMut(StepSize) -> bool) {
        for caller in self.callers.values_mut().filter(|caller| !caller.written) {
            caller.written = caller.largest.clone().is_none_or(&mut write);
        }
    }
}
