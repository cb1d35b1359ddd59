//! What the writer thread does by the clock: samples, heartbeats, the host's figures and the end.

use std::sync::atomic::Ordering::Relaxed;

use gpuwatch_trace::{
    Exit, ExitWay, Gap, Host, Idle, Micros, Moment, Process, Record, Reparented, Resident, SiteId,
    encode,
};

use super::Unhooked;
use crate::journal::{Journal, Priority};
use crate::recorder::Recorder;
use crate::sources::{host, identity, procfs};
use crate::stack::Rarity;
use crate::sys::{self, MILLISECOND, SECOND};

/// The longest silence of a live process.
const HEARTBEAT: u64 = gpuwatch_trace::settings::HEARTBEAT_MS * MILLISECOND;
/// A sample or heartbeat is due a little earlier, since it waits for a tick.
const BEAT_DUE: u64 = HEARTBEAT - 250 * MILLISECOND;
const IDLE_AFTER: u64 = 2 * SECOND;
const ALL_ROWS: Option<u64> = Some(u64::MAX);

/// Spaces out a job that is done again and again.
#[derive(Default)]
struct Every(Micros);

impl Every {
    fn due(&mut self, now: Micros, pause: u64) -> bool {
        let due = now >= self.0;
        if due {
            self.0 = now + pause;
        }
        due
    }
}

pub struct Sampler {
    recorder: &'static Recorder,
    journal: &'static Journal,
    unhooked: Unhooked,
    parent: u32,
    command: Vec<String>,
    host: Option<Host>,
    refilled: Micros,
    /// Events and launches so far, when that last changed, and its value at the last sample.
    activity: u64,
    active_at: Micros,
    sampled_activity: u64,
    beaten_at: Micros,
    /// The site in this idle spell's latest line.
    idle_line: Option<Option<SiteId>>,
    /// Whether an `exit` line is the last.
    has_ended: bool,
    exec_at: Option<Micros>,
    /// The latest `exit` line has been taken back already.
    resumed: bool,
    ticks: Every,
    samples: Every,
    complete_samples: Every,
    idle_looks: Every,
    host_looks: Every,
}

impl Sampler {
    pub fn new(recorder: &'static Recorder, first_line: &Process, unhooked: Unhooked) -> Self {
        Self {
            recorder,
            journal: recorder.journal,
            unhooked,
            parent: first_line.ancestors.first().map_or(0, |parent| parent.pid),
            command: first_line.command.clone(),
            host: None,
            refilled: 0,
            activity: 0,
            active_at: 0,
            sampled_activity: 0,
            beaten_at: 0,
            idle_line: None,
            has_ended: false,
            exec_at: None,
            resumed: false,
            ticks: Every::default(),
            samples: Every::default(),
            complete_samples: Every::default(),
            idle_looks: Every::default(),
            host_looks: Every::default(),
        }
    }

    fn push(&self, priority: Priority, record: Record) -> bool {
        self.journal.push(priority, &record)
    }

    /// Says whether the process has ended.
    pub fn pass(&mut self) -> bool {
        let recorder = self.recorder;
        let (ending, now) = (recorder.life.take_end(), self.journal.now());
        if self.ticks.due(now, 50 * MILLISECOND) || ending.is_some() {
            self.journal
                .budgets
                .refill((now - self.refilled) / self.journal.coarseness());
            self.refilled = now;
            self.note_gaps();
            self.look_at_children(now);
            self.look_at_parent(now);
            if ending.is_none() {
                self.look_at_ledger(now);
            }
        }
        if self.host_looks.due(now, SECOND) {
            self.look_at_host(now, false);
            self.look_at_process();
        }
        if let Some((way, status)) = ending {
            self.write_end(way, status);
            self.resumed = false;
        } else if self.exec_at.take_if(|at| now > *at + SECOND).is_some() && !self.resumed {
            self.push(Priority::Vital, Record::Resume(Moment { t: now }));
            self.resumed = true;
        } else if self.exec_at.is_some() && recorder.life.exec_failed.swap(false, Relaxed) {
            self.resumed = self.push(Priority::Event, Record::Resume(Moment { t: now }));
        }
        self.has_ended = (self.has_ended || ending.is_some()) && !self.resumed;
        ending.is_some()
    }

    /// What a trace that is filling up ends with.
    pub fn provisional_lines(&self) -> Option<Vec<u8>> {
        let (t, room) = (self.journal.now(), self.journal.provisional_room());
        let state = (!self.has_ended).then(|| self.recorder.ledger.provisional(room))??;
        let since = self.active_at;
        let idle = self
            .idle_line
            .map(|site| Record::Idle(Idle { t, since, site }));
        let mut lines = Vec::new();
        let first = [Record::Provisional(Moment { t })];
        for record in first.into_iter().chain(state).chain(idle) {
            encode(&record, &mut lines);
        }
        (lines.len() as u64 <= room).then_some(lines)
    }

    fn note_gaps(&mut self) {
        for name in (self.unhooked)() {
            self.journal.note(Gap::Unhooked, name);
        }
        if self.journal.lost_lines() {
            self.journal.note(
                Gap::LinesLost,
                "lines were dropped while the disk did not answer",
            );
            self.sample(Priority::Event, ALL_ROWS);
        }
    }

    /// The sample is complete if that takes no more than `most_rows`.
    fn sample(&mut self, priority: Priority, most_rows: Option<u64>) {
        if self.recorder.ledger.sample(priority, most_rows) {
            (self.sampled_activity, self.beaten_at) = (self.activity, self.journal.now());
        }
    }

    fn look_at_ledger(&mut self, now: Micros) {
        let Some(events) = self.recorder.ledger.poll_events(self.samples.0 <= now) else {
            return;
        };
        let activity = events.wrapping_add(self.recorder.launches.total());
        if activity != self.activity {
            (self.activity, self.active_at, self.idle_line) = (activity, now, None);
            self.idle_looks = Every(now + IDLE_AFTER);
        }

        // Samples thin out with age, so that a short job and a long one both get a history.
        let coarseness = self.journal.coarseness();
        let pause = (now / 20).clamp(100 * MILLISECOND, BEAT_DUE) * coarseness;
        let rows_left = self.journal.budgets.rows.left();
        if self.samples.due(now, pause) && activity != self.sampled_activity {
            let complete = self.complete_samples.due(now, (now / 2).min(60 * SECOND));
            self.sample(Priority::History, complete.then_some(rows_left));
            self.recorder.ledger.narrow_ranges();
            if let Some(bytes) = host::own_bytes() {
                let t = self.journal.now();
                self.push(Priority::History, Record::Resident(Resident { t, bytes }));
            }
        }
        let idle_for = now - self.active_at;
        if idle_for >= IDLE_AFTER
            && self
                .idle_looks
                .due(now, (idle_for / 4).clamp(SECOND, 30 * SECOND) * coarseness)
        {
            self.look_while_idle(
                now,
                if idle_for >= 30 * SECOND {
                    u64::MAX
                } else {
                    rows_left
                },
            );
        }
        if now >= self.beaten_at + BEAT_DUE {
            self.push(Priority::History, Record::Heartbeat(Moment { t: now }));
            self.beaten_at = now;
        }
    }

    /// A process that hangs leaves its whole ledger, and the line at which it stands.
    fn look_while_idle(&mut self, now: Micros, most_rows: u64) {
        let dirty_rows = self.recorder.ledger.dirty_rows().unwrap_or(0);
        if (1..=most_rows).contains(&dirty_rows) || self.activity != self.sampled_activity {
            self.sample(Priority::History, Some(most_rows));
        }
        let site = self.recorder.sites.of_main_thread(Rarity::Ordinary);
        if self
            .idle_line
            .is_none_or(|written| site.is_some() && written != site)
        {
            self.push(
                Priority::History,
                Record::Idle(Idle {
                    t: now,
                    since: self.active_at,
                    site,
                }),
            );
            self.idle_line = Some(site);
        }
    }

    fn look_at_children(&mut self, now: Micros) {
        let budgets = &self.journal.budgets;
        let mut killed = false;
        for child in self.recorder.life.children.drain(now) {
            let budget = if child.status == Some(0) {
                &budgets.forks
            } else {
                &budgets.failed_children
            };
            if budget.take() {
                killed |= child.signal == Some(libc::SIGKILL);
                self.push(Priority::Event, Record::Child(child));
            }
        }
        if killed {
            self.look_at_host(now, true);
        }
    }

    fn look_at_parent(&mut self, now: Micros) {
        let parent = sys::parent_pid();
        if std::mem::replace(&mut self.parent, parent) != parent {
            self.push(
                Priority::Event,
                Record::Reparented(Reparented { t: now, parent }),
            );
        }
    }

    fn look_at_host(&mut self, now: Micros, always: bool) {
        let measured = host::measure(now);
        let moved = self
            .host
            .as_ref()
            .is_none_or(|written| host::has_moved(written, &measured));
        if always || moved && self.journal.budgets.hosts.take() {
            self.push(
                if always {
                    Priority::Event
                } else {
                    Priority::History
                },
                Record::Host(Box::new(measured.clone())),
            );
            self.host = Some(measured);
        }
    }

    fn look_at_process(&mut self) {
        // The main thread has ended, and no threads are left but the recorder's two.
        if procfs::stat("self").is_some_and(|stat| stat.zombie && stat.threads <= 3) {
            self.recorder.surveys.alone.store(true, Relaxed);
            self.recorder.surveys.mailbox.worker.wake();
        }
        let command = identity::own_command(self.journal.config.arguments);
        if !command.is_empty() && command != self.command {
            self.command.clone_from(&command);
            self.recorder
                .identity
                .change(|identity| identity.command = Some(command));
        }
    }

    fn write_end(&mut self, how: ExitWay, status: Option<i32>) {
        let now = self.journal.now();
        // A search along `PATH` is one `exec` after another.
        let repeated = how == ExitWay::Exec && self.exec_at.replace(now).is_some();
        if how != ExitWay::Exec {
            self.exec_at = None;
        }
        if !repeated {
            self.look_at_process();
            self.look_at_host(now, true);
        }
        self.sample(
            if repeated {
                Priority::History
            } else {
                Priority::Last
            },
            ALL_ROWS,
        );
        let priority = if repeated {
            Priority::Event
        } else {
            Priority::Last
        };
        self.push(
            priority,
            Record::Exit(Exit {
                t: self.journal.now(),
                how,
                status,
            }),
        );
    }
}
