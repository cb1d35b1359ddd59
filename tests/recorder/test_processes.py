"""Forks, new programs, and the ways in which a process ends."""

import os
import signal

import pytest

from harness import LIBRARY, MiB, need

from .support import (
    PROGRAMS,
    WORK,
    WORK_TOTALS,
    ending,
    lines,
    preloading,
    program,
    tiny_driver,
    totals,
    trace_of,
)  # fmt: skip

PYTHONS = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.13t", "3.14t"]

PRELUDE = """
    #define _GNU_SOURCE
    #include <errno.h>
    #include <pthread.h>
    #include <signal.h>
    #include <spawn.h>
    #include <stdatomic.h>
    #include <sys/time.h>
    #include <sys/wait.h>
    #include <unistd.h>
    #include "driver.h"

    static inline CUdeviceptr allocate(size_t bytes) {
        CUdeviceptr address;
        CHECK(cuMemAlloc_v2(&address, bytes));
        return address;
    }
"""


def fork_storm(node, forks, env):
    job = node.run(program(node, "fork_storm"), forks, env=tiny_driver(node) | env)

    assert job.stderr == ""
    parent, pairs = trace_of(node, job), int(job.stdout)
    assert pairs > 0
    assert (totals(parent)["allocations"], totals(parent)["frees"]) == (pairs, pairs)
    children = [trace for trace in node.traces() if trace[0]["pid"] != job.pid]
    assert len(children) == forks // 100
    for child in children:
        assert child[0]["forked_from"]["pid"] == job.pid
        assert totals(child) == {"allocations": 1, "frees": 1, "live": 0, "peak": MiB}
        assert ending(child) == ("immediate", 7)


def test_thousands_of_forks_while_other_threads_are_inside_hooks(node):
    fork_storm(node, 3000, {})


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc"])
def test_forks_beside_an_allocator_with_fork_handlers(node, allocator, ours_first):
    order = [LIBRARY, need(allocator)]
    fork_storm(node, 300, preloading(*(order if ours_first else reversed(order))))


STARTS = {
    "vfork and exec": 'if ((child = vfork()) == 0) execv("/bin/sh", command);',
    "vfork and _exit": "if ((child = vfork()) == 0) _exit(7);",
    "posix_spawn": 'CHECK(posix_spawn(&child, "/bin/sh", NULL, NULL, command, environ));',
    "fork and exec": 'if ((child = fork()) == 0) execvp("sh", command);',
    "fork and exit": "if ((child = fork()) == 0) exit(7);",
}


@pytest.mark.parametrize("start", STARTS)
def test_vfork_and_posix_spawn_leave_the_parents_trace_alone(node, start):
    source = f"""{PRELUDE}
    char *command[] = {{"sh", "-c", "exit 7", NULL}};
    int main(void) {{
        use_device(0);
        for (volatile int i = 0; i < 50; i++) {{
            pid_t child;
            int status;
            allocate(MiB);
            {STARTS[start]}
            CHECK(waitpid(child, &status, 0) != child || status != 7 << 8);
        }}
    }}
    """

    assert node.run(node.compile(source)).stderr == ""

    trace = node.trace()
    assert [(line["how"], line["status"]) for line in lines(trace, "exit")] == [("exit", 0)]
    assert [line["status"] for line in lines(trace, "child")] == [7] * 50
    assert totals(trace)["live"] == 50 * MiB


WORDS = '"sh", "-c", "echo $0 $@ $MARK", "1", "2", "3", "4", "5", "6", "7", "8", NULL'
EXECS = {
    "execl": f'putenv(env[0]); execl("/bin/sh", {WORDS})',
    "execlp": f'putenv(env[0]); execlp("sh", {WORDS})',
    "execle": f'execle("/bin/sh", {WORDS}, env)',
    "execv": 'putenv(env[0]); execv("/bin/sh", words)',
    "execvp": 'putenv(env[0]); execvp("sh", words)',
    "execve": 'execve("/bin/sh", words, env)',
    "execvpe": 'execvpe("sh", words, env)',
    "fexecve": 'fexecve(fileno(fopen("/bin/sh", "r")), words, env)',
}


@pytest.mark.parametrize("call", EXECS)
def test_exec_passes_every_argument_and_ends_the_trace(node, call):
    source = f"""{PRELUDE}
    char *words[] = {{{WORDS}}}, *env[] = {{"MARK=mark", NULL}};
    int main(void) {{ use_device(0); allocate(MiB); {EXECS[call]}; return 1; }}
    """

    assert node.run(node.compile(source)).stdout == "1 2 3 4 5 6 7 8 mark\n"
    assert (totals(node.trace())["live"], ending(node.trace())) == (MiB, ("exec", None))


def test_exec_of_another_cuda_program_starts_another_trace(node):
    second = node.script(WORK)

    node.python(f"{WORK}import os, sys\nos.execv(sys.executable, [sys.executable, '{second}'])")

    assert sorted(ending(trace)[0] for trace in node.traces()) == ["exec", "exit"]
    assert [totals(trace) for trace in node.traces()] == [WORK_TOTALS] * 2


def test_a_failed_exec_is_not_the_end(node):
    job = node.start_python("""
        import os, sys, minicuda as cuda
        cuda.alloc(cuda.MiB)
        try:
            os.execvp("no-such-program", ["no-such-program"])
        except FileNotFoundError:
            cuda.alloc(100 * cuda.MiB)
            print("still here")
        sys.stdin.read()
    """).wait_for("still here")

    job.kill()

    report = node.report()
    assert report.process(pid=job.pid)["end"] == "killed"
    report.assert_matches(node.books())


@pytest.mark.parametrize("call", ["_exit", "_Exit", "quick_exit"])
def test_an_exit_that_runs_no_handlers(node, call):
    source = f"{PRELUDE}int main(void) {{ use_device(0); allocate(MiB); {call}(3); }}"

    node.run(node.compile(source), status=3)

    assert (totals(node.trace())["live"], ending(node.trace())) == (MiB, ("immediate", 3))


# Each way out of a signal handler, and the last line that it must leave.
WAYS_OUT = {
    "_exit": ("_exit(7)", ("immediate", 7)),
    "quick_exit": ("quick_exit(7)", ("immediate", 7)),
    "exit": ("exit(7)", ("exit", 7)),
    "execl": ('execl("/bin/sh", "sh", "-c", "exit 7", NULL)', ("exec", None)),
}
ways_out = pytest.mark.parametrize(("leave", "last_line"), WAYS_OUT.values(), ids=WAYS_OUT)


@ways_out
def test_exit_and_wait_in_a_signal_handler_that_interrupts_a_hook(node, leave, last_line):
    source = f"""{PRELUDE}
    static void leave(int signal) {{ waitpid(-1, NULL, WNOHANG); {leave}; }}
    int main(void) {{
        for (int run = 0; run < 12; run++) {{
            if (fork() != 0) continue;
            use_device(0);
            signal(SIGVTALRM, leave);
            struct itimerval soon = {{.it_value = {{0, 5000 * run + 1}}}};
            setitimer(ITIMER_VIRTUAL, &soon, NULL);
            for (;;) CHECK(cuMemFree_v2(allocate(4096)));
        }}
        for (int status; wait(&status) > 0;) CHECK(status ^ 7 << 8);
    }}
    """

    node.run(node.compile(source), env=tiny_driver(node))

    assert [ending(trace) for trace in node.traces()] == [last_line] * 12


@ways_out
def test_exit_in_a_signal_handler_while_the_recorder_is_inside_malloc(node, leave, last_line):
    """The recorder allocates under its locks, which the writer thread then never gets."""
    source = f"""{PRELUDE}
    #include "divert.h"
    static __thread int countdown;
    static void *faulty_malloc(size_t bytes) {{
        if (countdown && !--countdown) raise(SIGUSR1);
        return malloc(bytes);
    }}
    DIVERT(malloc)
    static void leave(int signal) {{ {leave}; }}
    int main(void) {{
        for (int run = 1; run <= 80; run++) {{
            if (fork() != 0) continue;
            use_device(0);
            signal(SIGUSR1, leave);
            countdown = run;
            for (;;) CHECK(cuMemFree_v2(allocate(100 * MiB)));
        }}
        for (int status; wait(&status) > 0;) CHECK(status ^ 7 << 8);
    }}
    """

    node.run(node.compile(source), env=tiny_driver(node))

    assert [ending(trace) for trace in node.traces()] == [last_line] * 80


def test_children_collected_in_a_signal_handler_that_interrupts_a_hook(node):
    source = f"""{PRELUDE}
    static atomic_int collected;
    static void collect(int signal) {{
        int before = errno;
        while (waitpid(-1, NULL, WNOHANG) > 0) collected++;
        errno = before;
    }}
    int main(void) {{
        use_device(0);
        signal(SIGCHLD, collect);
        for (int child = 1; child <= 100; child++) {{
            if (fork() == 0) _exit(7);
            while (collected < child - 10) CHECK(cuMemFree_v2(allocate(4096)));
        }}
        while (collected < 100) CHECK(cuMemFree_v2(allocate(4096)));
    }}
    """

    node.run(node.compile(source), env=tiny_driver(node))

    assert [line["status"] for line in lines(node.trace(), "child")] == [7] * 100


@pytest.mark.parametrize("started", ["before", "only then"])
def test_calls_from_atexit_handlers_and_destructors(node, started):
    source = f"""{PRELUDE}
    static void handler(void) {{ use_device(0); allocate(MiB); }}
    __attribute__((destructor)) static void destructor(void) {{ allocate(2 * MiB); }}
    int main(void) {{
        atexit(handler);
        if ({int(started == "before")}) use_device(0);
        return 3;
    }}
    """

    node.run(node.compile(source), status=3)

    assert (totals(node.trace())["live"], ending(node.trace())) == (3 * MiB, ("exit", 3))


def test_calls_from_a_constructor_that_runs_before_ours(node):
    early = f"""{PRELUDE}
    __attribute__((constructor)) static void early(void) {{ use_device(0); allocate(MiB); }}
    """

    node.run("true", env=preloading(LIBRARY, node.compile(early, "-shared")))

    assert (totals(node.trace())["live"], ending(node.trace())) == (MiB, ("exit", 0))


@pytest.mark.parametrize("trace", ["written", "unwritable, with the guard on"])
def test_a_main_thread_that_leaves_by_pthread_exit(node, trace):
    """The process ends with its last thread, and ours must not keep it alive."""
    source = f"""{PRELUDE}
    static void *work(void *context) {{
        CHECK(cuCtxSetCurrent(context));
        allocate(MiB);
        printf("buffered");
        return NULL;
    }}
    int main(void) {{
        pthread_t thread;
        pthread_create(&thread, NULL, work, use_device(0));
        pthread_exit(NULL);
    }}
    """
    env = {} if trace == "written" else {"GPUWATCH_DIR": "/dev/null/x", "GPUWATCH_GUARD": "warn"}

    assert node.run(node.compile(source), env=env, timeout=60).stdout == "buffered"

    if trace == "written":
        assert (totals(node.trace())["live"], ending(node.trace())) == (MiB, ("exit", 0))


@pytest.mark.parametrize("version", PYTHONS)
def test_daemon_threads_that_allocate_while_python_shuts_down(node, version):
    """Set TESTS_SHUTDOWNS for a longer sweep."""
    count = int(os.environ.get("TESTS_SHUTDOWNS", "25"))
    helper = program(node, "daemon_helper", "-shared")
    python = [need(f"python{version}"), "-IS", PROGRAMS / "daemon_shutdowns.py"]

    job = node.run(*python, helper, count, env=tiny_driver(node))

    assert (job.stdout.split(), job.stderr) == (["7"] * count, "")
    texts = [path.read_text() for path in node.trace_files()]
    assert len(texts) == count
    assert all('"function":"churn","file":' in text and '"ev":"exit"' in text for text in texts)


@pytest.mark.parametrize("step", [1, 7, 63, 65])
def test_sigkill_leaves_the_last_state_within_64_mib(node, step):
    """The first loop uses up the budget for lines of their own."""
    job = node.python(
        f"""
        import os, signal, minicuda as cuda
        for _ in range(3000):
            cuda.free(cuda.alloc(512))
        for _ in range(1000 // {step}):
            cuda.alloc({step} * cuda.MiB)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        status=-signal.SIGKILL,
    )

    process = node.report().process(pid=job.pid)
    assert process["end"] == "killed"
    assert 0 <= 1000 // step * step * MiB - process["gpus"][0]["live_bytes"] <= 64 * MiB


def test_sigkill_after_a_loop_of_large_blocks_still_shows_a_new_level(node):
    job = node.python(
        """
        import os, signal, minicuda as cuda
        for _ in range(20_000):
            cuda.free(cuda.alloc(200 * cuda.MiB))
        cuda.alloc(1000 * cuda.MiB)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
        status=-signal.SIGKILL,
    )

    assert node.report().process(pid=job.pid)["gpus"][0]["live_bytes"] == 1000 * MiB
    assert len(lines(node.trace(), "sample")) < 1000


def test_exit_in_a_signal_handler_at_any_moment_is_never_called_killed(node):
    source = f"""{PRELUDE}
    static void leave(int signal) {{ exit(0); }}
    int main(void) {{
        for (int run = 0; run < 60; run++) {{
            if (fork() != 0) continue;
            use_device(0);
            signal(SIGALRM, leave);
            ualarm(2000 + run % 13 * 300, 0);
            for (;;) cuMemFree_v2(allocate(4096));
        }}
        for (int status; wait(&status) > 0;) CHECK(status);
    }}
    """

    node.configure(context_mb=8).run(node.compile(source))

    assert [ending(trace) for trace in node.traces()] == [("exit", 0)] * 60


@pytest.mark.parametrize("limit", [0, 300, 2000])
def test_a_file_size_limit_below_the_traces_size_is_not_called_killed(node, limit):
    lower = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"

    job = node.python(WORK + lower)

    assert node.report().process(pid=job.pid)["end"] in ("exited", "unknown")
    assert lines(node.trace(), "init")
    assert node.report().problems == []


def test_sigkill_in_the_middle_of_a_write_is_called_killed(node):
    half = """
        #include <signal.h>
        #include "divert.h"
        ssize_t faulty_write(int file, const char *data, size_t bytes) {
            if (!memmem(data, bytes, "77777777", 8)) return write(file, data, bytes);
            return write(file, data, bytes - 20), kill(getpid(), SIGKILL);
        }
        DIVERT(write)
    """
    env = preloading(LIBRARY, node.compile(half, "-shared", "-D_GNU_SOURCE", cuda=False))

    node.python(WORK + "cuda.alloc(77777777)", env=env, status=-signal.SIGKILL)

    assert not node.trace_files()[0].read_text().endswith("\n")
    assert node.report("--fail-on", "error", status=1).problems == [("killed", None)]


@pytest.mark.parametrize("nvml", ["present", "absent"])
def test_memory_from_before_an_exec_is_gone(node, nvml):
    script = node.script("""
        import os, sys, minicuda as cuda
        cuda.alloc(1000 * cuda.MiB)
        if len(sys.argv) == 1:
            os.execv(sys.executable, [sys.executable, *sys.argv, "again"])
        cuda.alloc(3500 * cuda.MiB)
    """)

    node.configure(gpus=1, memory_mb=4096, **{"nvml": nvml} if nvml == "absent" else {})
    node.python(script, status=1)

    report = node.report()
    [finding] = report.findings()
    owners = {row["kind"] for row in finding["evidence"]["ledger"]["rows"] if row["bytes"]}
    assert not owners & {"job-process", "outside-process"}
    assert [one["outcome"] for one in report["run"]["attempts"]] == ["finished", "failed"]
    assert report["gpus"][0]["peak_bytes"] == 1000 * MiB
