//! Why memory grows, and what to change. A refusal that growth causes gives the same advice.

use gpuwatch_trace::Kind;

use super::{Advice, holder};
use crate::NamedHolder;
use crate::memory::growth::{Growing, Growth, Pace, Shape};
use crate::words::{bytes, count};

/// Such as "117 MiB" and "a step", if the rate is known.
pub(crate) fn gain(growing: &Growing) -> Option<(String, &'static str)> {
    match growing
        .keeper
        .as_ref()
        .filter(|keeper| keeper.record.models > 1)
    {
        Some(keeper) => Some((
            bytes(keeper.bytes / u64::from(keeper.record.models)),
            "a model",
        )),
        None => Some((bytes(growing.pace().per_step?), "a step")),
    }
}

/// Such as " over about 30 steps", or nothing.
pub(crate) fn span(pace: Pace) -> String {
    let jumps = if pace.jumps { ", in a few jumps" } else { "" };
    let steps = pace.steps.map(|steps| count(steps as usize, "step"));
    steps.map_or(String::new(), |steps| format!(" over about {steps}{jumps}"))
}

/// `keeper` is what a census has found to keep it. `ran_out` says that a request was refused there.
pub(crate) fn advice(growth: &Growth, keeper: Option<&NamedHolder>, ran_out: bool) -> Advice {
    if let Some(keeper) = keeper.filter(|_| !growth.is_key_value_cache()) {
        return holder::growing(keeper);
    }
    let grad = growth.stack.and_then(|stack| stack.grad) == Some(true);
    match growth.shape {
        _ if growth.key.0 == Kind::Imported => Advice::new(
            "memory that is imported from another process stays \
             mapped, and its owner cannot free it",
            "close each imported handle when its work is done (cudaIpcCloseMemHandle; \
             for a shareable handle, cuMemUnmap and cuMemRelease)",
            None,
        ),
        Shape::Communicators => Advice::new(
            "this line makes a new NCCL communicator again and again, and \
             each keeps its buffers until it is destroyed",
            "make the process group once and reuse it, or destroy \
             each one when its work is done, as in",
            Some("torch.distributed.destroy_process_group(group)".into()),
        ),
        Shape::Lengthening if growth.is_key_value_cache() => Advice::new(
            "the model replaces a few tensors with longer ones in \
             each step, as a key-value cache does",
            match ran_out {
                true => "use shorter sequences, or fewer of them at once",
                false => "nothing, if the sequences end before the GPU is full",
            },
            None,
        ),
        Shape::Lengthening => Advice::new(
            "this line's memory is freed, but each step asks for more than the last, as \
             when inputs lengthen or a result is extended by copying",
            "put a bound on that size, or collect the result in host memory",
            None,
        ),
        Shape::Training if grad => Advice::new(
            "something keeps these tensors from every step: a list, a cache, or a \
             running total of a loss, which holds each step's whole graph",
            "keep only numbers, or detached copies on the CPU, from step to step: .item() or \
             .detach().cpu()",
            None,
        ),
        Shape::Inference if grad => Advice::new(
            "something keeps these tensors from every step; gradients are on, so a \
             result that is kept holds its step's whole graph",
            "if no backward pass is meant, run the loop under torch.no_grad(); \
             keep results with .item() or .detach().cpu()",
            None,
        ),
        Shape::Training | Shape::Inference => Advice::new(
            "something keeps this memory from every step, such as a list or a cache",
            "drop it when it is used, or move tensors that must be kept to the CPU with .cpu()",
            None,
        ),
        Shape::Plain | Shape::Filling => Advice::new(
            "a loop allocates here and keeps the memory: a leak, unless it is meant to \
             load or build that much, which the trace cannot tell",
            match ran_out {
                true => {
                    "if it is a leak, free the memory in each step or reuse it; if all \
                     of it is needed, keep part of it in host memory"
                }
                false => {
                    "if it is a leak, free the memory in each step or reuse it; \
                     if it is meant, use --allow memory-growth"
                }
            },
            None,
        ),
    }
}
