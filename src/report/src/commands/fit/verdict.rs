//! Puts the trials together as one answer, with all that makes it unsure.

use gpuwatch_analysis::words::{bytes, count, grouped, shorten, some_of};
use gpuwatch_analysis::{Fit, Severity, margin};

use super::job::{Ending, Ran};
use super::need::Need;
use super::options::FitArgs;
use super::simulator::Machine;
use super::trial::{Outcome, Tried};

/// The median and the worst error against runs on a real card: see `docs/fit.md`.
const ERROR: [f64; 2] = [0.013, 0.24];
const OUTPUT_LINES: usize = 12;
const MOST_ASSUMPTIONS: usize = 4;

fn phases(ran: &Ran) -> Vec<&'static str> {
    let (notes, coverage) = (&ran.notes, &ran.report.coverage);
    let (trained, generated) = (
        notes.backward_passes > 0,
        notes.generated || coverage.generation,
    );
    // Generating runs a model without gradients too.
    let evaluated = notes.evaluated || (coverage.evaluation && (trained || !generated));
    let all = [
        ("training", trained),
        ("evaluation", evaluated),
        ("generation", generated),
    ];
    Vec::from_iter(all.iter().filter(|it| it.1).map(|it| it.0))
}

fn caveats(tried: &Tried, arguments: &FitArgs) -> Vec<String> {
    let (ran, report, notes) = (&tried.ran, &tried.ran.report, &tried.ran.notes);
    let caught = report.findings.iter().any(|it| {
        let errors = it.evidence.facts.get("errors");
        it.severity == Severity::Note && errors.and_then(|errors| errors.as_u64()) > Some(0)
    });
    let growth = notes.growth.as_ref().zip(tried.need());
    let to_come = growth.filter(|(_, need)| need.bytes - need.seen_bytes > need.bytes / 100);
    let all = [
        to_come.filter(|(growth, _)| !growth.is_endless).map(|(growth, need)| format!(
            "{} of the need is estimated, for the passes of the loop at {} that were skipped",
            bytes(need.bytes - need.seen_bytes),
            growth.place.words(arguments.redact)
        )),
        caught.then(|| "it ran out of memory on the way, caught the error and went on".into()),
        (!report.coverage.tensors && tried.need().is_some()).then(|| "no tensor of PyTorch's was seen, and the simulator's error is known only for PyTorch".into()),
        arguments.steps.filter(|_| notes.steered).map(|steps| format!(
            "all training was cut short after {}, as --steps asked",
            count(steps as usize, "step")
        )),
        (!ran.hidden.is_empty() && !arguments.redact).then(|| format!(
            "{} looked empty to it, being unmounted or not answering",
            some_of(&ran.hidden, 3)
        )),
    ];
    let assumptions = notes.assumptions(arguments.redact).take(MOST_ASSUMPTIONS);
    Vec::from_iter(all.into_iter().flatten().chain(assumptions))
}

/// Whether a smaller batch can close the gap, going by the census of the whole need.
fn by_batch(tried: &Tried, need: Need, capacity: u64) -> Option<String> {
    let roles = &tried.census()?.roles;
    let is_training = tried.ran.notes.backward_passes > 0;
    let state = roles.weights + roles.optimizer + roles.gradients;
    let room = capacity.saturating_sub(need.overhead);
    let what = if is_training {
        "weights, gradients and optimizer state"
    } else {
        "weights"
    };
    Some(match state >= room {
        true => format!(
            "its {what} alone take {} of the {} that tensors can have, so no batch is small enough",
            bytes(state),
            bytes(room)
        ),
        false => "--search finds the largest batch that fits".into(),
    })
}

/// The last lines that a failed job printed. A launcher's own come after the rank's error.
fn last_words(output: &str) -> Vec<String> {
    let output = anstream::adapter::strip_str(output).to_string();
    let lines = Vec::from_iter(
        output
            .split(['\n', '\r'])
            .filter(|line| !line.trim().is_empty()),
    );
    let is_launchers = |line: &&str| line.contains("torch/distributed/elastic/multiprocessing/");
    let end = lines.iter().position(is_launchers).unwrap_or(lines.len());
    Vec::from_iter(
        lines[end.saturating_sub(OUTPUT_LINES)..end]
            .iter()
            .map(|line| shorten(line, 400)),
    )
}

/// What may have made a job fail here that would not on real GPUs.
fn suspects(ran: &Ran, last_words: &[String], arguments: &FitArgs) -> Vec<String> {
    let said = last_words.join("\n").to_lowercase();
    let says = |words: &[&str]| words.iter().any(|word| said.contains(word));
    let has_failed = matches!(ran.ending, Ending::Exited(1..126));
    let is_offline = !arguments.allow_network && !arguments.no_sandbox;
    let known = [
        ran.output
            .contains("No space left on device")
            .then_some("it filled the room for its files; raise --scratch"),
        (has_failed
            && is_offline
            && says(&["connect", "network", "offline", "resolution", "urlopen"]))
        .then_some("it had no network: download what it needs first, or give --allow-network"),
        (has_failed && !arguments.no_sandbox && says(&["read-only file", "permission denied"]))
            .then_some("the sandbox let it write only in copies of its directories; give it a new path below the current one"),
        says(&["cufft", "cusolver", "cusparse"])
            .then_some("cuFFT, cuSOLVER and cuSPARSE are not simulated"),
    ];
    let mut all = Vec::from_iter(known.into_iter().flatten().map(String::from));
    if all.is_empty() && has_failed && ran.not_simulated.is_empty() && ran.report.coverage.tensors {
        all.push(
            "values on the GPU are made up here, so code that depends on them may fail".into(),
        );
    }
    all
}

fn summary(decisive: &Tried, whole: &Tried, machine: &Machine, arguments: &FitArgs) -> String {
    let capacity = machine.capacity();
    let card = machine.name.map_or(bytes(capacity), |name| {
        format!("{name}'s {}", bytes(capacity))
    });
    let each = if machine.gpus > 1 {
        " on its fullest GPU"
    } else {
        ""
    };
    let fits = decisive.fits(capacity);
    let who = match (arguments.search.as_ref().zip(decisive.value), fits) {
        (Some((range, value)), Some(true)) if value == *range.end() => {
            format!("{value}, the top of the range,")
        }
        (Some((_, value)), Some(true)) => format!("{value} is the largest that fits, and"),
        (Some((_, value)), _) => format!("even {value}"),
        (None, _) => "the job".into(),
    };
    if let Outcome::Unknown(reason) = &decisive.outcome {
        return decisive
            .value
            .map_or(reason.clone(), |value| format!("with {value}, {reason}"));
    }
    let need = whole.need().map(|need| need.bytes);
    if let Some((growth, steps)) = decisive.fills(capacity) {
        let (one, many) = if growth.trains {
            ("step", "steps")
        } else {
            ("pass", "passes")
        };
        let end = match need {
            _ if decisive.is_endless() => "; no end of that loop is known".into(),
            Some(need) => format!("; to reach its end it needs {}{each}", bytes(need)),
            None => String::new(),
        };
        return format!(
            "{who} gains {} a {one} in the loop at {}, and fills {card} after about {} {many}{end}",
            bytes(growth.bytes_a_step as u64),
            growth.place.words(arguments.redact),
            grouped(steps),
        );
    }
    match (fits, need.filter(|_| !whole.is_endless())) {
        (Some(true), Some(need)) => format!(
            "{who} needs {} of {card}{each}, which leaves {}",
            bytes(need),
            bytes(capacity - need)
        ),
        (None, Some(need)) => format!(
            "{who} needs {} of {card}{each}, which leaves less than the margin of {}; a real card may decide otherwise",
            bytes(need),
            bytes(margin(capacity))
        ),
        (_, Some(need)) if need > capacity => format!(
            "{who} needs {}{each}, which is {} more than {card}",
            bytes(need),
            bytes(need - capacity)
        ),
        _ => format!("{who} runs out of memory within {card}"),
    }
}

/// `decisive` is the trial whose verdict counts, and `whole` the one with its whole need.
pub fn answer(
    decisive: &Tried,
    whole: &Tried,
    all: &[Tried],
    machine: &Machine,
    arguments: &FitArgs,
) -> Fit {
    let (capacity, is_endless) = (machine.capacity(), whole.is_endless());
    let (fits, need) = (
        decisive.fits(capacity),
        whole.need().filter(|_| !is_endless),
    );
    let is_unknown = matches!(decisive.outcome, Outcome::Unknown(_));
    let bounds = [whole, decisive].map(|it| it.summary(capacity).needed_bytes);
    let needed_bytes = bounds[0]
        .or(bounds[1])
        .filter(|_| !is_unknown && !is_endless);
    let fills = decisive.fills(capacity);
    let is_close = need
        .is_some_and(|need| need.bytes.abs_diff(capacity) as f64 <= need.bytes as f64 * ERROR[1]);

    let mut remarks = Vec::new();
    if is_close && fits.is_some() {
        remarks.push("that is within the simulator's worst error of the limit, so a real card may decide otherwise".into());
    }
    if fits == Some(false) && fills.is_none() && arguments.search.is_none() {
        remarks.extend(need.and_then(|need| by_batch(whole, need, capacity)));
    }
    if fits.is_none() && need.is_some() && !is_unknown && arguments.search.is_none() {
        remarks.push("--search finds the largest batch that leaves the margin".into());
    }
    if fits == Some(false) && need.is_none() && !is_endless {
        remarks.push(
            "it did not complete without a limit either, so its need is only a lower bound".into(),
        );
    }
    remarks.extend(
        whole
            .ran
            .notes
            .doubts(arguments.redact)
            .skip(is_unknown.into())
            .take(MOST_ASSUMPTIONS),
    );
    remarks.extend(caveats(whole, arguments));
    let mut output = Vec::new();
    if is_unknown {
        let said = last_words(&decisive.ran.output);
        remarks.extend(suspects(&decisive.ran, &said, arguments));
        output.extend(said.into_iter().filter(|_| !arguments.redact));
    }
    Fit {
        fits,
        summary: summary(decisive, whole, machine, arguments),
        basis: "simulated",
        card: machine.name,
        capacity_bytes: capacity,
        needed_bytes,
        overhead_bytes: need
            .filter(|need| need.reserved.is_some())
            .map(|need| need.overhead),
        reserved_bytes: whole.need().and_then(|need| need.reserved),
        steps: whole.ran.notes.steps_made(),
        phases: phases(&whole.ran),
        full_after_steps: fills.map(|(_, steps)| steps),
        largest: decisive.value.filter(|_| fits == Some(true)),
        trials: all.iter().map(|tried| tried.summary(capacity)).collect(),
        error: ERROR,
        is_close,
        caveats: remarks,
        output,
        census: whole.census().cloned(),
    }
}
