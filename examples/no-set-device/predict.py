"""Each rank moves its model to its own GPU, and predicts with a mask.

Run with: torchrun --nproc-per-node 2 predict.py
"""

import os

import torch


@torch.no_grad()
def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    model = torch.nn.Linear(1024, 1024).to(device)
    mask = torch.ones(256, 1024).cuda()
    for _ in range(20):
        batch = torch.randn(256, 1024, device=device)
        model(batch * mask.to(device))


if __name__ == "__main__":
    main()
