//! What a group of tensors is. A kind rests on the operator that made it and on the dimensions that
//! it shares with weights, never on a variable's name or on a shape alone.

use gpuwatch_trace::TensorRole;

use super::groups::{TensorGroup, TensorKind};
use crate::Trace;
use crate::frameworks::Sign;
use crate::frameworks::pytorch::{HALVES, Operation, SINGLE};

/// A head has more than this many outputs for each input. A fused projection has up to as many.
const WIDEST_LAYER: u64 = 4;
/// A head's weight is alone of its shape, or beside the embedding's. A copy of the model has two more.
const MOST_HEADS: u64 = 4;
/// Fewer positions than this are more likely a small matrix of some other sort.
const LEAST_POSITIONS: u64 = 16;
/// With fewer casts than this for each weight, one of them may be an activation of the same shape.
const LEAST_CASTS: u64 = 3;

/// A model's groups of matrices, and what else the job is seen to do.
struct Model<'g> {
    matrices: Vec<(&'g TensorGroup, [u64; 2])>,
    groups: &'g [TensorGroup],
    has_class_loss: bool,
}

impl TensorGroup {
    /// Whether it is part of a model or of its optimizer.
    pub(crate) fn is_a_models(&self) -> bool {
        !matches!(
            self.role,
            None | Some(TensorRole::Activations | TensorRole::Other)
        )
    }

    fn is_computed(&self) -> bool {
        !self.is_a_models() && (self.dtype == SINGLE || HALVES.contains(&self.dtype.as_str()))
    }

    fn is_shaped_like(&self, [outputs, inputs]: [u64; 2]) -> bool {
        self.shape == [outputs, inputs] || self.shape == [inputs, outputs]
    }

    fn went_through(&self, operation: Operation) -> bool {
        [self.marks.made, self.marks.saved].contains(&Some(operation))
    }
}

impl<'g> Model<'g> {
    fn new(trace: &Trace, groups: &'g [TensorGroup]) -> Self {
        let weights = groups
            .iter()
            .filter(|it| it.role == Some(TensorRole::Weights));
        Self {
            matrices: weights
                .filter_map(|it| Some((it, it.shape[..].try_into().ok()?)))
                .collect(),
            groups,
            has_class_loss: trace.has(Sign::ClassLoss),
        }
    }

    /// How many float32 weights have a shape, and how many 16-bit casts.
    fn casts(&self, shape: [u64; 2]) -> (u64, u64) {
        let weights = self.matrices.iter().map(|it| it.0);
        let weights = weights.filter(|it| it.dtype == SINGLE && it.is_shaped_like(shape));
        let casts = self.groups.iter().filter(|it| is_cast(it, shape));
        (
            weights.map(|it| it.count).sum(),
            casts.map(|it| it.count).sum(),
        )
    }

    /// A cell's weights are all cast as often as each other. Activations match one at most.
    fn are_weight_copies(&self, group: &TensorGroup) -> bool {
        let repeats = |shape, times: u64| {
            let (weights, casts) = self.casts(shape);
            weights > 0 && casts >= weights.saturating_mul(times)
        };
        let size = |[outputs, inputs]: [u64; 2]| outputs.saturating_mul(inputs);
        self.matrices.iter().any(|&(_, shape)| {
            let is_peer = |it: &&(&TensorGroup, [u64; 2])| {
                size(it.1) >= size(shape) / 2 && self.casts(it.1).1 > 0
            };
            is_cast(group, shape)
                && repeats(shape, LEAST_CASTS)
                && self
                    .matrices
                    .iter()
                    .filter(is_peer)
                    .all(|it| repeats(it.1, 2))
        })
    }

    /// For logits, the dimension that has the words or classes. A loss may take it first.
    fn classes(&self, group: &TensorGroup) -> Option<u64> {
        let (_, inner) = group.shape.split_first()?;
        let looked_at = if group.went_through(Operation::ClassLoss) {
            inner.len()
        } else {
            1
        };
        let mut lengths = inner.iter().copied().rev().take(looked_at);
        lengths.find(|&length| self.are_logits(group, length))
    }

    /// Whether a dimension is the outputs of a head: a wide layer that no other layer follows.
    fn are_logits(&self, group: &TensorGroup, classes: u64) -> bool {
        let heads = || self.matrices.iter().filter(|it| it.1[0] == classes);
        let is_head = heads().any(|it| classes > it.1[1].saturating_mul(WIDEST_LAYER))
            && heads().map(|it| it.0.count).sum::<u64>() <= MOST_HEADS
            && heads().all(|it| !group.is_shaped_like(it.1))
            && self.matrices.iter().all(|it| it.1[1] != classes);
        let mut alike = self.groups.iter().filter(|it| it.shape.contains(&classes));
        let are_scores = self.has_class_loss
            || heads().any(|it| it.0.marks.embedding)
            || alike.any(|it| {
                it.went_through(Operation::Softmax) || it.went_through(Operation::ClassLoss)
            });
        is_head && are_scores
    }

    /// Whether they are a batch of products, or their softmax, of positions by positions.
    fn are_scores(&self, group: &TensorGroup) -> bool {
        let [_, .., queries, keys] = group.shape[..] else {
            return false;
        };
        let is_width = |length| self.matrices.iter().any(|it| it.1.contains(&length));
        let by_softmax = group.marks.made == Some(Operation::Softmax);
        let in_attention =
            group.marks.in_attention || group.marks.made == Some(Operation::Attention);
        // Queries and keys come from two square layers, or from one that is fused.
        let is_projection = |&(weight, [outputs, inputs]): &(&TensorGroup, [u64; 2])| {
            outputs == inputs && weight.count >= 2
                || [2, 3].map(|n| inputs.saturating_mul(n)).contains(&outputs)
        };
        let is_product = (by_softmax || group.marks.made == Some(Operation::Product))
            && self.matrices.iter().any(is_projection);
        // A product with the values ends in a head's width, which is less than its positions.
        let are_positions = match queries == keys {
            true => !is_width(keys) || by_softmax || in_attention,
            false => by_softmax && !is_width(keys),
        };
        queries.min(keys) >= LEAST_POSITIONS && are_positions && (in_attention || is_product)
    }

    fn kind_of(&self, group: &TensorGroup) -> Option<TensorKind> {
        if group.role == Some(TensorRole::Weights) {
            let is_half = |it: &TensorGroup| it.is_computed() && it.dtype != SINGLE;
            let is_wasted = group.marks.frozen && group.dtype == SINGLE;
            return (is_wasted && self.groups.iter().any(is_half))
                .then_some(TensorKind::FrozenWeights);
        }
        let caches = self
            .groups
            .iter()
            .filter(|it| it.marks.lengthens && it.shape.len() >= 3);
        match group {
            _ if !group.is_computed() => None,
            _ if group.marks.lengthens && group.shape.len() >= 3 => {
                (caches.map(|it| it.count).sum::<u64>() >= 2).then_some(TensorKind::KvCache)
            }
            _ if self.are_weight_copies(group) => Some(TensorKind::WeightCopies),
            _ if self.classes(group).is_some() => Some(TensorKind::Logits),
            _ => {
                // Their masked, scaled and cast copies have the same positions.
                let size =
                    |it: &TensorGroup| it.shape.iter().fold(1u64, |n, &d| n.saturating_mul(d));
                let is_alike = |it: &&TensorGroup| {
                    size(it) == size(group) && it.shape.last() == group.shape.last()
                };
                let mut alike = self.groups.iter().filter(is_alike);
                let is_own = |it: &TensorGroup| it.is_computed() && self.are_scores(it);
                let is_paired = matches!(group.shape[..], [_, .., queries, keys] if queries.min(keys) >= LEAST_POSITIONS);
                (is_paired && alike.any(is_own)).then_some(TensorKind::AttentionScores)
            }
        }
    }
}

fn is_cast(group: &TensorGroup, shape: [u64; 2]) -> bool {
    group.is_computed()
        && group.dtype != SINGLE
        && group.is_shaped_like(shape)
        && (group.marks.is_request || matches!(group.marks.made, None | Some(Operation::Cast)))
}

/// Gives each group its kind.
pub(super) fn label(trace: &Trace, groups: &mut [TensorGroup]) {
    let model = Model::new(trace, groups);
    let kinds = Vec::from_iter(
        groups
            .iter()
            .map(|it| (model.kind_of(it), model.classes(it))),
    );
    for (group, (kind, classes)) in groups.iter_mut().zip(kinds) {
        (group.kind, group.marks.classes) = (kind, classes.unwrap_or(0));
    }
}

/// The bytes in 16-bit casts of weights, which do not follow the size of the batch.
pub(super) fn cast_bytes(trace: &Trace, groups: &[TensorGroup]) -> u64 {
    let model = Model::new(trace, groups);
    let of_weight = |group: &&TensorGroup| {
        let mut singles = model.matrices.iter().filter(|it| it.0.dtype == SINGLE);
        singles.any(|it| is_cast(group, it.1))
    };
    groups
        .iter()
        .filter(of_weight)
        .map(|group| group.bytes)
        .sum()
}

/// The most bytes that one kind, or else one shape and type, accounts for.
pub(super) fn dominant(groups: &[TensorGroup]) -> Option<TensorGroup> {
    let with_its_like = |group: &TensorGroup| {
        let is_alike = |other: &&TensorGroup| {
            let same_form = (&other.shape, &other.dtype) == (&group.shape, &group.dtype);
            let same_use = other.role == group.role || !other.is_a_models() && !group.is_a_models();
            other.kind == group.kind && (group.kind.is_some() || same_form && same_use)
        };
        TensorGroup::join(groups.iter().filter(is_alike))
    };
    let all = groups.iter().filter_map(with_its_like);
    all.max_by_key(|group| (group.bytes, group.kind.is_some()))
}
