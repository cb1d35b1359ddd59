//! The census: a walk of the job's Python objects that names what keeps each tensor.
//!
//! The walk runs no bytecode and holds the GIL from start to end, as a garbage collection does. So
//! the job cannot run while the census has any of its objects, however long either takes.
//!
//! This file decides when. The census has a `thread` of its own, and one of the job's waits for it
//! without the GIL: the one that was refused, or the next to launch a kernel. Neither holds the
//! allocator's lock there. `take` has the stages, and `python` and `torch` read the objects. A job
//! without PyTorch's tensors gets the census of `arrays`.

mod arrays;
mod blocks;
mod budget;
mod bytecode;
mod calls;
mod heap;
mod holders;
mod names;
mod program;
mod properties;
pub mod python;
mod roots;
mod rows;
mod stores;
mod take;
mod thread;
mod torch;
mod walk;

use std::sync::atomic::Ordering::SeqCst;

use gpuwatch_trace::{CensusMode, CensusProblem, SiteId, Trigger};

use crate::elf::{Scope, Symbol};
use crate::journal::LONGEST_WAIT;
use crate::recorder::{self, Recorder, contain};
use crate::stack;
use crate::state::censuses::{Phase, RAISED, Raised};
use crate::state::thread::Thread;
use crate::sys::{MILLISECOND, SavedErrno, now};
use python::gil;
use thread::Order;

/// How long the job waits for the census to get the GIL, out of [`LONGEST_WAIT`].
const GIL_WAIT: u64 = 500 * MILLISECOND;
/// A refused thread that has waited longer for other threads' censuses has no time for its own.
const TURN_WAIT: u64 = 400 * MILLISECOND;
/// A job that launches nothing for this long gets its census with no thread waiting.
const LAUNCH_WAIT: u64 = 200 * MILLISECOND;

/// Why no census can be taken in this process.
fn obstacle(recorder: &Recorder) -> Option<CensusProblem> {
    /// Any PyTorch that has this lets go of its allocator's lock before it makes its error.
    static RECENT: Symbol = Symbol::new(
        c"_ZN3c104impl3cow15is_cow_data_ptrERKNS_7DataPtrE",
        Scope::Optional,
    );
    RECENT.look_again();
    if recorder.journal.config.census == CensusMode::Off {
        Some(CensusProblem::Off)
    } else if !recorder.ledger.read(|ledger| ledger.has_seen_tensors()) {
        (!stack::python::is_usable()).then_some(CensusProblem::NoTensors)
    } else if !stack::python::is_usable() {
        Some(CensusProblem::UnknownPython)
    } else {
        RECENT
            .address()
            .is_none()
            .then_some(CensusProblem::UnknownPytorch)
    }
}

/// Waits for other threads' censuses. One can follow another, so the bound counts from when the
/// thread `stopped`.
fn wait(recorder: &Recorder, stopped: u64) {
    let censuses = &recorder.censuses;
    loop {
        let (phase, lasted) = censuses.phase();
        let limit = match phase {
            Phase::AwaitingGil => GIL_WAIT,
            Phase::Walking => LONGEST_WAIT,
            _ => return,
        };
        let left = (stopped + LONGEST_WAIT).saturating_sub(now());
        match left.min(limit.saturating_sub(lasted)) {
            0 => return,
            micros => censuses.wait_while(phase, micros),
        }
    }
}

/// The walk keeps to its own deadline, and reads graphs that this thread may be about to change.
/// So once it has begun, this thread waits for its end, even if the process is suspended meanwhile.
fn take_and_wait(mut order: Order, thread: &Thread, stopped: u64) {
    let censuses = &order.recorder.censuses;
    (order.paused, order.stopped) = ((gil::this_thread(), thread.label().autograd), stopped);
    let own = censuses.number();
    order.start();
    loop {
        match censuses.phase() {
            _ if censuses.number() != own => return,
            (phase @ Phase::AwaitingGil, GIL_WAIT..) => {
                if censuses.advance(phase, Phase::Abandoned) {
                    return order.fail(CensusProblem::Busy);
                }
            }
            (phase @ Phase::AwaitingGil, lasted) => censuses.wait_while(phase, GIL_WAIT - lasted),
            (phase @ Phase::Walking, _) => censuses.wait_while(phase, GIL_WAIT),
            _ => return,
        }
    }
}

/// The order for a refusal's census, if it is to have one.
#[inline(never)]
fn order_for(recorder: &'static Recorder, raised: Raised) -> Option<Order> {
    let (_errno, censuses, budgets) = (
        SavedErrno::new(),
        &recorder.censuses,
        &recorder.journal.budgets,
    );
    contain(|| {
        let order = Order {
            site: raised.site,
            ..Order::new(recorder, Trigger::Refusal)
        };
        if censuses.is_repeat(raised) {
            return None;
        }
        let affordable = || {
            budgets.refusal_census_time.left() >= LONGEST_WAIT && budgets.refusal_censuses.take()
        };
        let problem =
            obstacle(recorder).or_else(|| (!affordable()).then_some(CensusProblem::Budget));
        match (
            problem,
            censuses.was_declined.swap(problem.is_some(), SeqCst),
        ) {
            (None, _) => return Some(order),
            (Some(problem), false) => order.fail(problem),
            (Some(_), true) => {}
        }
        None
    })?
}

#[inline(never)]
fn take_at_refusal(order: Order, raised: Raised, thread: &Thread) {
    let (_errno, censuses) = (SavedErrno::new(), &order.recorder.censuses);
    contain(|| {
        // Another thread's census may be in progress, and one that is only due gives way.
        let stopped = now();
        wait(order.recorder, stopped);
        let in_time = now() < stopped + TURN_WAIT;
        let mut phases = [Phase::Idle, Phase::Peak, Phase::Requested].into_iter();
        match phases.find(|&phase| in_time && censuses.advance(phase, Phase::AwaitingGil)) {
            Some(phase) => {
                censuses.note_refusal(raised);
                take_and_wait(order, thread, stopped);
                if phase == Phase::Requested {
                    censuses.advance(Phase::Idle, phase);
                    order.recorder.surveys.mailbox.worker.wake();
                }
            }
            None => order.fail(CensusProblem::Busy),
        }
        order.recorder.journal.flush();
    });
}

/// PyTorch is making an error. If it is the out-of-memory error that its allocator has just
/// reported, no frame has been unwound yet. This frame holds nothing to drop.
pub fn at_error() {
    let thread = Thread::current();
    if let (Some(raised), Some(recorder)) = (RAISED.take(), recorder::current())
        && let Some(order) = order_for(recorder, raised)
    {
        gil::without(|| take_at_refusal(order, raised, thread));
    }
}

/// The main thread ends over a refusal in a library's pool, and keeps that exception's traceback.
/// Only other threads can be ended as they take the GIL back.
pub fn at_pool_refusal(recorder: &'static Recorder, site: Option<SiteId>, traceback: usize) {
    let raised = Raised { site, allocated: 0 };
    if let Some(order) = order_for(recorder, raised) {
        gil::without(|| take_at_refusal(Order { traceback, ..order }, raised, Thread::current()));
    }
}

/// A thread has launched a kernel while a census is due or in progress.
#[cold]
pub fn at_launch(recorder: &'static Recorder, thread: &Thread) {
    if !gil::is_held() {
        match recorder.censuses.begin_due() {
            Some(trigger) => take_and_wait(Order::new(recorder, trigger), thread, now()),
            None => wait(recorder, now()),
        }
    }
}

/// With `peaks`: PyTorch has allocated a tensor, and has so many bytes in all.
#[cold]
pub fn at_tensor(recorder: &'static Recorder, allocated: u64) {
    let affordable = recorder.journal.budgets.peak_census_time.left() >= LONGEST_WAIT;
    if affordable && recorder.censuses.tensor_allocated(allocated) {
        if obstacle(recorder).is_some() {
            recorder.censuses.advance(Phase::Peak, Phase::Idle);
        }
        recorder.surveys.mailbox.worker.wake();
    }
}

/// `gpuwatch census` has asked.
pub fn on_request(recorder: &'static Recorder) {
    let affordable = || recorder.journal.budgets.requested_censuses.take();
    let accept = |phase| recorder.censuses.advance(phase, Phase::Requested);
    let problem = obstacle(recorder)
        .or_else(|| (!affordable()).then_some(CensusProblem::Budget))
        .or_else(|| (!accept(Phase::Idle) && !accept(Phase::Peak)).then_some(CensusProblem::Busy));
    match problem {
        Some(problem) => Order::new(recorder, Trigger::Request).fail(problem),
        None => drop(recorder.surveys.mailbox.worker.wake()),
    }
}

/// Starts a census that no launch has taken on. Returns the time until the next look.
pub fn start_overdue(recorder: &'static Recorder) -> Option<u64> {
    let (Phase::Peak | Phase::Requested, lasted) = recorder.censuses.phase() else {
        return None;
    };
    if lasted < LAUNCH_WAIT {
        return Some(LAUNCH_WAIT - lasted);
    }
    Order::new(recorder, recorder.censuses.begin_due()?).start();
    None
}
