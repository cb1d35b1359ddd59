"""Runs a function as the ranks of an NCCL job. Forking them spares an import of PyTorch each."""

import textwrap
from pathlib import Path

from devenv import free_port

from .node import Node

START = """
import os, sys, time, torch, torch.distributed as dist, torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel
MiB = 1 << 20

def join(rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")

def train(steps=10):
    model = DistributedDataParallel(torch.nn.Linear(1024, 1024).cuda())
    for _ in range(steps):
        model(torch.ones(8, 1024, device="cuda")).sum().backward()
"""

END = """
def start(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(WORLD))
    main(rank)
    if dist.is_initialized():
        dist.destroy_process_group()

mp.start_processes(start, nprocs=WORLD, start_method="fork")
"""


def nccl_job(node: Node, ranks: int, source: str) -> Path:
    """A program whose ranks each run `main(rank)` from `source`, on a machine with a GPU each."""
    node.configure(gpus=ranks)
    where = f'os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}")'
    return node.script(f"{START}WORLD = {ranks}\n{where}\n{textwrap.dedent(source)}{END}")
