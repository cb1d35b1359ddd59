//! Runs the job once on simulated GPUs, until it ends or runs out of time.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use gpuwatch_analysis::words::{count, duration};
use gpuwatch_analysis::{Finding, FindingId, Peaks, Report, Severity};
use gpuwatch_trace::{settings, variables};

use super::input::Input;
use super::need::Need;
use super::notes::{self, Notes};
use super::options::FitArgs;
use super::sandbox::{self, Sandbox};
use super::simulator::{self, Books, Machine, Room, Simulator};
use crate::Failure;
use crate::load::Traces;
use crate::terminal::complain;

const LOOK_EVERY: Duration = Duration::from_millis(20);
/// A sandbox that takes longer to end is stuck, as on a file system that does not answer.
const LONGEST_END: Duration = Duration::from_secs(20);
const OUTPUT_BYTES: usize = 64 << 10;
/// Without a network these spare the job minutes of retries.
const OFFLINE: [(&str, &str); 2] = [("HF_HUB_OFFLINE", "1"), ("WANDB_MODE", "offline")];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// Its training loop is in a library, which must be rewritten too.
    Again,
    Exited(i32),
    TimedOut,
}

/// All that one run left.
pub struct Ran {
    pub ending: Ending,
    pub notes: Notes,
    /// `None` if it was refused, or used no GPU.
    pub need: Option<Need>,
    pub peaks: Peaks,
    pub report: Report,
    pub books: Books,
    pub not_simulated: Vec<String>,
    /// Directories that looked empty to it.
    pub hidden: Vec<String>,
    pub output: String,
}

pub struct Runner<'a> {
    pub arguments: &'a FitArgs,
    pub machine: Machine,
    simulator: Simulator,
    folder: &'a Path,
    /// The signal that asks this program to end, or 0.
    signal: Arc<AtomicUsize>,
    input: Input,
    // What earlier runs have taught.
    sandbox: Sandbox,
    library_loops: Vec<String>,
    is_careful: bool,
}

/// The error for lack of GPU memory that the job did not get past.
pub fn refusal(report: &Report) -> Option<&Finding> {
    report.findings.iter().find(|finding| {
        let for_memory = finding.id == FindingId::OutOfMemory || finding.evidence.ledger.is_some();
        for_memory && finding.severity == Severity::Error
    })
}

fn was_killed(report: &Report) -> bool {
    let is_it = |it: &Finding| (it.id, it.severity) == (FindingId::Killed, Severity::Error);
    report.findings.iter().any(is_it)
}

/// Keeps the end of the job's output, and shows all of it if asked.
fn collect(mut output: io::PipeReader, show: bool) -> String {
    let (mut kept, mut piece) = (VecDeque::new(), [0; 8192]);
    while let Ok(length @ 1..) = output.read(&mut piece) {
        if show {
            let _ = io::stderr().write_all(&piece[..length]);
        }
        kept.extend(&piece[..length]);
        kept.drain(..kept.len().saturating_sub(OUTPUT_BYTES));
    }
    String::from_utf8_lossy(kept.make_contiguous()).into_owned()
}

/// One line that is rewritten on a terminal, and elsewhere a line now and then.
struct Meter {
    in_place: bool,
    due: Duration,
}

impl Meter {
    fn show(&mut self, label: &str, elapsed: Duration, notes: &Path) {
        if elapsed < self.due {
            return;
        }
        let notes = Notes::read(notes);
        let done = match (notes.steps, notes.backward_passes) {
            (0, 0) if notes.generated => "generating".to_owned(),
            (0, 0) => "no step yet".to_owned(),
            (0, passes) => count(passes as usize, "backward pass"),
            (steps, _) => count(steps as usize, "step"),
        };
        let line = format!(
            "gpuwatch: {label}: {done} after {}",
            duration(elapsed.as_secs() * 1_000_000)
        );
        match self.in_place {
            true => _ = write!(io::stderr(), "\r{line}\x1b[K"),
            false => complain(&line),
        }
        self.due += Duration::from_secs(if self.in_place { 1 } else { 15 });
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        if self.in_place {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}

impl<'a> Runner<'a> {
    pub fn new(
        arguments: &'a FitArgs,
        machine: Machine,
        folder: &'a Path,
        signal: Arc<AtomicUsize>,
    ) -> Result<Self, Failure> {
        let cannot_keep = |error| Failure::new(format!("cannot keep the job's input: {error}"));
        Ok(Self {
            arguments,
            machine,
            simulator: Simulator::stage(folder)?,
            folder,
            signal,
            input: Input::new(folder).map_err(cannot_keep)?,
            sandbox: Sandbox::choose(arguments),
            library_loops: Vec::new(),
            is_careful: false,
        })
    }

    fn command(
        &self,
        results: &Path,
        words: Vec<OsString>,
        machine: &Machine,
    ) -> io::Result<Command> {
        let (arguments, shared) = (self.arguments, results.join("shared"));
        ["notes", "gpus"]
            .iter()
            .try_for_each(|it| fs::create_dir_all(shared.join(it)))?;
        let preloads = self.simulator.preloads(self.sandbox.hides_gpus());
        let mut command = self
            .sandbox
            .command(arguments, results, &shared, preloads, words)?;
        self.simulator
            .enter(&mut command, machine, &shared.join("gpus"));
        let is_offline = !arguments.allow_network && !arguments.no_sandbox;
        let is_unset = |(name, _): &(&str, &str)| is_offline && env::var_os(name).is_none();
        let census = env::var_os(settings::CENSUS).unwrap_or("peaks".into());
        let card = machine.capacity();
        let for_python = [
            (
                "GPUWATCH_FIT_STEPS",
                arguments.steps.unwrap_or(0).to_string(),
            ),
            (
                "GPUWATCH_FIT_SECONDS",
                arguments.time_limit.as_secs_f64().to_string(),
            ),
            ("GPUWATCH_FIT_CARD", card.to_string()),
            (
                "GPUWATCH_FIT_CAREFUL",
                u8::from(self.is_careful).to_string(),
            ),
            ("GPUWATCH_FIT_ALSO", self.library_loops.join("\n")),
        ];
        command
            .envs(OFFLINE.into_iter().filter(is_unset))
            .envs([
                (settings::SWITCH, "on"),
                (settings::GUARD, "off"),
                (variables::GPUWATCH_RUN, "fit"),
            ])
            .env(settings::CENSUS, census)
            .env(settings::DIRECTORY, shared.join("trace"))
            .env("GPUWATCH_FIT_NOTES", shared.join("notes"))
            .envs(for_python);
        Ok(command)
    }

    fn watch(&self, job: &mut Child, notes: &Path, label: &str) -> io::Result<Ending> {
        let in_place = io::stderr().is_terminal() && !self.arguments.verbose;
        let mut meter = Meter {
            in_place,
            due: Duration::from_secs(if in_place { 1 } else { 15 }),
        };
        let start = Instant::now();
        loop {
            if notes.join(notes::AGAIN).exists() {
                return Ok(Ending::Again);
            }
            if let Some(status) = job.try_wait()? {
                return Ok(Ending::Exited(status.code().unwrap_or(1)));
            }
            if start.elapsed() > self.arguments.time_limit || self.signal.load(Relaxed) != 0 {
                return Ok(Ending::TimedOut);
            }
            meter.show(label, start.elapsed(), notes);
            thread::sleep(LOOK_EVERY);
        }
    }

    fn run_to_end(
        &self,
        mut command: Command,
        notes: &Path,
        label: &str,
    ) -> io::Result<(Ending, String)> {
        let ((reader, writer), show) = (io::pipe()?, self.arguments.verbose);
        let mut job = command
            .stdin(self.input.for_a_run()?)
            .stdout(Stdio::piped())
            .stderr(writer)
            .spawn()?;
        drop(command);
        let (sender, output) = mpsc::channel();
        thread::Builder::new().spawn(move || sender.send(collect(reader, show)))?;
        let ending = self.watch(&mut job, notes, label);
        // This tells the sandbox to end. Its output closes once all that ran in it has gone.
        drop(job.stdout.take());
        let output = output
            .recv_timeout(LONGEST_END)
            .or_else(|_| job.kill().map(|()| String::new()))?;
        job.wait()?;
        Ok((ending?, output))
    }

    /// `Err` in the inner result says why the sandbox could not be made.
    fn attempt(&self, value: Option<u64>, room: &Room) -> Result<Result<Ran, String>, Failure> {
        let cannot_run = |error| Failure::new(format!("cannot run the job: {error}"));
        let results = tempfile::tempdir_in(self.folder).map_err(cannot_run)?;
        let shared = results.path().join("shared");
        let (state, notes) = (shared.join("gpus"), shared.join("notes"));
        let with_value = value.map_or(String::new(), |value| format!(" with {value}"));
        let (how, rehearsal) = match room {
            Room::Card => ("", None),
            Room::Unlimited => (", without a limit", None),
            Room::Rehearsal(rehearsal) => (", up to its peak", Some(rehearsal.clone())),
        };
        let machine = &self.machine.with(room);
        let label = format!("simulating the job{with_value}{how}");
        let command = self.command(results.path(), self.arguments.command_with(value), machine);
        let (ending, output) = command
            .and_then(|command| self.run_to_end(command, &notes, &label))
            .map_err(cannot_run)?;
        if self.signal.load(Relaxed) != 0 {
            return Err(Failure::new("interrupted"));
        }
        if let Ok(problem) = fs::read_to_string(shared.join(sandbox::REFUSED)) {
            return Ok(Err(problem));
        }
        if !simulator::notes(&state, "lost").is_empty() {
            return Err(Failure::new(
                "cannot log the job's tensors; set TMPDIR to a place with room",
            ));
        }

        let mut traces = Traces::new(vec![shared.join("trace")]);
        traces.set_redacted(self.arguments.redact);
        traces.set_rehearsal(rehearsal);
        let mut report = traces
            .refresh(false)
            .and_then(|()| traces.report(None))
            .unwrap_or(Report::empty());
        if !matches!(ending, Ending::Exited(_)) {
            report.remove_findings(&[
                FindingId::Killed,
                FindingId::OrphanProcess,
                FindingId::IdleCache,
            ]);
        }
        (report.fit_command, report.hang) =
            (None, report.hang.filter(|_| ending == Ending::TimedOut));
        let hidden = fs::read_to_string(shared.join(sandbox::HIDDEN)).unwrap_or_default();
        let (books, notes) = (self.simulator.books(machine, &state)?, Notes::read(&notes));
        let need = (ending == Ending::Exited(0) && refusal(&report).is_none())
            .then(|| Need::of(&state, &books, machine, notes.unseen_bytes));
        Ok(Ok(Ran {
            ending,
            notes,
            need: need.flatten(),
            peaks: traces.peaks(),
            report,
            books,
            not_simulated: simulator::notes(&state, "not-simulated"),
            hidden: hidden.lines().map(str::to_owned).collect(),
            output,
        }))
    }

    pub fn run(&mut self, value: Option<u64>, room: &Room) -> Result<Ran, Failure> {
        let mut has_crashed = false;
        loop {
            let ran = match self.attempt(value, room)? {
                Ok(ran) => ran,
                Err(problem) => {
                    self.sandbox.fall_back(problem)?;
                    continue;
                }
            };
            // A job may count on the passes that were cut, or not be ready for a branch.
            let may_mind_steering = matches!(ran.ending, Ending::Exited(1..))
                && ran.notes.steered
                && ran.not_simulated.is_empty()
                && refusal(&ran.report).is_none();
            if ran.ending == Ending::Again && self.library_loops.is_empty() {
                self.library_loops = ran.notes.library_loops;
            } else if ran.ending != Ending::Exited(0) && was_killed(&ran.report) && !has_crashed {
                // With no kernels to wait for, PyTorch's threads race more, so a crash may be chance.
                has_crashed = true;
            } else if may_mind_steering && !self.is_careful {
                self.is_careful = true;
            } else {
                // If it failed all the same, steering was not the cause.
                self.is_careful &=
                    !matches!(ran.ending, Ending::Exited(1..)) || refusal(&ran.report).is_some();
                return Ok(ran);
            }
        }
    }
}
