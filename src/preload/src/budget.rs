//! Rate limits that cost the job no clock reading: the writer thread refills them.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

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

#[cfg(test)]
mod tests {
    use super::*;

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
