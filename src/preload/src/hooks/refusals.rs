//! Calls that change nothing in the ledger, but for which the driver may need memory of its own.

use super::{Handler, Outcome, guarded, on_use};
use crate::driver::{self, Status};
use crate::system::thread::Thread;

/// Any result but "out of memory" passes through, and does not start the recorder.
pub struct OnlyRefusals;

impl Handler for OnlyRefusals {
    #[inline(always)]
    fn around(
        thread: &'static Thread,
        name: &'static str,
        _: impl FnOnce() -> Self,
        real: impl FnOnce() -> Status,
    ) -> Status {
        let status = real();
        if status == driver::OUT_OF_MEMORY {
            record(Outcome {
                thread,
                name,
                status,
            });
        }
        status
    }
}

#[cold]
#[inline(never)]
fn record(outcome: Outcome) {
    guarded(|| on_use(|call| call.refused_without_size())(outcome));
}
