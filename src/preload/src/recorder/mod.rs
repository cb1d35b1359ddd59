//! The recorder of one process: its state, and what it makes of each event.
//!
//! It is made at the first CUDA call and never dropped. A forked child abandons its parent's,
//! locks and all, and makes its own if it ever calls CUDA.
//!
//! Locks are taken in this order: contexts, books, sites, the journal's queue.

mod blocks;
mod books;
mod call_sites;
mod captures;
mod children;
mod contexts;
mod familiar;
mod guard;
mod launches;
mod lifetime;
mod process;
mod refusals;
mod shares;
mod surveyor;
mod tensors;
mod thread_contexts;
mod upkeep;
mod writer;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use gpuwatch_trace::{Failure, Gap, Micros, Note, Ordinal, Process, Record, ShareWay};

use crate::budget::Budget;
use crate::config::Config;
use crate::driver::{self, Handle, Status};
use crate::hash::Map;
use crate::journal::{Journal, Tier, patience};
use crate::ledger::mappings::Mappings;
use crate::system::latch::Latch;
use crate::system::thread::Thread;
use crate::system::{self, lock, stderr};

pub use blocks::Request;
pub use contexts::Context;
pub use lifetime::{after_fork_in_child, contain, current, own, start};
pub use tensors::Report;
pub use thread_contexts::ThreadContexts;

/// Declares the rate limits, each with its burst and what it earns in a second.
macro_rules! budgets {
    ($($(#[$doc:meta])* $name:ident = $budget:expr,)*) => {
        struct Budgets {
            $($(#[$doc])* $name: Budget,)*
        }

        impl Budgets {
            fn new() -> Self {
                Self { $($name: $budget,)* }
            }

            fn refill(&self, elapsed: u64) {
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
    /// Rows in complete samples.
    rows = Budget::new(40_000, 3.0),
    /// Refusals by the driver, and errors raised by PyTorch, which matter more.
    refusals = Budget::new(64, 0.2),
    errors = Budget::new(64, 0.2),
    failed_contexts = Budget::new(64, 0.2),
    /// Forks, and children that exit with status 0.
    forks = Budget::new(1024, 1.0),
    /// Failed forks, and children that end badly.
    mishaps = Budget::new(256, 0.2),
    /// Changes in the host's figures.
    hosts = Budget::new(64, 0.05),
    /// Changes of variables or of the title.
    identities = Budget::new(64, 0.02),
    /// Time that the job may wait: for rare events, for forced samples, and for NVML.
    event_waits = patience(),
    sample_waits = patience(),
    nvml_waits = patience(),
}

/// Made on the heap: the first call may come from a thread with a small stack.
fn zeros(count: usize) -> Box<[AtomicU64]> {
    (0..count).map(|_| AtomicU64::new(0)).collect()
}

type Errand = Box<dyn FnOnce(&Recorder) + Send>;

pub struct Recorder {
    pub pid: u32,
    id: String,
    /// The boot clock and the wall clock at `t` = 0.
    boot_us: u64,
    unix_us: u64,
    config: Config,
    journal: Journal,
    budgets: Budgets,

    books: Latch<books::Books>,
    sites: Mutex<call_sites::CallSites>,
    contexts: Mutex<contexts::Contexts>,
    launches: launches::Counts,
    pub mappings: Mutex<Mappings>,
    /// Each known pool's GPU; `None` for a pool of host memory.
    pub pools: Mutex<Map<Handle, Option<Ordinal>>>,
    pub captures: captures::Captures,
    /// The ways, GPUs and stacks' fingerprints that have a `share` line.
    shares: Mutex<Vec<(ShareWay, Option<Ordinal>, u64)>>,

    life: process::Life,
    pub children: children::Children,
    surveyor: surveyor::Surveyor,
    errands: Mutex<Vec<Errand>>,
    /// The calls and results that have a `failure` line.
    failures: Mutex<Vec<(&'static str, Status)>>,
    /// The notes that were made.
    notes: Mutex<Vec<(Gap, String)>>,
    /// What is yet to be said on stderr, which the writer thread cannot reach.
    complaints: Mutex<Vec<String>>,
    said_stuck: AtomicBool,
    stopped: AtomicBool,
}

impl Recorder {
    fn new(config: Config, first_line: &Process) -> Self {
        let max_bytes = system::limit(libc::RLIMIT_FSIZE)
            .unwrap_or(u64::MAX)
            .min(config.max_bytes);
        Self {
            pid: first_line.pid,
            id: first_line.id.clone(),
            boot_us: first_line.boot_us,
            unix_us: first_line.unix_us,
            config,
            journal: Journal::new(max_bytes),
            budgets: Budgets::new(),
            books: Latch::default(),
            sites: Mutex::new(call_sites::CallSites::new(max_bytes)),
            contexts: Mutex::default(),
            launches: launches::Counts::new(),
            mappings: Mutex::default(),
            pools: Mutex::default(),
            captures: captures::Captures::default(),
            shares: Mutex::default(),
            life: process::Life::new(first_line),
            children: children::Children::new(),
            surveyor: surveyor::Surveyor::default(),
            errands: Mutex::default(),
            failures: Mutex::default(),
            notes: Mutex::default(),
            complaints: Mutex::default(),
            said_stuck: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        }
    }

    fn now(&self) -> Micros {
        system::now().saturating_sub(self.boot_us)
    }

    /// Waits, on a job's thread, until what is queued is in the file or `patience` runs out.
    fn flush(&self, patience: &Budget) {
        let writer = &self.journal.handshake;
        if !writer.wait_within(patience)
            && writer.is_stuck()
            && !self.said_stuck.swap(true, Relaxed)
        {
            let directory = self.config.directory.display();
            self.complain(format!(
                "{directory} does not answer; the job goes on, and its trace may have gaps"
            ));
        }
        self.say_complaints();
    }

    /// Writes a rare event's line before the call returns.
    fn write_now(&self, tier: Tier, record: &Record) {
        self.journal.push(tier, record);
        self.flush(&self.budgets.event_waits);
    }

    /// Has the writer thread do something that needs a descriptor. `None` if it is not in time.
    fn on_writer_thread<T: Send + 'static>(
        &self,
        errand: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Option<T> {
        const MOST_ERRANDS: usize = 64;
        let answer = Arc::new(Mutex::new(None));
        let place = Arc::clone(&answer);
        let mut errands = lock(&self.errands);
        if errands.len() < MOST_ERRANDS {
            errands.push(Box::new(move |recorder| {
                let answer = errand(recorder);
                *lock(&place) = Some(answer);
            }));
        }
        drop(errands);
        self.flush(&self.budgets.event_waits);
        lock(&answer).take()
    }

    /// Says once, in the trace, what cannot be seen. Returns whether this was the first time.
    fn note(&self, what: Gap, detail: &str) -> bool {
        let mut notes = lock(&self.notes);
        let new = !notes
            .iter()
            .any(|(known, text)| *known == what && text == detail);
        if new {
            notes.push((what, detail.to_owned()));
            self.journal.push(
                Tier::Last,
                &Record::Note(Note {
                    t: self.now(),
                    what,
                    detail: detail.to_owned(),
                }),
            );
        }
        new
    }

    /// Says it once on stderr too.
    fn trouble(&self, what: Gap, detail: &str) {
        if self.note(what, detail) {
            self.complain(detail.to_owned());
        }
    }

    fn complain(&self, message: String) {
        lock(&self.complaints).push(message);
        self.surveyor.handshake.nudge();
    }

    /// The lock is held while printing, so that the process cannot end with a complaint half said.
    fn say_complaints(&self) {
        lock(&self.complaints)
            .drain(..)
            .for_each(|message| stderr::say(&message));
    }
}

/// A hooked call that has returned, on the thread that made it.
pub struct Call {
    pub recorder: &'static Recorder,
    pub thread: &'static Thread,
    pub name: &'static str,
    pub status: Status,
}

impl Call {
    /// Whether the call succeeded. A failure for lack of memory is a refusal. Any other gets a
    /// line, once for each call and result.
    #[inline]
    pub fn succeeded(&self) -> bool {
        self.status == driver::SUCCESS || {
            self.note_failure();
            false
        }
    }

    /// Whether this is the first time that this call has had this result.
    fn is_new_failure(&self) -> bool {
        const MOST_FAILURES: usize = 256;
        let mut failures = lock(&self.recorder.failures);
        let new = failures.len() < MOST_FAILURES && !failures.contains(&(self.name, self.status));
        if new {
            failures.push((self.name, self.status));
        }
        new
    }

    #[cold]
    fn note_failure(&self) {
        if self.status == driver::OUT_OF_MEMORY {
            self.refused_without_size();
        } else if self.is_new_failure() {
            let (site, t) = (self.rare_site(), self.recorder.now());
            let failure = Failure {
                t,
                call: self.name.to_owned(),
                result: self.status,
                site,
            };
            self.recorder
                .write_now(Tier::Event, &Record::Failure(failure));
        }
    }
}
