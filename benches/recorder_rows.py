"""What the recorder costs a job."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from statistics import mean, median

from rows import QUICK, Effort, Row, mean_interval

import devenv

HERE = Path(__file__).resolve().parent
LIBRARY = devenv.RELEASE / "libgpuwatch.so"
# Every order of three. No process has two turns running, as the second would find its caches warm.
ORDERS = [(0, 1, 2), (0, 2, 1), (2, 0, 1), (2, 1, 0), (1, 2, 0), (1, 0, 2)]
# So many groups do for a figure that need not be known to a fraction of 1%.
ROUGH_GROUPS = 15


@cache
def compile_c(work: Path, source: str, output: str, *flags: str) -> Path:
    headers = f"-I{devenv.ROOT / 'tests/programs'}"
    devenv.run("cc", "-O2", headers, HERE / source, "-o", work / output, *flags)
    return work / output


def linked_to_null_driver(work: Path, name: str) -> Path:
    driver = compile_c(work, "null_driver.c", "libcuda.so.1", "-shared", "-fPIC")
    return compile_c(work, f"{name}.c", name, str(driver))


def driver_calls(work: Path, effort: Effort) -> Iterator[Row]:
    """A C loop calls a driver that does nothing. A cost is its time with a preload, less without.

    The baseline is a preload that writes one ready-made line for each call.
    """
    writer = compile_c(work, "write_per_event.c", "write.so", "-shared", "-fPIC", "-ldl")
    program = linked_to_null_driver(work, "driver_calls")

    def added(preload: Path, mode: str, live: int, calls: int = 4_000_000) -> float:
        def nanoseconds(env: dict[str, str]) -> float:
            command = [str(program), mode, str(live), str(calls)]
            return float(subprocess.check_output(command, cwd=work, env=env))

        return nanoseconds(
            {"LD_PRELOAD": str(preload), "GPUWATCH_DIR": f"{mode}-{live}"}
        ) - nanoseconds({})

    def kilobytes(mode: str) -> float:
        return median(path.stat().st_size for path in (work / f"{mode}-0").iterdir()) / 1e3

    rounds = [
        (
            added(writer, "pairs", 0, calls=400_000),
            added(LIBRARY, "pairs", 0),
            added(LIBRARY, "large", 0),
            added(LIBRARY, "pairs", 1_000_000),
            added(LIBRARY, "churn", 1_000_000),
            added(LIBRARY, "launches", 0, calls=20_000_000),
        )
        for _ in range(effort.driver_rounds)
    ]
    write, few, large, many, churn, launch = map(median, zip(*rounds, strict=True))
    yield Row("Added to a driver allocation or free", few, "ns", "one `write` each", write, 0.25)
    yield Row("The same for one block of 200 MiB", large, "ns", "of 4 KiB", few, 1.25)
    yield Row(
        "Trace of 4 million such calls",
        kilobytes("large"),
        "kB",
        "of 4 KiB",
        kilobytes("pairs"),
        1.25,
    )
    yield Row("Added with a million live blocks", many, "ns", "with none", few, 2)
    yield Row("The same, freeing those at random", churn, "ns", "one `write` each", write, 0.5)
    yield Row("Added to a kernel launch", launch, "ns")


def process_start(work: Path, _: Effort) -> Iterator[Row]:
    """The median time from spawn to exit. A real program starts later, so its ratio is smaller."""
    program = compile_c(work, "process_start.c", "process_start")
    devenv.run("cc", "-shared", "-xc", os.devnull, "-o", work / "empty.so")
    empty, ours = map(float, subprocess.check_output([program, work / "empty.so", LIBRARY]).split())
    yield Row("Starting `/bin/true`", ours, "µs", "an empty preload", empty, 1.3)


class TorchProcess:
    """A running `torch_work.py`."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process

    def seconds(self, batch: str) -> float:
        assert self.process.stdin and self.process.stdout
        print(batch, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            raise devenv.SetupError("the PyTorch benchmark ended early")
        return float(answer)


def torch_env(work: Path, *, record: bool) -> dict[str, str]:
    env = {name: os.environ[name] for name in devenv.INHERITED if name in os.environ}
    env |= {"GPUSIM_DIR": str(work / "gpus"), "PYTHONHASHSEED": "0"}
    if record:
        env["LD_PRELOAD"] = str(LIBRARY)
    return devenv.simulator_env(env, runtime=True)


@contextmanager
def torch_process(work: Path, model: str, *, record: bool) -> Iterator[TorchProcess]:
    with subprocess.Popen(
        [devenv.venv("torch") / "bin/python", HERE / "torch_work.py", model],
        cwd=work,
        env=torch_env(work, record=record),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield TorchProcess(process)


Group = tuple[TorchProcess, TorchProcess, TorchProcess]


def take_turns(group: Group, batch: str, rounds: int) -> list[float]:
    """Each one's seconds for a call: the first's median, times its median ratio to the first.

    They go in every order equally often, and the first round is a warm-up.
    """
    orders = ORDERS * (1 + rounds)
    turns = [{i: group[i].seconds(batch) for i in order} for order in orders][len(ORDERS) :]
    first = median(turn[0] for turn in turns)
    return [first * median(turn[i] / turn[0] for turn in turns) for i in range(3)]


def groups(work: Path, model: str, count: int) -> Iterator[Group]:
    """Fresh processes each time: two of one program differ by 1%, from where their memory lies."""
    for number in range(count):
        with ExitStack() as stack:
            # Each part is played in turn by the first, second and third process to start.
            parts = [(part + number) % 3 for part in range(3)]
            started = {
                i: stack.enter_context(torch_process(work, model, record=i == 1)) for i in parts
            }
            yield started[0], started[1], started[2]


def step_row(name: str, steps: list[list[float]], effort: Effort, target: float | None) -> Row:
    """`steps` has each group's seconds without the recorder, with it, and without it again."""
    usual = median((bare + twin) / 2 for bare, _, twin in steps) * 1e6
    ratios = [2 * ours / (bare + twin) for bare, ours, twin in steps]
    interval, rough = mean_interval(ratios), effort is QUICK
    return Row(name, usual * mean(ratios), "µs", "no recorder", usual, target, interval, rough)


def control_row(steps: list[list[float]]) -> Row:
    usual = median(bare for bare, _, _ in steps) * 1e6
    ratios = [twin / bare for bare, _, twin in steps]
    name = "The same with no recorder, as a control"
    return Row(name, usual * mean(ratios), "µs", "its twin", usual, None, mean_interval(ratios))


def pytorch(work: Path, effort: Effort) -> Iterator[Row]:
    """A two-layer transformer trains with AdamW."""
    empties, steps = [], []
    varied: list[list[float]] = []
    for group in groups(work, "small", effort.torch_groups):
        steps.append(take_turns(group, "step", 10))
        if len(varied) == ROUGH_GROUPS:
            continue
        varied.append(take_turns(group, "varied", 5))
        group[2].seconds("history")
        bare, ours, history = take_turns(group, "empty", 6)
        empties.append((ours - bare, history - bare))
    ours, history = (median(column) * 1e9 for column in zip(*empties, strict=True))
    baseline = "`_record_memory_history`"
    yield Row("Added to `torch.empty` at 30 frames", ours, "ns", baseline, history, 0.33)
    yield step_row("A small training step", steps, effort, 1.01)
    yield control_row(steps)
    yield step_row("With batches of random sizes", varied, effort, None)


def hugging_face(work: Path, effort: Effort) -> Iterator[Row]:
    each = groups(work, "gpt2", effort.gpt2_groups)
    steps = [take_turns(group, "step", effort.gpt2_rounds) for group in each]
    yield step_row("A step of Hugging Face's `Trainer`", steps, effort, 1.01)
    yield control_row(steps)


def trace_size(work: Path, _: Effort) -> Iterator[Row]:
    """From second 60 to second 120, with the small step run flat out."""
    with torch_process(work, "small", record=True) as process:

        def after_a_minute() -> tuple[int, int]:
            """The trace's bytes, and the nanoseconds for which the recorder's threads have run."""
            end = time.monotonic() + 60
            while time.monotonic() < end:
                process.seconds("step")
            threads = Path(f"/proc/{process.process.pid}/task").iterdir()
            ours = [it for it in threads if (it / "comm").read_text().startswith("gpuwatch")]
            return (
                sum(path.stat().st_size for path in work.glob("trace/*")),
                sum(int((it / "schedstat").read_text().split()[0]) for it in ours),
            )

        first, second = after_a_minute(), after_a_minute()
    hourly = (second[0] - first[0]) * 60 / 1e6
    yield Row("Trace of the second minute of training", hourly, "MB an hour", target=10)
    busy = (second[1] - first[1]) / 1e6
    yield Row("Processor time of the recorder's threads in it", busy, "ms", "elapsed", 60_000)
