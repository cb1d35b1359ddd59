//! The Python exception that ends a process.
//!
//! `watch` has CPython tell us of the moments at which one can be known. This file decides whether
//! it is the end, and writes its line.

mod pools;
mod read;
mod watch;

use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpuwatch_trace::{Exception, Pool, PoolRefusal, Record};

use crate::census;
use crate::census::python::{Object, call, gil::Gil};
use crate::journal::Priority;
use crate::recorder::{self, Recorder, contain};
use crate::stack::Stack;
use crate::sys::{self, SavedErrno};
use read::Raised;

pub use watch::watch;

/// Where `multiprocessing` catches whatever ends a worker, prints it, and returns status 1.
const WORKER_HANDLER: (&str, &str) = ("multiprocessing/process.py", "_bootstrap");

/// What Python is doing.
#[derive(Clone, Copy)]
enum Moment<'a> {
    /// It prints an uncaught exception, or shuts down.
    Ending,
    /// Python code steps through the traceback at this address, as it does to print one.
    Formatting(usize),
    /// `sys.exit` is called with this argument.
    Exiting(Object<'a>),
}

fn has_error(_: Gil) -> bool {
    // SAFETY: the GIL is held, and that is its signature.
    unsafe { call!(c"PyErr_Occurred"() -> usize) != Some(0) }
}

/// The exception that a moment shows to be the last, and the status if a handler exits over it.
fn fatal(gil: Gil, moment: Moment) -> Option<(Raised, Option<c_int>)> {
    match moment {
        Moment::Ending => Some((Raised::last(gil).filter(|it| it.is_uncaught(gil))?, None)),
        Moment::Formatting(traceback) => {
            let is_it = |raised: &Raised| raised.traceback() == traceback;
            let in_worker =
                Raised::handled(gil).filter(|it| is_it(it) && it.was_caught_in(WORKER_HANDLER));
            let uncaught = || Raised::last(gil).filter(|it| is_it(it) && it.is_uncaught(gil));
            Some((in_worker.or_else(uncaught)?, None))
        }
        Moment::Exiting(code) => {
            let status = Some(read::exit_status(code)).filter(|&status| status != 0)?;
            let raised = Raised::handled(gil).filter(|it| it.type_name() != "SystemExit")?;
            Some((raised, Some(status)))
        }
    }
}

/// Not inlined: the frame that calls into Python must hold nothing to drop.
#[inline(never)]
fn look(gil: Gil, moment: Moment) {
    let _errno = SavedErrno::new();
    contain(|| {
        // Only the main thread's exception ends a process, and only other threads are ever ended
        // within a call into Python.
        let recorder = recorder::current().filter(|it| it.life.pid == sys::tid())?;
        let (raised, exit_status) = (!has_error(gil)).then(|| fatal(gil, moment))??;
        // Several moments can show the same one.
        static WRITTEN: AtomicUsize = AtomicUsize::new(0);
        let is_new = exit_status.is_some()
            || WRITTEN.swap(raised.traceback(), Relaxed) != raised.traceback();
        (is_new && recorder.journal.budgets.exceptions.take())
            .then(|| write(recorder, &raised, exit_status))
    });
}

fn write(recorder: &'static Recorder, raised: &Raised, exit_status: Option<c_int>) {
    let journal = recorder.journal;
    let stack = Stack {
        python: raised.frames(),
        main: true,
        ..Stack::default()
    };
    let refusal = raised.find_in_messages(pools::refusal);
    let has_arrays = refusal
        .as_ref()
        .is_some_and(|it| matches!(it.pool, Pool::Xla | Pool::XlaHost | Pool::Cupy | Pool::Rmm));
    let all_rows = refusal.is_some().then_some(u64::MAX);
    recorder.ledger.sample(Priority::Event, all_rows);
    let site = recorder.sites.of_traceback(stack);
    let line = Exception {
        t: journal.now(),
        name: raised.type_name(),
        site,
        exit_status,
        refusal: refusal.map(|refusal| with_occupants(recorder, refusal)),
    };
    journal.write_now(Priority::Vital, &Record::Exception(Box::new(line)));
    if has_arrays {
        census::at_pool_refusal(recorder, site, raised.traceback());
    }
}

fn with_occupants(recorder: &'static Recorder, refusal: PoolRefusal) -> PoolRefusal {
    // A library may number GPUs in its own way.
    let named = refusal
        .gpu
        .filter(|&gpu| recorder.contexts.any_on(gpu).is_some());
    let gpu = recorder.only_gpu().or(named);
    let gpu = gpu.filter(|_| refusal.pool != Pool::XlaHost);
    let nvml = gpu.and_then(|gpu| recorder.occupants(gpu, None));
    PoolRefusal {
        gpu,
        nvml,
        ..refusal
    }
}
