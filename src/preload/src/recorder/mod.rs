//! The recorder of one process: its parts, and what each kind of event does to them.
//!
//! It is made at the first CUDA call and never dropped. A forked child abandons its parent's,
//! locks and all, and makes its own if it ever calls CUDA.

mod contexts;
mod guard;
mod lifetime;
mod memory;
mod process;
mod refusals;
mod surveys;

use std::ops::Deref;
use std::sync::OnceLock;

use gpuwatch_trace::{Failure, Ordinal, Process, Record, ShareWay, SiteId};

use crate::config::Config;
use crate::journal::{Journal, Priority, Seen};
use crate::sources::cuda::{self, Status};
use crate::state::{
    call_sites::CallSites, captures::Captures, censuses::Censuses, contexts::Contexts,
    identity::Identity, launches::Launches, ledger_state::SharedLedger, life::Life,
    mappings::Mappings, pools::Pools, surveys::Surveys, thread::Thread,
};

pub use lifetime::{after_fork_in_child, contain, current, own, start};
pub use surveys::finish_surveys_at_exit;

pub struct Recorder {
    pub journal: &'static Journal,
    pub ledger: SharedLedger,
    pub sites: CallSites,
    pub contexts: Contexts,
    pub launches: &'static Launches,
    pub mappings: Mappings,
    pub pools: Pools,
    pub captures: Captures,
    pub identity: &'static Identity,
    pub life: Life,
    pub censuses: Censuses,
    pub surveys: &'static Surveys,
    firsts: Firsts,
}

/// Events of which only the first counts.
#[derive(Default)]
struct Firsts {
    /// Calls and their results.
    failures: Seen<(&'static str, Status)>,
    /// Ways, GPUs and stacks' fingerprints.
    shares: Seen<(ShareWay, Option<Ordinal>, u64)>,
    /// For the guard: how the first context was opened.
    context: OnceLock<String>,
}

fn leak<T>(part: T) -> &'static T {
    Box::leak(Box::new(part))
}

impl Recorder {
    fn new(config: Config, first_line: &Process) -> Self {
        let (surveys, launches) = (leak(Surveys::default()), leak(Launches::new()));
        let journal = leak(Journal::new(
            config,
            first_line.boot_us,
            &surveys.mailbox.worker,
        ));
        let identity = leak(Identity::new(journal, first_line));
        Self {
            journal,
            ledger: SharedLedger::new(journal, launches),
            sites: CallSites::new(journal, identity),
            contexts: Contexts::default(),
            launches,
            mappings: Mappings::default(),
            pools: Pools::default(),
            captures: Captures::default(),
            identity,
            life: Life::new(first_line),
            censuses: Censuses::default(),
            surveys,
            firsts: Firsts::default(),
        }
    }
}

/// A hooked call that has returned, on the thread that made it.
pub struct Call {
    pub recorder: &'static Recorder,
    pub thread: &'static Thread,
    pub name: &'static str,
    pub status: Status,
}

impl Deref for Call {
    type Target = Recorder;

    #[inline(always)]
    fn deref(&self) -> &Recorder {
        self.recorder
    }
}

impl Call {
    /// Whether the call succeeded. A failure for lack of memory is a refusal. Any other gets a
    /// line, once for each call and result.
    #[inline]
    pub fn succeeded(&self) -> bool {
        self.status == cuda::SUCCESS || {
            self.note_failure(None);
            false
        }
    }

    fn is_new_failure(&self) -> bool {
        self.firsts.failures.is_new((self.name, self.status))
    }

    fn rare_site(&self) -> Option<SiteId> {
        self.sites.of_rare_event(self.thread)
    }

    #[cold]
    fn note_failure(&self, gpu: Option<gpuwatch_trace::Ordinal>) {
        if self.status == cuda::OUT_OF_MEMORY {
            self.refused_without_size();
        } else if self.is_new_failure() {
            let failure = Failure {
                site: self.rare_site(),
                t: self.journal.now(),
                call: self.name.to_owned(),
                result: self.status,
                gpu,
            };
            self.journal
                .write_now(Priority::Event, &Record::Failure(failure));
        }
    }
}
