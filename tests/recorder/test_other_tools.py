"""Tools that replace parts of the C library, and cannot serve every call at every moment."""

import pytest

from harness import LIBRARY, MiB, need

from .support import (
    WORK,
    WORK_TOTALS,
    beside,
    either_order,
    ending,
    preloading,
    tiny_driver,
    totals,
)

PROGRAM = """
    #include <unistd.h>
    #include "driver.h"
    int main(int count, char **_) {
        CUdeviceptr block;
        if (count > 1) use_device(0), cuMemAlloc_v2(&block, MiB), cuMemAlloc_v2(&block, MiB << 20);
        usleep(count > 1 ? 200000 : 0);
        puts("done");
    }
"""


def assert_unharmed(node, job, uses_cuda):
    assert (job.stdout, job.stderr) == ("done\n", "")
    if uses_cuda:
        assert (totals(node.trace())["live"], ending(node.trace())) == (MiB, ("exit", 0))


@pytest.mark.parametrize("way", ["off", "no CUDA", "CUDA", "its runtime first", "static"])
def test_thread_sanitizer(node, way):
    flags = ["-static-libtsan"] * (way == "static")
    program = node.compile(PROGRAM, "-fsanitize=thread", *flags)
    runtime = node.run("cc", "-print-file-name=libtsan.so", record=False).stdout.strip()
    env = {"GPUWATCH": "off" if way == "off" else "on"}
    env |= preloading(runtime, LIBRARY) if way == "its runtime first" else {}
    # The simulated driver's locks are Rust's, which the sanitizer cannot see.
    env["TSAN_OPTIONS"] = "ignore_noninstrumented_modules=1"
    uses_cuda = way not in ("off", "no CUDA")

    # It needs the addresses that older kernels give.
    job = node.run("setarch", "-R", program, *["cuda"] * uses_cuda, env=env)

    assert_unharmed(node, job, uses_cuda)


@pytest.mark.parametrize("uses_cuda", [False, True])
def test_valgrind(node, uses_cuda):
    job = node.run(need("valgrind"), "-q", node.compile(PROGRAM), *["cuda"] * uses_cuda)

    assert_unharmed(node, job, uses_cuda)


@either_order
def test_faketime(node, ours):
    program, env = node.compile(PROGRAM), beside(need("faketime"), ours) | {"FAKETIME": "-400d"}

    job = node.run(program, "cuda", env=env)

    assert_unharmed(node, job, uses_cuda=True)
    written = node.trace_files()[0].stat().st_mtime
    assert node.trace()[0]["unix_us"] / 1e6 == pytest.approx(written, abs=60)


@either_order
def test_fakeroot(node, ours):
    order = f"{LIBRARY}:$LD_PRELOAD" if ours == "first" else f"$LD_PRELOAD:{LIBRARY}"
    shell = f'LD_PRELOAD={order} exec "$0" cuda'

    job = node.run(need("fakeroot"), "sh", "-c", shell, node.compile(PROGRAM), record=False)

    assert_unharmed(node, job, uses_cuda=True)


@either_order
def test_a_malloc_logger_with_a_descriptor_of_its_own(node, ours):
    logger = """
        #include <fcntl.h>
        #include <stdlib.h>
        #include <unistd.h>
        void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), __libc_free(void *);
        static int file = -1;
        __attribute__((constructor)) static void start(void) { file = creat("log", 0600); }
        static void note(void) { if (file >= 0 && write(file, "m", 1) != 1) abort(); }
        void *malloc(size_t bytes) { return note(), __libc_malloc(bytes); }
        void *calloc(size_t count, size_t each) { return note(), __libc_calloc(count, each); }
        void free(void *block) { if (block) note(), __libc_free(block); }
    """
    refusal = "cuda.status('cuMemAlloc_v2', bytes(8), 1 << 40)"

    job = node.python(WORK + refusal, env=beside(node.compile(logger, "-shared", cuda=False), ours))

    assert (job.stdout, job.stderr, totals(node.trace())) == ("done\n", "", WORK_TOTALS)
    assert (node.dir / "log").stat().st_size > 100


def test_descriptors_replaced_just_after_the_first_context(node):
    """`dup2` fails with EBUSY onto a number that another thread is in the middle of opening.

    This NVML opens files only as it starts. The simulator's would at every survey.
    """
    nvml = """
        #include <fcntl.h>
        #include <unistd.h>
        int nvmlInit_v2(void) {
            for (int i = 0; i < 20000; i++) close(open("/dev/null", O_RDONLY));
            return close(creat("started", 0600));
        }
    """
    (node.dir / "nvml").mkdir()
    node.compile(nvml, "-shared", cuda=False).rename(node.dir / "nvml/libnvidia-ml.so.1")
    source = """
        #define _GNU_SOURCE
        #include <time.h>
        #include <unistd.h>
        #include "driver.h"
        int main(void) {
            use_device(0);
            CHECK(access("started", F_OK));
            while (clock() < CLOCKS_PER_SEC / 5) {
                for (int file = 3; file < 8; file++) close(file);
                for (int file = 3; file < 8; file++) CHECK(dup2(0, file) != file);
            }
        }
    """

    path = f"{node.dir}/nvml:{node.env()['LD_LIBRARY_PATH']}"

    assert node.run(node.compile(source), env={"LD_LIBRARY_PATH": path}).stderr == ""


def test_a_string_of_putenvs_that_is_unmapped_later(node):
    source = """
        #include <string.h>
        #include <sys/mman.h>
        #include "driver.h"
        int main(void) {
            char *text = mmap(0, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            CUdeviceptr block;
            putenv(strcpy(text + 4090, "RANK=0000003"));
            use_device(0);
            munmap(text + 4096, 4096);
            cuMemAlloc_v2(&block, MiB), cuMemAlloc_v2(&block, MiB << 20);
            clearenv();
        }
    """

    node.run(node.compile(source), env=tiny_driver(node))

    assert node.trace()[0]["rank"] == 3
