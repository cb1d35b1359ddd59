"""Prints the milliseconds that a refusal takes, for the process's first one or for each heap.

trainer    at the end of the forward pass of GPT-2, in a `Trainer`'s third step
heap N...  with N objects, of which the one that a census comes to last leads to a tensor
"""

import gc
import os
import sys
import time
from contextlib import suppress

import torch


def refuse() -> None:
    start = time.perf_counter()
    with suppress(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    print("pause", (time.perf_counter() - start) * 1e3, flush=True)


def trainer() -> None:
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    model, tokens = GPT2LMHeadModel(GPT2Config()), torch.zeros(512, dtype=torch.long)
    arguments = TrainingArguments("out", max_steps=3, save_strategy="no", disable_tqdm=True)
    job = Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64)
    model.lm_head.register_forward_hook(lambda *_: refuse() if job.state.global_step == 2 else None)
    job.train()


def heaps(counts: list[int]) -> None:
    gc.disable()
    for number, count in enumerate(counts, 1):
        heap: list[list[object]] = [[] for _ in range(count)]
        # A refusal in the same state as the last would get no census.
        heap[0].append(torch.empty(number << 22, device="cuda"))
        refuse()
        del heap


if __name__ == "__main__":
    if sys.argv[1] == "trainer":
        trainer()
    else:
        heaps([int(count) for count in sys.argv[2:]])
    os._exit(0)
