"""Does a short batch of PyTorch work for each line on stdin, and prints the seconds a call took.

Several of these run side by side and take turns, so that they all meet the same noise. Once
started, each keeps to the first core that it may use.

    empty   `torch.empty` at 30 Python frames
    step    a training step of the model that the argument names: `small` or `gpt2`
    varied  a step of `small` on a batch of a random size, so that no steps repeat
    history turns on PyTorch's own recorder, with Python stacks
"""

import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import cycle

import torch

FRAMES = 30
# The recorder checks a call site in full for its first 64 tensors.
WARM_UP_STEPS = 70
DEVICE = torch.device("cuda", 0)


def empties() -> float:
    calls = 5000
    start = time.perf_counter()
    for _ in range(calls):
        torch.empty(256, device=DEVICE)
    return (time.perf_counter() - start) / calls


def nested(frames: int, work: Callable[[], float]) -> Callable[[], float]:
    """Distinct functions in distinct files, as in a real program: recursion would be cheaper."""
    for index in range(frames):
        names = {"inner": work}
        source = f"def layer_{index}():\n    return inner()\n"
        path = f"/opt/environment/lib/python3/site-packages/package/module_{index}.py"
        exec(compile(source, path, "exec"), names)
        work = names[f"layer_{index}"]
    return work


def small(sizes: tuple[int, ...] = (8,)) -> Callable[[], None]:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    each = [torch.empty(size, 32, 128, device=DEVICE) for size in sizes]
    batches = cycle(random.Random(0).choices(each, k=1000))

    def step() -> None:
        optimizer.zero_grad()
        model(next(batches)).square().mean().backward()
        optimizer.step()

    return step


def gpt2() -> Callable[[], None]:
    """What `Trainer.train` does with each batch, on a GPT-2 of 12 narrow layers."""
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model = GPT2LMHeadModel(GPT2Config(n_embd=96, vocab_size=1000, bos_token_id=0, eos_token_id=0))
    model.loss_type = "ForCausalLM"
    trainer = Trainer(model, TrainingArguments("out", save_strategy="no"))
    trainer.create_optimizer_and_scheduler(1_000_000)
    trainer.current_gradient_accumulation_steps = 1
    tokens = torch.zeros(8, 32, dtype=torch.long)

    def step() -> None:
        trainer.training_step(model, {"input_ids": tokens, "labels": tokens})
        trainer.accelerator.clip_grad_norm_(model.parameters(), 1.0)
        trainer.optimizer.step()
        trainer.lr_scheduler.step()
        model.zero_grad()

    return step


def history() -> float:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    return 0.0


def requests(warm_up: int) -> Iterator[tuple[str, bool]]:
    """Each batch, and whether it is timed. One line runs them all, as each has its own sites."""
    yield from [("step", False)] * warm_up
    # Which core autograd's thread wakes on would otherwise swamp the difference.
    core = min(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})
    yield from ((line.strip(), True) for line in sys.stdin)


def main() -> None:
    fixed, calls = (gpt2(), 2) if sys.argv[1] == "gpt2" else (small(), 5)
    varied = cache(lambda: small((6, 7, 8, 9, 10)))

    def steps(step: Callable[[], None]) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        return (time.perf_counter() - start) / calls

    batches: dict[str, Callable[[], float]] = {
        # The module, `main` and `empties` are three of the frames.
        "empty": nested(FRAMES - 3, empties),
        "step": partial(steps, fixed),
        "varied": lambda: steps(varied()),
        "history": history,
    }
    for name, is_timed in requests(WARM_UP_STEPS // calls):
        seconds = batches[name]()
        if is_timed:
            print(seconds, flush=True)
    # Shutting PyTorch down takes a second, in each of dozens of processes.
    os._exit(0)


if __name__ == "__main__":
    main()
