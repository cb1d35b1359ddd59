//! Kernel and graph launches: the most frequent calls of all, which are only counted.

use super::{Handler, Outcome, guarded, on_success};
use crate::driver::{self, Status};
use crate::recorder;
use crate::system::thread::Thread;

pub struct Launch;

impl Handler for Launch {
    #[inline(always)]
    fn around(
        thread: &'static Thread,
        name: &'static str,
        _: impl FnOnce() -> Self,
        real: impl FnOnce() -> Status,
    ) -> Status {
        let status = real();
        let counted = status == driver::SUCCESS
            && recorder::current().is_some_and(|recorder| recorder.launched_as_before(thread));
        if !counted {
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
    guarded(|| on_success(|call| call.launched())(outcome));
}
