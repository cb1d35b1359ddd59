//! The one test of whether something fits. Causes, remedies and `gpuwatch fit` all use it.

/// What must stay free of `room` before anything is said to fit in it: a fourteenth.
///
/// An allocator leaves gaps between its blocks, and a figure for a changed job is an estimate.
pub fn margin(room: u64) -> u64 {
    room / 14
}

/// Whether `needed` bytes fit in `room`. `None` if they do, but only without the margin.
pub fn fits(needed: u64, room: u64) -> Option<bool> {
    match room.checked_sub(needed) {
        None => Some(false),
        Some(spare) => (spare >= margin(room)).then_some(true),
    }
}
