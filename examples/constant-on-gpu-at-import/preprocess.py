"""Input normalisation."""

import torch

MEAN = torch.full((1024,), 0.45).to("cuda")


def normalise(batch: torch.Tensor) -> torch.Tensor:
    return batch - MEAN.to(batch.device)
