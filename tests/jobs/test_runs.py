"""One trace directory holds many runs, nodes and containers. They must never be confused."""

import json
import os
import re
import shutil

import pytest

from harness import REPORT, GiB, line_of, need
from harness.launches import TRAIN, launch
from harness.ledger import rows
from harness.sandbox import own_boot, sandbox

HOUR = 3600


def set_clock(files, seconds):
    """Makes traces look as if their node's clock had been that far ahead."""
    for path in files:
        written = path.stat().st_mtime + seconds
        first, rest = path.read_text().split("\n", 1)
        header = json.loads(first)
        header["unix_us"] += seconds * 10**6
        path.write_text(f"{json.dumps(header)}\n{rest}")
        os.utime(path, (written, written))


def run_ids(node):
    """The newest first."""
    report = node.report()
    return [report["run"]["id"], *(run["id"] for run in report["other_runs"])]


@pytest.mark.parametrize("ranks", [False, True], ids=["one-process", "two-ranks"])
def test_yesterdays_crash_is_not_blamed_on_todays_job(node, ranks):
    script = node.script(TRAIN)
    for arguments, status in ((["crash"], 1), ([], 0)):
        if ranks:
            launch(node, script, *arguments, status=status)
        else:
            node.python(script, *arguments, status=status)
    today, yesterday = run_ids(node)
    assert node.report()["findings"] == []
    assert len(node.report()["processes"]) == 1 + ranks
    assert "--list-runs" in node.report_text()
    crash = node.report("--run", yesterday).findings("out-of-memory")[0]
    assert crash["site"]["line"] == line_of(script, "refused")

    listed = node.report_text("--list-runs").splitlines()
    assert [line for line in listed if today in line and "finished" in line]
    assert [line for line in listed if yesterday in line and "failed" in line]
    complaint = node.run_report(node.trace_dir, "--run", "tomorrow", status=2).stderr
    assert all(word in complaint for word in ("tomorrow", today, yesterday))


def test_a_process_left_from_yesterday_is_in_todays_ledger_even_without_nvml(node):
    node.configure(gpus=1, nvml="absent")
    leftover = node.start_python("""
        import sys, minicuda as cuda
        cuda.alloc(10 * cuda.GiB)
        print("holding")
        sys.stdin.read()
    """).wait_for("holding")
    job = node.python(TRAIN, status=1)
    report = node.report()
    assert [process["pid"] for process in report["processes"]] == [job.pid]
    refusal = report.finding("out-of-memory")
    assert refusal["cause"] == "outside-process"
    (row,) = rows(refusal, "outside-process")
    assert (row["pid"], row["bytes"], row["run"]) == (leftover.pid, 10 * GiB, run_ids(node)[1])


def test_two_jobs_at_once_on_one_node_are_two_runs(node):
    script = node.script(f"{TRAIN}    print('training')\n    sys.stdin.read()\n")
    jobs = [
        node.start_ranks(script, nproc=2, env={"CUDA_VISIBLE_DEVICES": gpus, "MASTER_PORT": port})
        for gpus, port in (("0,1", 29500), ("2,3", 29501))
    ]
    for rank in [rank.wait_for("training") for job in jobs for rank in job]:
        rank.wait()
    reports = [node.report("--run", id) for id in run_ids(node)]
    found = sorted([process["pid"] for process in report["processes"]] for report in reports)
    assert found == sorted([rank.pid for rank in job] for job in jobs)
    assert [report["findings"] for report in reports] == [[], []]


def test_gpuwatch_run_names_a_run_and_joins_what_nothing_else_would(node):
    script, other = node.script(TRAIN), node.peer()
    node.python(script, env={"GPUWATCH_RUN": "sweep 1"})
    other.python(script, env={"GPUWATCH_RUN": "sweep 1"})
    launch(node, script, "stray", env={"GPUWATCH_RUN": "sweep 2"})
    assert run_ids(node) == ["sweep 2", "sweep 1"]
    assert node.report().problems == [("stray-context", "default-device")]
    first = node.report("--run", "sweep 1")
    assert (first["run"]["nodes"], first["findings"]) == (2, [])


@pytest.mark.parametrize("same_kernel", [False, True], ids=["machines", "containers"])
def test_equal_pids_host_names_and_ordinals_never_merge(node, same_kernel):
    script, nodes = node.script(TRAIN), [node.peer(hostname="worker") for _ in range(3)]
    for number, each in enumerate(nodes):
        box = sandbox(own_pids=True, over=None if same_kernel else own_boot(each))
        launch(each, script, "stray", number=number, nodes=3, before=box)
    assert len(node.trace_files()) == 6
    report = node.report()
    assert report["other_runs"] == []
    assert len({process["pid"] for process in report["processes"]}) < 6
    homes = [[each.uuid(gpu)] for each in nodes for gpu in (0, 1)]
    assert [process["home_gpus"] for process in report["processes"]] == homes
    strays = [(f["gpu"], f["ranks"]) for f in report["findings"]]
    assert strays == [(each.uuid(0), [2 * number + 1]) for number, each in enumerate(nodes)]


@pytest.mark.parametrize("skew", [0, -5, 40, 3 * HOUR, -48 * HOUR])
def test_gathered_folders_and_a_wrong_clock_change_no_finding(node, skew):
    """One command is run three times on two nodes, and only the second time goes wrong."""
    script, nodes = node.script(TRAIN), [node.peer(), node.peer()]
    boxes = [sandbox(over=own_boot(each)) for each in nodes]
    for each in nodes:
        each.trace_dir = each.dir / "local-disk"
    for arguments in ([], ["stray", "crash"], []):
        for number, (each, box) in enumerate(zip(nodes, boxes, strict=True)):
            status = int("crash" in arguments)
            launch(each, script, *arguments, number=number, nodes=2, before=box, status=status)
    set_clock(nodes[1].trace_files(), skew)
    for each in nodes:
        shutil.copytree(each.trace_dir, node.trace_dir / "gathered" / each.dir.name)

    last, bad, first = (node.report("--run", id) for id in run_ids(node))
    for report in (last, bad, first):
        assert [process["rank"] for process in report["processes"]] == [0, 1, 2, 3]
    assert first["findings"] == last["findings"] == []
    assert [f["ranks"] for f in bad.findings("stray-context")] == [[1], [3]]
    assert sorted(f["ranks"] for f in bad.findings("out-of-memory")) == [[0], [1], [2], [3]]


def test_an_earlier_runs_node_does_not_stand_in_for_a_missing_one(node):
    script, nodes = node.script(TRAIN), [node.peer(), node.peer()]
    boxes = [sandbox(over=own_boot(each)) for each in nodes]
    for number in (0, 1):
        launch(nodes[number], script, number=number, nodes=2, before=boxes[number])
    set_clock(node.trace_files(), -24 * HOUR)
    launch(nodes[0], script, nodes=2, before=boxes[0])
    today, yesterday = run_ids(node)
    assert node.report("--run", today).finding("missing-ranks")["ranks"] == [2, 3]
    assert node.report("--run", yesterday)["findings"] == []


def test_a_report_on_some_of_a_runs_files_says_so(node):
    node.ranks(TRAIN)
    text = node.run_report(*node.trace_files()[:3], "--fail-on", "warning", status=1).stdout
    assert "rank 3 left no trace" in text


def test_short_jobs_one_after_the_other_are_not_ranks_of_one(node):
    program = node.compile('#include "driver.h"\nint main(void) { use_device(0); }')

    node.run("sh", "-c", 'for _ in $(seq 40); do "$0"; done', program)

    report = node.report()
    assert [run["processes"] for run in [report["run"], *report["other_runs"]]] == [1] * 40


@pytest.mark.thorough
def test_the_reports_work_is_in_proportion_to_the_attempts(node):
    """Instructions are counted, as a busy machine changes every time."""
    program = node.compile("""
        #include "driver.h"
        int main(void) {
            CUdeviceptr block;
            use_device(0);
            CHECK(cuMemAlloc_v2(&block, MiB << 20));
        }
    """)
    counter = need("valgrind"), "--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=out"

    def instructions_after(attempts):
        loop = f'for _ in $(seq {attempts}); do "$0"; done'
        node.run("sh", "-c", loop, program, env={"GPUWATCH_RUN": "retried"}, status=1)
        counts = node.run(*counter, REPORT, node.trace_dir, record=False).stderr
        return int(re.search(r"I +refs: +([\d,]+)", counts)[1].replace(",", ""))

    few, many = instructions_after(40), instructions_after(360)

    assert len(node.report()["run"]["attempts"]) == 400
    assert many < 12.5 * few
