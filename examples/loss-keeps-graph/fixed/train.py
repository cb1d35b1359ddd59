"""Train, and keep a running total of the loss on held-out data.

No backward pass frees that loss's graph, so whatever refers to the loss keeps its activations.

Run with: python train.py
"""

import torch
from torch import nn

LAYERS = 24
WIDTH = 512
STEPS = 60


def build_model() -> nn.Module:
    model = nn.Sequential()
    for _ in range(LAYERS):
        model.extend([nn.Linear(WIDTH, WIDTH, device="cuda"), nn.ReLU()])
    return model


def rows_for(share: float) -> int:
    """The batch size whose activations take this share of the GPU."""
    total = torch.cuda.mem_get_info()[1]
    return int(share * total / (4 * WIDTH * LAYERS))


def main() -> None:
    model = build_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    rows = rows_for(0.02)
    held_out = torch.randn(rows, WIDTH, device="cuda")
    total = torch.zeros((), device="cuda")
    for _ in range(STEPS):
        batch = torch.randn(rows, WIDTH, device="cuda")
        model(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        loss = model(held_out).mean()
        total += loss.detach()
    print("mean held-out loss:", total.item() / STEPS)


if __name__ == "__main__":
    main()
