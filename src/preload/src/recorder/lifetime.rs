//! When there is a recorder: from the first CUDA call until a fork, or trouble of its own.

use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};

use gpuwatch_trace::{Gap, Python};

use super::{Recorder, surveyor, writer};
use crate::config::{self, Config};
use crate::link::objects;
use crate::stack::{self, python};
use crate::system::hot::Slot;
use crate::system::thread::{self, Thread};
use crate::system::{self, SECOND, identity, stderr};

const NOT_STARTED: u8 = 0;
const STARTING: u8 = 1;
/// Recording, or for good not recording.
const SETTLED: u8 = 2;

static PHASE: AtomicU8 = AtomicU8::new(NOT_STARTED);
#[unsafe(link_section = ".hot_data")]
static FIRST: Slot<Recorder> = Slot::new();
#[unsafe(link_section = ".hot_words")]
static CURRENT: AtomicPtr<Recorder> = AtomicPtr::new(ptr::null_mut());
/// The recorder of the process from which this one was forked. None of its locks may be taken.
static INHERITED: AtomicPtr<Recorder> = AtomicPtr::new(ptr::null_mut());

#[inline]
pub fn current() -> Option<&'static Recorder> {
    // SAFETY: the pointer is null or to a value that is kept for good.
    unsafe { CURRENT.load(Acquire).as_ref() }
}

/// The same, but `None` in a `vfork` child, which sees its parent's recorder.
pub fn own() -> Option<&'static Recorder> {
    current().filter(|recorder| recorder.pid == system::pid())
}

/// The recorder, made now if this is the first CUDA call.
#[inline]
pub fn start() -> Option<&'static Recorder> {
    current().or_else(start_once)
}

#[cold]
fn start_once() -> Option<&'static Recorder> {
    if PHASE.load(Acquire) == NOT_STARTED
        && PHASE
            .compare_exchange(NOT_STARTED, STARTING, AcqRel, Acquire)
            .is_ok()
    {
        contain(make);
        PHASE.store(SETTLED, Release);
    }
    // Starting touches no disk, so another thread's start is soon over.
    system::poll_for(2 * SECOND, || PHASE.load(Acquire) == SETTLED);
    current()
}

fn make() {
    if config::is_off() || objects::is_second_copy() {
        return;
    }
    if !system::reserve_memory() {
        return stderr::say_plain("gpuwatch: not recording: the process is out of host memory\n");
    }
    // The default hook would print a message and a backtrace on the job's stderr. It is this
    // library's own: a Rust program has another. A child inherits it, and its lock in any state.
    static HOOK_IS_SET: AtomicBool = AtomicBool::new(false);
    if !HOOK_IS_SET.swap(true, Relaxed) {
        panic::set_hook(Box::new(|_| {}));
    }
    stack::look_for_new_libraries();
    let mut first_line = identity::begin();
    first_line.python = python::describe();
    first_line.heartbeat_ms = Some(gpuwatch_trace::settings::HEARTBEAT_MS);
    // SAFETY: the pointer is null or to a value that is kept for good, which the fork copied.
    first_line.forked_from = unsafe { INHERITED.load(Acquire).as_ref() }.map(Recorder::as_parent);

    let recorder = FIRST.keep(Recorder::new(Config::from_environment(), &first_line));
    if let Some(Python {
        version,
        stacks: false,
    }) = &first_line.python
    {
        let detail =
            format!("the stacks of Python {version} cannot be read; recording without them");
        recorder.trouble(Gap::PythonStacks, &detail);
    }
    CURRENT.store(ptr::from_ref(recorder).cast_mut(), Release);
    let writer = thread::spawn(c"gpuwatch-trace", move || writer::run(recorder, first_line));
    let threads = writer
        .inspect_err(|_| recorder.journal.close())
        .and_then(|writer| {
            thread::spawn(c"gpuwatch-nvml", move || surveyor::run(recorder, writer))
        });
    match threads {
        Ok(_) => surveyor::finish_at_exit(),
        Err(error) => {
            recorder.stop(&format!("cannot start a thread: {error}"));
            recorder.flush(&recorder.budgets.event_waits);
        }
    }
}

pub fn after_fork_in_child() {
    let parent = CURRENT.swap(ptr::null_mut(), AcqRel);
    if !parent.is_null() {
        INHERITED.store(parent, Release);
    }
    if PHASE.swap(NOT_STARTED, AcqRel) != NOT_STARTED {
        Thread::current().after_fork_in_child();
    }
}

/// Runs the recorder's code. A panic, or a heap that has run out, ends recording and not the job.
#[inline]
pub fn contain<T>(work: impl FnOnce() -> T) -> Option<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    if system::ran_out_of_memory() {
        give_up("the process is out of host memory");
    }
    outcome.map_err(|panic| panicked(&*panic)).ok()
}

#[cold]
fn panicked(panic: &dyn std::any::Any) {
    let message = panic
        .downcast_ref::<String>()
        .map(String::as_str)
        .or_else(|| panic.downcast_ref().copied());
    give_up(&format!(
        "internal error, please report it: {}",
        message.unwrap_or("a panic")
    ));
}

#[cold]
fn give_up(reason: &str) {
    let _ = panic::catch_unwind(|| match current() {
        Some(recorder) => {
            recorder.stop(reason);
            // The process may end at once, and its trace must not then look like a killed one's.
            if !writer::is_this_thread() {
                recorder.flush(&recorder.budgets.event_waits);
            }
        }
        None if PHASE.load(Acquire) == STARTING => stderr::say(&format!("not recording: {reason}")),
        None => {}
    });
}

impl Recorder {
    /// From now on every hook passes through. The threads end after their next pass.
    pub(super) fn stop(&self, reason: &str) {
        if !CURRENT.swap(ptr::null_mut(), AcqRel).is_null() {
            self.trouble(
                Gap::Stopped,
                &format!("{reason}; recording has stopped, and the job goes on"),
            );
            self.stopped.store(true, Release);
            self.journal.handshake.nudge();
            self.surveyor.handshake.nudge();
        }
    }
}
