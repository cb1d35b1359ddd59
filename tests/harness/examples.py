"""Runs the programs in examples/ as examples.toml says."""

import fcntl
import os
import pickle
import tomllib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from devenv import ROOT, free_port

from .books import Books
from .node import Node, Word
from .process import Process

FOLDER = ROOT / "examples"
MANIFEST = tomllib.loads((FOLDER / "examples.toml").read_text())


@dataclass(frozen=True)
class Example:
    name: str
    fixed: bool = False
    # Ranks in all, each with a GPU, in place of the manifest's number.
    ranks: int | None = None

    @property
    def entry(self) -> dict[str, Any]:
        entry = dict(MANIFEST[self.name])
        if self.ranks and "nodes" in entry:
            entry["nodes"] = self.ranks // entry["ranks"]
        elif self.ranks:
            entry |= {key: self.ranks for key in ("ranks", "gpus") if key in entry}
        return entry

    @property
    def folder(self) -> Path:
        return FOLDER / self.name / ("fixed" if self.fixed else "")

    @property
    def script(self) -> Path:
        return self.folder / self.entry["script"]

    def place(self, text: str, file: str | None = None) -> tuple[Path, int]:
        """The file and number of the one line that has this text."""
        path = self.folder / file if file else self.script
        found = [n for n, line in enumerate(path.read_text().split("\n"), 1) if text in line]
        assert len(found) == 1, f"{path} has {text!r} on lines {found}"
        return path, found[0]

    def configure(self, node: Node) -> Node:
        entry = self.entry
        if size := entry.get("context_mib"):
            node.configure(context_mb=size, context_spread_mb=8, context_growth_mb=6)
        if channels := entry.get("channels"):
            node.configure(nccl_channels=channels)
        return node.configure(gpus=entry["gpus"], memory_mb=entry["gpu_mib"])

    def command(self, node: Node, *flags: Word, port: int | None = None) -> list[Word]:
        entry = self.entry
        if "ranks" in entry:
            return [*node.torchrun_command(entry["ranks"], *flags, port=port), self.script]
        through = [FOLDER / self.name / entry["through"]] if "through" in entry else []
        return [node.interpreter, *through, self.script]

    def run(self, node: Node, status: int | None = 0, record: bool = True) -> Process:
        """Makes every launch, and returns the last. Only that one may fail."""
        self.configure(node)
        *earlier, last = self.entry.get("runs", [[]])
        try:
            for arguments in earlier:
                node.run(*self.command(node), *arguments, record=record)
            return node.run(*self.command(node), *last, status=status, record=record)
        finally:
            for checkpoint in node.dir.glob("*.pt"):
                checkpoint.unlink()

    def start_on_nodes(self, node: Node) -> list[tuple[Node, Process]]:
        """Starts one torchrun agent on `node` and one on each new peer of it."""
        count, port = self.entry["nodes"], free_port()
        nodes = [self.configure(node), *(node.peer() for _ in range(1, count))]
        flags = [(f"--nnodes={count}", f"--node-rank={index}") for index in range(count)]
        return [
            (each, each.start(*self.command(each, *own, port=port)))
            for each, own in zip(nodes, flags, strict=True)
        ]


@dataclass(frozen=True)
class Recording:
    """A finished example. Tests share it, so copy `trace_dir` before changing anything in it."""

    example: Example
    trace_dir: Path
    books: Books
    status: int | None
    stderr: str


def recording(example: Example, temporary: pytest.TempPathFactory) -> Recording:
    """Runs the example once for a whole test session, however many workers that has."""
    base = temporary.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = shared / f"example-{example.name}-{example.entry['gpus']}{'-fixed' * example.fixed}"
    saved = folder / "recording.pickle"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not saved.exists():
            assert not folder.exists(), f"an earlier test could not record {example}"
            with closing(Node(folder, torch=True)) as node:
                job = example.run(node, status=None)
                made = Recording(example, node.trace_dir, node.books(), job.returncode, job.stderr)
            saved.write_bytes(pickle.dumps(made))
    return pickle.loads(saved.read_bytes())
