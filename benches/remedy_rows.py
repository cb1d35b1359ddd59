"""Whether remedies work: each that is called enough is applied, on the same simulated card."""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rows import Effort, Row

import devenv
import extras
import soundness

WORK = Path(__file__).with_name("remedy_work.py")
JOBS = re.findall(r'^    "([\w-]+)": lambda run', WORK.read_text(), re.MULTILINE)
CARD_MIB, ROOMY_MIB = 8192, 400_000
# Each job's batch is chosen so that its tensors take so many times the card.
EXCESSES = (1.0, 1.1, 1.4, 2.5)
# A run's name, its job, its batch and its remedy.
Run = tuple[str, str, int, dict[str, Any] | None]


def environment() -> dict[str, str]:
    packages = [str(extras.load()[name].install()) for name in ("peft", "diffusers")]
    own = {"PYTHONPATH": ":".join(packages), "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    return os.environ | own


def run_all(work: Path, mebibytes: int, runs: list[Run], *flags: str) -> dict[str, tuple[int, int]]:
    """The exit status and the peak of each run. One that ended in another error has status 2."""
    env = environment() | soundness.sized_variables(mebibytes)
    env["GPUWATCH_DIR"] = "trace"
    simulate = [sys.executable, str(devenv.ROOT / "scripts/simulate"), "--no-build", "--torch"]
    command = [*simulate, *flags, "python", str(WORK), *map(json.dumps, runs)]
    with (work / "log").open("a") as log:
        output = subprocess.check_output(command, cwd=work, env=env, stderr=log, text=True)
    ended = {
        name: (int(status), int(peak)) for name, status, peak in map(str.split, output.splitlines())
    }
    return {run[0]: ended.get(run[0], (2, 0)) for run in runs}


def failing_runs(work: Path) -> list[Run]:
    probes: list[Run] = [(f"{job}.{n}", job, n, None) for job in JOBS for n in (32, 64)]
    peaks, runs = run_all(work, ROOMY_MIB, probes), list[Run]()
    for job in JOBS:
        low, high, batch = peaks[f"{job}.32"][1], peaks[f"{job}.64"][1], 0
        if high <= low:
            raise devenv.SetupError(f"{job} does not run: {(work / 'log').read_text()[-2000:]}")
        for excess in EXCESSES:
            wanted = 32 + 32 * (excess * (CARD_MIB << 20) - low) / (high - low)
            batch = max(math.ceil(wanted), batch + 1)
            runs.append((f"{job}.{batch}", job, batch, None))
    return runs


def remedies_of(work: Path, run: Run) -> tuple[bool, list[dict[str, Any]]]:
    """Those of the report or, where that refers to `gpuwatch fit`, that command's; and which."""
    command = [str(devenv.RELEASE / "gpuwatch-report"), "--format=json", "--run", run[0], "trace"]
    report = json.loads(subprocess.check_output(command, cwd=work))
    is_simulated = report["fit_command"] is not None
    if is_simulated:
        job = [str(devenv.venv("torch") / "bin/python"), str(WORK), "--alone", json.dumps(run)]
        fit = [str(devenv.RELEASE / "gpuwatch"), "fit", f"--memory={CARD_MIB}MiB", "--format=json"]
        done = subprocess.run(
            [*fit, "--", *job],
            cwd=work,
            env=environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if done.returncode != 1:
            raise devenv.SetupError(f"fit does not refuse {run[0]}: {done.stdout[-2000:]!r}")
        report = json.loads(done.stdout)
    return is_simulated, report["findings"][0]["remedies"]


def remedies(work: Path, _: Effort) -> Iterator[Row]:
    runs = failing_runs(work)
    failed = run_all(work, CARD_MIB, runs, "--record")
    runs = [run for run in runs if failed[run[0]][0] == 1]
    roomy = run_all(work, ROOMY_MIB, runs)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        advice = list(pool.map(lambda run: remedies_of(work, run), runs))
    # The first remedy is the one that a user tries, whatever is said of it.
    tried = {
        f"{name}.{remedy['id']}": (name, job, batch, place, remedy)
        for (name, job, batch, _), (_, remedies) in zip(runs, advice, strict=True)
        for place, remedy in enumerate(remedies)
        if remedy["enough"] or place == 0
    }
    mended = run_all(work, CARD_MIB, [(key, it[1], it[2], it[4]) for key, it in tried.items()])

    promised, broken, off, first_failed, covered = 0, 0, 0, 0, set()
    for key, (name, _job, _batch, place, remedy) in tried.items():
        (status, peak), claim = mended[key], remedy["saves_bytes"] or 0
        error = claim / max(roomy[name][1] - peak, 1) - 1
        devenv.say(f"{key}: enough {remedy['enough']}, status {status}, claim {error:+.0%}")
        first_failed += place == 0 and status != 0
        if remedy["enough"]:
            covered.add(name)
            promised, broken = promised + 1, broken + (status != 0)
            # Gaps are not tensors, so closing them leaves that peak as it was.
            is_off = error > 0.15 or (error < -0.15 and not remedy["at_least"])
            off += status == 0 and is_off and remedy["id"] != "less-fragmentation"
    jobs = f"Of {len(runs)} failing jobs, those"
    yield Row(f"Of {promised} remedies called enough, those that fail", broken, "", target=0)
    yield Row("Those whose saving is not within 15% of the claim", off, "", target=0)
    yield Row(
        f"{jobs} with none called enough", 100 - 100 * len(covered) / len(runs), "%", target=20
    )
    yield Row("The same without `fit`", 100 * sum(it[0] for it in advice) / len(runs), "%")
    yield Row(f"{jobs} whose first remedy fails", first_failed, "")
