"""Each rank moves its model to its own GPU, and predicts with a mask.

Run with: torchrun --nproc-per-node 2 predict.py
"""

import os

import torch
import torch.distributed as dist


@torch.no_grad()
def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = torch.nn.Linear(1024, 1024).to(device)
    mask = torch.ones(256, 1024).cuda()
    for _ in range(20):
        batch = torch.randn(256, 1024, device=device)
        scores = model(batch * mask.to(device))
        dist.all_reduce(scores)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
