"""Resume a head on a large frozen embedding table: in bfloat16, from a float32 checkpoint.

Run with: python resume.py
Without the checkpoint, the same training fits: python resume.py --from-scratch
"""

import math
import sys

import torch
from torch import nn
from torch.optim import Adam

LAYERS = 8
CHECKPOINT = "checkpoint.pt"


def build_head(width: int, dtype: torch.dtype) -> tuple[nn.Module, Adam]:
    layers = [nn.Linear(width, width, device="cuda", dtype=dtype) for _ in range(LAYERS)]
    head = nn.Sequential(*layers)
    return head, Adam(head.parameters(), foreach=False)


def step(head: nn.Module, optimizer: Adam, batch: torch.Tensor) -> None:
    head(batch).mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def earlier_run(width: int) -> None:
    head, optimizer = build_head(width, torch.float32)
    step(head, optimizer, torch.randn(64, width, device="cuda"))
    torch.save({"head": head.state_dict(), "optimizer": optimizer.state_dict()}, CHECKPOINT)


def resume(head: nn.Module, optimizer: Adam) -> None:
    checkpoint = torch.load(CHECKPOINT, map_location="cpu")
    head.load_state_dict(checkpoint["head"])
    optimizer.load_state_dict(checkpoint["optimizer"])


def main() -> None:
    # On any GPU, the head's weights take 3%, and the table all but 24% of what is free.
    total = torch.cuda.mem_get_info()[1]
    width = math.isqrt(int(0.03 * total / (2 * LAYERS)))
    earlier_run(width)
    torch.cuda.empty_cache()

    words = int((torch.cuda.mem_get_info()[0] - 0.24 * total) / (2 * width))
    table = torch.randn(words, width, device="cuda", dtype=torch.bfloat16)
    head, optimizer = build_head(width, torch.bfloat16)
    if "--from-scratch" not in sys.argv:
        resume(head, optimizer)
    for _ in range(5):
        step(head, optimizer, table[torch.randint(words, (64,), device="cuda")])


if __name__ == "__main__":
    main()
