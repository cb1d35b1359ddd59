"""Each wait of docs/safety.md, with several threads in it at once."""

import time

import pytest

from harness import LIBRARY, ROOT

from .support import LONGEST_WAIT, bad_disk, lines, preloading

THREADS = """
import ctypes, os, sys, time, minicuda as cuda
from concurrent.futures import ThreadPoolExecutor
def refused():
    assert cuda.status("cuMemAlloc_v2", bytes(8), 1 << 40) == 2
def context():
    cuda.call("cuCtxDestroy_v2", cuda.result("cuCtxCreate_v2", 0, 0))
def large_block():
    cuda.alloc(100 * cuda.MiB)
def fork():
    os.waitpid(os.fork() or os._exit(0), 0)
def failed_exec():
    assert ctypes.CDLL(None).execv(b"/absent", (ctypes.c_char_p * 2)(b"absent")) == -1
def timed(number):
    time.sleep(number / 20)
    cuda.set_device(0)
    start = time.monotonic()
    for _ in range(10):
        globals()[sys.argv[1]]()
    return time.monotonic() - start
cuda.init()
if sys.argv[2] == "later":
    cuda.set_device(0)
os.environ["SLOW"] = "1"
with ThreadPoolExecutor(6) as pool:
    print(max(pool.map(timed, range(6))), time.monotonic())
"""
SLOW_NVML = """
    #include <stdlib.h>
    #include <unistd.h>
    int nvmlInit_v2(void) { return 0; }
    int nvmlDeviceGetHandleByUUID(void) { return usleep(getenv("SLOW") ? %d : 0), 1; }
"""


def assert_bounded(node, event, when, env, waits):
    """Unbounded, the 60 events would wait 15 s or more. A second is allowed for a busy machine."""
    job = node.python(THREADS, event, when, env=env)

    ended = time.monotonic()
    longest, last_statement = map(float, job.stdout.split())
    assert longest < waits * LONGEST_WAIT + 1
    assert ended - last_statement < 2 * LONGEST_WAIT + 1


@pytest.mark.parametrize("fault", ["stalls", "slow"])
@pytest.mark.parametrize("event", ["refused", "context", "large_block", "fork"])
def test_a_bad_disk(node, event, fault):
    assert_bounded(node, event, "later", bad_disk(node, fault), waits=1)


def test_execs_that_fail_on_a_stalled_disk(node):
    assert_bounded(node, "failed_exec", "later", bad_disk(node, "stalls"), waits=1)


@pytest.mark.parametrize("fault", ["stalls", "slow"])
def test_threads_that_all_end_the_process(node, fault):
    source = """
        import ctypes, threading, time, minicuda as cuda
        for _ in range(3):
            cuda.alloc(100 * cuda.MiB)
        print(time.monotonic())
        for _ in range(6):
            threading.Thread(target=ctypes.CDLL(None)._exit, args=[3]).start()
    """

    job = node.python(source, env=bad_disk(node, fault), status=3)

    assert time.monotonic() - float(job.stdout) < LONGEST_WAIT + 1


@pytest.mark.parametrize("seconds", [0.4, 12])
@pytest.mark.parametrize(("event", "when"), [("refused", "later"), ("fork", "at once")])
def test_a_slow_nvml(node, event, when, seconds):
    (node.dir / "nvml").mkdir()
    slow = node.compile(SLOW_NVML % (seconds * 1e6), "-shared")
    slow.rename(node.dir / "nvml/libnvidia-ml.so.1")
    path = f"{node.dir}/nvml:{node.env()['LD_LIBRARY_PATH']}"

    assert_bounded(node, event, when, {"LD_LIBRARY_PATH": path}, waits=1)


def test_a_slow_census(node):
    """Six threads are refused at once, and two launch. Each census has more than it can look at."""
    source = f"""
        import gc, os, sys, threading, time, minicuda as cuda
        from concurrent.futures import ThreadPoolExecutor
        sys.path.insert(0, "{ROOT}/tests/programs")
        from little_torch import Tensor, refuse
        def timed(number):
            cuda.set_device(0)
            together.wait()
            start = time.monotonic()
            kept.append(Tensor(100))
            refuse() if number < 6 else cuda.launch(1)
            return time.monotonic() - start
        gc.disable()
        kept, together = [], threading.Barrier(8)
        heap = [[Tensor(100)], *([[]] for _ in range(2_000_000))]
        print(max(ThreadPoolExecutor(8).map(timed, range(8))))
        os._exit(0)
    """
    c10 = node.compile(ROOT / "tests/programs/little_c10.c", "-shared", cuda=False)

    job = node.run(node.interpreter, "-B", node.script(source), env=preloading(LIBRARY, c10))

    assert float(job.stdout) < LONGEST_WAIT + 1
    outcomes = {(each["problem"], each["complete"]) for each in lines(node.trace(), "census")}
    # A thread that is refused late may find the time for censuses spent, and not one under way.
    assert {(None, False)} < outcomes <= {(None, False), ("busy", False), ("budget", False)}


def test_the_guards_message_to_a_full_pipe(node):
    source = """
        import contextlib, os, time, minicuda as cuda
        from concurrent.futures import ThreadPoolExecutor
        reader, writer = os.pipe2(os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            while os.write(writer, bytes(4096)):
                pass
        os.set_blocking(writer, True)
        os.dup2(writer, 2)
        cuda.set_device(0)
        start = time.monotonic()
        list(ThreadPoolExecutor(6).map(cuda.result, ["cuDevicePrimaryCtxRetain"] * 6, range(1, 7)))
        print(time.monotonic() - start)
    """

    job = node.configure(gpus=7).python(source, env={"GPUWATCH_GUARD": "warn"})

    assert float(job.stdout) < 1 + 2
    assert len(lines(node.trace(), "guard")) == 6


def test_the_guard_reads_no_file_on_the_jobs_thread(node):
    stall = """
        #include <fcntl.h>
        #include "divert.h"
        int faulty_open64(const char *path, int flags, int mode) {
            while (strstr(path, ".so")) pause();
            return open64(path, flags, mode);
        }
        DIVERT(open64)
    """
    shim = node.compile(stall, "-shared", "-D_GNU_SOURCE", cuda=False)
    source = "import minicuda as cuda; cuda.set_device(0); cuda.set_device(1)"

    job = node.python(
        source, env=preloading(LIBRARY, shim) | {"GPUWATCH_GUARD": "warn"}, timeout=20
    )

    assert "on a second GPU" in job.stderr
