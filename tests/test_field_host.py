"""Trouble on the host's side, as people have reported it in public bug trackers.

Each job sees a made-up cgroup, /dev/shm or /proc/meminfo in a mount namespace of its own.
"""

import pytest

from harness import GiB, MiB, line_of, wait_until
from harness.sandbox import cgroup, sandbox
from test_host_side import REFUSE_FORKS


@pytest.mark.parametrize("gib", [1, 7], ids=["modest", "most-of-the-limit"])
def test_pinned_buffers_far_larger_than_asked_for(node, gib):
    """sgl-project/sglang#37285. A size just above a power of two is rounded up to the next."""
    script = node.script(f"""
        import minicuda as cuda
        def pinned_buffer(size):
            return cuda.alloc_pinned(1 << (size - 1).bit_length())  # pins
        cache = [pinned_buffer(cuda.GiB // 2 + 1) for layer in range({gib})]
        cuda.launch(100)
    """)
    node.run(*sandbox(over=cgroup(node, limit=8 * GiB, used=GiB)), node.interpreter, script)
    report = node.report()
    assert report.problems == ([] if gib == 1 else [("host-memory", "pinned")])
    if gib > 1:
        finding = report.finding("host-memory")
        assert (finding["bytes"], finding["site"]["line"]) == (7 * GiB, line_of(script, "pins"))


@pytest.mark.parametrize("shm_mb", [64, 1024], ids=["dockers-default", "roomy"])
def test_dev_shm_is_too_small(node, shm_mb):
    """NVIDIA/nccl#342. The stand-in for NCCL makes a segment for each of its rings."""
    script = node.script("""
        import os, minicuda as cuda
        cuda.launch(10)
        for ring in range(16):
            segment = os.open(f"/dev/shm/nccl-{ring}", os.O_CREAT | os.O_RDWR)
            os.posix_fallocate(segment, 0, 9637888)
    """)
    job = node.run(*sandbox(shm_mb=shm_mb), node.interpreter, script, status=int(shm_mb == 64))
    report = node.report()
    if shm_mb > 64:
        assert report.problems == []
        return
    assert "No space left on device" in job.stderr
    assert report.problems == [("host-memory", "shared-memory")]
    finding = report.finding("host-memory")
    assert finding["evidence"]["limit_bytes"] == 64 * MiB
    assert "--shm-size" in finding["fix"]


@pytest.mark.parametrize("cache", [0, 3 * GiB], ids=["in-use", "page-cache"])
def test_a_full_cgroup_is_a_warning_unless_page_cache_fills_it(node, cache):
    host = cgroup(node, limit=8 * GiB, used=8 * GiB - 100 * MiB, cache=cache)
    node.run(*sandbox(over=host), node.interpreter, "-c", "import minicuda; minicuda.launch(10)")
    assert node.report().problems == ([] if cache else [("host-memory", "cgroup")])


def test_the_kernel_kills_a_loader_worker(node):
    """tier4/autoware-ml#78. The program plays the kernel: it counts the kill, then makes it."""
    script = node.script(f"""
        import os, pathlib, signal, minicuda as cuda
        cuda.launch(100)
        worker = os.fork()
        if worker == 0:
            signal.pause()
        pathlib.Path("cgroup/memory.current").write_text("{8 * GiB - MiB}")
        pathlib.Path("cgroup/memory.events").write_text("oom 1\\noom_kill 1\\n")
        os.kill(worker, signal.SIGKILL)
        os.waitpid(worker, 0)
        raise SystemExit(f"DataLoader worker {{worker}} is killed by signal: Killed")
    """)
    host = cgroup(node, limit=8 * GiB, used=2 * GiB)
    job = node.run(*sandbox(over=host), node.interpreter, script, status=1)
    report = node.report()
    assert report.problems == [("killed", None)]
    finding = report.finding("killed")
    assert finding["pids"] == [int(job.stderr.split()[2])]
    assert finding["evidence"]["oom_killer"] is True
    evidence = {"limit_bytes": 8 * GiB, "used_bytes": 8 * GiB - MiB, "oom_kills": 1}
    assert finding["evidence"]["cgroup"] == evidence


def test_fork_fails_with_huge_pages_in_use(node):
    """aws/aws-ofi-nccl#179"""
    meminfo = node.write(
        "meminfo",
        """
        MemTotal:       1100000000 kB
        MemAvailable:    900000000 kB
        SwapTotal:               0 kB
        CommitLimit:     550000000 kB
        Committed_AS:     90000000 kB
        HugePages_Total:      5120
        HugePages_Free:          8
        Hugepagesize:         2048 kB
        """,
    )
    library = node.compile(node.write("filter.c", REFUSE_FORKS), "-shared", cuda=False)
    script = node.script(f"""
        import ctypes, os, minicuda as cuda
        cuda.launch(100)
        assert ctypes.CDLL("{library}").refuse_forks() == 0
        os.fork()  # forks
    """)
    job = node.run(*sandbox(over={"/proc/meminfo": meminfo}), node.interpreter, script, status=1)
    assert "Cannot allocate memory" in job.stderr
    report = node.report()
    assert [id for id, _ in report.problems] == ["fork-failed"]
    assert report.finding("fork-failed")["site"]["line"] == line_of(script, "forks")
    text = node.report_text()
    assert "huge pages" in text
    assert "10.0 GiB" in text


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
