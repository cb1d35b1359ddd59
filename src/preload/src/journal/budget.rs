//! Rate limits that cost the job no clock reading: the writer thread refills them.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use crate::sys::SECOND;

/// Balances count millionths, so that a refill of any length adds something.
const UNIT: i64 = 1_000_000;

/// A token bucket.
pub struct Budget {
    balance: AtomicI64,
    burst: i64,
    per_second: f64,
}

impl Budget {
    pub const fn new(burst: u32, per_second: f64) -> Self {
        let burst = burst as i64 * UNIT;
        Self {
            balance: AtomicI64::new(burst),
            burst,
            per_second,
        }
    }

    /// Takes one token if there is one. An empty budget costs a single load.
    #[inline]
    pub fn take(&self) -> bool {
        self.balance.load(Relaxed) >= UNIT && self.balance.fetch_sub(UNIT, Relaxed) >= UNIT
    }

    pub fn left(&self) -> u64 {
        (self.balance.load(Relaxed).max(0) / UNIT) as u64
    }

    /// Takes `tokens`, or all that there are.
    pub fn spend(&self, tokens: u64) {
        let tokens = tokens.min(self.left()) as i64;
        self.balance.fetch_sub(tokens * UNIT, Relaxed);
    }

    pub fn refill(&self, elapsed_micros: u64) {
        let room = self.burst - self.balance.load(Relaxed);
        let earned = (elapsed_micros as f64 * self.per_second) as i64;
        self.balance.fetch_add(earned.min(room), Relaxed);
    }
}

/// Nobody waits for a pass that has taken this long already. So one write that blocks, however
/// long and with however many calls behind it, delays the job by this much in all.
pub const LONGEST_WAIT: u64 = 2 * SECOND;

/// Microseconds that the job may spend waiting: one longest wait, then 1% of its time. This is
/// what bounds the cost of a disk that is slow but never quite blocks.
const fn wait_budget() -> Budget {
    Budget::new(LONGEST_WAIT as u32, SECOND as f64 / 100.0)
}

/// Declares the rate limits, each with its burst and what it earns in a second.
macro_rules! budgets {
    ($($(#[$doc:meta])* $name:ident = $budget:expr,)*) => {
        pub struct Budgets {
            $($(#[$doc])* pub $name: Budget,)*
        }

        impl Budgets {
            pub fn new() -> Self {
                Self { $($name: $budget,)* }
            }

            pub fn refill(&self, elapsed: u64) {
                $(self.$name.refill(elapsed);)*
            }
        }
    };
}

budgets! {
    /// Lines for single allocations and frees.
    lines = Budget::new(2048, 1.0),
    /// Native stacks of small blocks, and of large ones, which a flood of small must not starve.
    small_unwinds = Budget::new(2048, 100.0),
    large_unwinds = Budget::new(4096, 200.0),
    /// Samples of large moves to a level at which the process has lately been.
    repeated_moves = Budget::new(256, 0.05),
    /// Rows in complete samples.
    rows = Budget::new(40_000, 3.0),
    /// Refusals by the driver, and errors raised by PyTorch, which matter more.
    refusals = Budget::new(64, 0.2),
    errors = Budget::new(64, 0.2),
    failed_contexts = Budget::new(64, 0.2),
    /// Forks, and children that exit with status 0.
    forks = Budget::new(1024, 1.0),
    /// Failed forks, and children that end badly.
    failed_children = Budget::new(256, 0.2),
    /// Exceptions that end the process. A program that catches `SystemExit` can have many.
    exceptions = Budget::new(16, 0.05),
    /// Changes in the host's figures.
    hosts = Budget::new(64, 0.05),
    /// Changes of variables or of the title.
    identities = Budget::new(64, 0.02),
    /// Time that the job may wait: for rare events, for forced samples, and for NVML.
    event_waits = wait_budget(),
    sample_waits = wait_budget(),
    nvml_waits = wait_budget(),
    /// Censuses at refusals and on request, and the time for those at refusals and at peaks.
    refusal_censuses = Budget::new(16, 1.0 / 30.0),
    requested_censuses = Budget::new(8, 0.2),
    refusal_census_time = Budget::new(3 * LONGEST_WAIT as u32, SECOND as f64 / 100.0),
    peak_census_time = Budget::new(6 * LONGEST_WAIT as u32, SECOND as f64 / 100.0),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_of_requests_gets_eight_censuses() {
        let budget = Budgets::new().requested_censuses;
        assert_eq!((0..1000).filter(|_| budget.take()).count(), 8);
    }

    #[test]
    fn gives_its_burst_then_its_rate_and_saves_no_more_than_the_burst() {
        let budget = Budget::new(3, 2.0);
        let drain = || (0..100).filter(|_| budget.take()).count();
        assert_eq!(drain(), 3);
        (0..10).for_each(|_| budget.refill(100_000));
        assert_eq!(drain(), 2);
        budget.refill(3_600_000_000);
        assert_eq!(drain(), 3);
    }
}
