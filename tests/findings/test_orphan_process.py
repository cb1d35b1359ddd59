"""`orphan-process`: workers that outlive their parent."""

import pytest

from harness import GiB, wait_until
from harness.examples import Example
from harness.ledger import assert_explained, assert_pytorch_figures, rows

from .support import place


@pytest.mark.torch
def test_the_first_folds_worker_starves_the_second_fold(node):
    """Not a shared recording: the orphan has to be alive when the report is made."""
    example = Example("worker-left-running")
    second = example.run(node, status=1)
    books, report = node.books(), node.report()
    (worker,) = (process for process in books.processes if process.alive)
    assert report.problems == [("orphan-process", None), ("out-of-memory", "outside-process")]

    orphan, held = report.finding("orphan-process"), worker.gpus[0].held_bytes
    assert orphan["pids"] == [worker.pid]
    assert orphan["bytes"] == pytest.approx(held, abs=16 * GiB / 100)
    refusal = report.finding("out-of-memory")
    assert refusal["pids"] == [second.pid]
    assert place(refusal["site"]) == example.place("torch.zeros")
    assert_pytorch_figures(refusal, second.stderr)
    assert_explained(refusal, books)
    (row,) = rows(refusal, "outside-process")
    assert row["pid"] == worker.pid
    assert str(example.script) in row["command"]
    assert row["age_seconds"] >= 1


def test_a_worker_is_an_orphan_only_once_its_parent_has_gone(node):
    worker = node.script("""
        import os, time, minicuda as cuda
        cuda.launch(10)
        cuda.alloc(3 * cuda.GiB)
        print("worker", os.getpid())
        time.sleep(600)
    """)
    parent = node.start_python(f"""
        import subprocess, sys, minicuda as cuda
        cuda.launch(10)
        cuda.alloc(cuda.GiB)  # So large that the launches are in the trace before it returns.
        subprocess.Popen([sys.executable, "{worker}"])
        sys.stdin.read()
    """).wait_for("\n")
    assert node.report().problems == []
    parent.wait()
    (orphan,) = wait_until(lambda: node.report().findings("orphan-process"), "the finding")
    pid = int(parent.stdout.split()[1])
    assert orphan["pids"] == [pid]
    assert 3 * GiB <= orphan["bytes"] <= node.books().account(pid, 0).held_bytes


def test_a_rank_that_is_slower_to_exit_than_the_rank_that_started_it_is_no_orphan(node):
    script = node.script("""
        import os, subprocess, sys, time, minicuda as cuda
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
        cuda.launch(100)
        cuda.alloc(cuda.GiB)
        if os.environ["LOCAL_RANK"] == "0":
            env = {**os.environ, "LOCAL_RANK": "1"}
            second = subprocess.Popen([sys.executable, __file__], env=env, stdout=subprocess.PIPE)
            second.stdout.readline()
        else:
            print("trained", flush=True)
            time.sleep(600)
    """)
    node.python(script, env={"LOCAL_RANK": 0, "NODE_RANK": 0, "WORLD_SIZE": 2})
    report = node.report()
    assert [process["end"] for process in report["processes"]] == ["exited", "running"]
    assert report.problems == []


def test_workers_outlive_the_server_and_their_new_parent_is_not_pid_1(node):
    """vllm-project/vllm#55510. A supervisor adopts orphans, as systemd's user session does."""
    server = node.script("""
        import multiprocessing, os, signal, minicuda as cuda
        def work(gpu, ready):
            cuda.set_device(gpu)
            cuda.alloc(12 * cuda.GiB)
            cuda.launch(100)
            ready.wait()
            signal.pause()
        fork = multiprocessing.get_context("fork")
        ready = fork.Barrier(3)
        workers = [fork.Process(target=work, args=(gpu, ready)) for gpu in (0, 1)]
        for worker in workers:
            worker.start()
        ready.wait()
        print(os.getpid(), *(worker.pid for worker in workers), "serving")
        input()
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    supervisor = node.start_python(f"""
        import ctypes, signal, subprocess, sys
        PR_SET_CHILD_SUBREAPER = 36
        assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        subprocess.run([sys.executable, "{server}"])
        print("the server is gone")
        signal.pause()
    """).wait_for("serving")
    workers = [int(pid) for pid in supervisor.stdout.split()[1:3]]
    assert node.report().problems == []
    supervisor.send()
    supervisor.wait_for("gone")

    wait_until(lambda: len(node.report().findings("orphan-process")) == 2, "both orphans")
    report, books = node.report(), node.books()
    assert report.problems == [("orphan-process", None)] * 2
    for gpu, finding in enumerate(report.findings("orphan-process")):
        assert (finding["gpu"], finding["pids"]) == (books.gpus[gpu].uuid, [workers[gpu]])
        assert 12 * GiB <= finding["bytes"] <= books.account(workers[gpu], gpu).held_bytes
