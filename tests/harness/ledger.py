"""Holds an `out-of-memory` finding to the simulator's books and to PyTorch's own message."""

import re
from collections import Counter

from .books import Books
from .report import Json

MESSAGE = re.compile(
    r"Tried to allocate (.+?)\. GPU.* Of the allocated memory (.+?) is allocated by PyTorch, "
    r"and (.+?) is reserved by PyTorch but unallocated"
)


def rows(finding: Json, *kinds: str) -> list[Json]:
    """The ledger's rows of these kinds, or all of them."""
    ledger = finding["evidence"]["ledger"]["rows"]
    return [row for row in ledger if not kinds or row["kind"] in kinds]


def total(finding: Json, *kinds: str) -> int:
    return sum(row["bytes"] for row in rows(finding, *kinds))


def assert_explained(finding: Json, books: Books) -> None:
    """The rows add up to the GPU, and each process's share is within 1% of the GPU of the books."""
    refusal = [each for each in books.refusals if each.pid in finding["pids"]][-1]
    gpu = books.gpus[refusal.gpu]
    assert finding["gpu"] == gpu.uuid
    assert total(finding) == finding["evidence"]["ledger"]["total_bytes"] == gpu.total_bytes

    shares = Counter[int | str]()
    for row in rows(finding):
        shares[row["pid"] or row["kind"]] += row["bytes"]
    truth = Counter[int | str]({pid: held.held_bytes for pid, held in refusal.holders.items()})
    truth["reserved"] = gpu.reserved_bytes
    truth["free"] = gpu.total_bytes - gpu.reserved_bytes - refusal.used_bytes
    for owner in shares.keys() | truth.keys():
        assert abs(shares[owner] - truth[owner]) <= gpu.total_bytes / 100, (owner, shares, truth)


def as_pytorch_prints(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size > 1 << shift:
            return f"{size / (1 << shift):.2f} {unit}"
    return f"{size} bytes"


def assert_pytorch_figures(finding: Json, stderr: str) -> None:
    """The request, allocated and reserved figures are those of the error, and of the rows."""
    (said,) = set(MESSAGE.findall(stderr))
    allocated = finding["evidence"]["allocated_bytes"]
    reserved = finding["evidence"]["reserved_bytes"]
    ours = (finding["bytes"], allocated, reserved - allocated)
    assert tuple(map(as_pytorch_prints, ours)) == said
    assert total(finding, "tensors") == allocated
    assert total(finding, "tensors", "cache") == reserved
