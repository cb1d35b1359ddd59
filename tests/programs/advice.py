"""Jobs for a GPU of 4 GiB to which the usual advice would do harm."""

import torch
from forked import run_each
from public_reports import layers, rows
from torch import nn


def train(model, batch):
    optimizer = torch.optim.SGD(model.parameters())
    model(batch).mean().backward()
    optimizer.step()


def blocks(normalisation):
    with torch.device("cuda"):
        parts = [(nn.Linear(1024, 1024), normalisation(1024), nn.GELU()) for _ in range(16)]
        return nn.Sequential(*(nn.Sequential(*part) for part in parts))


def layer_statistics():
    train(blocks(nn.LayerNorm), rows(80))


def batch_statistics():
    train(blocks(nn.BatchNorm1d), rows(80))


def single_precision():
    train(layers(24), rows(80))


class Probe(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.body, self.absurd = layers(1), layers(12), False

    def forward(self, x):
        if self.absurd:
            torch.empty(1 << 40, device="cuda")
        with torch.no_grad():
            x = self.backbone(x)
        return self.body(x)


def pass_that_begins_without_gradients():
    train(Probe(), rows(200))


def absurd_request_with_the_same_input():
    model = Probe()
    for step in range(4):
        model.absurd = step == 3
        train(model, rows(8))


def gaps(shares=False):
    rows(3400)
    pieces = [rows(100) for _ in range(34)][::2]
    if shares:
        pieces[0].untyped_storage()._share_cuda_()
    rows(400)


if __name__ == "__main__":
    run_each(globals())
