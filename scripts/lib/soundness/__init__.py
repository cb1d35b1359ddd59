"""Checks `gpuwatch fit` against the same jobs, run to their ends on the bare simulator."""

import json
import os
import random
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import devenv

from .jobs import job

MIB = 1 << 20
# In MiB, as docs/fit.md has them: the size, what the driver keeps, and a context without cuBLAS.
CARDS = {"rtx2080-super": (8192, 408, 137), "t4": (15360, 388, 132), "rtx3060": (12288, 368, 123)}
CAPABILITIES = {"rtx2080-super": 75, "t4": 75, "rtx3060": 86}
TOLERANCE = 0.05


def card_variables(card: str, mebibytes: int) -> dict[str, str]:
    """For a bare simulator with one GPU of this size, and with that card's overheads."""
    _, reserved, context = CARDS[card]
    settings = {
        "GPUS": 1, "MEMORY_MB": mebibytes, "RESERVED_MB": reserved,
        "CONTEXT_MB": context, "CONTEXT_SPREAD_MB": 0, "CONTEXT_GROWTH_MB": 0,
        "CAPABILITY": CAPABILITIES[card],
    }  # fmt: skip
    return {f"GPUSIM_{name}": str(value) for name, value in settings.items()}


def sized_variables(mebibytes: int) -> dict[str, str]:
    """The same for `gpuwatch fit --memory`, at 8 GiB or less."""
    return card_variables("rtx2080-super", mebibytes) | {"GPUSIM_CAPABILITY": "80"}


@dataclass
class Check:
    seed: int
    kind: str
    summary: str
    fits: bool | None
    # Whether the whole job ran: on the card, and on cards a little above and below its need.
    runs: bool
    runs_above: bool | None
    runs_below: bool | None

    @property
    def passed_one_that_dies(self) -> bool:
        return self.fits is True and not self.runs

    @property
    def has_right_need(self) -> bool:
        return (self.runs_above, self.runs_below) == (True, False)


def ask(program: Path, card: str) -> dict[str, object]:
    words = [devenv.RELEASE / "gpuwatch", "fit", "--gpu", card, "--format=json", "--"]
    command: list[Any] = [*words, devenv.venv("torch") / "bin/python", program]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if not done.stdout:
        raise devenv.SetupError(f"gpuwatch fit gave no answer: {done.stderr.decode()}")
    return json.loads(done.stdout)["fit"]


def check(seeds: Iterable[int], work: Path) -> Iterator[Check]:
    inherited = {name: os.environ[name] for name in devenv.INHERITED if name in os.environ}
    command: list[Any] = [
        devenv.venv("torch") / "bin/python",
        "-P",
        Path(__file__).with_name("whole.py"),
    ]
    env = devenv.simulator_env(inherited, runtime=True)
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as server:

        def runs(source: str, card: str, mebibytes: float) -> bool:
            assert server.stdin and server.stdout
            kept = "\n".join(line for line in source.splitlines() if not line.endswith("# value"))
            variables = card_variables(card, int(mebibytes))
            print(json.dumps([kept, variables]), file=server.stdin, flush=True)
            return {"ran": True, "refused": False}[server.stdout.readline().strip()]

        for seed in seeds:
            (kind, source), card = job(seed), random.Random(-seed).choice(list(CARDS))
            program = work / f"{kind}_{seed}.py"
            program.write_text(source)
            answer = ask(program, card)
            fits, need = answer["fits"], answer["needed_bytes"]
            above, below = (
                runs(source, card, need * share / MIB) if isinstance(need, int) else None
                for share in (1 + TOLERANCE, 1 - TOLERANCE)
            )
            on_card = runs(source, card, CARDS[card][0])
            verdict = fits if isinstance(fits, bool) else None
            yield Check(seed, kind, str(answer["summary"]), verdict, on_card, above, below)
