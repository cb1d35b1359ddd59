"""Train for twelve steps, then validate with a larger batch.

Run with: python train.py
"""

import torch
from torch import nn

LAYERS = 24
WIDTH = 512


def build_model() -> nn.Module:
    model = nn.Sequential()
    for _ in range(LAYERS):
        model.extend([nn.Linear(WIDTH, WIDTH, device="cuda"), nn.ReLU()])
    return model


def rows_for(share: float) -> int:
    """The batch size whose activations take this share of the GPU."""
    total = torch.cuda.mem_get_info()[1]
    return int(share * total / (4 * WIDTH * LAYERS))


def train(model: nn.Module, rows: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(12):
        batch = torch.randn(rows, WIDTH, device="cuda")
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def validate(model: nn.Module, rows: int) -> float:
    model.eval()
    batch = torch.randn(rows, WIDTH, device="cuda")
    loss = model(batch).mean()
    return float(loss.item())


def main() -> None:
    model = build_model()
    train(model, rows_for(0.5))
    print("validation loss:", validate(model, rows_for(1.5)))


if __name__ == "__main__":
    main()
