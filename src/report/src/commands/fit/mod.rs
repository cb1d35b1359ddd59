//! `gpuwatch fit`: runs a job on simulated GPUs, and says whether it would fit real ones.

mod allocator;
mod input;
mod job;
mod need;
mod notes;
mod options;
mod remedies;
pub mod sandbox;
mod search;
mod simulator;
mod trial;
mod verdict;

use std::ops::RangeInclusive;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpuwatch_analysis::words::bytes;
use gpuwatch_analysis::{Report, margin};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use crate::terminal::{Style, complain};
use crate::{Failure, output, render, view};
use job::Runner;
pub use options::{EXAMPLES, FitArgs};
use search::Point;
use simulator::{Machine, Room};
use trial::{Outcome, Tried};

struct Trials<'a> {
    runner: Runner<'a>,
    all: Vec<Tried>,
}

impl Trials<'_> {
    fn capacity(&self) -> u64 {
        self.runner.machine.capacity()
    }

    /// Returns the trial's place.
    fn run(&mut self, value: Option<u64>, unlimited: bool) -> Result<usize, Failure> {
        let room = if unlimited {
            Room::Unlimited
        } else {
            Room::Card
        };
        let ran = self.runner.run(value, &room)?;
        let (machine, is_redacted) = (&self.runner.machine, self.runner.arguments.redact);
        let tried = Tried::judge(ran, value, unlimited, machine, is_redacted);
        if let Some(value) = value {
            complain(&match &tried.outcome {
                Outcome::Completed(_) if tried.is_endless() => {
                    format!("gpuwatch: {value} keeps gaining memory")
                }
                Outcome::Completed(need) => {
                    format!("gpuwatch: {value} needs {}", bytes(need.bytes))
                }
                Outcome::RanOut(_) => format!("gpuwatch: {value} runs out of memory"),
                Outcome::Unknown(reason) => format!("gpuwatch: with {value}, {reason}"),
            });
        }
        self.all.push(tried);
        Ok(self.all.len() - 1)
    }

    fn room(&self) -> u64 {
        self.capacity() - margin(self.capacity())
    }

    fn point(&self, tried: &Tried) -> Point {
        let need = tried.need().map(|need| need.bytes);
        let is_over = need.is_some_and(|need| need > self.room());
        Point {
            value: tried.value.unwrap_or(0),
            fits: tried.fits(self.capacity()).or(is_over.then_some(false)),
            need,
        }
    }

    /// The place of the trial that decides: the largest that fits, or else one that does not.
    fn search(&mut self, range: &RangeInclusive<u64>) -> Result<usize, Failure> {
        let mut points = Vec::new();
        while let Some((value, unlimited)) = search::next(range, self.room(), &points) {
            let place = self.run(Some(value), unlimited)?;
            // A far value may fail for reasons of its own, and the search can do without it.
            if matches!(self.all[place].outcome, Outcome::Unknown(_)) && !unlimited {
                return Ok(place);
            }
            points.push(self.point(&self.all[place]));
        }
        let fitting = (0..points.len()).filter(|&place| points[place].fits == Some(true));
        Ok(fitting
            .max_by_key(|&place| points[place].value)
            .unwrap_or(0))
    }

    fn answer(mut self) -> Result<Report, Failure> {
        let arguments = self.runner.arguments;
        let decisive = match &arguments.search {
            Some(range) => self.search(range)?,
            None => self.run(None, false)?,
        };
        let whole = match self.all[decisive].outcome {
            Outcome::RanOut(_) if !self.all[decisive].is_endless() => {
                self.run(self.all[decisive].value, true)?
            }
            _ => decisive,
        };
        if let Some(rehearsal) =
            remedies::rehearsal(&self.all[decisive], &self.all[whole], self.capacity())
        {
            let ran = self.runner.run(None, &Room::Rehearsal(rehearsal))?;
            remedies::adopt(&mut self.all[decisive].ran.report, &ran.report);
        }
        let (all, machine) = (&self.all, &self.runner.machine);
        let fit = verdict::answer(&all[decisive], &all[whole], all, machine, arguments);
        Ok(Report {
            fit: Some(fit),
            ..self.all.swap_remove(decisive).ran.report
        })
    }
}

/// Everything that it makes is in one temporary directory, which has gone when it returns.
fn simulate(arguments: &FitArgs, signal: Arc<AtomicUsize>) -> Result<Report, Failure> {
    let machine = Machine::new(arguments.gpu, arguments.memory, arguments.gpus);
    let folder = std::env::temp_dir().canonicalize().and_then(|parent| {
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        tempfile::Builder::new()
            .prefix("gpuwatch-fit-")
            .permissions(private)
            .tempdir_in(parent)
    });
    let folder = folder
        .map_err(|error| Failure::new(format!("cannot make a temporary directory: {error}")))?;
    let runner = Runner::new(arguments, machine, folder.path(), signal)?;
    Trials {
        runner,
        all: Vec::new(),
    }
    .answer()
}

pub fn fit(arguments: &FitArgs) -> Result<ExitCode, Failure> {
    if arguments.search.is_some() && arguments.command_with(Some(0)) == arguments.command {
        return Err(Failure::new(
            "--search needs {} in the command, as in: python train.py --batch {}",
        ));
    }
    let file = arguments.output.as_deref();
    view::check_output(arguments.format, file)?;
    file.map_or(Ok(()), output::check_writable)?;

    let signal = Arc::new(AtomicUsize::new(0));
    for number in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
        signal_hook::flag::register_usize(number, Arc::clone(&signal), number as usize)
            .map_err(|error| Failure::new(format!("cannot handle signals: {error}")))?;
    }
    let report = simulate(arguments, Arc::clone(&signal));
    if let number @ 1.. = signal.load(Relaxed) {
        let _ = signal_hook::low_level::emulate_default_handler(number as i32);
    }
    let report = report?;
    let style = file.map_or_else(Style::of_stdout, |_| Style::plain());
    output::emit(file, |out| {
        render::write(arguments.format, &report, &style, out)
    })?;
    Ok(ExitCode::from(match report.fit.and_then(|fit| fit.fits) {
        Some(true) => 0,
        Some(false) => 1,
        None => 2,
    }))
}
