"""The phases that frameworks keep for late in a job, and a model larger than the host's memory."""

import pytest

from harness import GiB, torch_python

from .support import FITS, fit

pytestmark = pytest.mark.torch

H200 = ["--gpu", "h200", "--scratch", "64MiB", "--"]


def test_a_trainer_evaluates_and_saves_and_generation_runs_to_its_length(node):
    script = node.script("""
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

        config = LlamaConfig(
            vocab_size=32768, hidden_size=4096, intermediate_size=64, num_hidden_layers=1,
            num_attention_heads=32, eos_token_id=0, pad_token_id=0,
        )
        with torch.device("cuda"):
            model = LlamaForCausalLM(config)
        texts = [{"input_ids": it, "labels": it} for it in torch.ones(128, 1024, dtype=torch.long)]
        settings = TrainingArguments(
            "out", per_device_train_batch_size=1, max_steps=100_000, report_to=[],
            eval_strategy="steps", eval_steps=5000, save_steps=5000, load_best_model_at_end=True,
        )
        trainer = Trainer(
            model, settings, train_dataset=texts, eval_dataset=texts, compute_metrics=lambda _: {}
        )
        trainer.train()
        assert trainer.state.best_model_checkpoint

        prompt = torch.ones(2, 8, dtype=torch.long).cuda()
        for how in ({}, {"do_sample": True}, {"num_beams": 2}):
            result = model.generate(prompt, max_new_tokens=40, return_dict_in_generate=True, **how)
            assert result.past_key_values.get_seq_length() == 47, how
        """)
    answer = fit(node, *H200, torch_python(), script, status=FITS)["fit"]

    assert answer["phases"] == ["training", "evaluation", "generation"]
    # The logits of all 128 texts take 16 GiB, and twice that as the last batch joins them.
    assert 32 * GiB < answer["needed_bytes"] < 60 * GiB


def test_lightning_validates_a_model_that_the_host_could_not_hold(node):
    script = node.script("""
        import lightning, torch
        from torch.utils.data import DataLoader

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1 << 17, 1 << 16, bias=False, device="cuda")

            def training_step(self, batch):
                return self.layer(torch.ones(1 << 17, device="cuda")).sum()

            def validation_step(self, batch):
                self.layer(torch.ones(1 << 17, 1 << 17, device="cuda"))

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())

        trainer = lightning.Trainer(
            max_epochs=100, num_sanity_val_steps=0, check_val_every_n_epoch=10, logger=False,
            enable_checkpointing=False, enable_progress_bar=False,
        )
        trainer.fit(Model(), DataLoader(range(20_000)), DataLoader(range(20_000)))
        """)
    words = ["--memory", "200GiB", "--", torch_python(), script]
    answer = fit(node, *words, status=FITS)["fit"]

    assert answer["phases"] == ["training", "evaluation"]
    assert answer["steps"] < 100
    # The weights, validation's input and output, and the overheads.
    assert answer["needed_bytes"] // GiB == 32 + 64 + 32 + 1
