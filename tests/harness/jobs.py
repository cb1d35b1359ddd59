"""Small jobs, quick to run, for tests of how a report is shown."""

from pathlib import Path

from .node import Node

# On GPUs of 1 GiB, the other ranks' 128 MiB and contexts leave GPU 0 no room for rank 0's batch.
STRAY = """
    import os, sys, minicuda as cuda

    def restore():
        cuda.alloc(128 * cuda.MiB)  # stray

    def train():
        cuda.alloc(int(os.environ.get("WEIGHTS_MB", 64)) * cuda.MiB)  # weights
        for _ in range(20):
            cuda.free(cuda.alloc(32 * cuda.MiB))  # activations
            cuda.launch(50)

    rank = int(os.environ["LOCAL_RANK"])
    if rank and "fixed" not in sys.argv:
        restore()
    cuda.set_device(rank)
    train()
    print("trained")
    if sys.stdin.readline():
        cuda.alloc(700 * cuda.MiB)  # batch
"""


def small_gpus(node: Node, **settings: object) -> Node:
    sizes = {"context_mb": 50, "context_spread_mb": 0, "context_growth_mb": 0}
    return node.configure(gpus=3, memory_mb=1024, **sizes, **settings)


def starve_rank_0(node: Node, script: Path, *arguments: str, **options: object) -> None:
    """Runs three ranks of STRAY, or of a program like it, up to rank 0's refusal."""
    first, *others = node.start_ranks(script, *arguments, nproc=3, **options)
    for rank in (first, *others):
        rank.wait_for("trained")
    first.send("go")
    first.wait(1)
    for rank in others:
        rank.wait()


# Markup, script and control characters for every medium. A file's name cannot have a slash.
HOSTILE_HOST = "</script><img src=x onerror=alert(1)>|`@all"
HOSTILE_FILE = "<img src=x onerror=alert(2)>\"'&amp;`|[a](b)\x1b[31m\u202e\n# x.py"
HOSTILE_FUNCTION = "</script><!--<script>alert(3)</script></noscript>*a*_b_ https://a.invalid #1"


def starve_with_hostile_names(node: Node) -> None:
    renamed = f"""
    for function in (restore, train):
        name = {HOSTILE_FUNCTION!r}
        function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    rank = """
    source = STRAY.replace("\n    rank = ", renamed).replace("# stray", "# ``` </pre><img src=x>")
    small_gpus(node, hostname=HOSTILE_HOST)
    starve_rank_0(node, node.write(HOSTILE_FILE, source), "`<img src=x>`")
