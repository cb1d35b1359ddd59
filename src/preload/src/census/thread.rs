//! The thread that takes one census.
//!
//! On a thread of its own the census meets none of the job's signal handlers, tracers or PyTorch
//! modes, and the job can stop waiting for it. Python may end it by `pthread_exit`, so the frames
//! that lead into Python hold nothing to drop: the recorder's own work is in calls that return.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;

use gpuwatch_trace::{Census, CensusProblem, Micros, Record, SiteId, Trigger};

use super::api::{self, Gil, Object};
use crate::journal::Priority;
use crate::recorder::{Recorder, contain};
use crate::state::censuses::Phase;
use crate::sys;

/// The walk gives up after this long, which leaves time to put its answer together.
const WALK_SECONDS: f64 = 1.2;

#[derive(Clone, Copy)]
pub struct Order {
    pub recorder: &'static Recorder,
    pub t: Micros,
    pub trigger: Trigger,
    pub site: Option<SiteId>,
    /// Python's ident of the thread that waits, or 0, and whether it is one of autograd's.
    pub paused: (u64, bool),
}

impl Order {
    pub fn new(recorder: &'static Recorder, trigger: Trigger) -> Self {
        Self {
            recorder,
            t: recorder.journal.now(),
            trigger,
            site: None,
            paused: (0, false),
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

    /// The live blocks as `blocks.py` takes them, and whether they are all on one GPU.
    #[inline(never)]
    fn blocks(self, gil: Gil) -> Option<(Object, bool)> {
        let Recorder { ledger, sites, .. } = self.recorder;
        contain(|| {
            let tensors = ledger.read(|ledger| ledger.tensors())?;
            let one_gpu = tensors.iter().all(|tensor| tensor.gpu == tensors[0].gpu);
            let mut words = Vec::new();
            words.try_reserve_exact(8 * tensors.len()).ok()?;
            for crate::ledger::LiveTensor {
                address,
                bytes,
                gpu,
                site,
                birth,
            } in tensors
            {
                let by_autograd = sites.place(site).autograd;
                let site = site.map_or(0, |site| u64::from(site) + 1);
                words.extend([address, bytes, gpu.into(), site, by_autograd.into()]);
                let born = crate::ledger::Birth::of_all([birth]).unwrap_or_default();
                words.extend([born.newest, born.gains, born.since_gain].map(u64::from));
            }
            Some((gil.bytes(&words)?, one_gpu))
        })?
    }

    #[inline(never)]
    fn answered(self, answer: Option<&CStr>) {
        contain(
            || match answer.and_then(|text| Census::from_json(text.to_bytes())) {
                Some(census) => self.write(census),
                None => self.fail(CensusProblem::Error),
            },
        );
    }

    fn take(self, gil: Gil) {
        let censuses = &self.recorder.censuses;
        if !censuses.advance(Phase::AwaitingGil, Phase::Walking) {
            return;
        }
        // A collection would free the very cycles that are sought, and run their finalisers.
        let was_on = gil.set_collector(false);
        censuses.suspends_collector.store(was_on, SeqCst);
        let answered = self.blocks(gil).and_then(|(blocks, one_gpu)| {
            // Each GPU has an autograd thread of its own.
            let paused = (self.paused.0, self.paused.1 && one_gpu);
            // SAFETY: the blocks are from `Gil::bytes`.
            unsafe {
                gil.take_census(
                    blocks,
                    paused,
                    (self.trigger == Trigger::Peak, WALK_SECONDS),
                    |text| self.answered(Some(text)),
                )
            }
        });
        if answered.is_none() {
            self.answered(None);
        }
        if censuses.suspends_collector.swap(false, SeqCst) {
            gil.set_collector(true);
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
    api::with_gil(|gil| order.take(gil));
    for phase in [Phase::AwaitingGil, Phase::Abandoned, Phase::Walking] {
        if order.recorder.censuses.advance(phase, Phase::Idle) {
            break;
        }
    }
    ptr::null_mut()
}
