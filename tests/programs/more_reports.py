"""Further public reports, each retold for a GPU of 4 GiB. `fixed` applies the thread's remedy."""

import contextlib
import gc
import io

import torch
from forked import run_each
from public_reports import layers, rows
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


def train(model, steps=5, mebibytes=32, width=1024, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(rows(mebibytes, width)).mean().backward()
        optimizer.step()


def state_holds_the_whole_history(fixed):
    """pytorch/pytorch#2198"""
    cell, state = nn.LSTMCell(1024, 1024, device="cuda"), None
    for _ in range(400):
        state = cell(rows(4), state)
        if fixed:
            state = tuple(part.detach() for part in state)


def cell_is_fed_its_own_output(fixed):
    """pytorch/pytorch#1887"""
    cell, hidden = nn.GRUCell(1024, 1024, device="cuda"), rows(8)
    with torch.set_grad_enabled(not fixed):
        for _ in range(300):
            hidden = cell(hidden, hidden)


class Agent:
    def __init__(self):
        self.policy, self.average = layers(3), 0

    def step(self, fixed):
        terminal = self.policy(rows(16)).square().mean()
        self.policy(rows(4)).mean().backward()
        self.average = 0.9 * self.average + 0.1 * (terminal.item() if fixed else terminal)


def moving_average_of_a_loss(fixed):
    """alexhernandezgarcia/gflownet#133"""
    agent = Agent()
    for _ in range(100):
        agent.step(fixed)


def hidden_states_are_listed(fixed):
    """huggingface/transformers#24315"""
    encoder, hidden_states_list = layers(6), []
    for _ in range(30):
        with torch.set_grad_enabled(not fixed):
            states = encoder(rows(48))
        hidden_states_list.append(states[:8].cpu() if fixed else states)


def predictions_of_an_evaluation(fixed):
    """facebookresearch/SlowFast#411"""
    model, preds = layers(4), []
    train(model)
    with torch.no_grad():
        for _ in range(200):
            pred = model.eval()(rows(32))
            preds.append(pred.argmax(1).cpu() if fixed else pred)


def generated_images_are_kept(fixed):
    """MarvinLvn/voice-type-classifier#12"""
    net, predictions = nn.Conv2d(3, 3, 3, padding=1, device="cuda"), []
    for _ in range(100):
        image = net(torch.empty(16, 3, 512, 512, device="cuda"))
        predictions.append(image.detach()[:1, :1].cpu() if fixed else image)


def validation_after_each_epoch(fixed):
    """hszhao/semseg#60"""

    def validate(model):
        model.eval()
        for _ in range(5):
            with torch.set_grad_enabled(not fixed):
                output = model(rows(96))
            output.argmax(1)

    model = layers(12)
    train(model, mebibytes=96)
    validate(model)


def validation_copies_its_scores(fixed):
    """sgrvinod/a-PyTorch-Tutorial-to-Image-Captioning#57"""

    def validate(decoder):
        scores = decoder(rows(256))
        return [scores.clone() for _ in range(3)]

    decoder = layers(6)
    train(decoder, mebibytes=128)
    with torch.set_grad_enabled(not fixed):
        validate(decoder.eval())


def validation_losses_outlast_it(fixed):
    """pytorch/pytorch#958: it is the next epoch's training that fails."""
    model, losses = layers(4), []
    for _ in range(2):
        train(model, mebibytes=200)
        for _ in range(12):
            loss = model(rows(24)).mean()
            losses.append(loss.item() if fixed else loss)


def closure_that_calls_itself(fixed):
    """keras-team/keras#23110"""

    def flatten(structure):
        def helper(item):
            return [item] if item is not structure else [helper(each) for each in item]

        return helper(structure)

    model = layers(1)
    gc.disable()
    with torch.no_grad():
        for _ in range(40):
            flatten([model(rows(128))])
            if fixed:
                gc.collect(0)


def batch_is_cut_inside_the_handler(fixed):
    """InfluenceFunctional/MXtalTools#49"""
    model = layers(10)

    def attempt(size):
        model(rows(size)).mean().backward()

    if fixed:
        with contextlib.suppress(torch.OutOfMemoryError):
            attempt(256)
        return attempt(128)
    try:
        attempt(256)
    except torch.OutOfMemoryError:
        attempt(128)


def hooks_leave_their_tensors(fixed):
    """jmschrei/tangermeme#84"""

    def remember(module, inputs, output):
        module.input, module.output = inputs[0].detach(), output.detach()

    models = [layers(3) for _ in range(12)]
    for model in models:
        handles = [layer.register_forward_hook(remember) for layer in model]
        model(rows(64)).sum().backward()
        for layer, handle in zip(model, handles):
            handle.remove()
            if fixed:
                del layer.input, layer.output


def metric_is_never_reset(fixed):
    """behavioral-data/Homekit2020#13"""

    class Bootstrap(nn.Module):
        def __init__(self):
            super().__init__()
            self.samples = [[] for _ in range(8)]

        def update(self, scores):
            for sample in self.samples:
                sample.append(scores.clone())

    model, metric = layers(2), Bootstrap()
    for _ in range(20):
        train(model, steps=6, mebibytes=8)
        with torch.no_grad():
            for _ in range(3):
                metric.update(model(rows(12)))
        if fixed:
            metric = Bootstrap()


def every_pair_of_words(fixed):
    """ku-nlp/kwja#260"""
    source, target = (nn.Linear(768, 768, device="cuda") for _ in range(2))
    words = torch.empty(12, 256, 768, device="cuda")
    with torch.no_grad():
        for part in source(words).split(16 if fixed else 256, 1):
            (part.unsqueeze(2) + target(words).unsqueeze(1)).tanh().sum(-1)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(65_536, 512, device="cuda"), layers(2, 512)
        self.head = nn.Linear(512, 65_536, bias=False, device="cuda")

    def forward(self, tokens):
        return self.body(self.embed(tokens))


def log_probabilities_in_plain_chunks(fixed):
    """NVIDIA-NeMo/RL#4222: each chunk's log-softmax is kept for the backward pass."""
    policy, tokens = Policy(), torch.zeros(1, 8192, device="cuda").long()

    def chosen(logits):
        return logits.log_softmax(-1)[..., 0].sum()

    states = policy(tokens)
    if fixed:
        parts = states.split(512, 1)
        terms = [
            checkpoint(lambda x: chosen(policy.head(x)), x, use_reentrant=False) for x in parts
        ]
    else:
        terms = [chosen(part) for part in policy.head(states).split(512, 1)]
    sum(terms).backward()


def log_probabilities_and_entropy(fixed):
    """huggingface/trl#5349"""
    policy, tokens = Policy(), torch.zeros(4, 1536, device="cuda").long()

    def objective(states):
        logits = policy.head(states) / 0.7
        return (logits[..., 0] - logits.logsumexp(-1)).sum()

    parts = policy(tokens).split(128 if fixed else 1536, 1)
    run = (lambda x: checkpoint(objective, x, use_reentrant=False)) if fixed else objective
    sum(map(run, parts)).backward()


def attention_is_written_out(fixed):
    """google-deepmind/dm-haiku#679"""
    query, key, value = (nn.Linear(256, 256, device="cuda") for _ in range(3))
    x = torch.empty(2, 6000, 256, device="cuda")
    q, k, v = (layer(x).view(2, -1, 8, 32).transpose(1, 2) for layer in (query, key, value))
    if fixed:
        return functional.scaled_dot_product_attention(q, k, v).sum().backward()
    weights = (torch.einsum("bhtd,bhsd->bhts", q, k) / 32**0.5).softmax(-1)
    return (weights @ v).sum().backward()


def resuming_needs_a_smaller_batch(fixed):
    """cavalleria/cavaface#4"""
    model, file = layers(4, 4096), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    saved = torch.load(file)
    model.load_state_dict(saved)
    if fixed:
        del saved
    train(model, mebibytes=342, width=4096)


class Search:
    def trial(self, fixed):
        if fixed:
            self.model = None
        self.model = layers(30, 4096)
        with torch.no_grad():
            self.model(rows(1, 4096))


def each_trial_builds_its_model(fixed):
    """huggingface/transformers#13019"""
    search = Search()
    for _ in range(3):
        search.trial(fixed)


def sliding_window_in_one_batch(fixed):
    """lhoyer/HRDA#27"""
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 19, 3)).cuda()
    for _ in range(5):
        model(torch.empty(2, 3, 512, 512, device="cuda")).mean().backward()
    with torch.no_grad():
        for crops in torch.empty(40, 3, 512, 512, device="cuda").split(4 if fixed else 40):
            model.eval()(crops)


if __name__ == "__main__":
    run_each(globals())
