"""Long loops and tests of values, for one run under `gpuwatch fit`. Each prints what it came to."""

import itertools
import json
import math
import random

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).cuda()
optimizer = torch.optim.Adam(model.parameters())
cases = []
case = cases.append


def train(rows=4):
    loss = model(torch.ones(rows, 64, device="cuda")).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


@case
def late_branches(switched_off=False):
    reached = set()
    for step in range(100_000):
        train()
        if step > 20_000 and step % 5000 == 0:
            reached.add("evaluation")
        if step == 70_000:
            reached.add("second stage")
        if step % 5000 == 4999 and switched_off:
            reached.add("switched off")
        if random.random() < 1e-9:
            reached.add("rare")
        if step == 200_000:
            reached.add("past the end")
    return sorted(reached), step


@case
def open_loop():
    step, reached = 0, []
    while True:
        train()
        step += 1
        if step >= 50_000:
            train()
            reached.append("last words")
            break
    return reached, step < 1000


@case
def cheap_loop():
    count = 0
    for _ in range(100):
        count += bool(train() is not None)
    return count


def lengths():
    return [9 if place == 4321 else 1 for place in range(6000)]


@case
def longest_in_a_loader():
    seen = []
    for _ in range(1000):
        for batch in DataLoader(lengths(), 2, collate_fn=lambda own: {"x": torch.ones(max(own))}):
            seen.append(len(batch.pop("x")))
            train()
    return max(seen), len(seen) < 200


@case
def longest_in_a_stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return map(torch.ones, lengths())

    batches, most = iter(DataLoader(Stream(), None)), 0
    for _ in range(6000):
        most = max(most, len(next(batches)))
        train()
    return most


@case
def longest_in_a_list():
    most = 0
    for _, text in enumerate(["a" * length for length in lengths()]):
        most = max(most, len(text))
        train()
    return most


@case
def longest_by_its_number():
    table, most = lengths()[4000:], 0

    def batch_for(step):
        return table[step]

    for step in range(1500):
        most = max(most, batch_for(step))
        train()
    return most


@case
def endless_items():
    for _ in itertools.count():
        train()
    return "ended"


@case
def harmless_numbers():
    loss, scaler, before = train(), torch.amp.GradScaler(), len(optimizer.state)
    optimizer.state.clear()
    scaler.scale(model(torch.ones(4, 64, device="cuda")).mean()).backward()
    scaler.step(optimizer)
    # Integers that read as NaN were last in this block.
    torch.full((256,), -1).cuda()
    fresh, large = torch.randn(512, device="cuda") * 2, torch.randn(4096, 4096, device="cuda")
    return [
        0 < loss.item() < math.inf,
        len(optimizer.state) == before,
        fresh.cpu().isfinite().all().item(),
        torch.isfinite(large).all().item(),
        not torch.isnan(loss).item(),
    ]


@case
def sizes_from_the_data():
    mask = torch.tensor([[1, 1, 1, 0], [1, 0, 0, 0]]).cuda()
    longest, rows = mask.sum(1).max().item(), torch.ones(2, 4, device="cuda")
    spread = rows.repeat_interleave(mask.sum(1), dim=0)
    return [rows[:, :longest].shape[1], len(rows[mask == 1]), len(mask.unique()), len(spread)]


@case
def selections():
    scores = torch.randn(300, device="cuda")
    kept = torch.zeros(300, dtype=torch.bool, device="cuda")
    kept[scores.topk(5).indices] = True
    return [len(scores[scores > 9]), len(scores[kept]), (scores > 9).sum().item()]  # selects


@case
def costly_sides():
    reached, tokens = [], 0
    loss = train()
    if loss.item() > 100:
        reached.append(train(8) is not None)
    for _ in range(50):
        token = model(torch.ones(1, 64, device="cuda")).argmax()
        if token == 0:
            break
        tokens += 1
    return reached, tokens


for each in cases:
    print("CASE", json.dumps([each.__name__, each()]))
