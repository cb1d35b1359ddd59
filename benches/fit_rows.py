"""What `gpuwatch fit` costs, and how far it is from runs on a real card.

fit_rtx3060.csv has measurements and estimates from xMem (Stone-ResearchLife/xMem, commit d61e076,
MIT licence). Where that source does not say when gradients were cleared, the column is inferred.
"""

import csv
import json
import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from recorder_rows import HERE
from report_rows import cost
from rows import Effort, Row

import devenv
import extras
import soundness

FIT = [str(devenv.RELEASE / "gpuwatch"), "fit"]


def job(*arguments: str | int) -> list[str]:
    return [
        str(it) for it in (devenv.venv("torch") / "bin/python", HERE / "fit_work.py", *arguments)
    ]


def speed(work: Path, effort: Effort) -> Iterator[Row]:
    """Whole commands, imports included. RAM is the peak resident size of the largest process."""
    gpt2 = job("gpt2", "AdamW", 8, 0, 100_000, "evaluate")
    runs = [cost(work, *FIT, "--gpu=h100", "--", *gpt2).seconds for _ in range(effort.censuses)]
    yield Row("`gpuwatch fit` on GPT-2, with evaluation", median(runs), "s", target=8)
    generated = cost(work, *FIT, "--gpu=h100", "--", *job("generate", "Llama-2-7B", 8, 1024))
    yield Row("On 1,024 tokens from a 7B model", generated.seconds, "s", target=60)
    yield Row("Its RAM", generated.megabytes * 1e6 / 2**30, "GiB", target=4)
    llama = job("Llama-3-8B", "AdamW", 1, 0, 3)
    large = cost(work, *FIT, "--memory=256GiB", "--", *llama)
    yield Row(
        "Its RAM in training 8 billion parameters", large.megabytes * 1e6 / 2**30, "GiB", target=4
    )


def estimate(run: dict[str, str], *flags: str) -> int:
    """What the job's allocator reserves, which is what the measurement covers."""
    command = job(*(run[key] for key in ("model", "optimizer", "batch", "zero_grad")), 4, *flags)
    env = os.environ | {"PYTHONPATH": str(extras.load()["transformers-4.51"].install())}
    words = [*FIT, "--gpu=rtx3060", "--format=json", "--", *command]
    done = subprocess.run(words, env=env, capture_output=True, text=True, check=False)
    fit = json.loads(done.stdout or "{}").get("fit", {})
    if not fit.get("reserved_bytes"):
        raise devenv.SetupError(f"no estimate for {run['model']}: {fit or done.stderr}")
    error = fit["reserved_bytes"] / int(run["measured_bytes"]) - 1
    devenv.say(f"{' '.join(command[2:])}: {error:+.1%}")
    return fit["reserved_bytes"]


def accuracy(_: Path, __: Effort) -> Iterator[Row]:
    with (HERE / "fit_rtx3060.csv").open() as file:
        runs = list(csv.DictReader(file))

    def errors(estimates: list[int]) -> list[float]:
        pairs = zip(estimates, runs, strict=True)
        return [abs(value / int(run["measured_bytes"]) - 1) * 100 for value, run in pairs]

    theirs = errors([int(run["xmem_bytes"]) for run in runs])
    for name, flags in {"on": [], "off": ["no-cudnn"]}.items():
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            ours = errors([it.result() for it in [pool.submit(estimate, r, *flags) for r in runs]])
        work = f"Median error on {len(runs)} real runs, cuDNN {name}"
        yield Row(work, median(ours), "%", target=2)
        yield Row("The same", median(ours), "%", "xMem", median(theirs))
        yield Row("The worst", max(ours), "%", "xMem", max(theirs))


def sound(work: Path, _: Effort) -> Iterator[Row]:
    checks = []
    for check in soundness.check(range(100), work):
        devenv.say(str(check))
        checks.append(check)
    dead = sum(it.passed_one_that_dies for it in checks)
    wrong = sum(not it.has_right_need for it in checks)
    yield Row(f"Of {len(checks)} jobs: passed by `fit`, and then refused", dead, "jobs", target=0)
    yield Row("Their need is off by more than 5%", wrong, "jobs", target=0)
    yield Row('"Cannot tell"', sum(it.fits is None for it in checks), "jobs", target=10)
