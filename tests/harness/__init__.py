"""What scenarios are written with. The `node` fixture is the way in; see docs/simulator.md."""

from devenv import RELEASE, ROOT, SIM, free_port

from .books import Account, Books
from .node import GPUWATCH, LIBRARY, REPORT, Node, torch_python
from .process import Process, wait_until
from .report import Report
from .support import line_of, need

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

__all__ = [
    "GPUWATCH", "LIBRARY", "RELEASE", "REPORT", "ROOT", "SIM",
    "Account", "Books", "GiB", "KiB", "MiB", "Node", "Process", "Report",
    "free_port", "line_of", "need", "torch_python", "wait_until",
]  # fmt: skip
