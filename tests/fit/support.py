"""Starts `gpuwatch fit` as a user would: with nothing of the test's own simulator in reach."""

import json
from pathlib import Path

from harness import GPUWATCH, ROOT, SIM

PROGRAMS = ROOT / "tests/programs"
FITS, DOES_NOT_FIT, CANNOT_TELL = 0, 1, 2
# On an H100, in MiB: a context without cuBLAS, and what the driver keeps.
CONTEXT, H100_RESERVED = 668, 479


def start_fit(node, *words, program=(GPUWATCH,), env=None, cwd=None):
    """Only `minicuda` is on its path, for jobs that need no PyTorch."""
    usual = node.env(record=False)
    clean = {name: None for name in usual if name.startswith(("GPUSIM_", "GPUWATCH_", "LD_"))}
    scratch = node.dir / "tmp"
    scratch.mkdir(exist_ok=True)
    own = {"PYTHONPATH": SIM / "site-packages", "TMPDIR": scratch, **(env or {})}
    return node.start(*program, "fit", *words, record=False, env=clean | own, cwd=cwd)


def fit(node, *words, status, **options):
    """The JSON report."""
    return json.loads(start_fit(node, "--format", "json", *words, **options).wait(status).stdout)


def processes_with(marker):
    """The pids of the live processes that have this word in their command lines."""

    def has_it(folder):
        try:
            return str(marker).encode() in (folder / "cmdline").read_bytes()
        except OSError:
            return False

    return [it.name for it in Path("/proc").iterdir() if it.name.isdigit() and has_it(it)]
