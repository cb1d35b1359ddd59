"""`gpuwatch prune` deletes whole runs, and nothing else."""

import json
import os
import shutil
import signal
import time

import pytest

from harness import GPUWATCH, wait_until
from harness.sandbox import sandbox

WORK = "import minicuda as cuda; cuda.alloc(cuda.MiB)"
DAY = 86400


def prune(node, *arguments, status=0):
    return node.run(GPUWATCH, "prune", node.trace_dir, *arguments, record=False, status=status)


def runs(node):
    return [
        run["id"] for run in json.loads(node.report_text("--list-runs", "--format=json"))["runs"]
    ]


def record(node, *names):
    """Two ranks for each name, and their files."""
    made = {}
    for name in names:
        before = set(node.trace_files())
        node.ranks(WORK, nproc=2, env={"GPUWATCH_RUN": name})
        made[name] = sorted(set(node.trace_files()) - before)
    return made


def edit_first_line(path, **changes):
    first, rest = path.read_text().split("\n", 1)
    first = json.loads(first)
    path.write_text(
        json.dumps(first | {k: change(first[k]) for k, change in changes.items()}) + "\n" + rest
    )


def age(path, days):
    edit_first_line(path, unix_us=lambda then: then - days * DAY * 10**6)
    os.utime(path, (time.time() - days * DAY,) * 2)


def test_by_count_and_a_dry_run_first(node):
    record(node, "a", "b", "c")

    said = prune(node, "--keep-runs", 1, "--dry-run").stdout
    assert ("would delete a: 2 files" in said, runs(node)) == (True, ["c", "b", "a"])
    prune(node, "--keep-runs", 1)
    assert (runs(node), len(node.trace_files())) == (["c"], 2)


def test_by_age_a_run_is_as_old_as_its_youngest_trace(node):
    made = record(node, "old", "partly", "new")
    for path in [*made["old"], made["partly"][0]]:
        age(path, 40)

    prune(node, "--older-than", "30d")

    assert node.trace_files() == sorted(made["partly"] + made["new"])


def test_by_size_the_oldest_go_first_but_never_those_to_keep(node):
    made = record(node, "a", "b", "c", "d")
    last_three = sum(path.stat().st_size for name in "bcd" for path in made[name])

    prune(node, "--max-size", f"{last_three}B")
    assert runs(node) == ["d", "c", "b"]
    prune(node, "--max-size", "0", "--keep-runs", 2)
    assert runs(node) == ["d", "c"]


def test_a_running_job_stays_whole(node):
    source = WORK + "\nimport os, sys\nprint('up')\nos.environ['RANK'] == '0' or sys.stdin.read()"
    first, second = node.start_ranks(source, nproc=2, env={"GPUWATCH_RUN": "live"})
    first.wait(), second.wait_for("up")
    record(node, "ended")

    assert "kept live: it is still running" in prune(node, "--keep-runs", 0).stdout
    assert (runs(node), len(node.trace_files())) == (["live"], 2)


def between_stages(node, *before, **options):
    """A first stage has run out of memory, and a second waits for a line of input."""
    fails, works = node.script(WORK + "; cuda.alloc(1 << 40)"), node.script(WORK)
    stages = f"{node.interpreter} {fails}; echo between; read _; {node.interpreter} {works}"
    return node.start(*before, "sh", "-c", stages, **options).wait_for("between")


@pytest.mark.parametrize("own_pids", [False, True])
def test_gpuwatch_run_is_kept_between_its_stages(node, own_pids):
    before = sandbox(own_pids=True) if own_pids else []
    job = between_stages(node, *before, GPUWATCH, "run", "--fail-on=error", record=False)
    [first] = node.trace_files()

    for path in (node.trace_dir, first.parent):
        said = node.run(GPUWATCH, "prune", path, "--keep-runs=0", record=False).stdout
        assert "the command that started it is still running" in said
    job.send()

    assert "out-of-memory" in job.wait(1).stdout
    prune(node, "--keep-runs", 0)
    assert list(node.trace_dir.iterdir()) == []


def test_a_named_run_is_kept_between_its_attempts(node):
    job = between_stages(node, env={"GPUWATCH_RUN": "staged"})

    assert "kept staged" in prune(node, "--keep-runs", 0).stdout
    job.wait()
    assert "deleted staged: 2 files" in prune(node, "--keep-runs", 0).stdout


def test_what_a_killed_gpuwatch_run_left_goes(node):
    between_stages(node, GPUWATCH, "run", record=False).close()

    prune(node, "--keep-runs", 0)

    assert list(node.trace_dir.iterdir()) == []


def test_a_paused_job_in_another_pid_namespace_is_kept_while_its_writer_lives(node):
    script = node.script(WORK + "; print('up'); input()")
    job = node.start(*sandbox(own_pids=True), node.interpreter, script).wait_for("up")
    os.killpg(job.pid, signal.SIGSTOP)
    [path] = node.trace_files()
    age(path, 2)

    assert "it is still running" in prune(node, "--older-than", "1h").stdout
    assert node.report().process()["end"] == "running"
    job.close()
    age(path, 2)
    wait_until(lambda: "deleted 1 of 1" in prune(node, "--keep-runs", 0).stdout)


def test_a_job_elsewhere_whose_recording_stopped_may_still_run(node):
    [path, _] = record(node, "far")["far"]
    kept = [
        line for line in path.read_text().splitlines(keepends=True) if '"ev":"exit"' not in line
    ]
    path.write_text("".join(kept) + '{"ev":"note","t":9,"what":"stopped","detail":""}\n')
    edit_first_line(path, boot_id=lambda _: "another")
    age(path, 40)

    assert "may still be running" in prune(node, "--keep-runs", 0).stdout
    assert len(node.trace_files()) == 2


def test_other_files_and_what_links_point_to_stay(node):
    made = record(node, "outside", "pinned", "annotated", "joined", "too", "plain")
    elsewhere = node.dir / "elsewhere"
    elsewhere.mkdir()
    for path in made["outside"]:
        path.rename(elsewhere / path.name)
    (node.trace_dir / "more").symlink_to(elsewhere)
    (node.trace_dir / "zz-baseline").symlink_to(made["pinned"][0])
    with made["annotated"][0].open("a") as file:
        file.write("my notes on this run\n")
    with made["joined"][0].open("a") as file:
        file.write(made["too"][0].read_text())
    node.write("trace/metrics.jsonl", '{"ev": "loss", "value": 1}\n')
    node.write("trace/rank0-pid1.jsonl", "not a trace\n")
    shutil.copy(made["plain"][0], node.trace_dir / "copy.jsonl")

    def everything():
        return {*node.trace_dir.iterdir(), *elsewhere.iterdir()}

    before = everything()
    prune(node, "--keep-runs", 0)

    assert before - everything() == {*made["plain"], node.trace_dir / "copy.jsonl"}


def test_run_ids_do_not_change_when_others_go(node):
    def step():
        node.python(WORK, env={"SLURM_JOB_ID": 7, "SLURM_PROCID": 0})

    for _ in range(4):
        step()
    assert runs(node) == ["slurm-7-4", "slurm-7-3", "slurm-7-2", "slurm-7"]

    prune(node, "--keep-runs", 2)
    step()
    assert runs(node) == ["slurm-7-5", "slurm-7-4", "slurm-7-3"]
    prune(node, "--keep-runs", 1)
    assert runs(node) == ["slurm-7-5"]
    prune(node, "--keep-runs", 0)
    assert list(node.trace_dir.iterdir()) == []


def test_the_directories_of_gpuwatch_run_go_with_their_runs(node):
    node.run(GPUWATCH, "run", "--", node.interpreter, node.script(WORK), record=False)

    prune(node, "--keep-runs", 0)

    assert list(node.trace_dir.iterdir()) == []
    assert "deleted 0 of 0 runs" in prune(node, "--keep-runs", 0).stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "--older-than"),
        (["--older-than", "30"], "such as 90s"),
        (["--max-size", "10"], "with its unit"),
        (["--keep-runs", "few"], "--keep-runs"),
    ],
)
def test_bad_usage_deletes_nothing(node, arguments, cause):
    record(node, "a")

    assert cause in prune(node, *arguments, status=2).stderr
    assert runs(node) == ["a"]
