"""Training jobs that take a remedy as a report gives it. Each argument is a run, in JSON.

Several runs are forked from one import, and each prints its name, its exit status and its tensors'
peak. After `--alone`, one run is an ordinary program that imports only what it needs.
"""

import contextlib
import importlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

STEPS, LENGTH = 3, 512


class Run:
    def __init__(self, name: str, job: str, batch: int, remedy: dict[str, Any] | None) -> None:
        self.name, self.job, self.batch = name, job, batch
        self.id: str = remedy["id"] if remedy else ""
        self.code: str = (remedy and remedy["code"]) or ""
        self.in_chunks: Any = None
        if remedy and self.id == "smaller-batch":
            self.batch = int(batch / remedy["divide_by"])

    def keywords(self, call: str) -> dict[str, Any]:
        """Those of code such as `Trainer(..., a=1)`."""
        start = f"{call}(..., "
        return eval("dict(" + self.code.removeprefix(start)) if self.code.startswith(start) else {}

    def built(self, /, **names: Any) -> None:
        """Runs code that is a whole statement, with the job's own variables."""
        if "..." not in self.code and not self.code.startswith(("with ", "export ")):
            names["torch"] = torch
            exec(self.code, names)
            self.in_chunks = names.get("loss_in_chunks")

    def within(self) -> Any:
        is_context = self.code.startswith("with ")
        return eval(self.code[5:-1]) if is_context else contextlib.nullcontext()

    def optimizer(self, weights: Iterable[Any]) -> Any:
        code = self.code if self.code.startswith("torch.optim.") else "torch.optim.AdamW(...)"
        return eval(code.replace("...", "weights"), {"torch": torch, "weights": weights})


def loop(run: Run, model: Any, loss_of: Callable[[], Any]) -> None:
    run.built(model=model)
    optimizer = run.optimizer(model.parameters())
    for _ in range(STEPS):
        with run.within():
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def labels(*shape: int) -> Any:
    return torch.zeros(shape, dtype=torch.long, device="cuda")


class Words(nn.Module):
    def __init__(self, words: int, width: int, depth: int) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True) for _ in range(depth)
        )

    def forward(self, tokens: Any, in_chunks: Any) -> Any:
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        if in_chunks:
            return in_chunks(self.head, x, tokens)
        return functional.cross_entropy(self.head(x).flatten(0, 1), tokens.flatten())


def words(run: Run, *sizes: int) -> None:
    with torch.device("cuda"):
        model = Words(*sizes)
    loop(run, model, lambda: model(labels(run.batch, LENGTH), run.in_chunks))


def images(run: Run, name: str) -> None:
    import torchvision

    with torch.device("cuda"):
        model = torchvision.models.get_model(name)
    batch = torch.zeros(run.batch, 3, 224, 224, device="cuda")
    loop(run, model, lambda: functional.cross_entropy(model(batch), labels(run.batch)))


def diffusion(run: Run, *widths: int) -> None:
    from diffusers import UNet2DModel

    with torch.device("cuda"):
        model = UNet2DModel(block_out_channels=widths, layers_per_block=1)
    noise = torch.zeros(run.batch, 3, 64, 64, device="cuda")
    loop(run, model, lambda: functional.mse_loss(model(noise, 1).sample.float(), noise))


def trainer(run: Run, sizes: dict[str, Any], adapters: str = "", bf16: bool = False) -> None:
    import transformers as hf

    class ChunkingTrainer(hf.Trainer):
        def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
            with self.accelerator.autocast():
                states = model.get_decoder()(inputs["input_ids"])[0]
                head = model.get_output_embeddings()
                return run.in_chunks(head, states, inputs["labels"])

    config = hf.AutoConfig.for_model(**sizes, use_cache=False)
    is_bert = config.model_type == "bert"
    with torch.device("cuda"):
        kind = hf.AutoModelForSequenceClassification if is_bert else hf.AutoModelForCausalLM
        model = kind.from_config(config, dtype=getattr(torch, adapters or "float32"))
    if adapters:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    run.built(model=model)
    tokens = torch.ones(LENGTH, dtype=torch.long)
    data = [{"input_ids": tokens, "labels": 0 if is_bert else tokens}] * (run.batch * 16)
    settings = {"per_device_train_batch_size": run.batch, "bf16": bf16, "max_steps": STEPS}
    settings |= run.keywords("TrainingArguments")
    arguments = hf.TrainingArguments("out", save_strategy="no", disable_tqdm=True, **settings)
    kind = ChunkingTrainer if run.id == "fewer-logits" else hf.Trainer
    kind(model, arguments, train_dataset=data).train()


def lit(run: Run, name: str, precision: str) -> None:
    import lightning
    import torchvision

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            with torch.device("cuda"):
                self.net = torchvision.models.get_model(name)
            run.built(self=self)

        def training_step(self, batch: Any) -> Any:
            return functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return run.optimizer(self.parameters())

    settings = {"batch_size": run.batch} | run.keywords("DataLoader")
    size = settings["batch_size"]
    batch = torch.zeros(1, 3, 224, 224).expand(size, -1, -1, -1), torch.zeros(size).long()
    loader = torch.utils.data.DataLoader(
        range(size * STEPS), collate_fn=lambda _: batch, **settings
    )
    options = {"precision": precision, "gradient_clip_val": 1} | run.keywords("Trainer")
    lightning.Trainer(max_steps=STEPS, barebones=True, **options).fit(Module(), loader)


def llama(words: int, width: int, depth: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    return {"model_type": "llama", "vocab_size": words, "num_attention_heads": 8, **sizes}


JOBS: dict[str, Callable[[Run], None]] = {
    "many-words": lambda run: words(run, 50_000, 256, 2),
    "deep": lambda run: words(run, 4000, 512, 8),
    "wide": lambda run: words(run, 8000, 2048, 5),
    "resnet": lambda run: images(run, "resnet18"),
    "vgg": lambda run: images(run, "vgg11"),
    "trainer-gpt2": lambda run: trainer(run, {"model_type": "gpt2", "n_layer": 4}),
    "trainer-bert": lambda run: trainer(run, {"model_type": "bert", "num_hidden_layers": 4}),
    "trainer-llama": lambda run: trainer(run, llama(32_000, 1024, 4), bf16=True),
    "trainer-many-words": lambda run: trainer(run, llama(128_000, 512, 2), bf16=True),
    "peft-bfloat16": lambda run: trainer(run, llama(32_000, 2048, 4), "bfloat16", bf16=True),
    "peft-float32": lambda run: trainer(run, llama(16_000, 4096, 4), "float32", bf16=True),
    "diffusers": lambda run: diffusion(run, 64, 128, 256, 256),
    "diffusers-wide": lambda run: diffusion(run, 128, 512, 1024, 1024),
    "lightning-vit": lambda run: lit(run, "vit_b_32", "32-true"),
    "lightning-mixed": lambda run: lit(run, "resnet18", "bf16-mixed"),
}

logging.disable()
if sys.argv[1] == "--alone":
    alone = Run(*json.loads(sys.argv[2]))
    JOBS[alone.job](alone)
    sys.exit()
for module in ("torch._dynamo", "torchvision", "lightning", "peft", "transformers.trainer"):
    importlib.import_module(module)
importlib.import_module("diffusers.models.unets.unet_2d")
for argument in sys.argv[1:]:
    if os.fork() == 0:
        run, status = Run(*json.loads(argument)), 0
        os.environ["GPUWATCH_RUN"] = run.name
        if run.code.startswith("export "):
            torch._C._accelerator_setAllocatorSettings(run.code.partition("=")[2])
        try:
            with contextlib.redirect_stdout(sys.stderr):
                JOBS[run.job](run)
        except torch.OutOfMemoryError:
            status = 1
        print(run.name, status, torch.cuda.max_memory_allocated(), flush=True)
        os._exit(0)
    os.wait()
