//! The Python exception that ends a process.
//!
//! `watch` has CPython tell us of the moments at which one can be known. This file decides whether
//! it is the end, and writes its line. All of it runs on the main thread, which holds the GIL.

mod api;
mod pools;
mod read;
mod watch;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpuwatch_trace::{Exception, Ordinal, Pool, PoolRefusal, Record};

use crate::journal::Priority;
use crate::recorder::{self, Recorder, contain};
use crate::stack::Stack;
use crate::state::launches::MOST_GPUS;
use crate::state::thread::Thread;
use crate::sys::SavedErrno;
use api::{Gil, Object};
use read::Raised;

pub use watch::watch;

/// Where `multiprocessing` catches whatever ends a worker, prints it, and returns status 1.
const WORKER_HANDLER: (&str, &str) = ("multiprocessing/process.py", "_bootstrap");

/// What Python is doing.
#[derive(Clone, Copy)]
enum Moment {
    /// It prints an uncaught exception, or shuts down.
    Ending,
    /// Python code steps through this traceback, as it does to print one.
    Formatting(Object),
    /// `sys.exit` is called with this argument.
    Exiting(Object),
}

/// Not inlined: the frame that calls into Python must hold nothing to drop.
#[inline(never)]
fn look(gil: Gil, moment: Moment) {
    let _errno = SavedErrno::new();
    contain(|| {
        if gil.has_error() || recorder::current().is_none() {
            return None;
        }
        let (raised, exit_status) = match moment {
            Moment::Ending => (Raised::uncaught(gil)?, None),
            Moment::Formatting(traceback) => {
                let is_it = |raised: &Raised| raised.starts_at(traceback);
                let in_worker = Raised::handled(gil)
                    .filter(|raised| is_it(raised) && raised.was_caught_in(WORKER_HANDLER));
                let raised = in_worker.or_else(|| Raised::last(gil).filter(is_it)?.if_uncaught());
                (raised?, None)
            }
            Moment::Exiting(code) => {
                let raised = Raised::handled(gil).filter(|it| it.type_name() != "SystemExit")?;
                (raised, Some(read::exit_status(gil, code)))
            }
        };
        let is_main = Thread::current().fresh_label().main;
        let recorder = recorder::own().filter(|_| is_main && exit_status != Some(0))?;
        // Several moments can show the same one.
        static WRITTEN: AtomicUsize = AtomicUsize::new(0);
        let is_new = exit_status.is_some() || WRITTEN.swap(raised.id(), Relaxed) != raised.id();
        is_new.then(|| write(recorder, &raised, exit_status))
    });
}

fn write(recorder: &'static Recorder, raised: &Raised, exit_status: Option<i32>) {
    let journal = recorder.journal;
    if !journal.budgets.exceptions.take() {
        return;
    }
    let stack = Stack {
        python: raised.frames(),
        main: true,
        ..Stack::default()
    };
    let refusal = raised.find_in_messages(pools::refusal);
    let all_rows = refusal.is_some().then_some(u64::MAX);
    recorder.ledger.sample(Priority::Event, all_rows);
    let line = Exception {
        t: journal.now(),
        name: raised.type_name(),
        site: recorder.sites.of_traceback(stack),
        exit_status,
        refusal: refusal.map(|refusal| with_occupants(recorder, refusal)),
    };
    journal.write_now(Priority::Vital, &Record::Exception(Box::new(line)));
}

fn with_occupants(recorder: &'static Recorder, refusal: PoolRefusal) -> PoolRefusal {
    let mut open = (0..MOST_GPUS as Ordinal).filter(|&gpu| recorder.contexts.any_on(gpu).is_some());
    let only = open.next().filter(|_| open.next().is_none());
    let gpu = refusal
        .gpu
        .or(only)
        .filter(|_| refusal.pool != Pool::XlaHost);
    // Which of several GPUs a message speaks of stays unknown.
    let nvml = gpu.and_then(|gpu| recorder.occupants(gpu, None));
    PoolRefusal {
        gpu,
        nvml,
        ..refusal
    }
}
