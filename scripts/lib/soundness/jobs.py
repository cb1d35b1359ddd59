"""Seeded jobs whose heaviest moment is easy to miss. Each is short enough to be run whole.

A line that ends in `# value` tests a value from the GPU, and does nothing in a healthy run. It is
left out of the whole run, as the bare simulator's values are meaningless.
"""

import random
import textwrap
from collections.abc import Callable

START = """
import random, torch
from torch import nn
from torch.utils.data import DataLoader

random.seed({seed})
torch.manual_seed({seed})
WIDTH, ROWS = {width}, {rows}
with torch.device("cuda"):
    blocks = [
        nn.Sequential(nn.Linear(WIDTH, {hidden}), nn.{activation}(), nn.Linear({hidden}, WIDTH))
        for _ in range({layers})
    ]
    model = nn.Sequential(*blocks)

def inputs(rows):
    return torch.empty(rows, WIDTH, device="cuda")
"""
TRAINING = """
optimizer = torch.optim.{optimizer}(model.parameters(), lr=1e-3)

def loss_of(batch):
    with torch.autocast("cuda", torch.float16, enabled={mixed}):
        return model(batch).float().square().mean()

def train(batch):
    loss = loss_of(batch)
    if not torch.isfinite(loss): return loss  # value
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss

@torch.no_grad()
def evaluate(rows):
    return model(inputs(rows)).mean().item()
"""

Draw = random.Random


def plain(draw: Draw) -> str:
    return f"""
    for step in range({draw.randint(300, 500)}):
        loss = train(inputs(ROWS))
        if loss.item() < 0.01: break  # value
    """


def late_evaluation(draw: Draw) -> str:
    return f"""
    best = float("inf")
    for step in range({draw.randint(300, 450)}):
        train(inputs(ROWS))
        if step > 0 and step % {draw.randint(100, 280)} == 0:
            score = evaluate(ROWS * {draw.randint(2, 9)})
            if score < best: best = score  # value
    """


def epochs(draw: Draw) -> str:
    return f"""
    loader = DataLoader(range({draw.randint(200, 400)}))
    for epoch in range({draw.randint(3, 5)}):
        for _ in loader:
            train(inputs(ROWS))
        for _ in range(20):
            evaluate(ROWS * {draw.randint(2, 8)})
    """


def long_batch(draw: Draw) -> str:
    count = draw.randint(300, 450)
    return f"""
    lengths = [ROWS // 4] * {count}
    lengths[{draw.randrange(50, count)}] = ROWS * {draw.randint(1, 3)}
    for batch in DataLoader(lengths, collate_fn=lambda own: torch.zeros(own[0], 1)):
        train(batch.cuda() * inputs(1))
    """


def varied_lengths(draw: Draw) -> str:
    return f"""
    shares = [random.lognormvariate(0, 0.5) for _ in range({draw.randint(1200, 1800)})]
    lengths = [int(ROWS / 8 * share) + 1 for share in shares]
    collate = lambda own: torch.zeros(2 * max(own), 1)
    for step, batch in enumerate(DataLoader(lengths, batch_size=2, collate_fn=collate)):
        train(batch.cuda() * inputs(1))
    """


def leak(draw: Draw) -> str:
    return f"""
    history = []
    for step in range({draw.randint(200, 400)}):
        train(inputs(ROWS))
        if step % {draw.choice([1, 1, 7, 40])} == 0:
            history.append(inputs({draw.randint(500, 4000)}))
    """


def open_loop(draw: Draw) -> str:
    return f"""
    step = 0
    while True:
        for _ in range({draw.randint(1, 3)}):
            loss_of(inputs(ROWS)).backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step >= {draw.randint(400, 600)}:
            evaluate(ROWS * {draw.randint(2, 8)})
            break
    """


def accumulation(draw: Draw) -> str:
    return f"""
    for step in range({draw.randint(400, 600)}):
        loss_of(inputs(ROWS)).backward()
        if (step + 1) % {draw.choice([4, 32, 128])} == 0:
            optimizer.step()
            optimizer.zero_grad()
    """


def unfreezing(draw: Draw) -> str:
    return f"""
    model[:-1].requires_grad_(False)
    for epoch in range(12):
        if epoch == {draw.randint(6, 10)}:
            model.requires_grad_(True)
        for _ in range(100):
            train(inputs(ROWS))
    """


def curriculum(draw: Draw) -> str:
    return f"""
    for step in range(400):
        train(inputs(ROWS // 8 * (1 + step // {draw.randint(40, 120)})))
    """


def predictions(draw: Draw) -> str:
    return f"""
    for step in range(300):
        train(inputs(ROWS // 2))
    with torch.no_grad():
        outputs = []
        for _ in range({draw.randint(100, 400)}):
            outputs.append(model(inputs({draw.randint(500, 1500)})))
        whole = torch.cat(outputs)
    """


def generation(draw: Draw) -> str:
    return f"""
    with torch.inference_mode():
        token, cache = inputs({draw.randint(100, 600)}), [None] * len(model)
        for _ in range({draw.randint(200, 500)}):
            for layer, block in enumerate(model):
                token = block(token)
                new = token[:, None]
                cache[layer] = new if cache[layer] is None else torch.cat([cache[layer], new], 1)
            if (token.argmax(-1) == 0).all(): break  # value
    """


KINDS: list[Callable[[Draw], str]] = [
    late_evaluation, long_batch, leak, generation, epochs, varied_lengths, open_loop, accumulation,
    unfreezing, curriculum, predictions, plain,
]  # fmt: skip


def job(seed: int) -> tuple[str, str]:
    """Its kind and its source."""
    draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    width = draw.choice([1024, 1536, 2048, 3000])
    start = START + ("" if kind is generation else TRAINING)
    settings = {
        "seed": seed,
        "width": width,
        "hidden": width * draw.choice([1, 2, 4]),
        "rows": draw.randint(8, 40) * 1000,
        "layers": draw.randint(3, 8),
        "activation": draw.choice(["ReLU", "GELU", "SiLU"]),
        "optimizer": draw.choice(["SGD", "AdamW", "RMSprop"]),
        "mixed": draw.random() < 0.4,
    }
    return kind.__name__, start.format(**settings) + textwrap.dedent(kind(draw))
