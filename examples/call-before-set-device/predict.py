"""Each rank clears the cache and logs the free memory, then predicts.

Run with: torchrun --nproc-per-node 2 predict.py
"""

import os

import torch
import torch.distributed as dist


@torch.no_grad()
def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    torch.cuda.set_device(device)
    print(f"{free / 2**30:.1f} GiB free")
    dist.init_process_group("nccl")
    model = torch.nn.Linear(1024, 1024).to(device)
    for _ in range(20):
        batch = torch.randn(256, 1024, device=device)
        scores = model(batch)
        dist.all_reduce(scores)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
