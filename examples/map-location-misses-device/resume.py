"""Spawned ranks, one for each GPU, save to one path and resume from the last copy written.

Run with: python resume.py
"""

import math
import tempfile

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

RANKS = torch.cuda.device_count()
LAYERS = 24
CHECKPOINT = "checkpoint.pt"


def build_model(width: int) -> nn.Module:
    model = nn.Sequential()
    for _ in range(LAYERS):
        model.extend([nn.Linear(width, width, device="cuda"), nn.ReLU()])
    return model


def save(model: nn.Module, rank: int) -> None:
    # In a real job the ranks race. Here they take turns, so that rank 1 is always the last.
    for writer in (0, *range(2, RANKS), 1):
        if rank == writer:
            torch.save(model.state_dict(), CHECKPOINT)
        dist.barrier()


def resume(model: nn.Module, rank: int) -> None:
    state = torch.load(CHECKPOINT, map_location={"cuda:0": f"cuda:{rank}"})
    model.load_state_dict(state)
    dist.barrier()


def train(model: nn.Module, rows: int, width: int) -> None:
    for _ in range(3):
        batch = torch.randn(rows, width, device="cuda")
        loss = model(batch).mean()
        loss.backward()
        dist.barrier()  # Stands for the exchange of gradients.
        model.zero_grad()


def worker(rank: int, rendezvous: str) -> None:
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{rendezvous}/ranks", rank=rank, world_size=RANKS)

    # On any GPU, the other ranks' weights together take 15%, and a step nearly 90%.
    free, total = torch.cuda.mem_get_info()
    weights = 0.15 / (RANKS - 1)
    width = math.isqrt(int(weights * total / (4 * LAYERS)))
    rows = int((0.87 - weights) * free / (4 * width * (LAYERS + 3)))
    model = build_model(width)

    save(model, rank)
    resume(model, rank)
    train(model, rows, width)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(worker, args=(folder,), nprocs=RANKS)
