"""The jobs that `gpuwatch fit` is measured on. Their data is made up.

usage: fit_work.py MODEL OPTIMIZER BATCH WHEN_TO_CLEAR STEPS [no-cudnn] [evaluate]
       fit_work.py generate MODEL BATCH TOKENS

The models, the shapes of their inputs and WHEN_TO_CLEAR, which places `zero_grad`, are those of
the runs in fit_rtx3060.csv.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

BEFORE_FORWARD, BEFORE_BACKWARD, AFTER_STEP = range(3)
PIXELS, TOKENS = 86, 128

# By the name that the table uses.
TEN_CLASSES = {
    "MnasNet": "mnasnet1_0",
    "MobeNetV3Large": "mobilenet_v3_large",
    "MobeNetV3Small": "mobilenet_v3_small",
}
THOUSAND_CLASSES = {
    "ConvNeXtBase": "convnext_base",
    "ConvNeXtTiny": "convnext_tiny",
    "MobileNetV2": "mobilenet_v2",
    "RegNetX400MF": "regnet_x_400mf",
    "RegNetY400MF": "regnet_y_400mf",
    "ResNet152": "resnet152",
    "VGG16": "vgg16",
    "VGG19": "vgg19",
}

# A model, and what makes a new batch and returns the model's output and the loss.
Task = tuple[Any, Callable[[], tuple[Any, Any]]]


def images(name: str, batch: int) -> Task:
    import torchvision

    classes = 10 if name in TEN_CLASSES else 1000
    network = (TEN_CLASSES | THOUSAND_CLASSES)[name]
    model = torchvision.models.get_model(network, num_classes=classes).cuda()

    def forward() -> tuple[Any, Any]:
        scores = model(torch.zeros(batch, 3, PIXELS, PIXELS, device="cuda"))
        wanted = torch.zeros(batch, dtype=torch.long, device="cuda")
        return scores, torch.nn.functional.cross_entropy(scores, wanted)

    return model, forward


def language_model(name: str) -> Any:
    import transformers as hf

    match name.rpartition("/")[2]:
        case "gpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config())
        case "distilgpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6))
        case "Cerebras-GPT-111M":
            no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
            shape = {"n_layer": 10, "n_positions": 2048, "activation_function": "gelu"}
            return hf.GPT2LMHeadModel(hf.GPT2Config(**shape, **no_dropout))
        case "gpt-neo-125M":
            layers = {"num_layers": 12, "attention_types": [[["global", "local"], 6]]}
            return hf.GPTNeoForCausalLM(hf.GPTNeoConfig(hidden_size=768, num_heads=12, **layers))
        case "opt-125m":
            return hf.OPTForCausalLM(hf.OPTConfig())
        case "opt-350m":
            config = hf.OPTConfig(
                hidden_size=1024, ffn_dim=4096, word_embed_proj_dim=512, num_hidden_layers=24,
                num_attention_heads=16, do_layer_norm_before=False,
            )  # fmt: skip
            return hf.OPTForCausalLM(config)
        case "T5-small":
            return hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0))
        case "Llama-2-7B":
            return hf.LlamaForCausalLM(hf.LlamaConfig(max_position_embeddings=4096))
        case "Llama-3-8B":
            config = hf.LlamaConfig(
                vocab_size=128256, intermediate_size=14336, num_key_value_heads=8
            )
            return hf.LlamaForCausalLM(config)
    raise SystemExit(f"no such model: {name}")


def texts(name: str, batch: int) -> Task:
    with torch.device("cuda"):
        model = language_model(name)
    tokens = torch.full((batch, TOKENS), 7)
    # Only the first text has the full length, so attention needs a mask.
    is_text = torch.ones_like(tokens)
    is_text[1:, TOKENS // 2 :] = 0

    def forward() -> tuple[Any, Any]:
        output = model(tokens.cuda(), attention_mask=is_text.cuda(), labels=tokens.cuda())
        return output, output.loss

    return model, forward


def main(name: str, optimizer_name: str, batch: str, clear: str, steps: str, *flags: str) -> None:
    torch.backends.cudnn.enabled = "no-cudnn" not in flags
    task = images if name in TEN_CLASSES | THOUSAND_CLASSES else texts
    model, forward = task(name, int(batch))
    # The real runs built their models on the CPU, which leaves no cache behind.
    torch.cuda.empty_cache()
    optimizer = getattr(torch.optim, optimizer_name)(model.train().parameters(), lr=1e-3)

    def reach(place: int) -> None:
        if place == int(clear):
            optimizer.zero_grad()

    for step in range(1, int(steps) + 1):
        reach(BEFORE_FORWARD)
        # The real runs too kept each output until the next replaced it.
        _output, loss = forward()
        reach(BEFORE_BACKWARD)
        loss.backward()
        optimizer.step()
        reach(AFTER_STEP)
        if "evaluate" in flags and step % 1000 == 0:
            with torch.no_grad():
                for _ in range(200):
                    forward()[1].item()


def generate(name: str, batch: str, tokens: str) -> None:
    torch.set_default_dtype(torch.half)
    with torch.device("cuda"):
        model = language_model(name).eval()
    prompts = torch.full((int(batch), TOKENS), 7).cuda()
    text = model.generate(prompts, max_new_tokens=int(tokens), pad_token_id=0)
    assert text.shape[1] == TOKENS + int(tokens)


if __name__ == "__main__":
    generate(*sys.argv[2:]) if sys.argv[1] == "generate" else main(*sys.argv[1:])
