"""Train with a batch whose activations need one and a half GPUs.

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
    for _ in range(3):
        batch = torch.randn(rows, WIDTH, device="cuda")
        for part in batch.chunk(3):
            loss = model(part).mean() / 3
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    train(build_model(), rows_for(1.5))
    print("trained")


if __name__ == "__main__":
    main()
