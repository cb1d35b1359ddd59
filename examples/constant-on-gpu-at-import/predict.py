"""Each rank normalises its batches with a helper module, and predicts.

Run with: torchrun --nproc-per-node 2 predict.py
"""

import os

import torch
import torch.distributed as dist
from preprocess import normalise


@torch.no_grad()
def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    model = torch.nn.Linear(1024, 1024).to(device)
    for _ in range(20):
        batch = torch.randn(256, 1024, device=device)
        scores = model(normalise(batch))
        dist.all_reduce(scores)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
