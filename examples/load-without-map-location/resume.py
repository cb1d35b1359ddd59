"""Resume data-parallel training from a checkpoint that rank 0 saved.

Run with: torchrun --nproc-per-node 4 resume.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CHECKPOINT = "checkpoint.pt"


def resume(model: nn.Module) -> None:
    state = torch.load(CHECKPOINT)
    model.load_state_dict(state)


def train(model: nn.Module) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        batch = torch.randn(256, 1024, device="cuda")
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model = nn.Sequential(nn.Linear(1024, 2048), nn.ReLU(), nn.Linear(2048, 1024)).cuda()

    if dist.get_rank() == 0:  # Stands for the earlier run.
        torch.save(model.state_dict(), CHECKPOINT)
    dist.barrier()

    resume(model)
    train(DistributedDataParallel(model))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
