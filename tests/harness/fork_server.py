"""Runs a PyTorch script without the seconds that importing PyTorch and shutting down take.

The script is a forked child of one import, with the node's variables and folder. Its trace has the
server's command line and starting directory, and its Python never shuts down. So this is not for
tests of launchers, of runs, of how a process ends, or of what is read as PyTorch is imported.
"""

import atexit
import functools
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from devenv import ROOT

from .node import Env, Node, Word, torch_python
from .process import PATIENCE

# What the loader and the interpreter read as they start. Each choice of these has its own server.
AT_START = (
    "LD_PRELOAD", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONUNBUFFERED", "LANG", "PATH", "HOME",
    "OMP_NUM_THREADS",
)  # fmt: skip


@dataclass(frozen=True)
class Finished:
    returncode: int
    stdout: str
    stderr: str


@functools.cache
def _server(variables: tuple[tuple[str, str], ...]) -> "subprocess.Popen[str]":
    command = [torch_python(), ROOT / "tests/programs/fork_server.py"]
    pipe = subprocess.PIPE
    env = dict(variables, TORCHINDUCTOR_COMPILE_THREADS="1")
    server = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True)
    atexit.register(server.kill)
    return server


def forked_python(
    node: Node,
    source: str | Path,
    *arguments: Word,
    status: int | None = 0,
    env: Env | None = None,
    record: bool = True,
) -> Finished:
    """As `node.python`."""
    assert node.torch, "mark the test with @pytest.mark.torch"
    whole = node.env(env, record=record)
    server = _server(tuple((name, whole[name]) for name in AT_START if name in whole))
    assert server.stdin and server.stdout
    argv = [str(word) for word in (node.script(source), *arguments)]
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        job = {"argv": argv, "env": whole, "cwd": str(node.dir), "timeout": int(PATIENCE)}
        print(json.dumps(job | {"out": out.name, "err": err.name}), file=server.stdin, flush=True)
        done = Finished(int(server.stdout.readline()), out.read(), err.read())
    assert status in (None, done.returncode), f"{argv}: {done.returncode}\n{done.stderr[-6000:]}"
    return done
