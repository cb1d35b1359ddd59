"""What scenarios are written with. The `node` fixture is a machine in a temporary folder.

change a setting          node.configure(name=...), the variable's name without GPUSIM_
run to the end            node.run, .python, .ranks, .torchrun; with status=, env= or record=False
act on a running job      node.start, .start_python, .start_ranks; then .wait_for, .send, .kill
call the driver           import minicuda in the job
use PyTorch               @pytest.mark.torch; ranks.nccl_job runs a function as NCCL's ranks
build C, add a machine    node.compile, node.peer
know the truth            node.books(): each process on each GPU, and the first 1,024 refusals
read the results          node.report(), .report_text(), .traces()
use another program       need("NAME"), with an entry in scripts/lib/extras.toml
"""

from devenv import RELEASE, ROOT, SIM, free_port

from .books import Account, Books
from .node import GPUWATCH, LIBRARY, REPORT, Node, torch_python
from .process import Process, wait_until
from .report import Report
from .support import line_of, need, thorough

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30

__all__ = [
    "GPUWATCH", "LIBRARY", "RELEASE", "REPORT", "ROOT", "SIM",
    "Account", "Books", "GiB", "KiB", "MiB", "Node", "Process", "Report",
    "free_port", "line_of", "need", "thorough", "torch_python", "wait_until",
]  # fmt: skip
