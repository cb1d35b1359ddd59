"""Other preloads, odd drivers and interpreters, and what the library itself links and exports."""

import re
import shutil
import subprocess

import pytest

from harness import LIBRARY, ROOT, MiB, need

from .support import (
    PROGRAMS,
    WORK,
    WORK_TOTALS,
    beside,
    either_order,
    ending,
    library,
    lines,
    notes,
    only_complaint,
    preloading,
    program,
    tiny_driver,
    totals,
)  # fmt: skip


@either_order
@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc"])
def test_another_allocator(node, allocator, ours):
    job = node.python(WORK, env=beside(need(allocator), ours))

    assert (job.stdout, job.stderr) == ("done\n", "")
    assert totals(node.trace()) == WORK_TOTALS


@either_order
def test_a_preload_that_uses_rtld_next(node, ours):
    job = node.run(program(node, "two_routes"), env=beside(library(node, "next_malloc"), ours))

    assert (job.stdout, job.stderr) == ("done\nmalloc hooked 1\n", "")
    assert totals(node.trace()) == WORK_TOTALS


INTERPOSERS = {
    "through RTLD_NEXT": ["-DFROM_HANDLE=0"],
    "through the driver's handle": ["-DFROM_HANDLE=1"],
    "with its own dlsym": ["-DFROM_HANDLE=0", "-DHOOK_DLSYM"],
}


@either_order
@pytest.mark.parametrize("kind", INTERPOSERS)
def test_another_cuda_interposer(node, kind, ours):
    """It sees what it sees alone, and no call is counted twice."""
    other, client = library(node, "interposer", *INTERPOSERS[kind]), program(node, "two_routes")
    alone = node.run(client, env=preloading(other))

    job = node.run(client, env=beside(other, ours))

    assert alone.stdout == f"done\ninterposed {3 if 'dlsym' in kind else 2}\n"
    assert (job.stdout, job.stderr) == (alone.stdout, "")
    if (kind, ours) == ("with its own dlsym", "last"):
        # It asks for the C library's version of `dlsym`, and so goes straight to the driver.
        assert totals(node.trace())["allocations"] in (0, 3)
    else:
        assert totals(node.trace()) == WORK_TOTALS


@pytest.mark.parametrize("second", ["the same file", "a copy"])
def test_our_library_listed_twice(node, second):
    other = LIBRARY if second == "the same file" else shutil.copy(LIBRARY, node.dir / "copy.so")

    job = node.run(program(node, "two_routes"), env=preloading(LIBRARY, other))

    assert (job.stdout, job.stderr) == ("done\n", "")
    assert totals(node.trace()) == WORK_TOTALS
    assert len(lines(node.trace(), "exit")) == 1


def test_opened_by_hand_and_called_from_many_threads(node):
    """Its thread-locals then get their place after the program has started."""
    source = """
        #include <dlfcn.h>
        #include <pthread.h>
        #include "driver.h"
        #define CALL(name, ...) CHECK(((__typeof__(name) *)dlsym(ours, #name))(__VA_ARGS__))
        static void *ours, *context;
        static void *work(void *unused) {
            CUdeviceptr address;
            CALL(cuCtxSetCurrent, context);
            for (int i = 0; i < 10; i++) CALL(cuMemAlloc_v2, &address, 2 * MiB);
            return NULL;
        }
        int main(int count, char **arguments) {
            pthread_t threads[8];
            CHECK(!(ours = dlopen(arguments[1], RTLD_NOW)) || !dlopen("libcuda.so.1", RTLD_NOW));
            CALL(cuInit, 0);
            CALL(cuDevicePrimaryCtxRetain, &context, 0);
            work(NULL);
            for (int i = 0; i < 8; i++) CHECK(pthread_create(&threads[i], NULL, work, NULL));
            for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
            work(NULL);
        }
    """

    job = node.run(node.compile(source, cuda=False), LIBRARY, env=preloading())

    assert job.stderr == ""
    assert totals(node.trace()) == {
        "allocations": 100, "frees": 0, "live": 200 * MiB, "peak": 200 * MiB,
    }  # fmt: skip


@pytest.mark.parametrize("copies", [1, 2])
def test_no_driver(node, copies):
    source = """
        #include <dlfcn.h>
        #include <stdio.h>
        int cuInit(unsigned) __attribute__((weak));
        int main(void) {
            int absent = !dlsym(RTLD_DEFAULT, "cuInit") && dlerror();
            printf("%d %d %d", !dlopen("libcuda.so.1", RTLD_LAZY), absent, cuInit(0));
        }
    """
    libraries = [LIBRARY, shutil.copy(LIBRARY, node.dir / "copy.so")][:copies]
    env = preloading(*libraries) | tiny_driver(node)
    (node.dir / "tiny/libcuda.so.1").write_text("not a library")

    job = node.run(node.compile(source, "-D_GNU_SOURCE", cuda=False), env=env)

    no_device = 100
    assert (job.stdout, job.stderr) == (f"1 1 {no_device}", "")
    assert not node.trace_dir.exists()


def test_a_driver_that_lacks_functions(node):
    job = node.run(program(node, "two_routes"), env=tiny_driver(node))

    assert (job.stdout, job.stderr) == ("done\n", "")
    (gpu,) = node.report().process(pid=job.pid)["gpus"]
    assert (gpu["uuid"], gpu["ordinal"], gpu["contexts_opened"]) == (None, 0, 1)
    assert (gpu["allocations"], gpu["frees"], gpu["live_bytes"]) == (3, 1, 10 * MiB)


def test_a_driver_that_can_only_allocate_and_free(node):
    script = """
        import minicuda as cuda
        assert not hasattr(cuda.driver(), "cuInit")
        cuda.result("cuMemAlloc_v2", cuda.MiB)
        assert cuda.status("cuMemAlloc_v2", bytes(8), 1 << 40) == 2
    """

    job = node.python(script, env=tiny_driver(node, "-DONLY_MEMORY"))

    assert job.stderr == ""
    (gpu,) = lines(node.trace(), "sample")[-1]["gpus"]
    assert (gpu["gpu"], gpu["live"]) == (None, MiB)
    assert node.report().finding("out-of-memory")["bytes"] == 1 << 40


LOOKUPS = """
    from ctypes import *
    driver = CDLL("libcuda.so.1", {mode})
    def find(name, version, *arguments):
        found = c_void_p()
        assert driver.cuGetProcAddress_v2(name, byref(found), version, c_uint64(0), None) == 0
        return CFUNCTYPE(c_int, *arguments)(found.value)
    address = c_uint64()
    assert find(b"cuMemAlloc", 12000, c_void_p, c_size_t)(byref(address), 1 << 20) == 0
"""


@pytest.mark.parametrize("mode", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_a_driver_that_is_not_linked_bsymbolic(node, mode):
    """Its lookups answer with our own exports, which must not be wrapped again."""
    node.python(LOOKUPS.format(mode=mode), env=tiny_driver(node, symbolic=False))

    assert totals(node.trace()) == {"allocations": 1, "frees": 0, "live": MiB, "peak": MiB}
    assert "unhooked" not in notes(node.trace())


def test_a_driver_with_a_form_of_a_call_that_is_newer_than_we_are(node):
    script = LOOKUPS.format(mode="RTLD_LOCAL")
    script += '    assert find(b"cuMemFree", 99000, c_uint64, c_int)(address, 42) == 42'

    node.python(script, env=tiny_driver(node))

    gaps = [line["detail"] for line in lines(node.trace(), "note") if line["what"] == "unhooked"]
    assert gaps == ["cuMemFree_v2"]
    assert "cuMemFree" in node.report_text()


def test_a_driver_that_is_unloaded_and_loaded_again(node):
    source = """
        #include <dlfcn.h>
        #include <sys/mman.h>
        #include "driver.h"
        #define CALL(name, ...) CHECK(((__typeof__(&name))dlsym(driver, #name))(__VA_ARGS__))
        int main(void) {
            for (int round = 1; round <= 5; round++) {
                void *driver = dlopen("libcuda.so.1", RTLD_LAZY), *context;
                CUdeviceptr address;
                Dl_info place;
                CALL(cuInit, 0);
                CALL(cuDevicePrimaryCtxRetain, &context, 0);
                CALL(cuCtxSetCurrent, context);
                CALL(cuMemAlloc_v2, &address, round * MiB);
                CHECK(!dladdr(dlsym(driver, "tiny_driver_mark"), &place));
                CHECK(dlclose(driver));
                CHECK(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD) != NULL);
                /* It has to come back at another address. */
                mmap(place.dli_fbase, 16384, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            }
        }
    """

    node.run(node.compile(source, "-D_GNU_SOURCE", cuda=False), env=tiny_driver(node))

    trace = node.trace()
    assert totals(trace) == {"allocations": 5, "frees": 0, "live": 0, "peak": 5 * MiB}
    assert [line["action"] for line in lines(trace, "context")] == ["open", "close"] * 5


@pytest.mark.parametrize("version", ["3.8.20", "3.13.1", "3.14.0rc1", "3.15.0", "4.0.0"])
def test_an_unknown_python(node, version):
    """This one's structures are garbage, so following any of them would crash."""
    python = f"""
        const char *Py_GetVersion(void) {{ return "{version} (main) [GCC]"; }}
        void *PyGILState_GetThisThreadState(void) {{ return (void *)8; }}
        int Py_IsFinalizing(void) {{ return 0; }}
        long _PyRuntime[4096] = {{1, 2, 3}}, PyCode_Type[64], PyLong_Type[64];
    """
    env = preloading(LIBRARY, node.compile(python, "-shared", cuda=False))

    job = node.run(program(node, "two_routes"), env=env)

    assert f"Python {version} cannot be read" in only_complaint(job)
    trace = node.trace()
    assert trace[0]["python"] == {"version": version, "stacks": False}
    assert (totals(trace), ending(trace)) == (WORK_TOTALS, ("exit", 0))


@pytest.mark.parametrize("recorder", ["working", "failing", "off"])
def test_errno_and_dlerror_are_as_without_the_preload(node, recorder):
    client = node.compile(PROGRAMS / "errno_and_dlerror.c", cuda=False)
    settings = {"failing": {"GPUWATCH_DIR": "/dev/null/x"}, "off": {"GPUWATCH": "off"}}
    env = tiny_driver(node) | settings.get(recorder, {})

    bare, watched = (node.run(client, env=env, record=record) for record in (False, True))

    assert "undefined symbol: cuInit" in bare.stdout
    assert watched.stdout.splitlines() == bare.stdout.splitlines()
    assert len(node.trace_files()) == (recorder == "working")


def test_the_library_exports_only_its_hooks():
    table = (ROOT / "src/preload/src/hooks/table.rs").read_text()
    driver = set(re.findall(r"^    (cu\w+)\(", table, re.MULTILINE))
    others = """
        dlsym dlclose fork wait waitpid wait3 wait4 waitid _exit _Exit quick_exit
        execl execle execlp execv execve execvp execvpe fexecve
        _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
        _ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE
        _ZN3c105ErrorC2ENS_14SourceLocationESs
    """
    string = "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
    for constructor in ("16OutOfMemoryErrorC1", "5ErrorC2"):
        others += f" _ZN3c10{constructor}ENS_14SourceLocationE{string}"
    shapes = (ROOT / "src/preload/src/hooks/shapes.rs").read_text()
    others += "".join(re.findall(r" _ZN2at\w+", shapes))

    listing = subprocess.check_output(["nm", "-D", "--defined-only", LIBRARY], text=True)

    assert {line.split()[-1] for line in listing.splitlines()} == driver | set(others.split())


def test_the_library_needs_only_the_c_librarys_own_objects():
    listing = subprocess.check_output(["readelf", "-dlW", LIBRARY], text=True)

    needed = {name.split(".so")[0] for name in re.findall(r"\(NEEDED\).*\[(.+)\]", listing)}
    loaders = {"ld-linux-x86-64", "ld-linux-aarch64"}
    assert {"libc"} <= needed <= {"libc", "libdl", "libpthread", "librt", "libm", *loaders}
    # An executable stack would be forced on every process.
    assert re.search(r"GNU_STACK.* RW ", listing)
    assert not re.search("TEXTREL|RPATH|RUNPATH", listing)


def test_the_unused_bytes_of_pytorchs_device_argument_mean_nothing(node):
    """It is a two-byte structure in a register, whose other bytes a C++ caller does not clear."""
    source = """
        #include "driver.h"
        __attribute__((weak)) void report(size_t, long, size_t, size_t, size_t device)
            __asm__("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE");
        int main(void) {
            use_device(1);
            report(4096, 512, 512, 2 * MiB, 0x0707070707070101);
        }
    """

    node.run(node.compile(source, "-fPIC"))

    last = [line for line in node.trace() if line["ev"] == "sample"][-1]
    assert [(gpu["gpu"], gpu["tensors"]["allocated"]) for gpu in last["gpus"]] == [(1, 512)]


def test_a_refusal_has_the_shape_from_each_of_pytorchs_makers_while_it_runs(node):
    torch = library(node, "shapes", "-DLIBRARY")

    node.run(program(node, "shapes", torch))

    assert [line.get("tensor") for line in lines(node.trace(), "refusal")] == [
        tensor
        for first in (1, 2)
        for tensor in (
            {"shape": [first, 20, 30], "dtype": "float16"},
            {"shape": [first, 20], "dtype": "bfloat16"},
            {"shape": [first], "dtype": None},
            None,
        )
    ]
