"""Jobs on Transformers, peft, Diffusers and Lightning. With `fixed`, each takes its best remedy."""

import logging

import lightning
import torch
import torchvision
from accelerate import Accelerator
from diffusers import UNet2DModel
from forked import run_each
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

logging.disable()


def llama(words, width, depth, dtype=torch.float32, **more):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    config = LlamaConfig(
        vocab_size=words, num_attention_heads=width // 64, **sizes, **{"use_cache": False} | more
    )
    with torch.device("cuda"):
        return LlamaForCausalLM._from_config(config, dtype=dtype)


def with_adapters(model):
    return get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj"], task_type="CAUSAL_LM"))


def texts(count, length):
    return [{"input_ids": ids, "labels": ids} for ids in torch.ones(count, length).long()]


def arguments(batch, **more):
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    return TrainingArguments("out", per_device_train_batch_size=batch, max_steps=4, **quiet, **more)


class ChunkedLoss(Trainer):
    def compute_loss(self, model, inputs, **_):
        def loss(states, labels):
            return functional.cross_entropy(model.lm_head(states).float(), labels)

        states = model.model(inputs["input_ids"])[0].flatten(0, 1).split(256)
        chunks = zip(states, inputs["labels"].flatten().split(256), strict=True)
        return sum(checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks)


def small_model_with_many_words(fixed):
    model = llama(128_000, 384, 4, tie_word_embeddings=True)
    kind = ChunkedLoss if fixed else Trainer
    kind(model, arguments(4, bf16=True), train_dataset=texts(16, 1280)).train()


def adapters_on_single_precision(fixed):
    model = with_adapters(llama(32_000, 2048, 22, torch.bfloat16 if fixed else torch.float32))
    Trainer(model, arguments(1, bf16=True), train_dataset=texts(8, 256)).train()


def checkpointing_in_evaluation_mode(fixed):
    model = llama(4000, 768, 20, torch.bfloat16).requires_grad_(False)
    model.gradient_checkpointing_enable()
    model.train(fixed)
    prefix = nn.Linear(256, 768, device="cuda", dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(prefix.parameters())
    for _ in range(3):
        features = torch.ones(16, 1024, 256, device="cuda", dtype=torch.bfloat16)
        labels = torch.ones(16, 1024, device="cuda").long()
        model(inputs_embeds=prefix(features), labels=labels).loss.backward()
        optimizer.step()


def predictions_gathered_for_metrics(fixed):
    """The GPU is full after the second batch of them."""
    model = with_adapters(llama(64_000, 512, 2, torch.bfloat16))
    more = {"eval_strategy": "steps", "eval_steps": 3, "eval_accumulation_steps": fixed or None}
    data = {"train_dataset": texts(16, 64), "eval_dataset": texts(8 if fixed else 64, 512)}
    Trainer(model, arguments(2, bf16=True, **more), **data, compute_metrics=lambda _: {}).train()


def long_generation(fixed):
    model, made = llama(4000, 1024, 8, torch.float16, use_cache=True).eval(), iter(range(999))
    # Simulated values cannot say when a text has ended.
    model._has_unfinished_sequences = lambda *_, **__: next(made) < 40
    prompts = torch.ones(1024 if fixed else 6144, 4, device="cuda").long()
    model.generate(prompts, max_new_tokens=64, pad_token_id=0)


def diffusion_in_its_first_step(fixed):
    accelerator = Accelerator(mixed_precision="fp16")
    with torch.device("cuda"):
        unet = UNet2DModel(sample_size=16, block_out_channels=(256, 512, 768, 992))
    optimizer = torch.optim.AdamW(unet.parameters(), fused=fixed or None)
    unet, optimizer = accelerator.prepare(unet, optimizer)
    for _ in range(3):
        noise = torch.ones(2, 3, 16, 16, device="cuda")
        accelerator.backward(functional.mse_loss(unet(noise, 1).sample, noise))
        optimizer.step()
        optimizer.zero_grad()


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        with torch.device("cuda"):
            self.net = torchvision.models.vit_b_32(num_classes=10)

    def training_step(self, batch):
        return functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def vision_transformer(fixed):
    images = [(torch.ones(3, 224, 224), 1)] * 768
    loader = torch.utils.data.DataLoader(images, batch_size=32 if fixed else 256)
    trainer = lightning.Trainer(max_steps=3, barebones=True)
    trainer.fit(Classifier(), loader)


class Wide(lightning.LightningModule):
    def __init__(self, fixed):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(4096, 4096, device="cuda") for _ in range(21)))
        self.options = {"foreach": False} if fixed else {}

    def training_step(self, _batch):
        return self.net(torch.ones(8, 4096, device="cuda")).mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), **self.options)


def gradients_are_clipped(fixed):
    """Here Lightning would raise an error at a fused optimizer."""
    options = {"precision": "bf16-mixed", "gradient_clip_val": 1, "barebones": True}
    lightning.Trainer(max_steps=3, **options).fit(
        Wide(fixed), torch.utils.data.DataLoader(range(3))
    )


if __name__ == "__main__":
    run_each(globals())
