//! How a job's thread waits for one of the recorder's, without ever depending on it.
//!
//! It is made of atomics and futexes, so a signal handler that calls `_exit` can use it.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::budget::Budget;
use crate::system::{MILLISECOND, SECOND, now, wait_while, wake_all};

/// Nobody waits for a pass that has taken this long already. So one write that blocks, however
/// long and with however many calls behind it, delays the job by this much in all.
pub const LONGEST_WAIT: u64 = 2 * SECOND;

/// Microseconds that the job may spend waiting: one longest wait, then 1% of its time. This is
/// what bounds the cost of a disk that is slow but never quite blocks.
pub const fn patience() -> Budget {
    Budget::new(LONGEST_WAIT as u32, SECOND as f64 / 100.0)
}

/// A worker makes passes over its work; others ask for a pass, and wait until it is done.
#[derive(Default)]
pub struct Handshake {
    asked: AtomicU32,
    served: AtomicU32,
    /// When the pass in progress began; 0 between passes.
    busy_since: AtomicU64,
    closed: AtomicBool,
}

impl Handshake {
    /// Asks for a pass, and does not wait.
    pub fn nudge(&self) -> u32 {
        let ticket = self.asked.fetch_add(1, SeqCst).wrapping_add(1);
        wake_all(&self.asked);
        ticket
    }

    /// Waits for a pass that starts after this call, and says whether it came.
    pub fn wait(&self, most: u64) -> bool {
        let (ticket, deadline) = (self.nudge(), now() + most);
        loop {
            let served = self.served.load(SeqCst);
            if served.wrapping_sub(ticket) as i32 >= 0 {
                return true;
            }
            let left = deadline.saturating_sub(now());
            if left == 0 || self.is_stuck() || self.closed.load(SeqCst) {
                return false;
            }
            wait_while(&self.served, served, left.min(20 * MILLISECOND));
        }
    }

    /// Waits no longer than `patience` has left, and charges the wait to it.
    pub fn wait_within(&self, patience: &Budget) -> bool {
        let start = now();
        let served = self.wait(patience.left());
        patience.spend(now() - start);
        served
    }

    pub fn is_stuck(&self) -> bool {
        let since = self.busy_since.load(SeqCst);
        since != 0 && now() >= since + LONGEST_WAIT
    }

    /// The worker's loop. `pass` returns how long to rest unless asked, or `None` to end.
    pub fn serve(&self, mut pass: impl FnMut() -> Option<u64>) {
        loop {
            let ticket = self.asked.load(SeqCst);
            self.busy_since.store(now(), SeqCst);
            let rest = pass();
            self.busy_since.store(0, SeqCst);
            self.served.store(ticket, SeqCst);
            wake_all(&self.served);
            match rest {
                Some(rest) => wait_while(&self.asked, ticket, rest),
                None => return self.close(),
            }
        }
    }

    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        wake_all(&self.served);
    }
}
