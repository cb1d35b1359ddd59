"""Jobs of thousands of ranks, from generate-traces. Times are measured by scripts/bench."""

import json
import os
import pty
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness import RELEASE, REPORT, MiB, Report

SCREEN_ROWS, SCREEN_COLUMNS = 24, 120


@pytest.fixture
def generate(tmp_path):
    """Writes a job's traces, and takes them away afterwards even if the test failed."""

    def write(name, *options):
        subprocess.run([RELEASE / "generate-traces", tmp_path / name, *options], check=True)
        return tmp_path / name

    yield write
    shutil.rmtree(tmp_path)


def read(traces, *options, stderr=None):
    """The report and its peak memory, with far fewer descriptors than any default limit."""
    command = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", REPORT, traces, *options]
    env = {"PATH": os.environ["PATH"], "COLUMNS": str(SCREEN_COLUMNS), "TERM": "xterm"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=env) as report:
        output = report.stdout.read().decode()
        _, status, usage = os.wait4(report.pid, 0)
        report.returncode = os.waitstatus_to_exitcode(status)
    assert report.returncode == 0
    return output, usage.ru_maxrss << 10


def drain(screen):
    """All that a terminal shows until it is closed. A full one would block its writer."""
    shown = b""
    with open(screen, "rb", buffering=0) as terminal, suppress(OSError):
        while piece := terminal.read(4096):
            shown += piece
    return shown


def read_json(traces):
    return Report(json.loads(read(traces, "--format", "json")[0]))


@pytest.mark.thorough
def test_one_odd_rank_among_4096_is_found_and_the_verdict_fits_one_screen(generate):
    traces = generate(
        "job", "--ranks", "4096", "--seconds", "1", "--resume", "gpu", "--stray", "2741"
    )
    screen, terminal = pty.openpty()
    with ThreadPoolExecutor() as pool:
        progress = pool.submit(drain, screen)
        try:
            text, memory = read(traces, stderr=terminal)
        finally:
            os.close(terminal)

    verdict = text.partition("\nMemory from")[0].splitlines()
    assert sum(len(line) // (SCREEN_COLUMNS + 1) + 1 for line in verdict) <= SCREEN_ROWS
    assert len(text.splitlines()) <= 2 * SCREEN_ROWS
    everyone, odd_one = (line for line in verdict if line.startswith("warning"))
    assert "ranks 1-7 of every node" in everyone
    assert "rank 2741 opened a context on GPU 6 of node0342" in odd_one
    assert "monitor.py:17" in text
    assert "4,096 ranks on 4,096 GPUs of 512 nodes" in text
    assert b"of 4,608 files" in progress.result()
    assert memory < 512_000_000


@pytest.mark.parametrize(
    ("oddity", "finding", "line"),
    [
        ("--stray", "stray-context", 17),
        ("--leak", "memory-growth", 131),
        ("--killed", "killed", None),
        ("--missing", "missing-ranks", None),
    ],
)
def test_each_sort_of_odd_rank_is_found_among_many(generate, oddity, finding, line):
    report = read_json(generate("job", "--ranks", "96", "--seconds", "60", oddity, "53"))
    assert [id for id, _ in report.problems] == [finding]
    assert report.finding(finding)["ranks"] == [53]
    assert not line or report.finding(finding)["site"]["line"] == line
    assert (report["run"]["nodes"], report["other_runs"], report["warnings"]) == (12, [], [])


def test_a_mistake_on_every_node_is_one_finding_for_each_gpu_that_it_hits(generate):
    report = read_json(generate("job", "--ranks", "48", "--nodes", "12", "--resume", "gpu"))
    assert report.problems == [("stray-context", "checkpoint-load")] * 12
    for node, finding in enumerate(report["findings"]):
        assert finding["ranks"] == [4 * node + local for local in (1, 2, 3)]
        assert finding["gpu"] == report.process(rank=4 * node)["home_gpus"][0]
        assert finding["bytes"] == 3 * (512 + 520) * MiB


def test_a_run_of_many_hours_is_healthy_and_prints_nothing_on_a_pipe(generate, tmp_path):
    traces = generate("job", "--ranks", "2", "--megabytes", "40")
    with open(tmp_path / "stderr", "w+") as stderr:
        text, _ = read(traces, stderr=stderr)
        assert (text.splitlines()[0], stderr.tell()) == ("ok: no problems in 2 ranks on 2 GPUs", 0)
