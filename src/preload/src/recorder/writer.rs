//! The recorder's first thread. It owns the trace file, and does whatever else needs a descriptor.

use std::cell::Cell;
use std::io;
use std::sync::atomic::Ordering::Acquire;

use gpuwatch_trace::{Gap, Note, Process, Record, encode, file_name};

use super::upkeep::Upkeep;
use super::{Recorder, contain};
use crate::config::GuardMode;
use crate::journal::Sink;
use crate::stack::symbols;
use crate::system::{MILLISECOND, SECOND, identity, lock, thread};

/// The longest that a line waits in the queue when nobody asks for it to be written.
const TICK: u64 = 100 * MILLISECOND;
const DISK_CHECK: u64 = 2 * SECOND;

thread_local!(static IS_WRITER: Cell<bool> = const { Cell::new(false) });

pub fn is_this_thread() -> bool {
    IS_WRITER.get()
}

struct Writer {
    recorder: &'static Recorder,
    sink: Sink,
    next_disk_check: u64,
}

pub fn run(recorder: &'static Recorder, mut first_line: Process) {
    IS_WRITER.set(true);
    let own_table = thread::own_descriptor_table();
    let mut state = None;
    recorder.journal.handshake.serve(|| {
        let stopped = recorder.stopped.load(Acquire);
        let pass = || {
            let (writer, upkeep) = match &mut state {
                Some(state) => state,
                None => {
                    identity::complete(&mut first_line);
                    state.insert((
                        Writer::open(recorder, &first_line, own_table)?,
                        Upkeep::new(recorder, &first_line),
                    ))
                }
            };
            // A panic here stops the recorder, and the note that says so is still written.
            let ended = !stopped && contain(|| upkeep_pass(recorder, upkeep)) == Some(true);
            writer
                .write_queued()
                .inspect_err(|error| writer.say_stopped(error))?;
            if ended {
                writer.on_disk(Sink::trim);
            }
            io::Result::Ok(())
        };
        match contain(pass) {
            Some(Ok(())) => (!stopped).then_some(TICK),
            Some(Err(error)) => {
                fail(recorder, &error);
                None
            }
            None => {
                if let Some((writer, _)) = &mut state {
                    writer.say_stopped(&io::Error::other("internal error"));
                }
                recorder.journal.close();
                None
            }
        }
    });
}

/// Says whether the process has ended.
fn upkeep_pass(recorder: &Recorder, upkeep: &mut Upkeep) -> bool {
    let errands = std::mem::take(&mut *lock(&recorder.errands));
    errands.into_iter().for_each(|errand| errand(recorder));
    upkeep.pass()
}

fn fail(recorder: &Recorder, error: &io::Error) {
    let reason = format!(
        "cannot write the trace in {}: {error}",
        recorder.config.directory.display()
    );
    if recorder.config.guard == GuardMode::Off {
        recorder.stop(&reason);
    } else {
        recorder.complain(format!("{reason}; only the guard goes on"));
        recorder.surveyor.retire();
    }
    // Last, because it lets waiting threads go, and they print the complaint.
    recorder.journal.close();
}

impl Writer {
    fn open(
        recorder: &'static Recorder,
        first_line: &Process,
        own_table: bool,
    ) -> io::Result<Self> {
        let mut sink = Sink::create(
            &recorder.config.directory,
            &file_name(first_line),
            !own_table,
        )?;
        let mut text = Vec::new();
        encode(&Record::Process(Box::new(first_line.clone())), &mut text);
        recorder.journal.count(text.len());
        sink.write(&text).inspect_err(|_| sink.remove())?;
        recorder.journal.last_resort.file_is_at(sink.path());
        Ok(Self {
            recorder,
            sink,
            next_disk_check: 0,
        })
    }

    fn on_disk<T>(&mut self, work: impl FnOnce(&mut Sink) -> T) -> T {
        self.recorder
            .journal
            .last_resort
            .on_disk(|| work(&mut self.sink))
    }

    fn write_queued(&mut self) -> io::Result<()> {
        let recorder = self.recorder;
        let check = recorder.now() >= self.next_disk_check;
        if check {
            self.next_disk_check = recorder.now() + DISK_CHECK;
            if self.on_disk(|sink| sink.is_deleted()) {
                return Err(io::Error::other("the file has been deleted"));
            }
        }
        if !recorder.journal.history_stopped() {
            if self.sink.disk_is_full() || check && self.on_disk(|sink| sink.is_below_floor()) {
                recorder.journal.stop_history();
                self.say_history_stopped("the disk is nearly full");
            }
        } else {
            self.say_history_stopped("the trace is near its size limit");
        }

        let mut batch = recorder.journal.take();
        if !batch.frames.is_empty() {
            symbols::name(batch.frames.iter_mut(), recorder.unix_us);
            let mut text = Vec::new();
            for frame in batch.frames {
                encode(&Record::Frame(frame), &mut text);
                if text.len() > 64 << 10 {
                    self.on_disk(|sink| sink.write(&text))?;
                    text.clear();
                }
            }
            self.on_disk(|sink| sink.write(&text))?;
        }
        self.on_disk(|sink| sink.write(&batch.text))
    }

    fn say_history_stopped(&self, why: &str) {
        if !lock(&self.recorder.notes)
            .iter()
            .any(|(what, _)| *what == Gap::HistoryStopped)
        {
            let detail =
                format!("{why}; from now on only contexts, refusals and the end are recorded");
            self.recorder.trouble(Gap::HistoryStopped, &detail);
        }
    }

    /// One short line may fit where a batch did not. Without it the process would look killed.
    fn say_stopped(&mut self, error: &io::Error) {
        let note = Note {
            t: self.recorder.now(),
            what: Gap::Stopped,
            detail: error.to_string(),
        };
        let mut text = Vec::new();
        encode(&Record::Note(note), &mut text);
        self.on_disk(|sink| sink.write_last(&text));
    }
}
