"""Train a classifier with many classes on every GPU, through DataParallel.

Run with: python train.py
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

LAYERS = 24
WIDTH = 512
CLASSES = 2048


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(LAYERS):
            self.layers.extend([nn.Linear(WIDTH, WIDTH), nn.ReLU()])
        self.layers.append(nn.Linear(WIDTH, CLASSES))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layers(batch)


def main() -> None:
    model = nn.DataParallel(Classifier().cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    # On any GPUs, the logits of a whole batch take 12% of one.
    rows = int(0.12 * torch.cuda.mem_get_info()[1] / (4 * CLASSES))
    for _ in range(4):
        batch = torch.randn(rows, WIDTH, device="cuda")
        labels = torch.randint(CLASSES, (rows,), device="cuda")
        loss = cross_entropy(model(batch), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print("trained")


if __name__ == "__main__":
    main()
