//! Handlers for calls that are too frequent for a guard against panics around each.

use super::{Handler, Outcome, guarded, on_success, on_use};
use crate::census;
use crate::recorder::{self, Call};
use crate::sources::cuda::{self, Status};
use crate::state::thread::Thread;
use crate::sys::Errno;

pub enum Frequent {
    /// Kernel and graph launches, which are only counted.
    Launch,
    /// Calls that change nothing in the ledger, but for which the driver may need memory of its
    /// own. Any result but "out of memory" passes through, and does not start the recorder.
    OnlyRefusals,
}

impl Handler for Frequent {
    #[inline(always)]
    fn around(
        thread: &'static Thread,
        name: &'static str,
        before: impl FnOnce() -> Self,
        real: impl FnOnce() -> Status,
    ) -> Status {
        let (handler, status) = (before(), real());
        let is_done = match handler {
            Self::Launch => status == cuda::SUCCESS && count_as_before(thread).is_some(),
            Self::OnlyRefusals => status != cuda::OUT_OF_MEMORY,
        };
        if !is_done {
            record(
                handler,
                Outcome {
                    thread,
                    name,
                    status,
                },
            );
        }
        status
    }
}

/// Counts a launch if the thread's context is the one that it last used, and no census is due.
/// It cannot allocate or panic, and holds nothing to drop.
#[inline(always)]
fn count_as_before(thread: &Thread) -> Option<()> {
    let (recorder, errno) = (recorder::current()?, thread.errno.get()?);
    let (saved, handle) = (errno.get(), thread.contexts.current());
    errno.set(saved);
    let context = recorder.contexts.cached(&thread.contexts, handle)?;
    recorder
        .censuses
        .is_idle()
        .then(|| recorder.launches.add(context.gpu))
}

#[cold]
#[inline(never)]
fn record(handler: Frequent, outcome: Outcome) {
    let count = |call: &Call| {
        call.thread.errno.set(Some(Errno::of_this_thread()));
        if let Some(context) = call.current_context() {
            call.launches.add(context.gpu);
        }
        if !call.censuses.is_idle() {
            census::at_launch(call.recorder, call.thread);
        }
    };
    guarded(|| match handler {
        Frequent::Launch => on_success(count)(outcome),
        Frequent::OnlyRefusals => on_use(Call::refused_without_size)(outcome),
    });
}
