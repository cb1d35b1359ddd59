//! The recorder's second thread. It does what needs the program's own descriptor table: it asks
//! NVML, whose descriptors the job's own use of NVML must be able to share, and prints on stderr.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};

use gpuwatch_trace::{Gap, Micros, Nvml, Ordinal, Record};

use super::{Recorder, contain, own};
use crate::journal::{Handshake, LONGEST_WAIT, Tier};
use crate::nvml::Library;
use crate::system::thread::Spawned;
use crate::system::{MILLISECOND, SECOND, SavedErrno, fork_gate, lock};

/// The pauses before each look at a GPU with a new context, whose cost grows as modules load.
/// The last repeats.
const PAUSES: [u64; 5] = [
    50 * MILLISECOND,
    SECOND,
    10 * SECOND,
    60 * SECOND,
    300 * SECOND,
];

/// A job's thread waits for this one.
struct Question {
    gpu: Ordinal,
    pool_reserved: Option<u64>,
    answer: Arc<Mutex<Option<Nvml>>>,
}

struct Visit {
    gpu: Ordinal,
    due: Micros,
    made: usize,
}

#[derive(Default)]
pub struct Surveyor {
    pub handshake: Handshake,
    questions: Mutex<Vec<Question>>,
    visits: Mutex<Vec<Visit>>,
    /// Exit handlers are running, and NVML's own may be next.
    exiting: AtomicBool,
    /// The program's threads have all ended without `exit`.
    pub alone: AtomicBool,
}

impl Surveyor {
    /// Ends the thread after its next pass.
    pub fn retire(&self) {
        self.exiting.store(true, Relaxed);
        self.handshake.nudge();
    }
}

impl Recorder {
    pub(super) fn survey_soon(&self, gpu: Ordinal) {
        let mut visits = lock(&self.surveyor.visits);
        // A program that opens contexts in a loop gets no more visits than one that opens one.
        let due = self.now() + PAUSES[0];
        match visits.iter_mut().find(|visit| visit.gpu == gpu) {
            Some(visit) => {
                (visit.due, visit.made) = (visit.due.min(due + SECOND), visit.made.min(1))
            }
            None => visits.push(Visit { gpu, due, made: 0 }),
        }
        self.surveyor.handshake.nudge();
    }

    /// Asks NVML for a job's thread, which waits within a bound.
    pub(super) fn survey_now(&self, gpu: Ordinal, pool_reserved: Option<u64>) -> Option<Nvml> {
        let surveyor = &self.surveyor;
        if surveyor.handshake.is_stuck() {
            self.note(Gap::Nvml, "NVML does not answer");
            return None;
        }
        self.describe(gpu)?;
        let answer = Arc::default();
        lock(&surveyor.questions).push(Question {
            gpu,
            pool_reserved,
            answer: Arc::clone(&answer),
        });
        surveyor.handshake.wait_within(&self.budgets.nvml_waits);
        lock(&answer).take()
    }
}

/// Has `exit` wait for a last look, and for this thread to leave NVML for good. Handlers run
/// newest first, so it is called again once NVML has registered its own.
pub fn finish_at_exit() {
    extern "C" fn finish() {
        let _errno = SavedErrno::new();
        if let Some(recorder) = own()
            && !recorder.surveyor.exiting.swap(true, Relaxed)
        {
            recorder.surveyor.handshake.wait(LONGEST_WAIT);
        }
    }
    // SAFETY: the handler is a plain function of a library that is never unloaded.
    unsafe { libc::atexit(finish) };
}

struct Worker {
    recorder: &'static Recorder,
    /// `None` until it is first needed.
    library: Option<Result<Library, String>>,
}

impl Worker {
    fn survey(&mut self, gpu: Ordinal, pool_reserved: Option<u64>) -> Option<Nvml> {
        let recorder = self.recorder;
        let uuid = recorder.known_uuid(gpu)?;
        let held = || recorder.books().ledger.held(gpu, pool_reserved);
        let before = held();
        let pass = (0..10).find_map(|_| fork_gate::enter())?;
        let library = self.library.get_or_insert_with(|| {
            let library = Library::load().inspect_err(|reason| {
                recorder.note(Gap::Nvml, reason);
            })?;
            finish_at_exit();
            Ok(library)
        });
        let nvml = library.as_ref().ok()?.survey(&uuid);
        drop(pass);
        let held_bytes = before.0.filter(|_| before == held());
        Some(Nvml {
            t: recorder.now(),
            gpu,
            held_bytes,
            ..nvml?
        })
    }

    /// Makes the visits that are due, or all of them. Returns the time until the next.
    fn visit(&mut self, all: bool) -> u64 {
        let recorder = self.recorder;
        let now = recorder.now();
        let mut due = Vec::new();
        for visit in lock(&recorder.surveyor.visits)
            .iter_mut()
            .filter(|visit| all || visit.due <= now)
        {
            visit.made += 1;
            visit.due =
                now + PAUSES[visit.made.min(PAUSES.len() - 1)] * recorder.journal.coarseness();
            due.push(visit.gpu);
        }
        for gpu in due.into_iter().filter(|&gpu| recorder.has_context_on(gpu)) {
            // A figure that the job changed meanwhile is of no use, and the next try may do.
            let mut nvml = self.survey(gpu, None);
            if nvml.as_ref().is_some_and(|nvml| nvml.held_bytes.is_none()) {
                nvml = self.survey(gpu, None);
            }
            if let Some(nvml) = nvml {
                recorder.journal.push(Tier::History, &Record::Nvml(nvml));
            }
        }
        let next = lock(&recorder.surveyor.visits)
            .iter()
            .map(|visit| visit.due)
            .min();
        next.map_or(3600 * SECOND, |due| due.saturating_sub(recorder.now()))
    }
}

pub fn run(recorder: &'static Recorder, writer: Spawned) {
    let surveyor = &recorder.surveyor;
    let mut worker = Worker {
        recorder,
        library: None,
    };
    let mut pass = || {
        let (stopped, exiting) = (
            recorder.stopped.load(Acquire),
            surveyor.exiting.load(Relaxed),
        );
        recorder.say_complaints();
        if stopped || surveyor.alone.load(Relaxed) {
            return None;
        }
        for question in std::mem::take(&mut *lock(&surveyor.questions)) {
            let answer = worker.survey(question.gpu, question.pool_reserved);
            *lock(&question.answer) = answer;
        }
        let rest = worker.visit(exiting);
        (!exiting).then_some(rest)
    };
    surveyor.handshake.serve(|| contain(&mut pass)?);
    if surveyor.alone.load(Relaxed) {
        // A process ends with its last thread. Without ours, that would have happened by now.
        std::process::exit(0);
    }
    // The last thread runs `exit`, and the writer's descriptors are not the program's.
    writer.join();
}
