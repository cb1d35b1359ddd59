"""Does a short batch of PyTorch work for each line on stdin, and prints the seconds a call took.

Several of these run side by side and take turns, so that they all meet the same noise. Once
started, each keeps to the first core that it may use.

    empty   `torch.empty` at 30 Python frames
    step    a training step of a small transformer
    history turns on PyTorch's own recorder, with Python stacks
"""

import os
import sys
import time
from collections.abc import Callable

import torch

FRAMES = 30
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


def trainer() -> Callable[[], float]:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    batch = torch.empty(8, 32, 128, device=DEVICE)

    def steps() -> float:
        calls = 5
        start = time.perf_counter()
        for _ in range(calls):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return (time.perf_counter() - start) / calls

    return steps


def history() -> float:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)
    return 0.0


def main() -> None:
    # The module, `main` and `empties` are three of the frames.
    batches = {"empty": nested(FRAMES - 3, empties), "step": trainer(), "history": history}
    # Which core autograd's thread wakes on would otherwise swamp the difference.
    batches["step"]()
    core = min(os.sched_getaffinity(0))
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), {core})
    for line in sys.stdin:
        print(batches[line.strip()](), flush=True)


if __name__ == "__main__":
    main()
