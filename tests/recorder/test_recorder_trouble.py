"""Trouble inside the recorder: panics, no memory, its settings and its size limit."""

import platform
import struct
import subprocess

import pytest

from harness import LIBRARY, MiB

from .support import (
    PROGRAMS,
    WORK,
    WORK_TOTALS,
    ending,
    lines,
    notes,
    only_complaint,
    preloading,
    tiny_driver,
    totals,
)  # fmt: skip


def library_that_panics(node, function):
    """A copy of the built library in which `function` jumps straight to a failed bounds check."""
    listing = subprocess.check_output(["nm", "--demangle", "--defined-only", LIBRARY], text=True)
    symbols = [line.split(" ", 2) for line in listing.splitlines()]

    def addresses(name):
        found = [int(at, 16) for at, _, symbol in symbols if symbol.endswith(f"::{name}")]
        assert found, f"the library has no symbol for {name}: is it stripped, or that inlined?"
        return found

    image = bytearray(LIBRARY.read_bytes())
    (first,), (count,) = struct.unpack_from("<Q", image, 32), struct.unpack_from("<H", image, 56)
    segments = [struct.unpack_from("<IIQQQQ", image, first + 56 * i) for i in range(count)]
    (shift,) = (
        at - offset for sort, flags, offset, at, _, _ in segments if (sort, flags) == (1, 5)
    )
    for start in addresses(function):
        distance = addresses("panic_bounds_check")[0] - start
        if platform.machine() == "x86_64":
            jump = struct.pack("<Bi", 0xE9, distance - 5)
        else:
            jump = struct.pack("<I", 0x14000000 | distance >> 2 & 0x3FFFFFF)
        image[start - shift : start - shift + len(jump)] = jump
    (node.dir / "panicking.so").write_bytes(image)
    return node.dir / "panicking.so"


PANICS = {
    "while it starts": "identity::variables",
    "in a hook": "refused",
    "in a hook, under the ledger's lock": "sample_for_event",
    "in the writer's upkeep": "host::measure",
    "in the writer, between two writes": "symbols::name",
    "in the NVML thread": "Library::list",
}


@pytest.mark.parametrize("where", PANICS)
def test_a_panic_inside_the_recorder(node, where):
    script = WORK + "assert cuda.status('cuMemAlloc_v2', bytes(8), 1 << 40) == 2" + WORK
    env = preloading(library_that_panics(node, PANICS[where])) | {"RUST_BACKTRACE": 1}

    job = node.python(script, env=env)

    assert job.stdout == "done\ndone\n"
    assert "internal error, please report it: index out of bounds" in only_complaint(job)
    assert node.books().accounts[0].allocations == 6
    if where != "while it starts":
        assert "stopped" in notes(node.trace())
        assert node.report().process(pid=job.pid)["end"] != "killed"


@pytest.mark.parametrize("when", ["before the first call", "later"])
def test_a_process_that_is_out_of_address_space(node, when):
    source = f"""
        #include <sys/resource.h>
        #include <unistd.h>
        #include "driver.h"
        #include "{PROGRAMS}/tiny_driver.h"
        void *volatile hoard;
        int main(void) {{
            CUdeviceptr address;
            if ({int(when == "later")}) use_device(0);
            setrlimit(RLIMIT_AS, &(struct rlimit){{MiB, MiB}});
            for (size_t bytes = MiB; bytes; bytes = bytes > 1024 ? bytes / 2 : bytes - 8)
                while ((hoard = malloc(bytes))) {{}}
            use_device(0);
            for (int i = 0; i < 200000; i++) CHECK(cuMemAlloc_v2(&address, 4096));
            CHECK(cuMemAlloc_v2(&address, REFUSED_SIZE) != 2);
            return write(1, "done", 4) != 4;
        }}
    """
    # With one arena, the recorder's threads have no reserved space of their own to grow into.
    env = tiny_driver(node) | {"MALLOC_ARENA_MAX": 1}

    job = node.run(node.compile(source), env=env)

    assert job.stdout == "done"
    assert job.stderr.startswith("gpuwatch") and job.stderr.count("\n") == 1
    assert "out of host memory" in job.stderr


BAD_SETTINGS = [
    ("GPUWATCH", "maybe"),
    ("GPUWATCH_GUARD", "yes\x1b[2J\nplease"),
    *(("GPUWATCH_MAX_MB", value) for value in ["ten", "0", "-1", "nan", "inf", "1 GB", "\udcff"]),
]


@pytest.mark.parametrize(("name", "value"), BAD_SETTINGS, ids=ascii)
def test_a_bad_value_gets_one_line_and_the_default(node, name, value):
    job = node.python(WORK, env={name: value})

    assert f"ignoring {name}=" in only_complaint(job)
    assert "\x1b" not in job.stderr
    assert totals(node.trace()) == WORK_TOTALS


@pytest.mark.parametrize("value", ["", " 5 ", "0.1", "1e30"])
def test_an_unusual_size_limit_is_taken_silently(node, value):
    assert node.python(WORK, env={"GPUWATCH_MAX_MB": value}).stderr == ""
    assert totals(node.trace()) == WORK_TOTALS


@pytest.mark.parametrize("value", ["off", "0", "OFF"])
def test_gpuwatch_off_leaves_no_file_thread_or_wrapper(node, value):
    script = f"""{WORK}
import ctypes, os
address = ctypes.cast(cuda.driver().cuMemAlloc_v2, ctypes.c_void_p).value
for line in open("/proc/self/maps"):
    start, end = (int(word, 16) for word in line.split()[0].split("-"))
    if start <= address < end:
        print(os.path.basename(line.split()[-1]), len(os.listdir("/proc/self/task")))
"""

    job = node.python(script, env={"GPUWATCH": value, "GPUWATCH_GUARD": "bad"})

    assert (job.stdout, job.stderr) == ("done\nlibcuda.so.1 1\n", "")
    assert not node.trace_dir.exists()


@pytest.mark.parametrize("directory", [None, "a/b"])
def test_a_relative_directory_counts_from_where_the_process_started(node, directory):
    script = f"import os\nos.mkdir('elsewhere')\nos.chdir('elsewhere'){WORK}"

    node.python(script, env={"GPUWATCH_DIR": directory})

    (trace,) = node.dir.rglob("*.jsonl")
    assert trace.parent == node.dir / (directory or "trace")


FLOODS = {
    "large blocks": "cuda.free(cuda.alloc(5000 * cuda.MiB))",
    "call sites": "exec(compile('cuda.alloc(512)', f'generated_{n}.py', 'exec'))",
    "contexts": "cuda.call('cuCtxDestroy_v2', cuda.result('cuCtxCreate_v2', 0, 0))",
    "refusals": "cuda.status('cuMemAlloc_v2', bytes(8), (1 << 40) + n)",
}


@pytest.mark.parametrize("flood", FLOODS)
def test_past_the_size_limit_a_refusal_and_the_exit_are_still_recorded(node, flood):
    script = f"""
        import minicuda as cuda
        cuda.set_device(0)
        for n in range(2000):
            {FLOODS[flood]}
        cuda.set_device(1)
        cuda.alloc(cuda.MiB)
        assert cuda.status("cuMemAlloc_v2", bytes(8), 1 << 41) == 2
        raise SystemExit(3)
    """

    node.python(script, env={"GPUWATCH_MAX_MB": "0.1"}, status=3)

    trace = node.trace()
    assert node.trace_files()[0].stat().st_size <= 100_000
    assert (lines(trace, "refusal")[-1]["bytes"], ending(trace)) == (1 << 41, ("exit", 3))
    assert {"history-stopped", "capacity"} & set(notes(trace))
    assert (lines(trace, "context")[-1]["gpu"], lines(trace, "context")[-1]["action"]) == (
        1,
        "open",
    )
    counted = {gpu["gpu"]: gpu["live"] for gpu in lines(trace, "sample")[-1]["gpus"]}
    assert counted == {account.gpu: account.live_bytes for account in node.books().accounts}


def test_a_storm_of_refusals(node):
    source = """
        #include "driver.h"
        int main(void) {
            CUdeviceptr address;
            use_device(0);
            for (size_t n = 1; n <= 20000; n++)
                CHECK(cuMemAlloc_v2(&address, (MiB << 20) + n) != 2);
        }
    """

    node.run(node.compile(source))

    refusals = lines(node.trace(), "refusal")
    assert len(refusals) + sum(refusal["skipped"] for refusal in refusals) == 20000
    assert (refusals[0]["bytes"], refusals[-1]["bytes"]) == ((1 << 40) + 1, (1 << 40) + 20000)
    assert node.trace_files()[0].stat().st_size < MiB


def test_a_huge_command_line(node):
    """Masking it word by word against all the rest would keep the writer busy for minutes."""
    job = node.python(WORK, "a," * 60_000, "://b" * 30_000, env={"GPUWATCH_ARGUMENTS": "masked"})

    assert (job.stderr, totals(node.trace())) == ("", WORK_TOTALS)
    assert len(" ".join(node.trace()[0]["command"])) < 5000
