"""What a report costs, on generated traces that are already in the page cache."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from recorder_rows import compile_c
from rows import Effort, Row

import devenv


@dataclass
class Cost:
    seconds: float
    megabytes: float


def cost(work: Path, *command: str | Path) -> Cost:
    meter = compile_c(work, "cost_of.c", "cost_of")
    seconds, kilobytes = map(float, subprocess.check_output([meter, *command]).split())
    return Cost(seconds, kilobytes * 1024 / 1e6)


def generated(folder: Path, *recipe: str) -> Path:
    devenv.run(devenv.RELEASE / "generate-traces", folder, *recipe)
    os.sync()
    return folder


def reports_on(folders: list[Path], count: int) -> list[Cost]:
    """Each one's median. They take turns, as a shared machine's speed drifts."""
    report = devenv.RELEASE / "gpuwatch-report"
    turns = [[cost(folder.parent, report, folder) for folder in folders] for _ in range(count)]
    return [
        Cost(median(it.seconds for it in costs), median(it.megabytes for it in costs))
        for costs in zip(*turns, strict=True)
    ]


def long_run(work: Path, effort: Effort) -> Iterator[Row]:
    """The text report on 8 ranks."""
    if not shutil.which("jq"):
        raise devenv.SetupError("jq is the baseline of this row, and is not installed")
    size = effort.trace_megabytes
    shorter = generated(work / "short", "--megabytes", str(size // 10))
    longer = generated(work / "long", "--megabytes", str(size))
    short, long = reports_on([shorter, longer], effort.reports)
    jq = cost(work, "jq", "-c", ".", *sorted(longer.rglob("*.jsonl")))
    name = f"Report on {size / 1000:g} GB of trace"
    yield Row(name, long.seconds, "s", "`jq -c .`", jq.seconds, 0.1)
    yield Row("Its peak memory", long.megabytes, "MB", "a tenth as long", short.megabytes, 1.5)


def many_ranks(work: Path, effort: Effort) -> Iterator[Row]:
    """The text report on 512 nodes: 2.2 GB in all, with about 320 call sites for each rank."""
    fewer = generated(work / "few", "--ranks", "400", "--resume", "gpu", "--stray", "301")
    more = generated(work / "many", "--ranks", "4096", "--resume", "gpu", "--stray", "2741")
    few, many = reports_on([fewer, more], effort.reports)
    yield Row("Report on 4,096 ranks", many.seconds, "s", target=10)
    yield Row("Its peak memory", many.megabytes, "MB", target=512)
    # In proportion would be 10.24; a quarter more allows for noise and for the CPU's caches.
    yield Row("Its time", many.seconds, "s", "400 ranks", few.seconds, 12.8)
    yield Row("Its memory", many.megabytes, "MB", "400 ranks", few.megabytes, 12.8)
