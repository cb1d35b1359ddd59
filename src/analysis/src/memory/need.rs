//! What a whole step needs in tensors, and whether a change would make it fit.
//!
//! A step has three high points: the start of its backward pass, with all activations; the end,
//! with all gradients; and the optimizer's temporaries.

use gpuwatch_trace::{CensusOptimizer, Stage, StepSize};

use super::breakdown::Breakdown;
use super::census::{TensorGroup, TensorKind};
use super::fits::{fits, margin};
use super::step::{Phase, Step};
use crate::fold::Refused;
use crate::frameworks::Sign;
use crate::frameworks::training::state_copies;
use crate::{Batch, Census, Rehearsal, Trace};

/// How many times what it has taken a pass is taken to need, where nothing says how far it is.
const UNKNOWN_PROGRESS: f64 = 2.5;
/// The last layer's output is copied to float32, normalised and differentiated, so it counts more.
const LAST_LAYER: u64 = 3;

/// What a loss over so many logits takes at its peak, in float32.
fn loss_bytes(logits: u64) -> u64 {
    logits.min(1 << 50) * LAST_LAYER * size_of::<f32>() as u64
}

#[derive(Clone, Copy)]
pub(crate) struct Need {
    /// What tensors can have of the GPU, the allocator's unused cache included.
    pub room: u64,
    /// What is there when a step begins, with any optimizer state that is yet to be made.
    pub fixed: u64,
    /// The part of that which is the batch itself.
    pub input: u64,
    /// What follows the size of the batch: an estimate, and what was seen of it.
    pub scaled: u64,
    pub scaled_seen: u64,
    /// The largest of those tensors.
    pub largest: u64,
    /// Whether that is among the first of its pass, as in a convolutional network.
    pub begins_large: bool,
    /// What a byte of tensors takes of the room, with the gaps that the allocator was seen to leave.
    pub gaps: f64,
    /// The estimate's part for a last layer that had not run.
    pub last_layer: u64,
    /// What is there at the end of the backward pass, and the optimizer's temporaries beyond that.
    pub settled: u64,
    pub temporaries: u64,
    /// Whether a whole forward pass has been seen, in this step or in one that fitted.
    pub whole: bool,
    /// Whether it will need more than was seen, as when something grows.
    pub grows: bool,
    /// The share of `scaled` that is casts of weights, and so the same for any batch.
    pub casts: f64,
}

/// The optimizer that a step is for. That of a model's first step has yet to make its state.
pub(crate) fn optimizer<'a>(breakdown: &'a Breakdown, step: &Step) -> Option<&'a CensusOptimizer> {
    let all = &breakdown
        .ledger
        .census
        .as_ref()?
        .training
        .as_ref()?
        .optimizers;
    all.iter()
        .min_by_key(|one| (one.state >= one.weights) != step.fitted.is_some())
}

/// The state that optimizers which have never stepped will add, but for this step's.
pub(crate) fn yet_to_come(breakdown: &Breakdown, step: &Step) -> u64 {
    let own = optimizer(breakdown, step);
    let training = breakdown.ledger.census.iter().flat_map(|it| &it.training);
    let idle = training
        .flat_map(|it| &it.optimizers)
        .filter(|one| one.state == 0 && own.is_none_or(|own| !std::ptr::eq(own, *one)));
    idle.map(|one| state_copies(&one.name) * one.weights).sum()
}

impl Need {
    pub fn of(
        trace: &Trace,
        refused: &Refused,
        step: &Step,
        breakdown: &Breakdown,
        dominant: Option<&TensorGroup>,
        batch: Option<Batch>,
    ) -> Option<Self> {
        let (size, stage) = (step.size?, step.stage()?);
        let census = breakdown.ledger.census.as_ref();
        let trains = step.phase == Some(Phase::Training);
        let is_largest = |&bytes: &u64| bytes >= size.largest - size.largest / 10;
        let begins_large =
            size.first.iter().take(2).any(is_largest) && size.largest > size.forward / 10;
        // The backward pass of the largest tensor holds its gradient, and that of its input.
        let with_backward = |forward: u64, largest: u64| forward + 2 * largest * u64::from(trains);
        let is_alike = |fitted: &super::step::Fitted| fitted.size.trained == trains;
        let in_loss = (trace.stack(refused.record.site)).is_some_and(|it| it.has(Sign::ClassLoss));
        let logits =
            dominant.filter(|it| it.kind == Some(TensorKind::Logits) && it.marks.is_request);
        let mut last_layer = 0;
        let (scaled, whole) = match (step.fitted.filter(is_alike), stage) {
            (Some(fitted), _) => {
                let before = with_backward(fitted.size.forward, fitted.size.largest);
                (
                    (before.min(fitted.size.peak) as f64 * fitted.times.min(1e4)) as u64,
                    true,
                )
            }
            (_, Stage::Forward | Stage::Other) if trains && logits.is_some() => {
                let logits = logits?;
                let rest = size
                    .forward
                    .saturating_sub(logits.bytes - logits.marks.in_variables.min(logits.bytes));
                let numbers = refused.record.tensor.iter().flat_map(|it| &it.shape);
                let numbers = numbers.fold(1u64, |all, &length| all.saturating_mul(length));
                (rest + loss_bytes(numbers), in_loss)
            }
            // The loss is the end of the forward pass.
            (_, Stage::Forward | Stage::Other) if trains && in_loss => {
                (with_backward(size.forward, size.largest), true)
            }
            (_, Stage::Forward) => {
                let widths = census.and_then(|census| Some(&census.forward.as_ref()?.widths));
                let (rest, last) = match widths.filter(|widths| widths.reached > 0) {
                    Some(widths) => {
                        let share = |width: u64| (width as f64 / widths.reached as f64).min(100.0);
                        (
                            share(widths.left.saturating_sub(widths.last)),
                            share(widths.last * LAST_LAYER),
                        )
                    }
                    None => (UNKNOWN_PROGRESS - 1.0, 0.0),
                };
                last_layer = (size.forward as f64 * last) as u64;
                if let Some(numbers) = census.and_then(Census::logits_to_come) {
                    last_layer = loss_bytes(numbers);
                }
                let forward = (size.forward as f64 * (1.0 + rest)) as u64 + last_layer;
                (with_backward(forward, size.largest), false)
            }
            (_, Stage::Other) => (with_backward(size.forward, size.largest), false),
            (_, Stage::Optimizer) => (
                with_backward(size.forward, size.largest).min(size.peak),
                true,
            ),
            _ => {
                // The model's output may have been freed before the backward pass began.
                let made = breakdown.made_by_backward();
                let kept = breakdown.allocator.tensors.saturating_sub(size.base + made);
                let most = with_backward(size.forward, size.largest);
                // A tensor that came first is differentiated last, when most others have gone.
                let beside = if begins_large {
                    kept.min(2 * size.largest)
                } else {
                    kept
                };
                (
                    with_backward(beside, size.largest).max(size.peak).min(most),
                    true,
                )
            }
        };

        let roles = census
            .map(|census| census.roles.clone())
            .unwrap_or_default();
        let optimizer = optimizer(breakdown, step).filter(|_| trains);
        let (trained, state) = optimizer.map_or((roles.gradients, 0), |it| (it.weights, it.state));
        let whole_state = optimizer.map_or(0, |it| state.max(state_copies(&it.name) * trained));
        let is_first = stage == Stage::Optimizer && step.record?.optimized == 0;
        let (own_before, made_since) = if is_first { (0, state) } else { (state, 0) };
        let fixed = size.base + whole_state - own_before;
        let others = (size.base + made_since).saturating_sub(roles.weights + roles.optimizer);
        let input = batch.map_or(0, |it| it.bytes).min(others).min(size.base);
        let has_gradients = others.saturating_sub(input) >= trained - trained / 10;
        let allocator = &breakdown.allocator;
        Some(Self {
            room: allocator.tensors + allocator.cache + allocator.pending + breakdown.free?,
            fixed,
            input,
            scaled: scaled.clamp(size.forward, 1 << 56),
            scaled_seen: size.forward,
            largest: size.largest,
            begins_large,
            gaps: 1.0,
            last_layer,
            settled: fixed + trained * u64::from(trains && !has_gradients),
            temporaries: trained * u64::from(trains && trace.has(Sign::AdamForEach)),
            whole,
            grows: false,
            casts: (census.map_or(0, |it| it.cast_bytes) as f64 / size.forward.max(1) as f64)
                .min(1.0),
        })
    }

    /// For the card in question, once the job has been run to its end.
    pub fn after(self, rehearsal: &Rehearsal, trace: &Trace, size: &StepSize) -> Self {
        let (room, peaks) = (self.room.saturating_sub(rehearsal.lent), &rehearsal.peaks);
        let scaled = match self.whole {
            true => self.scaled,
            false => peaks.highest.saturating_sub(self.fixed),
        };
        Self {
            room,
            scaled: scaled.max(self.scaled_seen),
            whole: true,
            gaps: rehearsal.gaps,
            // A change to this step may do nothing for another that is too large as well.
            grows: self.grows || peaks.beside(trace, size) > room,
            ..self
        }
    }

    fn peak_with(&self, scaled: u64) -> u64 {
        (self.fixed + scaled).max(self.settled + self.temporaries)
    }

    pub fn estimate(&self) -> u64 {
        self.peak_with(self.scaled)
    }

    /// It needs no less than this.
    pub fn least(&self) -> u64 {
        self.peak_with(self.scaled_seen)
    }

    /// The estimate where a whole pass was seen, and otherwise the bound.
    pub fn figure(&self) -> u64 {
        if self.whole {
            self.estimate()
        } else {
            self.least()
        }
    }

    /// Whether the estimate fits, with so many bytes more.
    pub fn leaves_margin(&self, beyond: u64) -> bool {
        fits(self.estimate() + beyond, self.room) == Some(true)
    }

    /// The same for a step that no allocator has tried. A large block that is freed and then split
    /// cannot serve the next like it, so such a step needs room for another. The blocks of a pass's
    /// first tensors are split by all that follow, so those count twice.
    pub fn would_fit(&self, beyond: u64) -> bool {
        let passes = self.fixed + self.scaled + beyond;
        let spare = self.largest << u8::from(self.begins_large);
        let with_gaps = (passes + spare).max((passes as f64 * self.gaps) as u64);
        self.leaves_margin(beyond) && fits(with_gaps, self.room) == Some(true)
    }

    /// `None` if the trace cannot tell.
    pub fn fits(&self) -> Option<bool> {
        let is_sure = self.whole && !self.grows && self.would_fit(0);
        fits(self.figure(), self.room).filter(|&fits| !fits || is_sure)
    }

    /// How much more room it needs.
    pub fn lack(&self) -> u64 {
        (self.figure() + margin(self.room))
            .saturating_sub(self.room)
            .max(margin(self.room))
    }

    /// Without some of what is there throughout.
    pub fn without(self, bytes: u64) -> Self {
        Self {
            fixed: self.fixed.saturating_sub(bytes),
            input: self.input.min(self.fixed.saturating_sub(bytes)),
            settled: self.settled.saturating_sub(bytes),
            ..self
        }
    }

    /// With memory that another process, or a private pool, gives up.
    pub fn with_room(self, bytes: u64) -> Self {
        let room = self.room + bytes;
        Self { room, ..self }
    }

    /// With a batch that is this share of its size.
    pub fn scaled_by(self, share: f64) -> Self {
        let input = (self.input as f64 * share.min(1.0)) as u64;
        let smaller = Self { input, ..self }.without(self.input - input);
        smaller.times(self.casts + (1.0 - self.casts) * share)
    }

    /// Without some of the step's own tensors.
    pub fn less_scaled(self, bytes: u64) -> Self {
        Self {
            scaled: self.scaled.saturating_sub(bytes),
            scaled_seen: self.scaled_seen.saturating_sub(bytes),
            ..self
        }
    }

    /// The same, where the rest of the pass would have had as large a share of them.
    pub fn without_share(self, bytes: u64) -> Self {
        self.times(1.0 - bytes as f64 / self.scaled_seen.max(1) as f64)
    }

    fn times(self, factor: f64) -> Self {
        let scale = |bytes: u64| (bytes as f64 * factor.clamp(0.0, 1.0)) as u64;
        Self {
            scaled: scale(self.scaled),
            scaled_seen: scale(self.scaled_seen),
            largest: scale(self.largest),
            ..self
        }
    }
}
