"""One fold of a cross-validation. A second process scores the model and serves the results.

Run with: python fold.py 1; python fold.py 2
"""

import subprocess
import sys
import time

import torch


def take(share: float) -> torch.Tensor:
    """A tensor that takes this share of the GPU."""
    total = torch.cuda.mem_get_info()[1]
    return torch.zeros(int(share * total / 4096), 1024, device="cuda")


def score() -> None:
    held_out = take(0.45)
    held_out.mean()
    print("scored", flush=True)
    time.sleep(120)  # Stands for serving the results until it is told to stop.


def train() -> None:
    features = take(0.6)
    model = torch.nn.Linear(1024, 1, device="cuda")
    for _ in range(5):
        model(features).mean().backward()


def main(fold: str) -> None:
    train()
    torch.cuda.empty_cache()
    command = [sys.executable, __file__, "score"]
    scorer = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert scorer.stdout
    print(f"fold {fold}:", scorer.stdout.readline(), end="")
    scorer.terminate()
    scorer.wait()


if __name__ == "__main__":
    if sys.argv[1] == "score":
        score()
    else:
        main(sys.argv[1])
