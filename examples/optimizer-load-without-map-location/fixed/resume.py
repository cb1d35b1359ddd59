"""Resume a model and its optimizer, then train with a batch that nearly fills each GPU.

Run with: torchrun --nproc-per-node 3 resume.py
"""

import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Adam

LAYERS = 24


def build_model(width: int) -> nn.Module:
    model = nn.Sequential()
    for _ in range(LAYERS):
        model.extend([nn.Linear(width, width, device="cuda"), nn.ReLU()])
    return model


def train(model: nn.Module, optimizer: Adam, rows: int, width: int, steps: int) -> None:
    for _ in range(steps):
        batch = torch.randn(rows, width, device="cuda")
        loss = model(batch).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def resume(model: nn.Module, optimizer: Adam) -> None:
    model.load_state_dict(torch.load("model.pt", map_location="cpu"))
    state = torch.load("optimizer.pt", map_location="cpu")
    optimizer.load_state_dict(state)


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")

    # On any GPU, the weights take 3% and a step's activations nearly 80%.
    free, total = torch.cuda.mem_get_info()
    width = math.isqrt(int(0.03 * total / (4 * LAYERS)))
    rows = int(0.77 * free / (4 * width * (LAYERS + 3)))
    model = build_model(width)
    optimizer = Adam(model.parameters())

    if dist.get_rank() == 0:  # Stands for the earlier run.
        train(model, optimizer, 8, width, steps=1)
        torch.save(model.state_dict(), "model.pt")
        torch.save(optimizer.state_dict(), "optimizer.pt")
    dist.barrier()

    resume(model, optimizer)
    train(DistributedDataParallel(model), optimizer, rows, width, steps=3)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
