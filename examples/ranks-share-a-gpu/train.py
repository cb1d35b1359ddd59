"""Two nodes of two GPUs train, and then hang in a barrier because the last rank is late.

The hang is deliberate and lasts two minutes, with or without the fix. Report on the job meanwhile.
Run on each node with:
torchrun --nnodes 2 --node-rank N --master-addr HOST --nproc-per-node 2 train.py
"""

import os
import time

import torch
import torch.distributed as dist


def main() -> None:
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank() // int(os.environ["LOCAL_WORLD_SIZE"]))
    model = torch.nn.Linear(1024, 1024).cuda()
    for _ in range(10):
        model(torch.randn(256, 1024, device="cuda")).mean().backward()

    print(f"rank {dist.get_rank()} is waiting", flush=True)
    if dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(120)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
