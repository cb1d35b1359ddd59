"""Jobs that repeat a step hundreds of times, and then do something else. Each saves its books."""

import _imp
import json
import os
import threading

import torch
from forked import run_each
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(256, 256), nn.Linear(256, 256)
        self.kept = None

    def forward(self, x):
        hidden = self.first(x).relu()
        if self.kept is not None:
            self.kept.append(hidden.detach() * 2)  # leaks
        return self.second(hidden)


def train(model, steps, accumulated=1, device="cuda"):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        batch = torch.ones(1024, 256, device=device)
        loss = model(batch).mean()
        loss.backward()
        if step % accumulated == 0:
            optimizer.step()
            optimizer.zero_grad()


def write_books(**more):
    stats = [torch.cuda.memory_stats(gpu) for gpu in range(torch.cuda.device_count())]
    books = {
        "allocations": [it["allocation.all.allocated"] for it in stats],
        "peak": [it["allocated_bytes.all.peak"] for it in stats],
    }
    with open(os.environ["GPUWATCH_RUN"] + ".json", "w") as file:
        json.dump(books | more, file)


def epochs(accumulated):
    model = Model().cuda()
    for _ in range(3):
        train(model, 200, accumulated)
        with torch.no_grad():
            for _ in range(100):
                model(torch.ones(1024, 256, device="cuda"))
    write_books(steps=900)


def two_threads():
    """Each trains on a GPU of its own. The second comes when the first has long been repeating."""
    models = [Model().to(gpu) for gpu in range(2)]
    threads = [threading.Timer(0.3 * gpu, train, (models[gpu], 1000, 1, gpu)) for gpu in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    write_books()


def late_leak():
    model = Model().cuda()
    for epoch in range(2):
        model.kept = [] if epoch else None
        try:
            train(model, 1000)
        finally:
            write_books(kept=len(model.kept or []))


def replaced_code():
    """Three files in turn have their code at one address, and make one large tensor in a pass."""
    model, code = Model().cuda(), compile("inputs[0].repeat(2, 1)", "", "exec")
    model.second.register_forward_pre_hook(lambda _, inputs: exec(code, {"inputs": inputs}))
    optimizer = torch.optim.SGD(model.parameters())
    for file in ("first.py", "second.py", "third.py"):
        _imp._fix_co_filename(code, file)
        for _ in range(300):
            model(torch.ones(1024, 256, device="cuda")).mean().backward()
            optimizer.step()
    write_books()


run_each(globals())
