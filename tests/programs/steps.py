"""Training and inference loops whose size, precision, optimizer and faults are arguments."""

import contextlib
import gc

import torch
from forked import run_each
from torch import nn
from torch.nn import functional

MiB = 1 << 20


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Language(nn.Module):
    def __init__(self, width, depth, words):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.head = nn.Linear(width, words)

    def forward(self, tokens, head=True):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x) if head else x


def language(width=512, depth=6, words=2000):
    with torch.device("cuda"):
        return Language(width, depth, words)


def tokens(batch, length=256):
    return torch.zeros(batch, length, dtype=torch.long).cuda()


def loss_of(model, inputs, in_chunks=None):
    if in_chunks:
        return in_chunks(model.head, model(inputs, head=False), inputs)
    return functional.cross_entropy(model(inputs).flatten(0, 1), inputs.flatten())


def train(
    batch,
    *,
    shape=(),
    long=256,
    optimizer="AdamW(...)",
    within="",
    before="",
    allocator="",
):
    """The last of four inputs is `long`. The arguments after it are code, as a remedy gives it."""
    torch._C._accelerator_setAllocatorSettings(allocator)
    model = language(*shape)
    names = {"torch": torch, "model": model}
    exec(before, names)
    optimizer = eval("torch.optim." + optimizer.replace("...", "model.parameters()"), names)
    for step in range(4):
        inputs = tokens(batch, long if step == 3 else 256)
        with eval(within or "torch.enable_grad()", names):
            loss = loss_of(model, inputs, names.get("loss_in_chunks"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def predict(batch, *, shape=(), before="", chunk=0):
    model = language(*shape).eval()
    exec(before, {"torch": torch, "model": model})
    with torch.no_grad():
        for _ in range(3):
            states = model(tokens(batch), head=not chunk)
            for part in states.flatten(0, 1).split(chunk) if chunk else ():
                model.head(part)
            states = part = None


def attempts(batches, *, after="", diagnose=False):
    """Trains on each batch, and catches the error. `after` is what the job does last."""
    model = language()
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        try:
            loss_of(model, tokens(batch)).backward()
            optimizer.step()
        except torch.OutOfMemoryError:
            if diagnose:
                sum(weight.norm() for weight in model.parameters()).item()
                with torch.no_grad():
                    model(tokens(1))
                raise
        optimizer.zero_grad()
    if after == "a little":
        torch.ones(10, device="cuda").sum()
    elif after == "another model":
        small = nn.Conv1d(4, 4, 1).cuda()
        for _ in range(20):
            small(torch.ones(1, 4, 8, device="cuda"))
    elif after == "dies":
        raise torch.OutOfMemoryError


def search_with_new_models():
    def fits(batch):
        with contextlib.suppress(torch.OutOfMemoryError):
            loss_of(language(), tokens(batch)).backward()
            return True
        return False

    low, high = 1, 1024
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
        gc.collect()
    train(low // 2)


def leak(*, steps, mebibytes, holder, style, depth, trains, every=1, passes=1):
    """Keeps `mebibytes` in `holder` every so many steps. `style` is how the layers are called."""
    width = 256
    layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth)).cuda()
    whole = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(layers.parameters())

    def model(x):
        if style == "whole":
            return whole(x)
        for layer in layers:
            x = x + layer(x) if style == "residual" else layer(x)
        return x

    globals()[holder] = []
    data = torch.empty(mebibytes * MiB // 4 // width, width, device="cuda")
    for step in range(steps):
        for _ in range(passes):
            with torch.set_grad_enabled(trains):
                output = model(data if style == "resident" else data.clone())
        if trains:
            output.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if step % every == 0:
            globals()[holder].append(output.detach())


run_each(globals())
