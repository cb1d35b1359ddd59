"""Findings about processes and their host: deaths, forks and contexts that could not open."""

import signal

import pytest

from harness import GiB, MiB, line_of, wait_until

STATE_BOUND = 64 * MiB

# Makes this process's later forks fail with ENOMEM, as under strict overcommit, but no threads.
REFUSE_FORKS = """
    #include <errno.h>
    #include <linux/filter.h>
    #include <linux/sched.h>
    #include <linux/seccomp.h>
    #include <stddef.h>
    #include <sys/prctl.h>
    #include <sys/syscall.h>

    int refuse_forks(void) {
        struct sock_filter steps[] = {
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
            BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_clone, 0, 3),
            BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
            BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, CLONE_VM, 1, 0),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOMEM),
            BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        };
        struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
        return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
    }
"""


@pytest.mark.torch
def test_a_rank_killed_in_mid_step_is_reported_with_its_last_state(node):
    """The last batch is larger, so the rank dies while it is taking new memory."""
    script = node.script("""
        import os, signal, time, torch
        rank = int(os.environ["LOCAL_RANK"])
        torch.cuda.set_device(rank)
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(300))).cuda()
        for step in range(4):
            x = model(torch.randn(40000 if step == 3 else 64, 64, device="cuda"))  # forward
            if step == 3 and rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if step == 3:
                open("rank-0-waits", "w").close()
                signal.pause()
            x.mean().backward()
            while step == 2 and rank == 1 and not os.path.exists("rank-0-waits"):
                time.sleep(0.01)
    """)
    node.configure(gpus=2).torchrun(script, nproc=2, status=1)
    report, books = node.report(), node.books()
    assert report.problems == [("killed", None)]
    (killed,) = (f for f in report.findings("killed") if f["severity"] != "note")
    assert killed["ranks"] == [1]
    victim = report.process(rank=1)
    assert victim["end"] == "killed"
    truth = books.account(victim["pid"], 1).live_bytes
    assert truth > 2 * GiB
    assert abs(victim["gpus"][0]["live_bytes"] - truth) <= STATE_BOUND
    assert f"{script.name}:{line_of(script, 'forward')}" in node.report_text()


def test_the_last_state_is_within_the_bound_however_fast_memory_moved(node):
    job = node.python(
        """
        import os, signal, minicuda as cuda
        for _ in range(20000):
            cuda.free(cuda.alloc(4096))
        for _ in range(7001):
            cuda.alloc(cuda.MiB)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        status=-signal.SIGKILL,
    )
    report = node.report()
    assert report.finding("killed")["pids"] == [job.pid]
    assert abs(report.process(pid=job.pid)["gpus"][0]["live_bytes"] - 7001 * MiB) <= STATE_BOUND


def test_a_fork_refused_for_memory_is_reported_with_the_hosts_figures(node):
    library = node.compile(node.write("filter.c", REFUSE_FORKS), "-shared", cuda=False)
    script = node.script(f"""
        import ctypes, os, sys, minicuda as cuda
        cuda.launch()
        for worker in range(32):
            if worker == 5:
                assert ctypes.CDLL("{library}").refuse_forks() == 0
            if os.fork() == 0:  # fork
                os.read(os.pipe()[0], 1)
    """)
    job = node.python(script, status=1)
    assert "Cannot allocate memory" in job.stderr
    report = node.report()
    assert [id for id, _ in report.problems] == ["fork-failed"]
    finding = report.finding("fork-failed")
    assert finding["cause"] != "process-limit"
    assert (finding["pids"], finding["site"]["line"]) == ([job.pid], line_of(script, "fork"))
    (failed,) = (line for line in node.trace() if line["ev"] == "fork" and line["errno"])
    with open("/proc/sys/vm/overcommit_memory") as setting:
        assert failed["host"]["overcommit_mode"] == int(setting.read())
    assert failed["host"]["children"] == 5
    assert failed["host"]["virtual_bytes"] > failed["host"]["resident_bytes"] > MiB
    assert "overcommit" in node.report_text()


def test_a_child_that_calls_the_driver_after_a_fork_gets_all_three_lines(node):
    script = node.script("""
        import os, minicuda as cuda
        cuda.device_count()  # initialises
        if os.fork() == 0:  # forks
            cuda.set_device(0)  # calls
        else:
            assert os.wait()[1] != 0
    """)
    node.python(script)
    report = node.report()
    assert report.problems == [("cuda-after-fork", None)]
    text = node.report_text()
    for marker in ("initialises", "forks", "calls"):
        assert f"{script.name}:{line_of(script, marker)}" in text


def test_a_context_that_does_not_fit_names_its_line_and_who_filled_the_gpu(node):
    node.configure(gpus=1)
    holder = node.start_python(
        """
        import sys, minicuda as cuda
        cuda.alloc(cuda.mem_info()[0] - 100 * cuda.MiB)
        print("full")
        sys.stdin.read()
        """,
        record=False,
    ).wait_for("full")
    script = node.script("""
        import minicuda as cuda
        cuda.set_device(0)  # refused
    """)
    job = node.python(script, status=1)
    report = node.report()
    assert [id for id, _ in report.problems] == ["context-failed"]
    finding = report.finding("context-failed")
    assert (finding["pids"], finding["site"]["line"]) == ([job.pid], line_of(script, "refused"))
    assert f"process {holder.pid}" in node.report_text()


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
