//! `working-set`: the ordinary work does not fit.

use super::prelude::*;
use crate::NamedHolder;
use crate::memory::step::Phase;
use crate::remedies::holder;
use crate::remedies::settings::less_fragmentation;

pub(super) fn claim(evidence: &Evidence, left: &mut Unclaimed) -> Option<Claim> {
    let pluggable = evidence.breakdown.allocator.pluggable_cache;
    let has_other_reasons = evidence.unseen_growth().is_some()
        || evidence.had_room()
        || left.shares.len() > 1 && evidence.makes_room(left.shares.iter().sum())
        || evidence.is_much(pluggable) && evidence.makes_room(pluggable);
    let is_own = evidence.is_accounted_for() && !has_other_reasons;
    is_own.then(|| Claim::otherwise(Some(evidence.own)))
}

/// The models and optimizers that the step does not train, if they take a fifth of its memory.
fn idle(evidence: &Evidence) -> Option<(Vec<String>, u64)> {
    Some(evidence.census()?.idle()).filter(|idle| idle.1 > evidence.own / 5)
}

fn headline(evidence: &Evidence) -> String {
    let (own, total) = (bytes(evidence.own), bytes(evidence.total().unwrap_or(0)));
    let plain = format!("its own work does not fit, as it already held {own} of {total}");
    if let Some(store) = evidence.store() {
        let (size, holder) = (bytes(store.bytes), holder::phrase(store));
        return format!("{plain}, {size} of it in {holder}");
    }
    if let Some(group) = evidence.main_group() {
        let (size, take) = (
            bytes(group.bytes),
            crate::words::agree(group.count as usize, "takes", "take"),
        );
        let what = group.kind.map_or("its own work does".into(), |kind| {
            format!("{} do", kind.noun())
        });
        return format!("{what} not fit, as {group} {take} {size} of the GPU's {total}");
    }
    let mut roles = evidence
        .census()
        .into_iter()
        .flat_map(|it| it.roles.largest());
    match roles.find(|role| role.0 != "other" && role.1 >= evidence.own / 10) {
        Some((role, size)) => format!("{plain}, {} of it {role}", bytes(size)),
        None => plain,
    }
}

pub(super) fn explain(_: Scope, evidence: &Evidence, _: u64) -> Explanation {
    let kind = evidence.main_group().and_then(|group| group.kind);
    let why = match (evidence.store(), idle(evidence), kind) {
        (Some(store), ..) => match (store.path.container(), store.record.models) {
            (name, models @ 2..) => {
                format!("{name} has {} on the GPU", count(models as usize, "model"))
            }
            (name, _) => {
                format!("all of {name} is on the GPU at once, beside the rest of the work")
            }
        },
        _ if evidence.predicts => "gradients are on, so every layer keeps its activations for a \
                                   backward pass; model.eval() does not turn them off"
            .into(),
        (_, Some((_, size)), _) => format!(
            "{} belongs to a model and an optimizer that this step does not train",
            bytes(size)
        ),
        _ if evidence.training().is_some_and(|it| it.idle_checkpointing) => {
            "checkpointing is switched on, but does nothing while the model is in eval()".into()
        }
        (.., Some(kind)) => kind.reason().into(),
        _ => "the traces show no other process, spare checkpoint, leak or unused cache that \
              accounts for the shortfall"
            .into(),
    };
    let fix = match evidence.step.phase {
        _ if !evidence.framework.has_tensors => {
            "use a smaller batch or model, or a larger GPU; the ledger shows the largest lines"
        }
        Some(Phase::Loading) => {
            "load the model in less precision, spread it over several GPUs, or use a larger GPU"
        }
        Some(Phase::Training) => {
            "use a smaller batch with gradient accumulation, or shard the model"
        }
        _ => "use a smaller batch, or do this line's work in pieces",
    };
    Explanation::new(headline(evidence), why, fix, None).held_by(evidence.store())
}

/// The job may need all of a store, and the steps that follow may add to it.
fn smaller_store(evidence: &Evidence, store: &NamedHolder) -> Option<Remedy> {
    let (name, models) = (&store.name, u64::from(store.record.models));
    let (text, saves) = match models {
        2.. => (
            format!(
                "if the models in {} run one after another, keep only the one in use on the GPU",
                store.path.container()
            ),
            store.bytes - store.bytes / models,
        ),
        _ => (
            format!("keep less of {name} on the GPU at once, or keep it on the CPU"),
            store.bytes,
        ),
    };
    let fits = evidence.need.and_then(|need| need.without(saves).fits());
    (fits != Some(false) || models > 1).then(|| Remedy {
        saves_bytes: Some(saves),
        at_least: models > 1,
        enough: fits.filter(|&fits| fits),
        ..Remedy::new(text, None).named("free-holder")
    })
}

/// A GAN's other half looks the same as a model that is finished with, so this is never sure.
fn free_idle(evidence: &Evidence) -> Option<Remedy> {
    let (names, size) = idle(evidence)?;
    let text = format!(
        "this step does not train {}: if the job has finished with them, let go of them first",
        names.join(" and ")
    );
    let code = format!("{} = None; import gc; gc.collect()", names.join(" = "));
    (evidence.need?.without(size).fits() != Some(false)).then(|| Remedy {
        saves_bytes: Some(size),
        ..Remedy::new(text, Some(code)).named("free-holder")
    })
}

pub(super) fn mend(evidence: &Evidence, _: u64, fix: Remedy) -> Vec<Remedy> {
    let mut all = Vec::from_iter(evidence.predicts.then(|| plan::no_grad(None)));
    all.extend(free_idle(evidence));
    all.extend(evidence.store().and_then(|it| smaller_store(evidence, it)));
    match evidence.need {
        Some(_) => all.extend(plan::for_step(evidence, evidence.need)),
        None => all.push(plan::for_kind(evidence).unwrap_or(fix.named("smaller-work"))),
    }
    let gaps = evidence.cache();
    let would_fit = evidence.need.is_none_or(|need| need.fits() != Some(false));
    if evidence.allocator.caches && evidence.is_much(gaps) && evidence.makes_room(gaps) && would_fit
    {
        all.push(less_fragmentation(evidence));
    }
    all
}
