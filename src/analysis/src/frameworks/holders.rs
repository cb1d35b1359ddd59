//! Variables inside frameworks that pile up tensors, and the setting that stops each.

use gpuwatch_trace::CensusHolder;

pub(crate) struct Store {
    pub why: &'static str,
    pub fix: &'static str,
    pub code: &'static str,
}

/// The end of a file's path, a function in it, and its variable.
const STORES: &[(&str, &str, &str, Store)] = &[(
    "transformers/trainer.py",
    "evaluation_loop",
    "all_preds",
    Store {
        why: "the evaluation's logits pile up on the GPU until its end, for compute_metrics",
        fix: "reduce them with the Trainer's preprocess_logits_for_metrics, or have them moved to the CPU as they come",
        code: "TrainingArguments(..., eval_accumulation_steps=1)",
    },
)];

pub(crate) fn store(holder: &CensusHolder) -> Option<&'static Store> {
    let (place, variable) = holder.package.as_ref().zip(holder.path.first())?;
    let found = STORES.iter().find(|&&(file, function, name, _)| {
        place.file.ends_with(file) && place.function == function && variable == name
    });
    found.map(|row| &row.3)
}
