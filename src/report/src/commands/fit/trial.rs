//! What one run says: whether the job fits, and how much it needs.

use gpuwatch_analysis::words::{signal, some_of};
use gpuwatch_analysis::{Census, FindingId, Severity, Trial, fits};

use super::job::{Ending, Ran, refusal};
use super::need::Need;
use super::notes::Growth;
use super::simulator::Machine;

pub enum Outcome {
    Completed(Need),
    /// With a lower bound of its need.
    RanOut(u64),
    /// With the reason, to complete "cannot tell: ".
    Unknown(String),
}

pub struct Tried {
    pub value: Option<u64>,
    pub unlimited: bool,
    pub outcome: Outcome,
    pub ran: Ran,
}

/// Why a run that was not refused says nothing.
fn failure(ran: &Ran) -> Option<String> {
    let report = &ran.report;
    let error = report.findings.iter().find(|finding| {
        finding.severity == Severity::Error && finding.id != FindingId::MemoryGrowth
    });
    let failed = report
        .processes
        .iter()
        .find(|it| !it.gpus.is_empty() && it.exit_status.is_some_and(|status| status != 0));
    let lacks_ranks = report
        .findings
        .iter()
        .any(|it| it.id == FindingId::MissingRanks);
    Some(match (ran.ending, error, failed) {
        (_, Some(error), _) => error.summary.clone(),
        (Ending::Exited(126 | 127), ..) if report.processes.is_empty() => {
            "the command could not be run".into()
        }
        (Ending::Exited(status @ 129..=192), ..) => {
            format!("the job was ended by {}", signal(status - 128))
        }
        (Ending::Exited(status @ 1..), ..) => {
            format!("the job failed with status {status}, and not for GPU memory")
        }
        (_, _, Some(process)) => format!("{} failed, and not for GPU memory", process.label),
        (Ending::TimedOut, ..) => {
            "the time limit came before the job's end; raise --time-limit, or give it less to do"
                .into()
        }
        _ if lacks_ranks => "some of the job's ranks did not run here".into(),
        _ => return None,
    })
}

/// Why a job that ran to its end may need more on a real card.
fn doubt(ran: &Ran, is_redacted: bool) -> Option<String> {
    let notes = &ran.notes;
    let has_worked = notes.backward_passes > 0 || ran.report.coverage.evaluation;
    let others = [
        (!has_worked && !ran.hidden.is_empty()).then_some(
            "the job ran no model, and some directories were hidden from it; name its inputs in its command",
        ),
        (notes.has_optimizer && notes.steps == 0).then_some(
            "the job made an optimizer but no step, so its training was not seen; check that its input is there",
        ),
    ];
    let other = others.into_iter().flatten().next().map(String::from);
    notes.doubts(is_redacted).next().or(other)
}

fn outcome(ran: &Ran, machine: &Machine, is_redacted: bool) -> Result<Outcome, String> {
    if !ran.not_simulated.is_empty() {
        let calls = some_of(&ran.not_simulated, 3);
        let is_library = ran.not_simulated.iter().any(|it| it == "cuGetExportTable");
        return Err(match is_library {
            true => format!(
                "the job uses a CUDA library that is not simulated, such as cuFFT or cuSOLVER ({calls})"
            ),
            false => format!("the job calls {calls}, which is not simulated"),
        });
    }
    let growth = ran.notes.growth.as_ref();
    if let Some(growth) = growth.filter(|it| it.is_endless && it.hangs_on_value) {
        return Err(format!(
            "the loop at {} gains memory until a value from the GPU ends it; give it a limit",
            growth.place.words(is_redacted)
        ));
    }
    if refusal(&ran.report).is_some() {
        let last = ran.books.refusals.last();
        let asked = last.map(|it| it.used_bytes.saturating_add(it.bytes));
        let peaks = ran.books.gpus.iter().map(|gpu| gpu.peak_bytes);
        let least = peaks.chain(asked).max().unwrap_or(0);
        return Ok(Outcome::RanOut(least.saturating_add(machine.reserved())));
    }
    if let Some(problem) = failure(ran) {
        return Err(problem);
    }
    let need = ran
        .need
        .ok_or("the job used no GPU; it needs a CUDA build of PyTorch")?;
    match doubt(ran, is_redacted) {
        Some(doubt) if need.bytes <= machine.capacity() => Err(doubt),
        _ => Ok(Outcome::Completed(need)),
    }
}

impl Tried {
    pub fn judge(
        ran: Ran,
        value: Option<u64>,
        unlimited: bool,
        machine: &Machine,
        is_redacted: bool,
    ) -> Self {
        let outcome = outcome(&ran, machine, is_redacted).unwrap_or_else(Outcome::Unknown);
        Self {
            value,
            unlimited,
            outcome,
            ran,
        }
    }

    pub fn need(&self) -> Option<Need> {
        match self.outcome {
            Outcome::Completed(need) => Some(need),
            _ => None,
        }
    }

    /// Whether no card is large enough.
    pub fn is_endless(&self) -> bool {
        self.ran
            .notes
            .growth
            .as_ref()
            .is_some_and(|it| it.is_endless)
    }

    /// The growth that fills the card, if that is why the job does not fit, and after how many steps.
    pub fn fills(&self, capacity: u64) -> Option<(&Growth, u64)> {
        let growth = self.ran.notes.growth.as_ref()?;
        let left = match self.outcome {
            Outcome::RanOut(_) if growth.has_failed => 0.0,
            Outcome::Completed(need) if need.bytes > capacity => {
                capacity.checked_sub(need.seen_bytes)? as f64 / need.gaps
            }
            _ => return None,
        };
        let steps = growth.steps + left / growth.bytes_a_step;
        Some((growth, steps as u64))
    }

    /// A run without a limit that never passed the card's size is the same as one with it.
    pub fn fits(&self, capacity: u64) -> Option<bool> {
        match self.outcome {
            Outcome::Completed(need) => {
                fits(need.bytes, capacity).filter(|&fits| !fits || need.peak_bytes <= capacity)
            }
            Outcome::RanOut(_) => Some(false),
            Outcome::Unknown(_) => None,
        }
    }

    pub fn summary(&self, capacity: u64) -> Trial {
        Trial {
            value: self.value,
            fits: self.fits(capacity),
            needed_bytes: match self.outcome {
                Outcome::RanOut(least) => Some(least),
                Outcome::Completed(need) if self.is_endless() => Some(need.seen_bytes),
                _ => self.need().map(|need| need.bytes),
            },
            at_least: matches!(self.outcome, Outcome::RanOut(_)) || self.is_endless(),
            unlimited: self.unlimited,
        }
    }

    /// The largest on the fullest GPU, unless even that was taken far from the peak.
    pub fn census(&self) -> Option<&Census> {
        let (report, need) = (&self.ran.report, self.need()?);
        let uuid = &self.ran.books.gpus[need.gpu].uuid;
        let own = report
            .censuses
            .iter()
            .filter(|it| it.gpu.as_ref() == Some(uuid));
        let peak_of = |census: &Census| {
            let processes = report.processes.iter().filter(|it| it.pid == census.pid);
            let usages = processes
                .flat_map(|it| &it.gpus)
                .filter(|it| it.uuid == census.gpu);
            usages
                .filter_map(|it| Some(it.tensors.as_ref()?.peak_bytes))
                .max()
        };
        own.max_by_key(|census| census.tensor_bytes)
            .filter(|census| Some(census.tensor_bytes * 2) >= peak_of(census))
    }
}
