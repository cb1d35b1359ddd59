//! One page of code and one of data for the hooks that run for every tensor and launch.
//!
//! Between two of them the job runs so much that their pages have left the processor's address
//! cache. Each page that they touch then costs more than the work that they do there. What they
//! need is therefore linked into the sections `.hot_code` and `.hot_data`. The single words that
//! every such hook reads share one cache line, `.hot_words`, which follows the data.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

std::arch::global_asm!(
    ".pushsection .hot_code, \"ax\", %progbits",
    ".balign 4096",
    ".popsection",
    ".pushsection .hot_data, \"aw\", %progbits",
    ".balign 4096",
    ".popsection",
    ".pushsection .hot_words, \"aw\", %progbits",
    ".balign 64",
    ".popsection",
);

/// Room in a static for a value that is made at run time, and nearly always only once.
pub struct Slot<T> {
    value: UnsafeCell<MaybeUninit<T>>,
    taken: AtomicBool,
}

// SAFETY: the slot never reads its value. The one caller that fills it gets the only reference.
unsafe impl<T> Sync for Slot<T> {}

impl<T> Slot<T> {
    pub const fn new() -> Self {
        Self {
            value: UnsafeCell::new(MaybeUninit::zeroed()),
            taken: AtomicBool::new(false),
        }
    }

    /// Keeps a value for good: the first here, and later ones on the heap.
    #[inline(always)]
    pub fn keep(&'static self, value: T) -> &'static T {
        let place = if self.taken.swap(true, Relaxed) {
            Box::leak(Box::new_uninit())
        } else {
            // SAFETY: only one caller ever finds the slot free.
            unsafe { &mut *self.value.get() }
        };
        place.write(value)
    }
}

/// Marks the branch that calls it as rare, so that the usual one is laid out with no jump.
#[cold]
#[inline(always)]
pub fn rarely() {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_value_leaves_the_first_as_it_is() {
        static SLOT: Slot<[u64; 3]> = Slot::new();
        let kept = [1, 2, 3].map(|number| SLOT.keep([number; 3]));
        assert_eq!(kept, [&[1; 3], &[2; 3], &[3; 3]]);
        assert_eq!(kept[0].as_ptr(), SLOT.value.get().cast_const().cast());
    }
}
