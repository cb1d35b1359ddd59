//! Each training framework's own settings, and what optimizers keep.

use super::Sign;

/// Code for the user to paste. `{}` stands for a number or a name, and `...` for what is there.
pub(crate) struct Settings {
    /// The frames that show the framework to be running; none for plain PyTorch.
    pub sign: Option<Sign>,
    pub batch: Option<&'static str>,
    pub evaluation_batch: Option<&'static str>,
    /// The name of the setting that accumulates gradients.
    pub accumulation: Option<&'static str>,
    /// Its own switch, where `{}` is `activation` or, in older versions, `gradient`.
    pub checkpointing: Option<&'static str>,
    /// In bfloat16, and in float16 for a card that lacks that.
    pub mixed_precision: [&'static str; 2],
    /// Whether that takes care of scaling a float16 loss.
    pub scales_loss: bool,
    /// An optimizer's step without a copy of all the weights, and whether that is a fused one.
    pub lean_step: (&'static str, bool),
    pub smaller_optimizer: &'static str,
    /// The state of that optimizer, in copies of the weights.
    pub smaller_state: u64,
    /// Completes "shard …, ". Its forms differ between versions and models, so it is no code.
    pub sharding: &'static str,
}

const PYTORCH: Settings = Settings {
    sign: None,
    batch: None,
    evaluation_batch: None,
    accumulation: None,
    checkpointing: None,
    mixed_precision: [
        "with torch.autocast(\"cuda\", torch.bfloat16):",
        "with torch.autocast(\"cuda\", torch.float16):",
    ],
    scales_loss: false,
    lean_step: ("torch.optim.{}(..., fused=True)", true),
    smaller_optimizer: "torch.optim.SGD(..., momentum=0.9)",
    smaller_state: 1,
    sharding: "with FSDP on each block and then on the model",
};

/// The first whose sign shows is the job's.
const FRAMEWORKS: [Settings; 4] = [
    Settings {
        sign: Some(Sign::Trainer),
        batch: Some("TrainingArguments(..., per_device_train_batch_size={})"),
        evaluation_batch: Some("TrainingArguments(..., per_device_eval_batch_size={})"),
        accumulation: Some("gradient_accumulation_steps"),
        checkpointing: Some("TrainingArguments(..., {}_checkpointing=True)"),
        mixed_precision: [
            "TrainingArguments(..., bf16=True)",
            "TrainingArguments(..., fp16=True)",
        ],
        scales_loss: true,
        lean_step: ("TrainingArguments(..., optim=\"adamw_torch_fused\")", true),
        smaller_optimizer: "TrainingArguments(..., optim=\"adafactor\")",
        smaller_state: 0,
        sharding: "with the fsdp setting of TrainingArguments",
    },
    Settings {
        sign: Some(Sign::LightningTrainer),
        batch: Some("DataLoader(..., batch_size={})"),
        evaluation_batch: Some("DataLoader(..., batch_size={})"),
        accumulation: Some("accumulate_grad_batches"),
        mixed_precision: [
            "Trainer(..., precision=\"bf16-mixed\")",
            "Trainer(..., precision=\"16-mixed\")",
        ],
        scales_loss: true,
        // Under mixed precision it raises an error as it clips a fused optimizer's gradients.
        lean_step: ("torch.optim.{}(..., foreach=False)", false),
        sharding: LIGHTNING_SHARDING,
        ..PYTORCH
    },
    Settings {
        sign: Some(Sign::Lightning),
        mixed_precision: [
            "Fabric(..., precision=\"bf16-mixed\")",
            "Fabric(..., precision=\"16-mixed\")",
        ],
        scales_loss: true,
        sharding: LIGHTNING_SHARDING,
        ..PYTORCH
    },
    Settings {
        sign: Some(Sign::DeepSpeed),
        accumulation: Some("gradient_accumulation_steps"),
        sharding: "with stage 3 of DeepSpeed's ZeRO",
        ..PYTORCH
    },
];

/// Without a policy the whole model is one unit, which each step gathers at once.
const LIGHTNING_SHARDING: &str =
    "with an FSDPStrategy whose auto_wrap_policy has the blocks' class";

/// The step from a Lightning trainer to its model.
pub(crate) const LIGHTNING_MODULE: &str = ".lightning_module";

/// Checkpointing for any list of modules, whose name is `{}`.
pub(crate) const CHECKPOINT_BLOCKS: &str = "from functools import partial\n\
    from torch.utils.checkpoint import checkpoint\nfor block in {}:\n    \
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)";

/// The mean cross entropy, with `{}` positions' logits alive at a time. PyTorch ignores a target of -100.
pub(crate) const LOSS_IN_CHUNKS: &str = r#"def loss_in_chunks(head, states, targets):
    from torch.nn.functional import cross_entropy
    from torch.utils.checkpoint import checkpoint
    loss = lambda x, y: cross_entropy(head(x).float(), y, reduction="sum")
    chunks = zip(states.flatten(0, -2).split({}), targets.flatten().split({}))
    total = sum(checkpoint(loss, x, y, use_reentrant=False) for x, y in chunks)
    return total / (targets != -100).sum()"#;

/// The first compute capability with bfloat16: Ampere's.
pub(crate) const FIRST_WITH_BFLOAT16: u32 = 80;

/// Those of the framework that `runs`.
pub(crate) fn settings(runs: impl Fn(Sign) -> bool) -> &'static Settings {
    let found = FRAMEWORKS.iter().find(|one| one.sign.is_some_and(&runs));
    found.unwrap_or(&PYTORCH)
}

/// The copies of the weights that an optimizer's state is sure to take, by its class's name.
pub(crate) fn state_copies(optimizer: &str) -> u64 {
    match optimizer {
        "Adam" | "AdamW" | "NAdam" | "RAdam" | "Adamax" | "Adadelta" | "FusedAdam" => 2,
        "RMSprop" | "Adagrad" | "Lion" => 1,
        _ => 0,
    }
}

/// Whether `fused=True` spares an optimizer its temporary copy of the weights.
pub(crate) fn can_fuse(optimizer: &str) -> bool {
    matches!(optimizer, "Adam" | "AdamW")
}
