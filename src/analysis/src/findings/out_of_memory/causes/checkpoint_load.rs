//! `checkpoint-load`: a checkpoint that was loaded onto the GPU is still there.
//!
//! A model copies its weights out of a checkpoint, and the loaded ones are then spare. But an
//! optimizer takes over the tensors that are already on its GPU, and a model can be loaded whole.
//! Those bytes would be on the GPU however they were loaded. A census shows which they are.
//! Without one, bytes count as spare unless the trace has a sign that they are in use.

use std::sync::Arc;

use gpuwatch_trace::{Kind, TensorRole};

use super::prelude::*;
use crate::fold::RowKey;
use crate::frameworks::Sign;
use crate::frameworks::pytorch::SCALAR_BYTES;
use crate::memory::census::Part;
use crate::memory::holders::{Line, by_line};
use crate::remedies::code::load_on_cpu;
use crate::remedies::holder;
use crate::{Census, Holder, NamedHolder, Stack, Trace};

/// What a process still holds from deserialisers, less what it is seen to use.
struct Loaded {
    bytes: u64,
    /// What was left out of `bytes`.
    in_use: u64,
    /// The load that left the most.
    stack: Option<Arc<Stack>>,
    /// Whether the job is seen to have its own copies, so that none of `bytes` is in use.
    all_spare: bool,
    /// What keeps the most of `bytes`.
    holder: Option<NamedHolder>,
}

fn is_tensor(key: &RowKey) -> bool {
    matches!(key.0, Kind::Tensor | Kind::Pool)
}

fn is_load(stack: &Stack) -> bool {
    stack.traits.deserialiser && !stack.traits.collective
}

/// Whether an optimizer is making its state, or copying a checkpoint's.
fn makes_state(stack: &Stack) -> bool {
    stack.has(Sign::Optimizer) && stack.traits.building
}

/// Whether a stack is in the step of an optimizer that keeps two tensors for each weight.
fn steps_adam(stack: &Stack) -> bool {
    !stack.traits.building && stack.has(Sign::Adam)
}

/// What a model or an optimizer has taken over is in use, and the rest is spare.
fn by_census(trace: &Trace, census: &Census) -> Loaded {
    let (mut spare, mut in_use) = (Vec::new(), 0);
    for holder in census.holders.iter().filter(|holder| !holder.stale) {
        for &Part {
            site, role, bytes, ..
        } in &holder.parts
        {
            let Some(stack) = trace.stack(site).filter(|stack| is_load(stack)) else {
                continue;
            };
            let is_taken = role.is_some_and(|role| role != TensorRole::Activations);
            match is_taken || stack.has(Sign::FromPretrained) {
                true => in_use += bytes,
                false => spare.push((bytes, holder, stack)),
            }
        }
    }
    spare.sort_by_key(|part| std::cmp::Reverse(part.0));
    let holders = Vec::from_iter(spare.iter().map(|&(bytes, _, stack)| Holder {
        kind: Kind::Tensor,
        bytes,
        stack: Some(Arc::clone(stack)),
    }));
    Loaded {
        bytes: spare.iter().map(|part| part.0).sum(),
        in_use,
        stack: by_line(&holders)
            .into_iter()
            .next()
            .and_then(|line| line.stack),
        all_spare: census.roles.optimizer > 0 || in_use > 0,
        holder: spare
            .first()
            .map(|part| part.1)
            .filter(|holder| holder.is_lasting())
            .cloned(),
    }
}

fn by_stacks(evidence: &Evidence) -> Loaded {
    let (trace, usage, refused) = (evidence.trace, evidence.usage, evidence.refused);
    let holders = &evidence.breakdown.ledger.holders;
    let those = |test: fn(&Stack) -> bool| {
        holders
            .iter()
            .filter(move |holder| holder.stack.as_deref().is_some_and(test))
    };
    let sum = |test| those(test).fold(0u64, |sum, holder| sum.saturating_add(holder.bytes));
    let at = trace.stack(refused.record.site);
    // Sites are numbered as they first appear. What ran before the load says nothing of its use.
    let loads = refused.rows.iter().map(|(key, _)| key.1);
    let load = loads
        .filter(|&site| trace.stack(site).is_some_and(|stack| is_load(stack)))
        .min();
    let seen = |test: fn(&Stack) -> bool| {
        let later = usage
            .rows
            .iter()
            .map(|(key, _)| key.1)
            .filter(|&site| Some(site) > load);
        later
            .filter_map(|site| trace.stack(site))
            .chain(at)
            .any(|stack| test(stack))
    };
    let mut lines = by_line(those(is_load));
    let held = sum(is_load);
    let weights =
        sum(|stack| stack.traits.building && !is_load(stack) && !stack.has(Sign::Optimizer));
    // A fused optimizer copies its step counts even where it takes over the rest.
    let is_state = |&(key, bytes): &(RowKey, u64)| {
        let blocks = usage.rows.get(&key).map_or(0, |row| row.most_blocks);
        trace.stack(key.1).is_some_and(|stack| makes_state(stack))
            && is_tensor(&key)
            && bytes > blocks.saturating_mul(SCALAR_BYTES)
    };
    let own_state = at.is_some_and(|stack| makes_state(stack)) || refused.rows.iter().any(is_state);
    let model_ran = seen(|stack| stack.traits.module_call.is_some());

    let is_in_use = |line: &Line| {
        // That call returns the model, and keeps nothing else.
        if line
            .stack
            .as_ref()
            .is_some_and(|stack| stack.has(Sign::FromPretrained))
        {
            return true;
        }
        let frame = line.stack.as_ref().and_then(|stack| stack.user_frame());
        if at
            .zip(frame)
            .is_some_and(|(at, frame)| at.python.contains(frame))
        {
            return false;
        }
        // The loaded weights went when their variable did, and what is left has another owner.
        let is_same = |stack: &Arc<Stack>| is_load(stack) && stack.user_frame() == frame;
        let own = usage
            .rows
            .iter()
            .filter(|(key, _)| is_tensor(key) && trace.stack(key.1).is_some_and(is_same));
        let peak = own.fold(0u64, |sum, (_, row)| sum.saturating_add(row.peak));
        let freed = peak.saturating_sub(line.bytes);
        let dropped = freed.abs_diff(weights) < weights / 10 && line.bytes / 3 >= freed / 2;
        dropped && !own_state
    };
    lines.retain(|line| !is_in_use(line));
    let rest: u64 = lines.iter().map(|line| line.bytes).sum();
    let in_use = if model_ran && weights == 0 {
        // The model that ran was not built here, so it is the one that was loaded.
        rest
    } else if seen(steps_adam) && !own_state && held / 19 >= weights / 10 {
        // Its state is the checkpoint's. With less than that, most weights must be frozen.
        weights
            .saturating_mul(2)
            .saturating_sub(held - rest)
            .min(rest)
    } else {
        0
    };
    Loaded {
        bytes: rest - in_use,
        in_use: held.saturating_sub(rest - in_use),
        stack: lines.into_iter().next().and_then(|line| line.stack),
        all_spare: own_state || in_use > 0,
        holder: None,
    }
}

fn loaded(evidence: &Evidence) -> Loaded {
    match evidence.census().filter(|census| census.complete) {
        Some(census) => by_census(evidence.trace, census),
        None => by_stacks(evidence),
    }
}

pub(super) fn claim(evidence: &Evidence, left: &mut Unclaimed) -> Option<Claim> {
    let is_loaded = |key: RowKey| evidence.trace.stack(key.1).is_some_and(|it| is_load(it));
    let spare = left.take(loaded(evidence).bytes, |part| is_loaded(part.key));
    Some(Claim::share(evidence, spare)?.unless(evidence.is_capped))
}

pub(super) fn explain(scope: Scope, evidence: &Evidence, share: u64) -> Explanation {
    let (loaded, id) = (loaded(evidence), evidence.id);
    let (stack, holder) = (loaded.stack.as_ref(), loaded.holder.as_ref());
    let mut why =
        "a checkpoint that is loaded onto the GPU stays there for as long as anything refers to it"
            .to_owned();
    if loaded.in_use > 0 {
        let in_use = bytes(loaded.in_use);
        why += &format!(
            "; about {in_use} more that was loaded is in use, and is needed on the GPU either way"
        );
    }
    if !loaded.all_spare {
        why += "; the fix wins back the copies in it, but not what the job uses as it was loaded, \
                such as an optimizer's state";
    }
    let who = holder.map_or("it".into(), holder::phrase);
    Explanation::new(
        format!(
            "{who} still held {} from loading a checkpoint",
            bytes(share)
        ),
        why,
        "load it to the CPU, and del it once it is applied",
        load_on_cpu(stack, scope.site(id, stack).as_ref()),
    )
    .blaming(scope, id, stack, "the checkpoint was loaded here".into())
    .held_by(holder)
}

pub(super) fn mend(evidence: &Evidence, share: u64, fix: Remedy) -> Vec<Remedy> {
    let after = evidence.need.map(|need| need.without(share));
    plan::freeing(evidence, fix.named("load-to-cpu"), share, after)
}
