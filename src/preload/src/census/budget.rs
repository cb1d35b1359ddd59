//! The time that a census has, and whether it has had to leave anything out.

use std::cell::Cell;

use crate::sys::now;

/// Reading the clock costs about as much as looking at an object.
const STEPS_A_LOOK: u32 = 64;

pub struct Budget {
    deadline: Cell<u64>,
    steps: Cell<u32>,
    complete: Cell<bool>,
}

impl Budget {
    pub fn until(deadline: u64) -> Self {
        Self {
            deadline: deadline.into(),
            steps: Cell::new(0),
            complete: true.into(),
        }
    }

    /// Gives the next stage its time.
    pub fn extend(&self, micros: u64) {
        self.deadline.set(self.deadline.get() + micros);
    }

    pub fn has_time(&self) -> bool {
        self.require(now() < self.deadline.get())
    }

    /// The same, for a step that is short.
    pub fn has_a_moment(&self) -> bool {
        let skipped = self.steps.get();
        let goes_on = skipped > 0 || self.has_time();
        self.steps.set(if goes_on {
            (skipped + 1) % STEPS_A_LOOK
        } else {
            0
        });
        goes_on
    }

    /// The census is partial unless this holds.
    pub fn require(&self, condition: bool) -> bool {
        self.complete.set(self.complete.get() && condition);
        condition
    }

    pub fn is_complete(&self) -> bool {
        self.complete.get()
    }
}
