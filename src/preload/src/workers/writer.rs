//! The thread that owns the trace file, and does whatever else needs a descriptor.

use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::{fs, io};

use gpuwatch_trace::{Gap, Note, Process, Record, census_request_name, encode, file_name};

use super::Unhooked;
use super::sampler::Sampler;
use crate::census;
use crate::config::GuardMode;
use crate::journal::{Journal, TraceFile};
use crate::recorder::{Recorder, contain};
use crate::sources::identity;
use crate::stack::{installed::Installed, symbols};
use crate::state::thread::Thread;
use crate::sys::{MILLISECOND, SECOND, thread};

/// The longest that a line waits in the queue when nobody asks for it to be written.
const TICK: u64 = 100 * MILLISECOND;
const DISK_CHECK: u64 = 2 * SECOND;

struct Writer {
    journal: &'static Journal,
    file: TraceFile,
    /// When the recorder started, on the wall clock.
    unix_us: u64,
    next_disk_check: u64,
    /// `None` on a full disk, where replacing lines would give up the space that is claimed.
    next_provisional: Option<u64>,
    /// The file that asks for a census, and whether it has come.
    census_request: (PathBuf, bool),
    said_history_stopped: bool,
    installed: Installed,
}

pub fn run(recorder: &'static Recorder, mut first_line: Process, unhooked: Unhooked) {
    Thread::current().is_writer.set(true);
    thread::own_descriptor_table();
    let journal = recorder.journal;
    let mut state = None;
    journal.writer.worker.serve(|| {
        let stopped = recorder.life.stopped.load(Acquire);
        let pass = || {
            let (writer, sampler) = match &mut state {
                Some(state) => state,
                None => {
                    identity::complete(&mut first_line, journal.config.arguments);
                    let writer = Writer::open(journal, &first_line)?;
                    state.insert((writer, Sampler::new(recorder, &first_line, unhooked)))
                }
            };
            let gather = || {
                journal.writer.answer(&mut ());
                sampler.pass()
            };
            // A panic here stops the recorder, and the note that says so is still written.
            let ended = !stopped && contain(gather) == Some(true);
            writer
                .write_queued()
                .and_then(|wrote| writer.write_provisional(sampler, wrote))
                .inspect_err(|error| writer.say_stopped(error))?;
            if std::mem::take(&mut writer.census_request.1) {
                census::on_request(recorder);
            }
            if ended {
                writer.on_disk(TraceFile::trim);
            }
            io::Result::Ok(())
        };
        match contain(pass) {
            Some(Ok(())) => return (!stopped).then_some(TICK),
            Some(Err(error)) => fail(recorder, &error),
            None => {
                if let Some((writer, _)) = &mut state {
                    writer.say_stopped(&io::Error::other("internal error"));
                }
            }
        }
        // Last, because it lets waiting threads go, and they print the warning.
        journal.close();
        None
    });
}

fn fail(recorder: &Recorder, error: &io::Error) {
    let journal = recorder.journal;
    let directory = journal.config.directory.display();
    let reason = format!("cannot write the trace in {directory}: {error}");
    if journal.config.guard == GuardMode::Off {
        recorder.stop(&reason);
    } else {
        journal.warn(format!("{reason}; only the guard goes on"));
        recorder.surveys.exiting.store(true, Relaxed);
        recorder.surveys.mailbox.worker.wake();
    }
}

impl Writer {
    fn open(journal: &'static Journal, first_line: &Process) -> io::Result<Self> {
        let name = file_name(first_line);
        let mut file = TraceFile::create(&journal.config.directory, &name)?;
        let mut text = Vec::new();
        encode(&Record::Process(Box::new(first_line.clone())), &mut text);
        journal.count(text.len());
        file.write(&text).inspect_err(|_| file.remove())?;
        journal.last_resort.file_is_at(file.path());
        Ok(Self {
            journal,
            file,
            unix_us: first_line.unix_us,
            next_disk_check: 0,
            next_provisional: Some(0),
            census_request: (
                journal
                    .config
                    .directory
                    .join(census_request_name(&first_line.id)),
                false,
            ),
            said_history_stopped: false,
            installed: Installed::default(),
        })
    }

    fn on_disk<T>(&mut self, work: impl FnOnce(&mut TraceFile) -> T) -> T {
        self.journal.last_resort.on_disk(|| work(&mut self.file))
    }

    /// Says whether there was anything to write.
    fn write_queued(&mut self) -> io::Result<bool> {
        let journal = self.journal;
        let check = journal.now() >= self.next_disk_check;
        if check {
            self.next_disk_check = journal.now() + DISK_CHECK;
            if self.on_disk(|file| file.is_deleted()) {
                return Err(io::Error::other("the file has been deleted"));
            }
            let (request, asked) = &mut self.census_request;
            *asked = journal
                .last_resort
                .on_disk(|| fs::remove_file(request).is_ok());
        }
        if !journal.history_stopped() {
            if self.file.disk_is_full() || check && self.on_disk(|file| file.is_below_floor()) {
                journal.stop_history();
                self.next_provisional = None;
                self.say_history_stopped("the disk is nearly full");
            }
        } else {
            self.say_history_stopped("the trace is near its size limit");
        }

        let mut batch = journal.take();
        let is_any = !batch.frames.is_empty() || !batch.text.is_empty();
        if !batch.frames.is_empty() {
            symbols::name(batch.frames.iter_mut(), self.unix_us);
            let mut text = Vec::new();
            for mut frame in batch.frames {
                let file = frame.file.as_deref();
                frame.installed = file.is_some_and(|file| self.installed.look_up(file));
                encode(&Record::Frame(frame), &mut text);
                if text.len() > 64 << 10 {
                    self.on_disk(|file| file.write(&text))?;
                    text.clear();
                }
            }
            self.on_disk(|file| file.write(&text))?;
        }
        self.on_disk(|file| file.write(&batch.text))?;
        Ok(is_any)
    }

    /// Once its samples thin out or stop, a trace still ends with the current totals and the latest
    /// refusal.
    fn write_provisional(&mut self, sampler: &Sampler, is_gone: bool) -> io::Result<()> {
        let now = self.journal.now();
        let is_due = self
            .next_provisional
            .is_some_and(|due| is_gone || now >= due);
        let is_needed = self.journal.coarseness() > 1 || self.journal.history_stopped();
        if !is_due || !is_needed || self.file.disk_is_full() {
            return Ok(());
        }
        self.next_provisional = Some(now + SECOND);
        match sampler.provisional_lines() {
            Some(lines) => self.on_disk(|file| file.write_provisional(&lines)),
            None => Ok(()),
        }
    }

    fn say_history_stopped(&mut self, why: &str) {
        if !std::mem::replace(&mut self.said_history_stopped, true) {
            let detail = format!("{why}; its history ends here");
            self.journal.note_and_warn(Gap::HistoryStopped, &detail);
        }
    }

    /// One short line may fit where a batch did not. Without it the process would look killed.
    fn say_stopped(&mut self, error: &io::Error) {
        let note = Note {
            t: self.journal.now(),
            what: Gap::Stopped,
            detail: error.to_string(),
        };
        let mut text = Vec::new();
        encode(&Record::Note(note), &mut text);
        self.on_disk(|file| file.write_last(&text));
    }
}
