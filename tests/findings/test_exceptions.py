"""The exception that ends a process, and the table of a hung job that was stopped."""

import signal

import pytest

from harness import GPUWATCH, ROOT, MiB, line_of, need, wait_until
from recorder.support import VERSIONS

PROGRAM = ROOT / "tests/programs/endings.py"
# Each way's exception, and the marker of its line.
ON_EVERY_PYTHON = {
    "plain": ("ValueError", "fail"),
    "interrupt": ("KeyboardInterrupt", "interrupt"),
    "own_hook": ("ValueError", "fail"),
    "watched": ("Nosy", "watched"),
    "forked": ("ValueError", "fail"),
    "wrapped": ("ValueError", "fail"),
    "in_pool": ("MemoryError", "in_pool"),
    "reported_by_a_test_runner": None,
}
OTHERS = {
    "assertion": ("AssertionError", "assertion"),
    "in_library": ("JSONDecodeError", "in_library"),
    "recursion": ("RecursionError", "recursion"),
    "hook_that_leaves": ("ValueError", "fail"),
    "spawned": ("ValueError", "fail"),
    "served": ("ValueError", "fail"),
    "handled": None,
    "on_a_thread": None,
}


def check(node, python, way, expected):
    node.trace_dir = node.dir / way
    bare, recorded = (
        node.run(python, "-B", PROGRAM, way, status=None, record=record) for record in (False, True)
    )
    seen = [(job.returncode, job.stdout, job.stderr) for job in (bare, recorded)]
    assert seen[0] == seen[1], way
    [trace] = node.trace_files()
    assert b"swordfish" not in trace.read_bytes()
    report = node.report()
    [process] = report["processes"]
    found = process["exception"]
    if expected is None:
        assert found is None, way
        return
    name, line = expected[0], line_of(PROGRAM, expected[1])
    assert (found["type"], found["site"]["file"], found["site"]["line"]) == (
        name,
        str(PROGRAM),
        line,
    )
    assert report["run"]["outcome"] == "failed"
    if way == "in_pool":
        assert report.problems == [("out-of-memory", "framework-pool")]
        found = {it["name"]: it["bytes"] // MiB for it in report["censuses"][0]["holders"]}
        assert found == {"kept[*]": 60, "captured": 20, "argument": 10}
    else:
        assert report.problems == []


@pytest.mark.parametrize("version", VERSIONS)
def test_it_is_named_and_the_job_notices_nothing(node, version):
    for way, expected in ON_EVERY_PYTHON.items():
        check(node, need(f"python{version}"), way, expected)


def test_other_ways_to_end(node):
    for way, expected in OTHERS.items():
        check(node, node.interpreter, way, expected)


def test_every_format_names_it_and_none_says_ok(node):
    node.python(PROGRAM, "assertion", status=1)
    text = node.report_text()
    assert text.startswith("failed: ")
    assert "assert not SECRET" in text
    for format in ("text", "markdown", "html"):
        words = " ".join(node.report_text("--format", format).split())
        assert "ended with AssertionError at" in words
        assert f"endings.py:{line_of(PROGRAM, 'assertion')}" in words


def test_a_job_with_a_failed_rank_is_not_ok_while_the_others_run(node):
    script = node.script("""
        import os, sys, minicuda as cuda
        rank = int(os.environ["RANK"])
        cuda.set_device(rank)
        while not rank:
            cuda.launch()
            print("working")
            os.system("sleep 0.1")
        {}[rank]  # fails
    """)
    first, second = node.start_ranks(script, nproc=2)
    first.wait_for("working")
    second.wait(1)
    where = f"{script.name}:{line_of(script, 'fails')}"
    assert node.report_text().startswith(f"partly failed: rank 1 ended with KeyError at {where}")


def test_a_job_whose_helper_failed_is_not_ok(node):
    node.python("""
        import subprocess, sys, minicuda as cuda
        cuda.alloc(cuda.GiB)
        cuda.launch(100)
        subprocess.run([sys.executable, "-c", "import minicuda; minicuda.init(); 1 / 0"])
    """)
    assert "ZeroDivisionError" in node.report_text().split("\n")[0]
    assert not node.report_text().startswith("ok")


def test_a_command_that_fails_outside_its_traces_is_not_ok(node):
    job = f"{node.interpreter} -c 'import minicuda; minicuda.launch(9)'; exit 3"
    report = node.run(GPUWATCH, "run", "--", "sh", "-c", job, record=False, status=3).stdout
    assert report.startswith("partly failed: the command ended with exit status: 3")


@pytest.mark.torch
def test_a_rank_under_torch_spawn_names_its_own_line(node):
    script = node.script("""
        import torch

        def train(rank):
            torch.ones(8, device="cuda").view(3)  # fails

        if __name__ == "__main__":
            torch.cuda.is_available()
            torch.multiprocessing.start_processes(train)
    """)
    node.python(script, status=1)
    exception = node.report().process(rank=0)["exception"]
    assert (exception["type"], exception["site"]["line"]) == (
        "RuntimeError",
        line_of(script, "fails"),
    )
    assert "ProcessRaisedException" not in node.report_text()


def test_a_hung_job_keeps_its_table_however_each_rank_is_stopped(node):
    script = node.script("""
        import os, signal, sys, minicuda as cuda
        rank = int(os.environ["RANK"])
        if rank == 2:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        cuda.set_device(rank)
        cuda.alloc(cuda.MiB)
        cuda.launch(10)
        if rank == 0:
            sys.stdin.read()  # first
        signal.pause()  # others
    """)
    ranks = node.start_ranks(script, nproc=4)

    def all_wait():
        traces = node.traces()
        return len(traces) == 4 and all(any(it["ev"] == "idle" for it in each) for each in traces)

    wait_until(all_wait)
    for rank, number in zip(ranks, [signal.SIGTERM] * 3 + [signal.SIGINT], strict=True):
        rank.popen.send_signal(number)
        rank.popen.wait()
    assert node.report()["hang"]["mapping_ok"] is True
    assert "if you stopped the job" in node.report().finding("killed")["fix"]
    rows = [line.split() for line in node.report_text().split("\n") if line.startswith("  rank ")]
    places = {row[1]: word for row in rows for word in row if word.startswith(script.name)}
    first, others = (f"{script.name}:{line_of(script, mark)}" for mark in ("first", "others"))
    assert places == {"0": first, "1": others, "2": others, "3": others}
