//! The process's own life: initialising the driver, changing identity, forking and ending.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use gpuwatch_trace::{Environment, Exit, ExitWay, Fork, ForkedFrom, Init, Process, Record, SiteId};

use super::launches::MOST_GPUS;
use super::{Call, Recorder};
use crate::driver;
use crate::journal::{LONGEST_WAIT, Tier};
use crate::link::objects;
use crate::stack::python;
use crate::system::thread::Thread;
use crate::system::{host, identity, lock};

const NO_SITE: u32 = u32::MAX;
const WAYS: [ExitWay; 4] = [
    ExitWay::Exit,
    ExitWay::Immediate,
    ExitWay::Exec,
    ExitWay::Guard,
];

/// What a forked child reads is in atomics: it cannot take its parent's locks.
pub struct Life {
    initialised: AtomicBool,
    init_site: AtomicU32,
    fork_site: AtomicU32,
    forks: AtomicU64,
    /// An address in the driver that was initialised.
    driver: AtomicU64,
    /// Zero, or a way of ending and a status that wait for the writer thread.
    ending: AtomicU32,
    /// The latest `exec` has returned, and the writer thread has yet to say so.
    pub exec_failed: AtomicBool,
    /// The identity that the trace last gave.
    environment: Mutex<Environment>,
    /// For the guard: how the first context was opened.
    pub first_opening: Mutex<Option<String>>,
}

impl Life {
    pub fn new(first_line: &Process) -> Self {
        Self {
            initialised: AtomicBool::new(false),
            init_site: AtomicU32::new(NO_SITE),
            fork_site: AtomicU32::new(NO_SITE),
            forks: AtomicU64::new(0),
            driver: AtomicU64::new(0),
            ending: AtomicU32::new(0),
            exec_failed: AtomicBool::new(false),
            environment: Mutex::new(Environment {
                env: first_line.env.clone(),
                ..Environment::default()
            }),
            first_opening: Mutex::default(),
        }
    }

    pub fn rank(&self) -> Option<u32> {
        identity::rank(&lock(&self.environment).env)
    }

    /// The end that [`Recorder::end`] has announced, once.
    pub fn take_ending(&self) -> Option<(ExitWay, Option<i32>)> {
        let [announced, way, has_status, status] = self.ending.swap(0, SeqCst).to_le_bytes();
        (announced != 0).then(|| {
            (
                WAYS[usize::from(way)],
                (has_status != 0).then_some(status.into()),
            )
        })
    }
}

impl Call {
    /// `cuInit` has returned. Only its first success counts, and failures before that.
    pub fn initialised(&self) {
        let (recorder, life) = (self.recorder, &self.recorder.life);
        let succeeded = self.status == driver::SUCCESS;
        if life.initialised.fetch_or(succeeded, SeqCst) || !succeeded && !self.is_new_failure() {
            return;
        }
        let init = Init {
            site: self.rare_site(),
            t: recorder.now(),
            result: self.status,
            visible_devices: identity::variables()
                .remove(gpuwatch_trace::variables::CUDA_VISIBLE_DEVICES),
            driver_version: driver::version(),
            device_count: succeeded.then(driver::device_count).flatten(),
        };
        recorder
            .journal
            .push(Tier::Vital, &Record::Init(init.clone()));
        if succeeded {
            life.init_site.store(init.site.unwrap_or(NO_SITE), Relaxed);
            life.driver
                .store(driver::location().unwrap_or(0) as u64, Relaxed);
        }
        for gpu in 0..init.device_count.unwrap_or(0).min(MOST_GPUS as u32) {
            recorder.describe(gpu);
        }
        if self.status == driver::OUT_OF_MEMORY {
            self.refused_without_size();
        }
        recorder.flush(&recorder.budgets.event_waits);
    }
}

impl Recorder {
    /// Writes the identity again if it has changed. Frameworks set their variables late.
    pub(super) fn notice_environment(&self, spawn_index: Option<u32>) {
        let env = identity::variables();
        self.change_identity(|identity| {
            identity.env = env;
            identity.spawn_index = spawn_index.or(identity.spawn_index);
        });
    }

    pub(super) fn change_identity(&self, change: impl FnOnce(&mut Environment)) {
        let mut known = lock(&self.life.environment);
        let mut changed = known.clone();
        change(&mut changed);
        // A program that changes a variable at every step must not fill the trace.
        if changed != *known && self.budgets.identities.take() {
            *known = Environment {
                t: self.now(),
                ..changed
            };
            self.journal
                .push(Tier::Event, &Record::Environment(known.clone()));
        }
    }

    /// What a forked child says of this recorder's process.
    pub(super) fn as_parent(&self) -> ForkedFrom {
        let site = |site: &AtomicU32| Some(site.load(Relaxed)).filter(|&site| site != NO_SITE);
        ForkedFrom {
            id: self.id.clone(),
            pid: self.pid,
            initialised: self.life.initialised.load(Relaxed),
            init_site: site(&self.life.init_site),
            fork_site: site(&self.life.fork_site),
        }
    }

    pub fn before_fork(&self, thread: &Thread) -> Option<SiteId> {
        let site = self.rare_site(thread);
        self.life.fork_site.store(site.unwrap_or(NO_SITE), Relaxed);
        site
    }

    /// In the parent: the child's pid, or `errno`.
    pub fn forked(&self, site: Option<SiteId>, outcome: Result<u32, i32>) {
        let added = u64::from(outcome.is_ok());
        let forks = self.life.forks.fetch_add(added, Relaxed) + added;
        let t = self.now();
        let fork = Fork {
            t,
            child: outcome.ok(),
            errno: outcome.err(),
            site,
            forks,
            host: None,
        };
        if outcome.is_ok() && self.budgets.forks.take() {
            self.write_now(Tier::Event, &Record::Fork(fork));
        } else if outcome.is_err() && self.budgets.mishaps.take() {
            let host = self.on_writer_thread(move |_| {
                let mut evidence = host::measure(t);
                host::add_census(&mut evidence);
                Box::new(evidence)
            });
            self.write_now(Tier::Vital, &Record::Fork(Fork { host, ..fork }));
        }
    }

    pub fn libraries_unloaded(&'static self, thread: &'static Thread) {
        python::forget_if_unloaded();
        let driver = self.life.driver.load(Relaxed) as usize;
        if driver != 0 && objects::at(driver, |_| ()).is_none() && !thread.inside.replace(true) {
            self.life.driver.store(0, Relaxed);
            self.life.initialised.store(false, SeqCst);
            Call {
                recorder: self,
                thread,
                name: "dlclose",
                status: driver::SUCCESS,
            }
            .driver_unloaded();
            thread.inside.set(false);
        }
    }

    /// Takes back the end that was announced for an `exec`. Signal-safe.
    pub fn exec_failed(&self) {
        self.life.exec_failed.store(true, SeqCst);
        self.journal.handshake.nudge();
    }

    /// Has the writer thread write the last lines. Signal-safe.
    pub fn end(&self, how: ExitWay, status: Option<i32>) {
        let index = WAYS.iter().position(|&known| known == how).unwrap_or(0) as u8;
        let packed = [
            1,
            index,
            u8::from(status.is_some()),
            status.unwrap_or(0) as u8,
        ];
        self.life.exec_failed.store(false, SeqCst);
        self.life.ending.store(u32::from_le_bytes(packed), SeqCst);
        if !self.journal.handshake.wait(LONGEST_WAIT) && how == ExitWay::Immediate {
            let t = self.now();
            self.journal
                .last_resort
                .append(&Record::Exit(Exit { t, how, status }));
        }
    }
}
