//! The answer of `gpuwatch fit`, in no medium yet.

use gpuwatch_analysis::words::{bytes, some_of};
use gpuwatch_analysis::{Fit, Trial};

use super::table::{Table, figures, text};

pub const TRY_IT: &str = "The traces cannot tell which fix is enough. This simulates the whole job, \
    without a GPU, and weighs each:";

pub fn verdict(fit: &Fit) -> &'static str {
    match fit.fits {
        Some(true) => "fits",
        Some(false) => "does not fit",
        None => "cannot tell",
    }
}

/// How the figures are known, and then what they do not cover.
pub fn remarks(fit: &Fit) -> Vec<(&'static str, String)> {
    let [median, worst] = fit.error.map(|share| share * 100.0);
    let basis = format!(
        "every figure here is simulated; against runs on a real card the error was {median:.1}% in the median and {worst:.0}% at worst"
    );
    let parts = fit.needed_bytes.zip(fit.overhead_bytes).map(|(needed, rest)| {
        let (allocator, rest) = (bytes(needed.saturating_sub(rest)), bytes(rest));
        ("need", format!("{allocator} in PyTorch's allocator, and {rest} for contexts, libraries and the driver"))
    });
    let seen = (!fit.phases.is_empty()).then(|| ("seen", some_of(&fit.phases, 3)));
    let caveats = fit.caveats.iter().map(|caveat| ("note", caveat.clone()));
    Vec::from_iter(
        parts
            .into_iter()
            .chain(seen)
            .chain(caveats)
            .chain(fit.fits.map(|_| ("note", basis))),
    )
}

pub fn outcome(trial: &Trial) -> &'static str {
    match (trial.fits, trial.unlimited) {
        (Some(true), _) => "fits",
        (_, true) if trial.needed_bytes.is_some() => "run without a limit",
        (Some(false), _) => "runs out",
        (None, _) if trial.needed_bytes.is_some() => "leaves no margin",
        (None, _) => "cannot tell",
    }
}

/// The trials of a search, by their values.
pub fn trials(fit: &Fit) -> Table {
    let mut all = Vec::from_iter(
        fit.trials
            .iter()
            .filter_map(|trial| Some((trial.value?, trial))),
    );
    all.sort_by_key(|&(value, _)| value);
    let row = |(value, trial): (u64, &Trial)| {
        let over = if trial.at_least { "over " } else { "" };
        let need = trial
            .needed_bytes
            .map(|needed| format!("{over}{}", bytes(needed)));
        vec![
            value.to_string(),
            need.unwrap_or_default(),
            outcome(trial).into(),
        ]
    };
    Table {
        columns: vec![figures("Value"), figures("Needs"), text("Trial")],
        rows: all.into_iter().map(row).collect(),
    }
}
