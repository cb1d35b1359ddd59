"""One rank of the job that scripts/demo records: a training loop's allocations, without PyTorch."""

import os

import minicuda as cuda


def train() -> None:
    weights = cuda.alloc(3 * cuda.GiB)
    for _ in range(50):
        activations = cuda.alloc(2 * cuda.GiB)
        cuda.launch(40)
        cuda.free(activations)
    cuda.free(weights)


def main() -> None:
    cuda.set_device(int(os.environ["LOCAL_RANK"]))
    workspace = cuda.alloc(512 * cuda.MiB)
    train()
    cuda.free(workspace)


if __name__ == "__main__":
    main()
