"""Train from a DataLoader with worker processes.

Run with: python with_process_limit.py train.py
"""

import torch
from torch.utils.data import DataLoader, TensorDataset


def main() -> None:
    model = torch.nn.Linear(256, 1).cuda()
    dataset = TensorDataset(torch.randn(1024, 256))
    loader = DataLoader(dataset, batch_size=64, num_workers=2, multiprocessing_context="fork")
    for (batch,) in loader:
        model(batch.cuda()).mean().backward()
    print("trained")


if __name__ == "__main__":
    main()
