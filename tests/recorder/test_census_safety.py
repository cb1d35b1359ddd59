"""Each promise that docs/safety.md makes of the census, under the real PyTorch."""

import json
import os
import signal
import textwrap
from pathlib import Path

import pytest

from harness import GPUWATCH, MiB, wait_until

from .support import LONGEST_WAIT, PROGRAMS, lines

pytestmark = pytest.mark.torch

PRELUDE = """
import gc, os, sys, threading, time, weakref
import torch

def tensor(mebibytes, **options):
    return torch.empty(mebibytes << 18, device="cuda", **options)

def refuse():
    try:
        tensor(5000)
    except torch.OutOfMemoryError:
        return
    raise AssertionError("it fitted")
"""


@pytest.fixture(autouse=True)
def one_gpu(node):
    node.configure(gpus=1, memory_mb=4096, context_spread_mb=0)


def job(node, source):
    return node.script(PRELUDE + textwrap.dedent(source))


def censuses(node):
    return [each for trace in node.traces() for each in lines(trace, "census")]


def holders(node):
    """Those of the latest census, with their sizes in MiB."""
    return {each["name"]: each["bytes"] / MiB for each in node.report()["censuses"][-1]["holders"]}


def test_it_runs_none_of_the_jobs_code(node):
    done = node.run(node.interpreter, "-Werror", PROGRAMS / "traps.py")

    assert (done.stdout, done.stderr) == ("touched []\n", "")
    expected = {"plain.kept": 10, "listed[*]": 12, "table[*]": 16, "keyed[*]": 16}
    expected |= {"subclassed": 18, "layers": 20, "inputs": 24, "Finalised": 200}
    expected |= {"wrapper": 26, "storage[*]": 28}
    assert holders(node).items() >= expected.items()


def test_the_jobs_error_output_status_and_gpu_work_are_the_same(node):
    source = """
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        original = tensor(30)
        kept, copied_on_write = [], torch._lazy_clone(original)
        while True:
            kept.append(model(tensor(64).view(-1, 1024)))
            model(tensor(64).view(-1, 1024)).sum().backward()
            optimizer.step()
            print(len(kept), torch.cuda.memory_stats()["allocation.all.allocated"])
    """
    command = node.interpreter, "-Werror", job(node, source)

    bare = node.run(*command, status=1, record=False)
    watched = node.run(*command, status=1, env={"GPUWATCH_CENSUS": "peaks"})

    assert {each["trigger"] for each in censuses(node) if each["complete"]} == {"peak", "refusal"}
    assert "OutOfMemoryError" in bare.stderr
    assert watched.stdout == bare.stdout
    assert watched.stderr.replace(str(watched.pid), "") == bare.stderr.replace(str(bare.pid), "")
    accounts = {each.pid: each for each in node.books().accounts}
    for figure in ("launches", "allocations", "frees", "peak_bytes"):
        assert getattr(accounts[watched.pid], figure) == getattr(accounts[bare.pid], figure)
    assert accounts[bare.pid].launches > 0


def test_it_keeps_nothing_alive_through_a_thousand_retries(node):
    source = """
        def attempt(number):
            scratch = tensor(2 + number % 100 * 2, requires_grad=True).exp()
            alive = weakref.ref(scratch)
            refuse()
            del scratch
            assert alive() is None and torch.cuda.memory_allocated() == 0
        gc.disable()
        for number in range(1000):
            attempt(number)
        assert not gc.isenabled()
    """

    assert node.python(job(node, source)).stderr == ""

    taken = [each for each in censuses(node) if not each.get("problem")]
    assert 16 <= len(taken) <= 16 + node.trace()[-1]["t"] / 30e6 + 1
    assert "budget" in {each.get("problem") for each in censuses(node)}


def test_no_value_and_no_key_that_could_be_data_is_recorded(node):
    source = """
        secret = "".join(reversed("yranac"))
        by_user = {f"{secret}@example.org": tensor(10), "n": 2, 4111111111111111: tensor(2)}
        by_token = {f"{secret}{number}": tensor(2) for number in range(3)}
        by_many = {f"{secret}{number}": [tensor(2)] if number else 1 for number in range(20)}
        by_long = {secret * 10: tensor(12), "step": secret}
        holder = type("Holder", (), {})()
        setattr(holder, f"{secret}!", tensor(14))
        model = torch.nn.ModuleDict({f"{secret}-a": torch.nn.Linear(1024, 1024, False)}).cuda()
        try:
            raise ValueError(secret, tensor(16))
        except ValueError:
            refuse()
    """

    node.python(job(node, source))

    assert holders(node) == {
        "by_user[*]": 12, "by_token[*]": 6, "by_many[*][*]": 38, "by_long[*]": 12, "holder.*": 14,
        "model": 4, "sys.exc_info()": 16,
    }  # fmt: skip
    assert "canary" not in json.dumps(node.trace())
    assert "4111111111111111" not in json.dumps(node.trace())


def test_a_census_that_cannot_get_the_gil_gives_up(node):
    """The other thread takes the GIL when PyTorch lets go of it, and keeps it until it is told."""
    spin = """
        #include <unistd.h>
        void spin(void) { for (int i = 0; i < 30000 && access("stop", F_OK); i++) usleep(10000); }
    """
    source = f"""
        import ctypes
        kept, ready = tensor(100), threading.Event()
        spin = ctypes.PyDLL("{node.compile(spin, "-shared", cuda=False)}").spin
        sys.setswitchinterval(100)
        threading.Thread(target=lambda: ready.wait() and spin()).start()
        ready.set()
        sum(range(5_000_000))
        refuse()
        print("went on")
    """

    running = node.start_python(job(node, source))
    wait_until(lambda: censuses(node), "the census's line")
    node.write("stop", "")

    assert (running.wait().stdout, running.stderr) == ("went on\n", "")
    assert [each["problem"] for each in censuses(node)] == ["busy"]


def test_other_threads_change_containers_and_fork_meanwhile(node):
    source = """
        table, items, kept, statuses = {}, [], [], []
        def churn():
            for number in range(3000):
                table[number] = [number]
                items.append({number})
            table.clear()
            items.clear()
        def fork():
            if not (child := os.fork()):
                os._exit(0 if gc.isenabled() else 1)
            statuses.append(os.waitpid(child, 0)[1])
        def repeat(work):
            while len(kept) < 9:
                work()
        sys.setswitchinterval(0.0002)
        threads = [threading.Thread(target=repeat, args=[work]) for work in (churn, fork)]
        [thread.start() for thread in threads]
        repeat(lambda: (kept.append(tensor(50)), refuse()))
        [thread.join() for thread in threads]
        assert set(statuses) == {0} and gc.isenabled()
    """

    assert node.run(node.interpreter, "-Wignore", job(node, source)).stderr == ""

    assert {None} <= {each.get("problem") for each in censuses(node)} <= {None, "busy"}


def test_a_request_during_the_capture_of_a_graph_does_not_spoil_it(node):
    source = """
        weights, graph = tensor(100), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = weights * 2
            print("capturing")
            input()
        graph.replay()
        torch.cuda.synchronize()
    """
    running = node.start_python(job(node, source)).wait_for("capturing")

    node.run(GPUWATCH, "census", node.trace_dir, record=False)
    running.send()

    assert running.wait().stderr == ""
    assert holders(node).items() >= {"weights": 100, "result": 100}.items()


def test_a_heap_that_is_too_large_gets_a_partial_answer_in_time(node):
    source = """
        gc.disable()
        heap, near = [[n] for n in range(4_000_000)], tensor(100)
        heap[2_000_000].append(tensor(200))
        start = time.monotonic()
        refuse()
        sum(range(10))
        print(time.monotonic() - start)
        os._exit(0)
    """

    done = node.python(job(node, source))

    # The margin is for a busy machine. `scripts/bench` measures the pause itself.
    assert float(done.stdout) < LONGEST_WAIT + 1.5
    assert holders(node) == {"near": 100}
    assert node.report()["censuses"][0]["complete"] is False
    assert "partial" in node.report_text()


def test_ctrl_c_during_a_census_reaches_the_job(node):
    source = """
        gc.disable()
        heap, kept = [[n] for n in range(1_000_000)], tensor(100)
        heap[0].append(tensor(100))
        print("ready")
        refuse()
        for _ in range(6000):
            time.sleep(0.01)
    """
    running = node.start_python(job(node, source)).wait_for("ready")

    wait_until(lambda: censuses(node) or "gpuwatch-census" in threads_of(running), "the census")
    os.kill(running.pid, signal.SIGINT)

    assert running.wait(-signal.SIGINT).stderr.endswith("KeyboardInterrupt\n")
    assert holders(node)["kept"] == 100


def threads_of(process):
    try:
        return [it.read_text().strip() for it in Path(f"/proc/{process.pid}/task").glob("*/comm")]
    except OSError:
        return []  # One has ended while they were being listed.


def test_python_shuts_down_while_a_census_waits_for_the_gil(node):
    """The job keeps the GIL from before the request until it has begun to shut down."""
    source = """
        import ctypes
        kept, pause = tensor(100), ctypes.PyDLL(None).usleep
        sys.setswitchinterval(100)
        print("ready")
        pause(1_500_000)
        sys.exit(7)
    """
    running = node.start_python(job(node, source)).wait_for("ready")

    node.run(GPUWATCH, "census", node.trace_dir, record=False, status=None)

    assert running.wait(7).stderr == ""
    assert node.report().process(pid=running.pid)["exit_status"] == 7
