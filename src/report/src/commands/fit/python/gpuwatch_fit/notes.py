"""What `gpuwatch fit` asked of this process, and what it is told: `notes.rs` reads it."""

from __future__ import annotations

import os
import threading
from typing import Any

FOLDER = os.environ.get("GPUWATCH_FIT_NOTES", "")
# The optimizer steps after which training is cut short; 0 leaves that to `loops`.
ASKED_STEPS = int(os.environ.get("GPUWATCH_FIT_STEPS") or 0)
TIME_LIMIT = float(os.environ.get("GPUWATCH_FIT_SECONDS") or 600)
CARD_BYTES = int(os.environ.get("GPUWATCH_FIT_CARD") or 0)
SANDBOX = os.environ.get("GPUWATCH_FIT_SANDBOX", "none")
# Set after the job failed when steered: only loops that train are cut, and no branch is forced.
IS_CAREFUL = os.environ.get("GPUWATCH_FIT_CAREFUL") == "1"
# Files of libraries that turned out to have the training loop.
LIBRARY_LOOPS = set(filter(None, os.environ.get("GPUWATCH_FIT_ALSO", "").split("\n")))


class Notes:
    def __init__(self) -> None:
        self.steps = 0
        self.backward_passes = 0
        self.has_optimizer = False
        self.evaluated = False
        self.generated = False
        # Whether a loop was cut or a branch forced.
        self.steered = False
        # By kind and place: why it may need more than was seen, and what was assumed.
        self.remarks: dict[str, dict[str, Any]] = {}
        # What the passes that were skipped would have added to the tensors' peak.
        self.unseen_bytes = 0
        self.growth: dict[str, Any] | None = None
        self.library_loops: list[str] = []


seen = Notes()


def save() -> None:
    import json

    path = f"{FOLDER}/{os.getpid()}.json"
    draft = f"{path}.{threading.get_ident()}"
    with open(draft, "w") as file:
        json.dump(vars(seen) | {"remarks": list(seen.remarks.values())}, file)
    os.replace(draft, path)


def mark(flag: str) -> None:
    if not getattr(seen, flag):
        setattr(seen, flag, True)
        save()


def remark(kind: str, place: tuple[str, int], count: int = 0) -> None:
    key = f"{kind} {place}"
    if key not in seen.remarks:
        seen.remarks[key] = {"kind": kind, "file": place[0], "line": place[1], "count": count}
        save()


def withdraw(kind: str, place: tuple[str, int]) -> None:
    if seen.remarks.pop(f"{kind} {place}", None):
        save()


# A forked child has made none of its parent's steps.
os.register_at_fork(after_in_child=lambda: vars(seen).update(vars(Notes())))
