"""Settings that the project's scripts share."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
