//! Ways to make a step fit, each with what the step needs after it. `settings` has their words.

use gpuwatch_trace::{CensusOptimizer, Stage, TensorRole};

use super::Remedy;
use super::settings::{Change, say};
use crate::frameworks::Sign;
use crate::frameworks::training::{Settings, can_fuse, settings, state_copies};
use crate::memory::census::{TensorGroup, TensorKind};
use crate::memory::evidence::Evidence;
use crate::memory::need::{self, Need};
use crate::memory::step::Phase;
use crate::words::MIB;

/// A change is offered only if it saves one part in this many of the step.
const LEAST_SHARE: u64 = 50;
/// Where the batch is not known, it is divided by no more than this.
const MOST_PARTS: u64 = 256;
/// A larger first dimension is no batch.
const MOST_SAMPLES: u64 = 1 << 22;
/// A pass that was seen only in part is given one part in this many more than its estimate.
const UNSEEN: u64 = 3;
/// What autocast was seen to halve is scaled up by no more than this for the rest of the pass, which
/// may be of other kinds of layer.
const MOST_UNSEEN: f64 = 1.25;
/// Logits are computed for this many positions at a time, or for fewer that take this much.
const CHUNK: u64 = 256;
const CHUNK_BYTES: u64 = 128 * MIB;
/// A loss has this many float32 copies of its logits at the start of its backward pass.
const LOGIT_COPIES: u64 = 4;

/// A change, and what a step needs once it is made.
type Plan<'e> = Option<(Change<'e>, Need)>;

struct Planner<'e> {
    evidence: &'e Evidence<'e>,
    need: Need,
    trains: bool,
    optimizer: Option<&'e CensusOptimizer>,
    settings: &'static Settings,
}

fn settings_of(evidence: &Evidence) -> &'static Settings {
    settings(|sign| evidence.pass().is_some_and(|stack| stack.has(sign)))
}

/// The positions in a chunk of logits, and its bytes in float32.
fn chunk(logits: &TensorGroup) -> (u64, u64) {
    let each = logits.marks.classes.max(1) * size_of::<f32>() as u64;
    let positions = 1 << (CHUNK_BYTES / each).clamp(1, CHUNK).ilog2();
    (positions, positions * each)
}

/// The change that a kind of tensor calls for.
fn change_for<'e>(group: &'e TensorGroup) -> Option<Change<'e>> {
    Some(match group.kind? {
        TensorKind::Logits => Change::FewerLogits {
            chunk: chunk(group).0,
        },
        TensorKind::AttentionScores => Change::FusedAttention,
        TensorKind::WeightCopies => Change::CastOnce {
            dtype: &group.dtype,
        },
        TensorKind::FrozenWeights => Change::HalveFrozenWeights,
        TensorKind::KvCache => Change::FewerTokens {
            shape: &group.shape,
        },
    })
}

impl<'e> Planner<'e> {
    fn new(evidence: &'e Evidence, need: Need) -> Self {
        let trains = evidence.step.phase == Some(Phase::Training);
        Self {
            evidence,
            need,
            trains,
            optimizer: need::optimizer(&evidence.breakdown, &evidence.step).filter(|_| trains),
            settings: settings_of(evidence),
        }
    }

    fn groups(&self) -> impl Iterator<Item = &'e TensorGroup> + use<'e> {
        self.evidence.census().into_iter().flat_map(|it| &it.groups)
    }

    fn largest_weight(&self) -> u64 {
        let weights = self
            .groups()
            .filter(|it| it.role == Some(TensorRole::Weights));
        weights.map(TensorGroup::bytes_each).max().unwrap_or(0)
    }

    fn for_kind(&self) -> Plan<'e> {
        let (group, need) = (self.evidence.dominant.as_ref()?, self.need);
        let after = match group.kind? {
            TensorKind::Logits => {
                // The logits come last, so the rest of the pass has been seen.
                let held = self.evidence.breakdown.allocator.tensors;
                let request = self
                    .evidence
                    .refused
                    .tensor_bytes
                    .filter(|_| group.marks.is_request);
                let logits = group.bytes.saturating_sub(request.unwrap_or(0));
                let made = self.evidence.breakdown.made_by_backward();
                let rest = held.saturating_sub(self.evidence.step.size?.base + logits + made);
                let chunk = chunk(group).1 * LOGIT_COPIES;
                // The head's gradient is summed over the chunks, beside one chunk's own and a cast.
                let head = self.largest_weight() * 3 * u64::from(self.evidence.has_gradients());
                Need {
                    scaled: rest + chunk + head,
                    scaled_seen: rest + chunk + head,
                    largest: chunk / LOGIT_COPIES,
                    ..need
                }
            }
            TensorKind::AttentionScores => need.without_share(group.bytes),
            TensorKind::WeightCopies => {
                let weights = self
                    .evidence
                    .training()
                    .map_or(0, |it| it.single_weights / 2);
                need.without_share(group.bytes.saturating_sub(weights))
            }
            TensorKind::FrozenWeights => {
                let casts = self.evidence.census()?.cast_bytes;
                need.without(group.bytes / 2).without_share(casts)
            }
            TensorKind::KvCache => return None,
        };
        Some((change_for(group)?, after))
    }

    /// The largest batch that fits or, where its size is not known, the largest such fraction.
    fn smaller_batch(&self) -> Plan<'e> {
        let (need, batch) = (
            self.need,
            self.evidence
                .batch
                .map(|it| it.samples)
                .filter(|&it| it <= MOST_SAMPLES),
        );
        let passes = |share: f64| Need {
            settled: 0,
            temporaries: 0,
            ..need.scaled_by(share)
        };
        let fits_with = |share: f64, gradients: u64| {
            let unseen = if need.whole {
                0
            } else {
                passes(share).scaled / UNSEEN
            };
            passes(share).would_fit(gradients + unseen)
        };
        let largest = |gradients| match batch {
            Some(from) => (1..from)
                .rev()
                .map(|to| to as f64 / from as f64)
                .find(|&it| fits_with(it, gradients)),
            None => (2..=MOST_PARTS)
                .map(|parts| 1.0 / parts as f64)
                .find(|&it| fits_with(it, gradients)),
        };
        // Accumulating keeps the gradients through every pass. It is not worth half the batch.
        let (alone, beside) = (largest(0), largest(need.settled - need.fixed));
        let beside = beside.filter(|&share| Some(share * 2.0) >= alone);
        let one_sample = batch.filter(|&from| from > 1).map(|from| 1.0 / from as f64);
        let one_sample = one_sample.filter(|&share| passes(share).estimate() <= need.room);
        let accumulates = self.trains && (beside.is_some() || alone.is_none());
        let (change, share) = match (batch, beside.or(alone).or(one_sample)) {
            (Some(from), Some(share)) => {
                let to = (from as f64 * share).round() as u64;
                (
                    Change::SmallerBatch {
                        from,
                        to,
                        accumulates,
                    },
                    share,
                )
            }
            (None, share) => {
                let parts = (1.0 / share?).round() as u64;
                (Change::DivideBatch { parts, accumulates }, share?)
            }
            (Some(batch), None) => {
                let parts = (2..=MOST_PARTS).find(|&parts| fits_with(1.0 / parts as f64, 0))?;
                (Change::SmallerSamples { parts, batch }, 1.0 / parts as f64)
            }
        };
        Some((change, need.scaled_by(share)))
    }

    fn checkpointing(&self) -> Plan<'e> {
        let (evidence, need) = (self.evidence, self.need);
        let blocks = evidence.census()?.blocks.as_ref().filter(|_| self.trains)?;
        let is_idle = evidence.training().is_some_and(|it| it.idle_checkpointing);
        // A block that runs twice updates its batch statistics twice, and a replica of
        // `DataParallel` would call the original's.
        let does_harm = evidence.trace.has(Sign::DataParallel)
            || evidence.training().is_some_and(|it| it.batch_statistics);
        if !is_idle && (does_harm || evidence.trace.has(Sign::Checkpoint)) {
            return None;
        }
        // Each block keeps its input, which is like the tensors that the blocks have the most of.
        let each = TensorGroup::bytes_each;
        let in_blocks = || {
            let is_large = |it: &&TensorGroup| it.bytes >= blocks.activations / LEAST_SHARE;
            let saved = self
                .groups()
                .filter(|it| it.role == Some(TensorRole::Activations));
            saved
                .filter(is_large)
                .filter(|it| it.count > blocks.count / 2)
        };
        let commonest = in_blocks().max_by_key(|it| it.count).map_or(0, each);
        let input = commonest.max(*evidence.step.size?.first.first()?);
        let inputs = input.saturating_mul(blocks.count).min(1 << 50);
        // One is computed again at a time, and its largest tensor then has two gradients beside it.
        let gradients = 2 * in_blocks().map(each).max().unwrap_or(0);
        let again = (blocks.activations / blocks.count).min(need.scaled_seen) + gradients;
        let outside = need.scaled.saturating_sub(blocks.activations);
        let saved = (blocks.activations).checked_sub(inputs + again.saturating_sub(outside))?;
        let mut after = need.less_scaled(saved);
        after.grows |= !blocks.are_alike;
        if !need.whole && evidence.step.stage()? == Stage::Forward {
            // The blocks that had not run will save as much.
            let body = need.scaled.saturating_sub(need.last_layer) as f64;
            let share = (saved as f64 / need.scaled_seen.max(1) as f64).min(1.0);
            after.scaled = need.scaled - (body * share) as u64;
        }
        let list = &blocks.list;
        Some((
            if is_idle {
                Change::TrainMode
            } else {
                Change::Checkpoint { list }
            },
            after,
        ))
    }

    fn precision(&self) -> Plan<'e> {
        let training = self.evidence.training().filter(|it| !it.has_halves)?;
        let half = training.single_weights / 2;
        if !self.trains {
            let after = self.need.without(half).scaled_by(0.5);
            let predicts = !self.evidence.has_gradients() || self.evidence.predicts;
            return (half > 0 && predicts).then_some((Change::LessPrecision, after));
        }
        // A step that fitted shows how much of the pass was still to come.
        let (step, is_plain) = (
            &self.evidence.step,
            self.evidence
                .dominant
                .as_ref()
                .is_none_or(|it| it.kind.is_none()),
        );
        let fitted = step
            .fitted
            .filter(|_| is_plain && step.stage() == Some(Stage::Forward));
        let whole = fitted.map_or(0.0, |it| it.size.forward as f64 * it.times);
        let times = (whole / self.need.scaled_seen.max(1) as f64).clamp(1.0, MOST_UNSEEN);
        // Autocast keeps a 16-bit copy of each weight for the backward pass.
        let saved = ((training.halvable as f64 * times) as u64 / 2).checked_sub(half)?;
        Some((Change::MixedPrecision, self.need.less_scaled(saved)))
    }

    fn lean_step(&self) -> Plan<'e> {
        let optimizer = &self.optimizer.filter(|it| can_fuse(&it.name))?.name;
        // One weight at a time still takes two temporaries of its size.
        let temporaries = 2 * self.largest_weight() * u64::from(!self.settings.lean_step.1);
        Some((
            Change::LeanStep { optimizer },
            Need {
                temporaries,
                ..self.need
            },
        ))
    }

    /// Where the optimizer's step and the passes are each too large, neither change helps alone.
    fn lean_step_and_smaller_batch(&self) -> Option<Vec<Remedy>> {
        let ((lean, after), need) = (self.lean_step()?, self.need);
        let are_both_too_large =
            need.settled - need.input + need.temporaries > need.room && after.fits() == Some(false);
        let next = Self {
            need: after,
            ..*self
        };
        let batch = next
            .smaller_batch()
            .filter(|it| are_both_too_large && it.1.estimate() <= need.room)?;
        let first = Remedy {
            saves_bytes: None,
            ..self.weighed((lean, after))
        };
        Some(vec![first, then(next.weighed(batch))])
    }

    fn state(&self) -> u64 {
        let whole = |it: &CensusOptimizer| it.state.max(state_copies(&it.name) * it.weights);
        self.optimizer.map_or(0, whole)
    }

    fn smaller_optimizer(&self) -> Plan<'e> {
        let (CensusOptimizer { name, weights, .. }, state) = (self.optimizer?, self.state());
        let saved = state.checked_sub(self.settings.smaller_state * weights)?;
        let after = Need {
            temporaries: 0,
            ..self.need.without(saved)
        };
        (saved > 0).then_some((Change::SmallerOptimizer { name, state }, after))
    }

    /// Over the ranks that the job has.
    fn sharding(&self) -> Plan<'e> {
        let (census, optimizer, ranks) = (
            self.evidence.census()?,
            self.optimizer?,
            self.evidence.ranks,
        );
        let is_sharded = census.modules.iter().any(|one| one.sharded);
        if ranks < 2 || is_sharded || self.evidence.trace.has(Sign::Sharding) {
            return None;
        }
        let others = |bytes: u64| bytes - bytes / ranks;
        let mut after = self
            .need
            .without(others(census.roles.weights + self.state()));
        after.settled = after
            .settled
            .saturating_sub(others(optimizer.weights))
            .max(after.fixed);
        after.temporaries /= ranks;
        // What it gathers at a time depends on how the model is wrapped.
        after.grows = true;
        Some((Change::Shard { ranks }, after))
    }

    fn weighed(&self, (change, after): (Change, Need)) -> Remedy {
        let remedy = say(self.evidence, self.settings, change).weighed(&self.need, &after);
        // The steps that follow may add to a store.
        let enough = remedy.enough.filter(|_| self.evidence.store().is_none());
        Remedy { enough, ..remedy }
    }
}

/// The changes that are not estimated to fall short, or else that it needs more memory.
///
/// One that costs the job nothing comes first. Then come those that are enough, the least
/// intrusive first.
pub(crate) fn for_step(evidence: &Evidence, need: Option<Need>) -> Vec<Remedy> {
    let Some(planner) = need.map(|need| Planner::new(evidence, need)) else {
        return Vec::new();
    };
    let need = planner.need;
    if let Some(both) = planner.lean_step_and_smaller_batch() {
        return both;
    }
    let plans = [
        planner.for_kind(),
        planner.lean_step(),
        planner.smaller_batch(),
        planner.checkpointing(),
        planner.precision(),
        planner.sharding(),
        planner.smaller_optimizer(),
    ];
    let mut plans = Vec::from_iter(plans.into_iter().flatten());
    plans.retain(|(change, after)| {
        // An estimate from part of a pass is too rough to rule out the change that costs nothing.
        let figure = if change.is_free() {
            after.figure()
        } else {
            after.estimate()
        };
        figure <= after.room && after.estimate() + need.estimate() / LEAST_SHARE < need.estimate()
    });
    // Beside a change that is enough, one that would leave no margin is not worth a try.
    if plans.iter().any(|plan| plan.1.fits() == Some(true)) {
        plans.retain(|(change, after)| change.is_free() || after.leaves_margin(0));
    }
    plans.sort_by_key(|(change, after)| (!change.is_free(), after.fits() != Some(true)));
    let mut all = Vec::from_iter(plans.into_iter().map(|plan| planner.weighed(plan)));
    if all.is_empty() {
        all.push(say(evidence, planner.settings, Change::MoreMemory { need }));
    }
    all
}

/// The remedy for the tensors that take the most, if they are of a known kind.
pub(crate) fn for_kind(evidence: &Evidence) -> Option<Remedy> {
    let change = change_for(evidence.main_group()?)?;
    let planner = evidence.need.map(|need| Planner::new(evidence, need));
    let weighed = planner.and_then(|planner| Some(planner.weighed(planner.for_kind()?)));
    weighed.or_else(|| Some(say(evidence, settings_of(evidence), change)))
}

/// The remedy for a key-value cache that has filled the GPU.
pub(crate) fn for_cache(evidence: &Evidence) -> Option<Remedy> {
    let is_cache = evidence.dominant.as_ref()?.kind == Some(TensorKind::KvCache);
    for_kind(evidence).filter(|_| is_cache)
}

/// The remedy for an input that is far larger than any that fitted.
pub(crate) fn for_larger_input(evidence: &Evidence) -> Option<Remedy> {
    let (need, fitted) = evidence.need.zip(evidence.step.outgrew())?;
    let (after, times) = (need.scaled_by(1.0 / fitted.times), fitted.times);
    let mut remedy = Planner::new(evidence, need).weighed((Change::SmallerInput { times }, after));
    // That size has been tried, if nothing else has grown since.
    if fitted.size.peak + after.fixed <= after.room && !after.grows {
        remedy.enough = remedy.enough.or(Some(true));
    }
    Some(remedy)
}

/// A remedy that is to follow another.
fn then(remedy: Remedy) -> Remedy {
    Remedy {
        text: format!("then {}", remedy.text),
        enough: None,
        ..remedy
    }
}

/// A cause's own fix, which frees so many bytes. If the step is still too large, what to do next.
pub(crate) fn freeing(
    evidence: &Evidence,
    fix: Remedy,
    bytes: u64,
    after: Option<Need>,
) -> Vec<Remedy> {
    let (saves_bytes, enough) = (Some(bytes), after.and_then(|after| after.fits()));
    let next = for_step(evidence, after.filter(|_| enough == Some(false)));
    let next = next.into_iter().take(1).map(then);
    [Remedy {
        saves_bytes,
        enough,
        ..fix
    }]
    .into_iter()
    .chain(next)
    .collect()
}

/// For a pass that only predicts. It frees what `other` does, and the running pass's graph too.
pub(crate) fn no_grad(other: Option<&Remedy>) -> Remedy {
    let text = "gradients are on in this pass: if it only predicts, turn them off";
    Remedy {
        saves_bytes: other.and_then(|it| it.saves_bytes),
        at_least: other.is_some(),
        enough: other.and_then(|it| it.enough).filter(|&enough| enough),
        ..Remedy::new(text, Some("with torch.no_grad():".into())).named("no-grad")
    }
}
