//! Asking NVML who is on a GPU.

use std::sync::atomic::Ordering::Relaxed;

use gpuwatch_trace::{Gap, Nvml, Ordinal};

use super::{Recorder, own};
use crate::journal::LONGEST_WAIT;
use crate::sources::{nvml::Library, procfs};
use crate::state::launches::MOST_GPUS;
use crate::state::surveys::LazyNvml;
use crate::sys::{SavedErrno, fork_gate};

const MOST_DESCRIBED: usize = 64;

impl Recorder {
    /// Only the NVML thread has the library.
    pub fn survey(
        &self,
        library: &mut LazyNvml,
        gpu: Ordinal,
        pool_reserved: Option<u64>,
    ) -> Option<Nvml> {
        let uuid = self.contexts.known_uuid(gpu)?;
        let held = || self.ledger.read(|ledger| ledger.held(gpu, pool_reserved));
        let before = held();
        let pass = (0..10).find_map(|_| fork_gate::enter())?;
        let library = library.get_or_insert_with(|| {
            let library = Library::load().inspect_err(|reason| {
                self.journal.note(Gap::Nvml, reason);
            })?;
            finish_surveys_at_exit();
            Ok(library)
        });
        let nvml = library.as_ref().ok()?.survey(&uuid);
        drop(pass);
        Some(Nvml {
            held_bytes: before.0.filter(|_| before == held()),
            t: self.journal.now(),
            gpu,
            ..nvml?
        })
    }

    /// NVML opens descriptors as it starts, and a program that closes or replaces its own must not
    /// meet that. So it starts while the job is opening its context, as the driver's do.
    pub(super) fn start_nvml(&'static self, gpu: Ordinal) {
        let (mailbox, wait_budget) = (&self.surveys.mailbox, &self.journal.budgets.nvml_waits);
        mailbox.ask(
            move |library| self.survey(library, gpu, None),
            || _ = mailbox.worker.wait_within(wait_budget),
        );
    }

    /// The GPU that the process has a context on, if there is just one.
    pub fn only_gpu(&self) -> Option<Ordinal> {
        let mut open = (0..MOST_GPUS as Ordinal).filter(|&gpu| self.contexts.any_on(gpu).is_some());
        open.next().filter(|_| open.next().is_none())
    }

    /// Who is on a GPU now, with what `/proc` says of those pids. The job waits within a bound.
    pub fn occupants(&'static self, gpu: Ordinal, pool_reserved: Option<u64>) -> Option<Nvml> {
        let (journal, mailbox) = (self.journal, &self.surveys.mailbox);
        if mailbox.worker.is_stuck() {
            journal.note(Gap::Nvml, "NVML does not answer");
            return None;
        }
        self.contexts.describe(gpu, journal)?;
        let mut nvml = mailbox.ask(
            move |library| self.survey(library, gpu, pool_reserved),
            || _ = mailbox.worker.wait_within(&journal.budgets.nvml_waits),
        )?;
        let listed = nvml.processes.iter().flatten().take(MOST_DESCRIBED);
        let pids: Vec<u32> = listed.map(|process| process.pid).collect();
        let described: Option<Vec<_>> = journal.on_writer_thread(move || {
            let describe = |pid| procfs::describe(pid, journal.config.arguments.of_strangers());
            procfs::is_ours().then(|| pids.into_iter().map(describe).collect())
        });
        let listed = nvml.processes.iter_mut().flatten();
        for (process, local) in listed.zip(described.unwrap_or_default()) {
            process.local = local;
        }
        Some(nvml)
    }
}

/// Has `exit` wait for a last survey, and for the thread to leave NVML for good. Handlers run
/// newest first, so it is called again once NVML has registered its own.
pub fn finish_surveys_at_exit() {
    extern "C" fn finish() {
        let _errno = SavedErrno::new();
        if let Some(Recorder { surveys, .. }) = own()
            && !surveys.exiting.swap(true, Relaxed)
        {
            surveys.mailbox.worker.wait(LONGEST_WAIT);
        }
    }
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { libc::atexit(finish) };
}
