//! What the steps in which a holder's tensors were made say of it.

use gpuwatch_trace::Born;

/// Two steps' tensors are alive in many a healthy loop: the last one's result, and this one's.
const LEAST_STEPS: u32 = 3;

/// The steps from one of its tensors to the next.
pub(super) fn spacing(born: Born) -> f64 {
    f64::from(born.oldest.saturating_sub(born.newest)) / f64::from(born.steps.max(2) - 1)
}

/// Whether it has tensors from many steps, and is still adding more than it lets go of. A full
/// ring, or a buffer that has been as full before, is not.
pub(super) fn is_gathering(born: Born) -> bool {
    born.steps >= LEAST_STEPS && f64::from(born.since_gain) <= 3.0 * spacing(born) + 1.0
}

/// Whether its tensors are new, and step after step have been larger than those that they replaced.
pub(super) fn is_lengthening(born: Born) -> bool {
    born.steps < LEAST_STEPS && born.gains >= LEAST_STEPS && born.since_gain.max(born.newest) <= 1
}

/// Whether it has a tensor from before the last few steps.
pub(super) fn is_old(born: Born) -> bool {
    born.oldest >= LEAST_STEPS
}
