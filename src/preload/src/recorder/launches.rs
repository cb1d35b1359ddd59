//! The count of launches on each GPU.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

use gpuwatch_trace::Ordinal;

use super::{Call, Recorder, zeros};
use crate::system::hot::rarely;
use crate::system::thread::Thread;

/// Launches on GPUs past this ordinal are not counted.
pub const MOST_GPUS: usize = 256;
/// So many counts lie in the recorder's own page.
const NEAR: usize = 16;

#[repr(C, align(64))]
pub struct Counts {
    /// Changes whenever a handle may mean another context, which empties the threads' caches.
    /// Each launch reads it, so it lies beside the counts.
    pub context_epoch: AtomicU32,
    near: [AtomicU64; NEAR],
    far: Box<[AtomicU64]>,
}

impl Counts {
    pub fn new() -> Self {
        Self {
            context_epoch: AtomicU32::new(1),
            near: Default::default(),
            far: zeros(MOST_GPUS - NEAR),
        }
    }

    #[inline(always)]
    fn counter(&self, gpu: Ordinal) -> Option<&AtomicU64> {
        if (gpu as usize) < NEAR {
            return Some(&self.near[gpu as usize]);
        }
        rarely();
        self.far.get(gpu as usize - NEAR)
    }

    #[inline(always)]
    fn add(&self, gpu: Ordinal) {
        if let Some(count) = self.counter(gpu) {
            count.fetch_add(1, Relaxed);
        }
    }

    pub fn on(&self, gpu: Ordinal) -> u64 {
        self.counter(gpu).map_or(0, |count| count.load(Relaxed))
    }

    pub fn total(&self) -> u64 {
        let counts = self.near.iter().chain(&self.far);
        counts.fold(0, |total, count| total.wrapping_add(count.load(Relaxed)))
    }
}

impl Recorder {
    /// Counts a launch if the thread's context is the one that it last used, and says whether it
    /// did. It cannot allocate or panic, and so needs no guard around it.
    #[inline(always)]
    pub fn launched_as_before(&self, thread: &Thread) -> bool {
        let handle = thread.keeping_errno(|| thread.contexts.current());
        let epoch = self.launches.context_epoch.load(Acquire);
        let context = thread.contexts.cached(epoch, handle);
        context
            .map(|context| self.launches.add(context.gpu))
            .is_some()
    }
}

impl Call {
    pub fn launched(&self) {
        if let Some(context) = self.current_context() {
            self.recorder.launches.add(context.gpu);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_has_a_count_of_its_own() {
        let counts = Counts::new();
        for gpu in 0..300 {
            (0..=gpu).for_each(|_| counts.add(gpu));
        }
        for gpu in 0..300 {
            assert_eq!(
                counts.on(gpu),
                if gpu < 256 { u64::from(gpu) + 1 } else { 0 }
            );
        }
        assert_eq!(counts.total(), 256 * 257 / 2);
    }
}
