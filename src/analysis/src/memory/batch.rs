//! The batch of the step that was refused.

use gpuwatch_trace::{StepSize, TensorRole};

use super::census::Request;
use crate::words::distinct;
use crate::{Batch, Census, Rehearsal};

/// Once a model's call has returned: the first dimension on which the job's plain tensors agree, if
/// what the step computed has it too.
fn by_agreement(census: &Census, request: Option<&Request>) -> Option<u64> {
    let lengths = |role| {
        let groups = census.groups.iter().filter(move |it| it.role == role);
        groups.filter_map(|it| it.shape.first())
    };
    let asked = request.and_then(|it| it.shape.as_ref()?.first());
    let computed = Vec::from_iter(lengths(Some(TensorRole::Activations)).chain(asked));
    let inputs = lengths(None).filter(|&&it| it > 1 && computed.iter().any(|&own| own % it == 0));
    match distinct(inputs)[..] {
        [&samples] => Some(samples),
        _ => None,
    }
}

/// A rehearsal's step is the one that was refused before, if it began with as large tensors.
pub(super) fn of(
    census: &Census,
    request: Option<&Request>,
    size: &StepSize,
    rehearsal: Option<&Rehearsal>,
) -> Option<Batch> {
    let (input, first) = (
        &census.training.as_ref()?.input,
        size.first.first().copied(),
    );
    let batch = |samples, bytes| Batch {
        samples,
        bytes,
        first,
    };
    if let Some(&samples) = input.first() {
        let like_it = census.groups.iter().filter(|it| it.shape == *input);
        let bytes = like_it.map(|it| it.bytes_each()).min();
        return Some(batch(samples, bytes.unwrap_or(0)));
    }
    let earlier = rehearsal.and_then(|it| it.batch.filter(|batch| batch.first == first));
    earlier.or_else(|| Some(batch(by_agreement(census, request)?, 0)))
}
