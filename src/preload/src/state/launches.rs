//! The count of launches on each GPU.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpuwatch_trace::Ordinal;

/// Launches on GPUs past this ordinal are not counted.
pub const MOST_GPUS: usize = 256;

pub struct Launches([AtomicU64; MOST_GPUS]);

impl Launches {
    pub fn new() -> Self {
        Self([const { AtomicU64::new(0) }; MOST_GPUS])
    }

    #[inline(always)]
    pub fn add(&self, gpu: Ordinal) {
        if let Some(count) = self.0.get(gpu as usize) {
            count.fetch_add(1, Relaxed);
        }
    }

    pub fn on(&self, gpu: Ordinal) -> u64 {
        let count = self.0.get(gpu as usize);
        count.map_or(0, |count| count.load(Relaxed))
    }

    pub fn total(&self) -> u64 {
        let counts = self.0.iter().map(|count| count.load(Relaxed));
        counts.fold(0, u64::wrapping_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gpu_has_a_count_of_its_own() {
        let counts = Launches::new();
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
