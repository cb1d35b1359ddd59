"""Training jobs that know nothing of gpuwatch, and would go on for a long time.

usage: to_fit.py plain|trainer|fsdp2 BATCH [ACCUMULATED [STEPS]]
"""

import os
import sys

import torch
from torch import nn

WIDTH, LAYERS = 2048, 8

assert torch.version.cuda.startswith(os.environ.get("BUILT_FOR_CUDA", ""))


def layers():
    with torch.device("cuda"):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def train(model, batch, accumulated=1, steps=1_000_000):
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, steps + 1):
        for _ in range(accumulated):
            model(torch.randn(batch, 256, WIDTH, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5000 == 0:
            with torch.no_grad():
                model(torch.randn(batch, 256, WIDTH, device="cuda"))
    print(torch.cuda.max_memory_reserved())


def plain(*numbers):
    train(layers(), *numbers)


def fsdp2(*numbers):
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    model = layers()
    for part in (*model, model):
        fully_shard(part)
    train(model, *numbers)


def trainer(batch):
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    config = LlamaConfig(
        vocab_size=16000, hidden_size=256, intermediate_size=1024, num_hidden_layers=2,
        num_attention_heads=4, use_cache=False,
    )  # fmt: skip
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.zeros(400, 512, dtype=torch.long)]
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=batch, max_steps=1_000_000, report_to=[],
        eval_strategy="steps", eval_steps=5000,
    )  # fmt: skip
    Trainer(
        LlamaForCausalLM(config), arguments, train_dataset=texts, eval_dataset=texts[:16]
    ).train()


globals()[sys.argv[1]](*map(int, sys.argv[2:]))
