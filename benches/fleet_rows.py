"""What many runs and many live ranks cost the reporter and the exporter."""

import json
import os
import re
import subprocess
import time
import urllib.request
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from recorder_rows import LIBRARY, linked_to_null_driver
from report_rows import reports_on
from rows import Effort, Row

import devenv

RUNS, FIRST_RUNS, RUNS_AT_ONCE = 2000, 200, 50
RANKS = 1000
# By this age a job's samples have their lasting rate.
WARM_SECONDS = 100
PATIENCE_SECONDS = 120


def recording(folder: Path, run: str) -> dict[str, str]:
    return {"LD_PRELOAD": str(LIBRARY), "GPUWATCH_DIR": str(folder), "GPUWATCH_RUN": run}


def attempts(work: Path, _: Effort) -> Iterator[Row]:
    """The text report on a C program that is refused again and again, under one `GPUWATCH_RUN`."""
    program, report = linked_to_null_driver(work, "one_run"), devenv.RELEASE / "gpuwatch-report"

    def failed(count: int) -> Path:
        traces = work / str(count)
        for _ in range(count):
            subprocess.run([program, "fails"], env=recording(traces, "retried"), check=False)
        seen = json.loads(subprocess.check_output([report, traces, "--format=json"]))["run"]
        if [attempt["outcome"] for attempt in seen["attempts"]] != ["failed"] * count:
            raise devenv.SetupError(f"the report does not show {count} failed attempts")
        return traces

    few, many = (it.seconds * 1e3 for it in reports_on([failed(FIRST_RUNS), failed(RUNS)], 15))
    yield Row("Report on 2,000 failed attempts", many, "ms", "200", few, 12.5)


@dataclass
class Exporter:
    pid: int
    url: str

    def heartbeats(self) -> list[float]:
        """Scrapes it. Each live rank has one."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.url) as answer:
            text = answer.read().decode()
        return list(map(float, re.findall(r"(?m)^gpuwatch_last_heartbeat\S+ (\S+)$", text)))

    def wait_for(self, ranks: int) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (seen := len(self.heartbeats())) != ranks:
            if time.monotonic() > deadline:
                raise devenv.SetupError(f"the exporter shows {seen} live ranks, not {ranks}")
            time.sleep(0.02)

    def megabytes(self) -> float:
        [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        return int(kilobytes) * 1024 / 1e6

    def processor_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def exporter_of(traces: Path) -> Iterator[Exporter]:
    traces.mkdir(exist_ok=True)
    command = [str(devenv.RELEASE / "gpuwatch"), "export", str(traces), "--listen=127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            yield Exporter(process.pid, process.stderr.readline().split()[-1])
        finally:
            process.kill()


def passing_runs(work: Path, _: Effort) -> Iterator[Row]:
    """Runs start and end, 50 at a time. Their traces stay in the directory."""
    program, traces = linked_to_null_driver(work, "one_run"), work / "trace"
    megabytes = {}
    with exporter_of(traces) as exporter:
        for first in range(0, RUNS, RUNS_AT_ONCE):
            with ExitStack() as runs:
                for number in range(first, first + RUNS_AT_ONCE):
                    env = recording(traces, f"run-{number}")
                    run = subprocess.Popen([program, "waits"], env=env, stdin=subprocess.PIPE)
                    runs.enter_context(run)
                exporter.wait_for(RUNS_AT_ONCE)
            exporter.wait_for(0)
            megabytes[first + RUNS_AT_ONCE] = exporter.megabytes()
    name = "Exporter's peak memory after 2,000 runs"
    yield Row(name, megabytes[RUNS], "MB", "after 200", megabytes[FIRST_RUNS], 1.25)


class Replay:
    """A finished trace, cut back to an earlier moment so that it can grow again."""

    def __init__(self, path: Path, second: int) -> None:
        self.path = path
        self.rest: deque[tuple[float, bytes]] = deque()
        header, *lines = path.read_bytes().splitlines(keepends=True)
        while (t := int(re.findall(rb'"t":(\d+)', lines[-1][:60])[0]) / 1e6) > second:
            self.rest.appendleft((t, lines.pop()))
        start = b'"unix_us":%d' % ((time.time() - second) * 1e6)
        path.write_bytes(re.sub(rb'"unix_us":\d+', start, header) + b"".join(lines))

    def grow_to(self, second: float) -> None:
        due = []
        while self.rest and self.rest[0][0] <= second:
            due.append(self.rest.popleft()[1])
        if due:
            with self.path.open("ab") as trace:
                trace.write(b"".join(due))


def live_ranks(work: Path, effort: Effort) -> Iterator[Row]:
    """Generated traces grow in real time, and are scraped about once a second, after a first."""
    traces, length = work / "trace", WARM_SECONDS + effort.export_seconds + 30
    recipe = "--ranks", str(RANKS), "--seconds", str(length)
    devenv.run(devenv.RELEASE / "generate-traces", traces, *recipe)
    replays = [Replay(path, WARM_SECONDS) for path in traces.rglob("*.jsonl")]
    with exporter_of(traces) as exporter:
        # The first scrape reads all that is there already.
        beats = exporter.heartbeats()
        start, spent = time.monotonic(), exporter.processor_seconds()
        changes = [0.0]
        while (now := time.monotonic() - start) < effort.export_seconds:
            for replay in replays:
                replay.grow_to(WARM_SECONDS + now)
            beats, before = exporter.heartbeats(), beats
            if len(beats) < RANKS:
                raise devenv.SetupError(f"the exporter shows only {len(beats)} live ranks")
            changes += [now] * (beats != before)
            time.sleep(1)
        spent = exporter.processor_seconds() - spent
    longest = max(end - begin for begin, end in zip(changes, [*changes[1:], now], strict=True))
    yield Row("Exporter's processor time for 1,000 live ranks", spent, "s", "elapsed", now, 0.1)
    yield Row("The longest that its answer stayed the same", longest, "s", target=15)
