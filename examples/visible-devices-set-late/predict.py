"""Predict on the second GPU, to leave the first to a colleague.

Run with: python predict.py
"""

import os

import torch
from settings import DEVICE

os.environ["CUDA_VISIBLE_DEVICES"] = "1"


@torch.no_grad()
def main() -> None:
    model = torch.nn.Linear(1024, 1024).to(DEVICE)
    for _ in range(20):
        model(torch.randn(256, 1024, device=DEVICE))


if __name__ == "__main__":
    main()
