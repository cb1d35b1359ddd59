"""For how long a census pauses a job, by the job's own clock."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from recorder_rows import HERE, torch_env
from rows import Effort, Row

import devenv

FEW, MANY, TOO_MANY = 30_000, 300_000, 10_000_000


def pauses(work: Path, *arguments: str | int) -> tuple[list[float], list[bool]]:
    """Each refusal's milliseconds, and whether its census named every holder."""
    folder = Path(tempfile.mkdtemp(dir=work))
    python = devenv.venv("torch") / "bin/python"
    command = [str(word) for word in (python, HERE / "census_work.py", *arguments)]
    env = torch_env(work, record=True) | {"GPUSIM_GPUS": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise devenv.SetupError(f"the census's benchmark failed:\n{done.stderr}")
    report = [str(devenv.RELEASE / "gpuwatch-report"), "--format=json"]
    censuses = json.loads(subprocess.check_output(report, cwd=folder))["censuses"]
    lines = [line.split() for line in done.stdout.splitlines() if line.startswith("pause")]
    named = [each["named_bytes"] >= 0.95 * each["tensor_bytes"] for each in censuses]
    return [float(line[1]) for line in lines], named


def census(work: Path, effort: Effort) -> Iterator[Row]:
    """A refusal at the end of GPT-2's forward pass, or beside a list of many lists."""
    rounds = []
    for _ in range(effort.censuses):
        [trainer], named = pauses(work, "trainer")
        # The first census also reads the folders of `sys.path`.
        (_, few, many, too_many), found = pauses(work, "heap", 1, FEW, MANY, TOO_MANY)
        if named + found[:3] != [True] * 4:
            raise devenv.SetupError("a census that was timed did not name the tensors")
        rounds.append((trainer, few, many, too_many))
    trainer, few, many, too_many = map(median, zip(*rounds, strict=True))
    yield Row("A refusal with its census, in a GPT-2 `Trainer`", trainer, "ms", target=100)
    yield Row("The same among 300,000 objects", many, "ms", "30,000", few, 12.8)
    yield Row("The same among ten million (partial)", too_many, "ms", target=2000)
