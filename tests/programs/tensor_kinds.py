"""For each kind of tensor, three jobs that it fills a GPU of 4 GiB with, and three look-alikes."""

import torch
from forked import run_each
from public_reports import layers, rows
from torch import nn
from torch.nn import functional


def on_gpu(*shape, **options):
    return torch.zeros(*shape, device="cuda", **options)


def halves(**options):
    return torch.autocast("cuda", torch.bfloat16, **options)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, device="cuda")


# Logits.


def language_model(words=50_000, width=256):
    model = nn.Sequential(nn.Embedding(words, width), layers(2, width), nn.Linear(width, words))
    model[2].weight = model[0].weight
    return model.cuda()


def tied_language_model():
    tokens = on_gpu(8, 1024).long()
    logits = language_model()(tokens)
    functional.cross_entropy(logits.transpose(1, 2), tokens).backward()


def classifier_of_many_faces():
    model = nn.Sequential(layers(2, 128), linear(128, 400_000))
    nn.CrossEntropyLoss()(model(on_gpu(1024, 128)), on_gpu(1024).long()).backward()


def scoring_without_gradients():
    with torch.no_grad():
        return language_model()(on_gpu(24, 1024).long())[:, -1]


def wide_layers():
    model = nn.Sequential(linear(256, 32_768), nn.GELU(), linear(32_768, 256), linear(256, 10))
    functional.cross_entropy(model(on_gpu(16, 256)), on_gpu(16).long()).backward()
    return model[:3](on_gpu(16_384, 256))


def decoder_to_pixels():
    decoder = nn.Sequential(linear(128, 196_608), nn.Sigmoid())
    functional.mse_loss(decoder(on_gpu(2048, 128)), on_gpu(2048, 196_608)).backward()


def embedding_table_and_its_state():
    model, tokens = language_model(1_000_000), on_gpu(1, 8).long()
    functional.cross_entropy(model(tokens)[0], tokens[0]).backward()
    torch.optim.Adam(model.parameters()).step()


# Attention scores.


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (linear(256, 256) for _ in range(3))

    def forward(self, x, context=None):
        def heads(tensor):
            return tensor.unflatten(-1, (8, 32)).transpose(1, 2)

        context = x if context is None else context
        scores = heads(self.query(x)) @ heads(self.key(context)).mT
        return x + (scores.softmax(-1) @ heads(self.value(context))).transpose(1, 2).flatten(2)


def attention_by_hand():
    nn.Sequential(*(Attention() for _ in range(8)))(on_gpu(4, 2048, 256)).sum().backward()


def attention_that_returns_weights():
    x = on_gpu(4, 4096, 512)
    nn.MultiheadAttention(512, 8, batch_first=True, device="cuda")(x, x, x)[0].sum().backward()


def cross_attention():
    x, context = on_gpu(4, 4096, 256), on_gpu(4, 1500, 256)
    for block in [Attention() for _ in range(6)]:
        x = block(x, context)


def square_images():
    convolutions = [nn.Conv2d(32, 32, 3, padding=1) for _ in range(10)]
    model = nn.Sequential(*convolutions, nn.Softmax(1)).cuda()
    model(on_gpu(16, 32, 512, 512)).sum().backward()


def gram_matrices():
    features = nn.Sequential(linear(2048, 2048), linear(2048, 2048))(on_gpu(160, 64, 2048))
    (features.mT @ features).square().sum().backward()


def nearest_neighbours():
    points = nn.Conv1d(3, 64, 1, device="cuda")(on_gpu(16, 3, 6000))
    return (-2 * (points.mT @ points)).topk(20)


# Copies of weights.


class Unrolled(nn.Module):
    def __init__(self, turn):
        super().__init__()
        self.up, self.down, self.turn = linear(2048, 4096), linear(4096, 2048), turn

    def forward(self, x):
        for _ in range(200):
            x = self.turn(self, x)
        return x


def cell_without_the_cache():
    with halves(cache_enabled=False):
        Unrolled(lambda it, x: it.down(it.up(x).relu()))(on_gpu(16, 2048)).sum().backward()


def autocast_entered_in_each_turn():
    def turn(it, x):
        with halves():
            return it.down(it.up(x).tanh())

    Unrolled(turn)(on_gpu(16, 2048)).sum().backward()


def casts_by_hand():
    def turn(it, x):
        return x @ it.up.weight.half().T @ it.down.weight.half().T

    Unrolled(turn)(on_gpu(16, 2048).half()).sum().backward()


def autocast_with_its_cache():
    with halves():
        Unrolled(lambda it, x: it.down(it.up(x).relu()))(on_gpu(3000, 2048)).sum().backward()


def activations_shaped_like_a_weight():
    model = nn.Sequential(
        *(nn.Sequential(nn.LayerNorm(2048), linear(2048, 2048)) for _ in range(4))
    )
    with halves():
        x = on_gpu(2048, 2048)
        for _ in range(100):
            x = model.cuda()(x)


def transposed_views():
    Unrolled(lambda it, x: (x @ it.up.weight.T).relu() @ it.down.weight.T)(on_gpu(2048, 2048))


# Frozen weights.


def with_a_head(body, **options):
    head = linear(4096, 10)
    optimizer = torch.optim.Adam(head.parameters())
    with halves(**options):
        loss = head(body(rows(512, 4096))).mean()
    loss.backward()
    optimizer.step()


def frozen_backbone():
    with_a_head(layers(44, 4096).requires_grad_(False))


def frozen_teacher():
    teacher, student = layers(40, 4096).requires_grad_(False), layers(3, 4096)
    optimizer = torch.optim.Adam(student.parameters())
    with halves():
        loss = functional.mse_loss(student(rows(256, 4096)), teacher(rows(256, 4096)))
    loss.backward()
    optimizer.step()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = linear(4096, 4096).requires_grad_(False)
        self.down, self.up = linear(4096, 8), linear(8, 4096)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapters_by_hand():
    model = nn.Sequential(*(Adapted() for _ in range(40)))
    with halves():
        model(rows(4, 4096)).mean().backward()


def frozen_and_already_halved():
    with torch.device("cuda"):
        body = nn.Sequential(*(nn.Linear(4096, 4096, dtype=torch.bfloat16) for _ in range(96)))
    with_a_head(body.requires_grad_(False))


def frozen_in_a_single_precision_job():
    with_a_head(layers(44, 4096).requires_grad_(False), enabled=False)


def trained_under_autocast():
    with_a_head(layers(44, 4096))


# Key-value caches.


class Decoder(nn.Module):
    def __init__(self, extend):
        super().__init__()
        self.blocks, self.extend = nn.ModuleList(linear(1024, 1024) for _ in range(6)), extend

    def forward(self, x, cache):
        for number, block in enumerate(self.blocks):
            x = block(x)
            self.extend(block, cache, number, x.unflatten(-1, (8, 128)).transpose(1, 2))
        return x


def longer(old, new, dim=2):
    return new if old is None else torch.cat([old, new], dim)


@torch.no_grad()
def decode(extend, cache):
    decoder, x = Decoder(extend), on_gpu(2048, 1, 1024)
    for _ in range(100):
        x = decoder(x, cache) + 1


def decoding_with_a_list():
    def extend(_, cache, number, new):
        cache[number] = tuple(longer(old, new) for old in cache[number])

    decode(extend, [(None, None)] * 6)


def decoding_with_attributes():
    def extend(block, _cache, _number, new):
        block.keys = longer(getattr(block, "keys", None), new)
        block.values = longer(getattr(block, "values", None), new)

    decode(extend, None)


def decoding_with_stacked_pairs():
    def extend(_, cache, number, new):
        cache[number] = longer(cache.get(number), torch.stack([new, new]), 3)

    decode(extend, {})


@torch.no_grad()
def outputs_joined_outside_the_model():
    model, means, spreads = layers(2), None, None
    for _ in range(100):
        output = model(on_gpu(2048, 8, 1024))
        means, spreads = longer(means, output, 1), longer(spreads, output, 1)


def states_kept_in_a_list():
    decode(lambda _, cache, __, new: cache.append(new.clone()), [])


def training_on_ever_longer_inputs():
    model = layers(6)
    for length in range(1, 100):
        model(on_gpu(2048, length, 1024)).mean().backward()


if __name__ == "__main__":
    run_each(globals())
