//! The `gpuwatch fit` line that would settle a remedy which the traces cannot vouch for.

use crate::words::{GIB, MIB, quoted};
use crate::{Card, FindingId, Launcher, Report, Severity};

/// The causes that a run on simulated GPUs would show again.
#[rustfmt::skip]
const OWN_CAUSES: [&str; 7] = [
    "working-set", "larger-input", "fragmentation", "retained-activations", "checkpoint-load",
    "stale-reference", "too-large",
];

/// The job's command, if all of it was recorded and one machine can start it.
fn command(report: &Report) -> Option<String> {
    let (run, words) = (&report.run, &report.run.command);
    let is_whole = |word: &String| !word.contains(['…', '<', '\n']) && !word.contains("***");
    if words.is_empty() || !words.iter().all(is_whole) || run.nodes > 1 {
        return None;
    }
    let line = |words: &[String]| Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ");
    match (run.launcher, run.world_size) {
        (Some(Launcher::Torchrun), Some(ranks)) if words.get(1)? == "-u" => Some(format!(
            "torchrun --nproc-per-node {ranks} {}",
            line(&words[2..])
        )),
        (None | Some(Launcher::Spawn | Launcher::Lightning), _) | (_, None | Some(1)) => {
            Some(line(words))
        }
        _ => None,
    }
}

pub(super) fn of(report: &Report) -> Option<String> {
    let refusal = report.findings.iter().find(|finding| {
        (finding.id, finding.severity) == (FindingId::OutOfMemory, Severity::Error)
            && finding
                .cause
                .is_some_and(|cause| OWN_CAUSES.contains(&cause.0))
            && finding.fix.enough != Some(true)
    })?;
    let gpu = &report.gpus[refusal.gpu_index.filter(|_| report.coverage.tensors)?];
    let total = gpu.total_bytes?;
    let card = match Card::of(gpu.name.as_deref().unwrap_or(""), total) {
        Some(card) => format!("--gpu {}", card.name),
        None if total.is_multiple_of(GIB) => format!("--memory {}GiB", total / GIB),
        None => format!("--memory {}MiB", total / MIB),
    };
    let gpus = match report.gpus.iter().filter(|gpu| gpu.used).count() {
        ..=1 => String::new(),
        several => format!(" --gpus {several}"),
    };
    let command = command(report).unwrap_or("COMMAND".into());
    Some(format!("gpuwatch fit {card}{gpus} -- {command}"))
}
