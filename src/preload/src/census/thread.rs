//! The thread that takes one census.
//!
//! On a thread of its own the census meets none of the job's signal handlers or PyTorch modes, and
//! the job need not wait for ever for the GIL. Python may end it by `pthread_exit` while it asks for
//! the GIL, so the frames that do hold nothing to drop: all other work is in calls that return.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr;

use gpuwatch_trace::{Census, CensusProblem, Micros, Record, SiteId, Trigger};

use super::arrays;
use super::blocks::Blocks;
use super::python::gil::{self, Gil};
use super::python::{LARGEST_HEAP, Object, Pause};
use super::take::{Occasion, take};
use crate::hash::Map;
use crate::journal::Priority;
use crate::recorder::{Recorder, contain};
use crate::state::censuses::Phase;
use crate::sys::{self, lock};

#[derive(Clone, Copy)]
pub struct Order {
    pub recorder: &'static Recorder,
    pub t: Micros,
    pub trigger: Trigger,
    pub site: Option<SiteId>,
    /// The `PyThreadState` of the thread that waits, or 0, and whether it is one of autograd's.
    pub paused: (usize, bool),
    /// When the job stopped for it, on the boot clock.
    pub stopped: u64,
    /// For a refusal in a library's pool: the address of its traceback. Otherwise 0.
    pub traceback: usize,
}

impl Order {
    pub fn new(recorder: &'static Recorder, trigger: Trigger) -> Self {
        Self {
            recorder,
            t: recorder.journal.now(),
            trigger,
            site: None,
            paused: (0, false),
            stopped: sys::now(),
            traceback: 0,
        }
    }

    fn write(self, census: Census) {
        let (
            journal,
            Self {
                t, trigger, site, ..
            },
        ) = (self.recorder.journal, self);
        let pause_us = journal.now() - t;
        let line = Record::Census(Box::new(Census {
            t,
            trigger,
            site,
            pause_us,
            ..census
        }));
        let priority = match trigger {
            Trigger::Refusal => Priority::Vital,
            Trigger::Request => Priority::Event,
            _ => Priority::History,
        };
        journal.push(priority, &line);
        journal.writer.worker.wake();
        let budgets = &journal.budgets;
        match trigger {
            Trigger::Refusal => budgets.refusal_census_time.spend(pause_us),
            Trigger::Peak => budgets.peak_census_time.spend(pause_us),
            _ => {}
        }
    }

    pub fn fail(self, problem: CensusProblem) {
        self.write(Census {
            problem: Some(problem),
            ..Census::default()
        });
    }

    /// Starts the thread. The phase must be [`Phase::AwaitingGil`].
    pub fn start(self) {
        match sys::thread::start(run, Box::into_raw(Box::new(self)).cast()) {
            Ok(thread) => thread.detach(),
            Err(_) => {
                self.fail(CensusProblem::Error);
                self.recorder
                    .censuses
                    .advance(Phase::AwaitingGil, Phase::Idle);
            }
        }
    }

    /// Notes the folders of `sys.path` that have not been read, and says whether there are any.
    #[inline(never)]
    fn note_folders(self, gil: Gil) -> bool {
        let folders = |pause: &Pause| {
            let entries = pause
                .global("sys", "path")
                .into_iter()
                .flat_map(Object::elements);
            Vec::from_iter(entries.filter_map(Object::text).map(PathBuf::from))
        };
        let note = || {
            let (installed, unread) = &mut *lock(&self.recorder.censuses.packages);
            *unread = Pause::run(gil, 1, folders)?;
            unread.retain(|folder| installed.should_read(folder));
            Some(!unread.is_empty())
        };
        contain(note).flatten() == Some(true)
    }

    #[inline(never)]
    fn read_folders(self) {
        contain(|| {
            sys::thread::own_descriptor_table();
            let (installed, unread) = &mut *lock(&self.recorder.censuses.packages);
            for folder in std::mem::take(unread) {
                installed.read(&folder);
                // Python may spell its files either way.
                installed
                    .read(&std::path::absolute(Path::new(".").join(&folder)).unwrap_or(folder));
            }
        });
    }

    fn walk(self, pause: &Pause) -> Result<Census, CensusProblem> {
        let Recorder {
            ledger,
            sites,
            censuses,
            ..
        } = self.recorder;
        if self.traceback != 0 || !ledger.read(|ledger| ledger.has_seen_tensors()) {
            let occasion = arrays::Occasion {
                stopped: self.stopped,
                paused: self.paused.0,
                traceback: self.traceback,
                only_gpu: self.recorder.only_gpu(),
            };
            return arrays::take(pause, &lock(&censuses.packages).0, occasion);
        }
        let live = ledger
            .read(|ledger| ledger.tensors())
            .ok_or(CensusProblem::Error)?;
        let occasion = Occasion {
            stopped: self.stopped,
            paused: self.paused.0,
            // Each GPU has an autograd thread of its own.
            backward_is_paused: self.paused.1 && live.iter().all(|it| it.gpu == live[0].gpu),
            at_peak: self.trigger == Trigger::Peak,
        };
        let mut known = Map::default();
        let by_autograd = |site| {
            *known
                .entry(site)
                .or_insert_with(|| sites.place(site).autograd)
        };
        let blocks = Blocks::new(live, by_autograd).ok_or(CensusProblem::Error)?;
        take(pause, &lock(&censuses.packages).0, blocks, occasion)
    }

    /// The line is queued before the GIL goes, so that the job cannot end without it.
    #[inline(never)]
    fn answer(self, gil: Gil) {
        contain(
            || match Pause::run(gil, LARGEST_HEAP, |pause| self.walk(pause)) {
                Some(Ok(census)) => self.write(census),
                Some(Err(problem)) => self.fail(problem),
                None => self.fail(CensusProblem::Error),
            },
        );
    }

    fn take(self, gil: Gil) {
        if self.note_folders(gil) {
            gil::without(|| self.read_folders());
        }
        if self
            .recorder
            .censuses
            .advance(Phase::AwaitingGil, Phase::Walking)
        {
            self.answer(gil);
        }
    }
}

#[inline(never)]
fn begin(order: *mut c_void) -> Order {
    // SAFETY: the name is a C string, and `Order::start` gave this thread the box.
    unsafe {
        libc::prctl(libc::PR_SET_NAME, c"gpuwatch-census".as_ptr());
        *Box::from_raw(order.cast::<Order>())
    }
}

extern "C-unwind" fn run(order: *mut c_void) -> *mut c_void {
    let order = begin(order);
    gil::with(|gil| order.take(gil));
    for phase in [Phase::AwaitingGil, Phase::Abandoned, Phase::Walking] {
        if order.recorder.censuses.advance(phase, Phase::Idle) {
            break;
        }
    }
    ptr::null_mut()
}
