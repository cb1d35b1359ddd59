"""`host-growth`, in real processes. The rule's other shapes are in src/analysis/tests."""

import signal

import pytest

from harness import GPUWATCH, GiB, MiB, wait_until
from harness.sandbox import cgroup, sandbox
from harness.terminal import Terminal

JOB = """
    import glob, mmap, os, sys, time, minicuda as cuda

    def readings():
        paths = glob.glob(f"trace/*{os.getpid()}*.jsonl")
        return sum(open(path).read().count('"resident"') for path in paths)

    how, kept, size = sys.argv[1], [], 2 * cuda.MiB
    with open(how, "w+b") as file:
        file.truncate(200 * size)
        data = mmap.mmap(file.fileno(), 0)
    for step in range(200):
        cuda.launch(100)
        if how == "mapped":
            data[step * size : (step + 1) * size : 4096]
        elif how == "leak" or step < 120:
            kept.append(b"x" * size)
        seen = readings()
        while step % 10 == 9 and readings() == seen:
            cuda.launch()
            time.sleep(0.05)
    print("trained")
    input()
"""


def test_a_leak_is_found_while_it_runs_and_blamed_for_the_kill(node):
    host = cgroup(node, limit=2 * GiB, used=GiB)
    job = node.start(*sandbox(over=host), node.interpreter, node.script(JOB), "leak")
    job.wait_for("trained")
    wait_until(lambda: node.report().findings("host-growth"))
    finding = node.report().finding("host-growth")
    assert (finding["severity"], finding["pids"]) == ("warning", [job.pid])
    assert (finding["evidence"]["limit"], finding["evidence"]["limit_bytes"]) == ("cgroup", 2 * GiB)
    assert finding["evidence"]["own_bytes"] == pytest.approx(400 * MiB, abs=60 * MiB)
    with Terminal(node, GPUWATCH, "top") as top:
        top.wait_for("warning[host-growth]")

    (node.dir / "cgroup/memory.events").write_text("oom 1\noom_kill 1\n")
    wait_until(lambda: any(line.get("cgroup_oom_kills") for line in node.trace()))
    job.kill(signal.SIGKILL)
    report = node.report()
    assert report.problems == [("host-growth", None), ("killed", None)]
    assert "host-growth" in report.finding("killed")["fix"]


def test_a_mapped_file_and_a_cache_that_levels_off_are_quiet(node):
    script, ways = node.script(JOB), ["mapped", "cache"]
    for job in [node.start_python(script, how, env={"GPUWATCH_RUN": how}) for how in ways]:
        job.send()
        job.wait()
    assert [node.report("--run", how).problems for how in ways] == [[], []]
