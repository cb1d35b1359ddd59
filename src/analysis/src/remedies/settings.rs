//! Changes to a step, and how each is said in the job's own framework, for its own card.
//!
//! Code names only variables that a census has seen. None promises the same training: a loss or a
//! layer may depend on the other samples of its batch.

use gpuwatch_trace::{GpuMemory, Kind, ShareWay};

use super::Remedy;
use crate::Census;
use crate::frameworks::Sign;
use crate::frameworks::libraries::NCCL;
use crate::frameworks::training::{
    CHECKPOINT_BLOCKS, FIRST_WITH_BFLOAT16, LIGHTNING_MODULE, LOSS_IN_CHUNKS, Settings,
};
use crate::memory::evidence::Evidence;
use crate::memory::fits::margin;
use crate::memory::need::Need;
use crate::memory::step::Phase;
use crate::words::{bytes, count, grouped, times};

#[derive(Clone, Copy)]
pub(super) enum Change<'e> {
    FewerLogits {
        chunk: u64,
    },
    FusedAttention,
    CastOnce {
        dtype: &'e str,
    },
    HalveFrozenWeights,
    /// With the shape of one layer's keys.
    FewerTokens {
        shape: &'e [u64],
    },
    TrainMode,
    LeanStep {
        optimizer: &'e str,
    },
    SmallerBatch {
        from: u64,
        to: u64,
        accumulates: bool,
    },
    /// For a batch of unknown size.
    DivideBatch {
        parts: u64,
        accumulates: bool,
    },
    /// For a batch of which not one sample fits.
    SmallerSamples {
        parts: u64,
        batch: u64,
    },
    SmallerInput {
        times: f64,
    },
    Checkpoint {
        list: &'e str,
    },
    MixedPrecision,
    LessPrecision,
    Shard {
        ranks: u64,
    },
    SmallerOptimizer {
        name: &'e str,
        state: u64,
    },
    MoreMemory {
        need: Need,
    },
}

impl Change<'_> {
    fn id(self) -> &'static str {
        match self {
            Self::FewerLogits { .. } => "fewer-logits",
            Self::FusedAttention => "fused-attention",
            Self::CastOnce { .. } => "cast-once",
            Self::HalveFrozenWeights => "halve-frozen-weights",
            Self::TrainMode => "train-mode",
            Self::LeanStep { .. } => "fused-optimizer",
            Self::SmallerBatch { .. } | Self::DivideBatch { .. } | Self::FewerTokens { .. } => {
                "smaller-batch"
            }
            Self::SmallerSamples { .. } | Self::SmallerInput { .. } => "smaller-input",
            Self::Checkpoint { .. } => "checkpointing",
            Self::MixedPrecision => "mixed-precision",
            Self::LessPrecision => "less-precision",
            Self::Shard { .. } => "sharding",
            Self::SmallerOptimizer { .. } => "smaller-optimizer",
            Self::MoreMemory { .. } => "more-memory",
        }
    }

    /// Whether it only ends a waste, and leaves the job's work as it was meant.
    pub fn is_free(self) -> bool {
        use Change::*;
        matches!(
            self,
            FewerLogits { .. } | FusedAttention | CastOnce { .. } | HalveFrozenWeights | TrainMode
        )
    }

    fn divide_by(self) -> Option<f64> {
        match self {
            // Rounded down, so that the old size divided by it is no less than the new.
            Self::SmallerBatch { from, to, .. } => {
                Some((from as f64 / to as f64 * 1e4).floor() / 1e4)
            }
            Self::DivideBatch { parts, .. } | Self::SmallerSamples { parts, .. } => {
                Some(parts as f64)
            }
            Self::SmallerInput { times } => Some((times * 10.0).round() / 10.0),
            Self::FewerTokens {
                shape: [2..=u64::MAX, ..],
            } => Some(2.0),
            _ => None,
        }
    }
}

/// A sentence, and code to paste.
type Words = (String, Option<String>);

fn fewer_logits(evidence: &Evidence, chunk: u64) -> Words {
    if !evidence.has_gradients() {
        let text = "run the last layer only on the positions that are used";
        return (format!("{text}, or on {chunk} at a time"), None);
    }
    let text = format!(
        "run the last layer and the loss on {chunk} positions at a time; for cross entropy, call \
         this with that layer, its input and each position's target"
    );
    (text, Some(LOSS_IN_CHUNKS.replace("{}", &chunk.to_string())))
}

fn fused_attention(evidence: &Evidence) -> Words {
    let has = |sign| evidence.trace.has(sign);
    let (text, code) = if has(Sign::FlexAttention) {
        (
            "compile flex_attention, which otherwise runs unfused",
            Some("torch.compile(torch.nn.attention.flex_attention.flex_attention)"),
        )
    } else if has(Sign::EagerAttention) {
        (
            "load the model with a fused attention",
            Some("from_pretrained(..., attn_implementation=\"sdpa\")"),
        )
    } else if has(Sign::MultiheadAttention) {
        (
            "call MultiheadAttention with need_weights=False, which lets it fuse its attention",
            None,
        )
    } else {
        (
            "use a fused attention, which never writes the scores out; it takes four-dimensional \
             queries, keys and values",
            Some("torch.nn.functional.scaled_dot_product_attention(...)"),
        )
    };
    (text.into(), code.map(str::to_owned))
}

pub(super) fn say(evidence: &Evidence, settings: &Settings, change: Change) -> Remedy {
    let lacks_bfloat16 = evidence
        .capability
        .is_some_and(|it| it < FIRST_WITH_BFLOAT16);
    let half = if lacks_bfloat16 {
        "float16"
    } else {
        "bfloat16"
    };
    let model = evidence.census().and_then(Census::model);
    let fill = |code: &str, value: &str| Some(code.replace("{}", value));
    let accumulate = |parts: u64, accumulates: bool| match settings.accumulation {
        _ if !accumulates => String::new(),
        Some(name) => {
            format!(", and multiply {name} by {parts} to keep about as many samples in an update")
        }
        None => format!(
            ", with gradient accumulation over {parts} to keep about as many samples in an update"
        ),
    };
    let (text, code): Words = match change {
        Change::FewerLogits { chunk } => fewer_logits(evidence, chunk),
        Change::FusedAttention => fused_attention(evidence),
        Change::CastOnce { dtype } => (
            "cast each weight once for the whole pass: run it in one autocast with its cache on, \
             and keep frozen weights in 16 bits"
                .into(),
            Some(format!(
                "with torch.autocast(\"cuda\", torch.{dtype}, cache_enabled=True):"
            )),
        ),
        Change::HalveFrozenWeights => {
            let groups = evidence.census().into_iter().flat_map(|it| &it.groups);
            let in_use = groups
                .map(|it| it.dtype.as_str())
                .find(|it| it.ends_with("float16"));
            let half = in_use.unwrap_or(half);
            let code = |model| {
                format!(
                    "for weight in {model}.parameters():\n    if not weight.requires_grad:\n        \
                 weight.data = weight.data.to(torch.{half})"
                )
            };
            (
                format!("keep the frozen weights in {half}"),
                model.map(code),
            )
        }
        Change::FewerTokens { shape } => match shape {
            [batch, ..] if *batch > 1 => (
                format!(
                    "generate {} sequences at a time in place of {}, which leaves room for twice \
                     as many tokens, or generate fewer tokens",
                    grouped(batch / 2),
                    grouped(*batch)
                ),
                None,
            ),
            _ => (
                "generate fewer tokens, or from a shorter prompt".into(),
                None,
            ),
        },
        Change::TrainMode => (
            "put the model in training mode, in which its checkpointing works; that turns on any \
             dropout too"
                .into(),
            model.map(|model| format!("{model}.train()")),
        ),
        Change::LeanStep { optimizer } => (
            match settings.lean_step.1 {
                true => "fuse the optimizer's step, which then needs no copy of the weights".into(),
                false => {
                    "let the optimizer step one weight at a time, with no copy of them all".into()
                }
            },
            fill(settings.lean_step.0, optimizer),
        ),
        Change::SmallerBatch {
            from,
            to,
            accumulates,
        } => {
            let setting = match evidence.step.phase {
                Some(Phase::Training) => settings.batch,
                Some(Phase::Evaluation) => settings.evaluation_batch,
                _ => None,
            };
            let parts = (from + to / 2) / to;
            let then = accumulate(parts, accumulates && parts > 1);
            // A slice of the old input would keep all of it.
            let is_large = |it: Need| it.input > margin(it.room) && setting.is_none();
            let only = match evidence.need.is_some_and(is_large) {
                true => ", with only that on the GPU",
                false => "",
            };
            (
                format!("use a batch of {to} in place of {from}{only}{then}"),
                setting.and_then(|code| fill(code, &to.to_string())),
            )
        }
        Change::DivideBatch { parts, accumulates } => {
            let then = accumulate(parts, accumulates);
            (format!("use a batch of 1/{parts} the size{then}"), None)
        }
        Change::SmallerSamples { parts, batch } => (
            format!("make each input 1/{parts} of its size, as the batch is only {batch}"),
            None,
        ),
        Change::SmallerInput { times: factor } => {
            let shape = evidence.training().into_iter().flat_map(|it| &it.input);
            let shape = Vec::from_iter(shape.map(u64::to_string)).join(" x ");
            let this = if shape.is_empty() {
                "one".into()
            } else {
                format!("one's {shape}")
            };
            let part = times(factor);
            let text = "truncate, split or batch the inputs so that none is over";
            (format!("{text} 1/{part} of this {this}"), None)
        }
        Change::Checkpoint { list } => {
            let is_renamed = evidence
                .training()
                .is_some_and(|it| it.activation_checkpointing);
            let word = if is_renamed { "activation" } else { "gradient" };
            let text = "again in the backward pass, in place of keeping them";
            (
                format!("compute the activations of {list}.* {text}"),
                (settings.checkpointing).map_or(fill(CHECKPOINT_BLOCKS, list), |it| fill(it, word)),
            )
        }
        Change::MixedPrecision => (
            match lacks_bfloat16 && !settings.scales_loss {
                true => {
                    "run the forward pass in mixed precision, and scale the loss with a GradScaler"
                }
                false => "run the forward pass in mixed precision",
            }
            .into(),
            Some(settings.mixed_precision[usize::from(lacks_bfloat16)].into()),
        ),
        Change::LessPrecision => (
            format!("run the model and its inputs in {half}"),
            model.map(|model| format!("{model}.to(torch.{half})")),
        ),
        Change::Shard { ranks } => {
            let (ranks, how) = (count(ranks as usize, "rank"), settings.sharding);
            (
                format!("shard the weights, gradients and optimizer state over the {ranks}, {how}"),
                None,
            )
        }
        Change::SmallerOptimizer { name, state } => (
            format!(
                "use an optimizer with less state than {name}'s {}, though it will train differently",
                bytes(state)
            ),
            Some(settings.smaller_optimizer.into()),
        ),
        Change::MoreMemory { need } => {
            let state = match evidence.step.phase {
                Some(Phase::Training) => "weights, gradients and optimizer state",
                _ => "weights",
            };
            let about = if need.whole { "about" } else { "at least" };
            let text =
                format!("no one setting is known to make room: spread the {state} over more GPUs");
            (
                format!(
                    "{text}, or use a GPU with {about} {} more",
                    bytes(need.lack())
                ),
                None,
            )
        }
    };
    // A Lightning trainer has no module until it runs, so the code goes into the module.
    let (text, code) = match code.as_deref().and_then(|it| Some((it, model?))) {
        Some((code, model)) if code.contains(model) && model.ends_with(LIGHTNING_MODULE) => (
            format!("{text}; put this in the LightningModule's setup()"),
            Some(code.replace(model, "self")),
        ),
        _ => (text, code),
    };
    Remedy {
        divide_by: change.divide_by(),
        ..Remedy::new(text, code).named(change.id())
    }
}

/// Whether something relies on the allocator's blocks being plain ones: WSL2, another process that
/// maps them, or a pool that unmaps them as vLLM's does. NCCL shares only buffers of its own.
fn needs_plain_blocks(evidence: &Evidence) -> bool {
    let trace = evidence.trace;
    let has_nccl = trace.stacks().any(|stack| stack.library() == Some(NCCL));
    let is_foreign = |&(kind, site): &(Kind, _)| {
        kind == Kind::Virtual && trace.library(site) != Some(evidence.framework.name)
    };
    evidence.memory == GpuMemory::Wsl
        || trace.shares.contains(&ShareWay::Export) && !has_nccl
        || evidence.usage.hold_tensors.iter().any(is_foreign)
}

/// The allocator's own setting, beside those that the job has made, where that is safe and new.
pub(crate) fn less_fragmentation(evidence: &Evidence) -> Remedy {
    let by_setting = || {
        let setting = evidence.allocator.against_gaps.as_ref()?;
        let mut set = setting
            .variables
            .iter()
            .filter_map(|it| Some((it, evidence.trace.var(it)?)));
        let (variable, list) = set.next().unwrap_or((&setting.variables[0], ""));
        let entry = format!("{}:{}", setting.key, setting.value);
        let mut entries = Vec::from_iter(list.split(',').map(str::trim));
        // Older versions ignore the other variables, so there it may be set and have no effect.
        let is_chunked = evidence
            .usage
            .hold_tensors
            .iter()
            .any(|key| key.0 == Kind::Virtual);
        if entries.contains(&entry.as_str()) && is_chunked || needs_plain_blocks(evidence) {
            return None;
        }
        entries.retain(|other| !other.is_empty() && !other.starts_with(setting.key));
        entries.push(&entry);
        let list = crate::words::quoted(&entries.join(","));
        let mut names = vec![&setting.variables[0], variable];
        names.dedup();
        let settings = Vec::from_iter(names.iter().map(|name| format!("{name}={list}")));
        Some(Remedy::new(
            setting.advice,
            Some(format!("export {}", settings.join(" "))),
        ))
    };
    let by_hand = "allocate long-lived memory first, and pad inputs to a few fixed sizes";
    by_setting()
        .unwrap_or(Remedy::new(by_hand, None))
        .named("less-fragmentation")
}
