"""`gpuwatch doctor` passes on a healthy machine, and names each fault with its remedy."""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import GPUWATCH, LIBRARY, ROOT, SIM, GiB, MiB, wait_until

ROUTES = ["linked calls", "dlsym", "cuGetProcAddress"]


@dataclass
class Sheet:
    """The output, as rows of [mark, topic, text]; a row's text has its further lines."""

    rows: list[list[str]]
    verdict: str

    @property
    def problems(self):
        return [(mark, topic) for mark, topic, _ in self.rows if mark in ("warn", "FAIL")]

    def marks(self, *topics):
        return [mark for mark, topic, _ in self.rows if topic in topics]

    def __getitem__(self, wanted):
        return "\n".join(text for _, topic, text in self.rows if topic == wanted)


def doctor(node, *arguments, program=GPUWATCH, status=0, **env):
    """Runs it with the tests' own Python first on PATH, and checks that it leaves nothing."""
    temporary = node.dir / "tmp"
    temporary.mkdir(exist_ok=True)
    usual = {"PATH": Path(sys.executable).parent, "TMPDIR": temporary}
    job = node.run(program, "doctor", *arguments, record=False, status=status, env=usual | env)

    assert list(node.dir.rglob(".gpuwatch-doctor*")) == node.trace_files() == []
    table, verdict = job.stdout.split("\n\n")
    rows = []
    for line in table.split("\n"):
        mark, topic, text = line[:4].strip(), line[6:22].strip(), line[24:]
        if mark:
            rows.append([mark, topic, text])
        else:
            rows[-1][2] += f"\n{text}"
    for mark, _, text in rows:
        assert ("\nfix: " in text) == (mark in ("warn", "FAIL")), job
    return Sheet(rows, verdict.strip())


def installed(node, library: bytes | None, prefix="prefix"):
    """A copy of the program, with this for its library."""
    for folder in ("bin", "lib"):
        (node.dir / prefix / folder).mkdir(parents=True)
    if library is not None:
        (node.dir / prefix / "lib/libgpuwatch.so").write_bytes(library)
    return shutil.copy(GPUWATCH, node.dir / prefix / "bin")


def sick_driver(node, fault, *flags):
    source = ROOT / "tests/programs/sick_driver.c"
    built = node.compile(source, "-shared", "-Wl,-Bsymbolic", *flags, cuda=False)
    built.rename(node.dir / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": f"{node.dir}:{SIM}/nvml", "FAULT": fault}


def fake_python(node, version):
    """The real interpreter, claiming another version."""
    claim = f"import sys, platform; sys.version_info = {version}"
    node.write("claim/sitecustomize.py", f"{claim}; platform.python_version = lambda: 'odd'")
    return {"PYTHONPATH": node.dir / "claim"}


def test_a_healthy_machine(node):
    node.configure(gpus=2, memory_mb=[8192, 4096], driver_version=12040)

    sheet = doctor(node)

    assert {mark for mark, _, _ in sheet.rows} == {"ok"}
    assert sheet.verdict == "Recording works here."
    assert sheet["library"] == f"{LIBRARY} loads"
    assert "CUDA 12.4" in sheet["driver"]
    assert sheet["GPUs"].split("\n") == [
        "2 GPUs visible",
        f"0: Simulated GPU, 8.0 GiB, {node.uuid(0)}",
        f"1: Simulated GPU, 4.0 GiB, {node.uuid(1)}",
    ]
    assert sys.version.split()[0] in sheet["Python"] and "traced to its line" in sheet["Python"]
    assert sheet.marks(*ROUTES) == ["ok"] * 3
    assert not node.trace_dir.exists()
    # One child without gpuwatch, and one for each route.
    used = [(each.allocations, each.frees, each.peak_bytes) for each in node.books().accounts]
    assert used == [(1, 1, 2 * MiB)] * 4


def test_a_narrow_terminal(node):
    env = {"PATH": Path(sys.executable).parent, "COLUMNS": 40}

    lines = node.run(GPUWATCH, "doctor", record=False, env=env).stdout.splitlines()

    assert [line for line in lines if len(line) > 40 and len(line.split()) > 1] == []


def test_in_an_image_that_preloads_the_library_everywhere(node):
    node.trace_dir.mkdir()

    sheet = doctor(node, LD_PRELOAD=LIBRARY)

    assert (sheet.problems, sheet["preloads"]) == ([], f"{LIBRARY} is loaded")
    assert "is writable" in sheet["trace directory"]
    assert list(node.trace_dir.iterdir()) == []


def test_it_keeps_off_a_gpu_that_a_job_is_using(node):
    node.configure(gpus=2)
    source = f"import minicuda; minicuda.alloc({GiB}); print('up'); input()"
    job = node.start_python(source, record=False).wait_for("up")

    sheet = doctor(node)

    assert sheet["dlsym"] == "2 MiB on GPU 1 was recorded"
    assert {each.gpu for each in node.books().accounts if each.pid != job.pid} == {1}


def test_a_mig_instance_is_named_as_nvidia_smi_names_it(node):
    instance = node.configure(gpus=1, mig=2).uuid(1)

    sheet = doctor(node, CUDA_VISIBLE_DEVICES=instance)

    assert instance.startswith("MIG-") and instance in sheet["GPUs"]
    assert sheet.problems == []


def test_with_no_driver_it_says_so_and_checks_the_rest(node):
    # The loader stops at this file, whatever driver the machine has.
    node.write("libcuda.so.1", "not a library")

    sheet = doctor(node, LD_LIBRARY_PATH=node.dir)

    assert sheet.problems == [("warn", "driver")]
    assert "no GPU" in sheet["driver"] and "--gpus" in sheet["driver"]
    assert sheet.marks("library", "preloads", "trace directory", "Python") == ["ok"] * 4
    assert sheet.marks("routes") == ["skip"]
    assert sheet.verdict.startswith("No GPU is usable here, so recording was not tried.")


@pytest.mark.parametrize("hidden", ["", "9"])
def test_gpus_hidden_by_the_variable(node, hidden):
    sheet = doctor(node, CUDA_VISIBLE_DEVICES=hidden)

    assert sheet.problems == [("warn", "GPUs")]
    assert f'CUDA_VISIBLE_DEVICES is "{hidden}"' in sheet["GPUs"]


@pytest.mark.parametrize(
    ("fault", "topic", "said"),
    [
        ("34", "driver", "stubs folder"),
        ("802", "driver", "fabricmanager"),
        ("803", "driver", "compat"),
        ("999", "driver", "cuInit failed with error 999"),
        ("crashes", "driver", "killed by signal 6"),
        ("is exclusive", "context", "exclusive mode"),
    ],
)
def test_a_driver_that_fails_without_gpuwatch(node, fault, topic, said):
    sheet = doctor(node, status=1, **sick_driver(node, fault))

    assert sheet.problems == [("FAIL", topic)]
    assert said in sheet[topic]
    assert (sheet.marks("Python", "routes"), sheet.verdict) == (["ok", "skip"], "1 check failed.")


def test_a_driver_that_hangs_is_given_up_and_its_process_ended(node):
    sheet = doctor(node, "--timeout", 4, status=1, **sick_driver(node, "hangs"))

    assert "did not finish in 4 s" in sheet["driver"] and "--timeout" in sheet["driver"]
    command = Path("/proc", (node.dir / "hung.pid").read_text(), "exe")
    wait_until(lambda: not command.exists(), "the end of the child that hung")


def test_a_full_gpu(node):
    node.configure(gpus=1, memory_mb=100)

    sheet = doctor(node, status=1)

    assert sheet.problems == [("FAIL", "context")]
    assert "the GPU is full" in sheet["context"]


@pytest.mark.parametrize("nvml", ["absent", "broken"])
def test_without_nvml(node, nvml):
    node.configure(nvml=nvml)
    node.write("libnvidia-ml.so.1", "not a library")
    folder = {"absent": node.dir, "broken": SIM / "nvml"}[nvml]

    sheet = doctor(node, LD_LIBRARY_PATH=f"{SIM}/driver:{folder}")

    assert sheet.problems == [("warn", "NVML")]
    assert sheet.verdict == "Recording works here, with 1 warning."


def test_a_driver_with_few_functions_is_no_failure(node):
    sheet = doctor(node, **sick_driver(node, "none"))

    assert (sheet.problems, sheet.marks(*ROUTES)) == ([], ["ok", "ok", "skip"])
    assert "0: unknown, unknown, unknown" in sheet["GPUs"]


def test_a_driver_that_fails_only_with_gpuwatch(node):
    sheet = doctor(node, status=1, **sick_driver(node, "rejects gpuwatch"))

    assert sheet.problems == [("FAIL", "linked calls"), ("FAIL", "dlsym")]
    assert "with gpuwatch, cuMemAlloc_v2 failed with error 103" in sheet["dlsym"]


def test_linked_calls_that_go_past_the_recorder(node):
    sheet = doctor(node, status=1, LD_PRELOAD=f"{SIM}/driver/libcuda.so.1:{LIBRARY}")

    assert sheet.marks(*ROUTES) == ["FAIL", "ok", "ok"]
    assert "put libgpuwatch.so first" in sheet["linked calls"]


def test_lookups_that_go_past_the_recorder(node):
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        void *dlsym(void *handle, const char *name) {
            void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
            if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.17");
            return real(handle, name);
        }
    """
    other = node.compile(source, "-shared", cuda=False)

    sheet = doctor(node, status=1, LD_PRELOAD=f"{other}:{LIBRARY}")

    assert sheet.marks(*ROUTES) == ["ok", "FAIL", "FAIL"]
    assert "left no trace" in sheet["dlsym"] and "left no trace" in sheet["Python"]
    assert doctor(node, LD_PRELOAD=f"{LIBRARY}:{other}").problems == []


def test_a_function_from_cugetprocaddress_that_the_recorder_does_not_know(node):
    sheet = doctor(node, status=1, **sick_driver(node, "none", "-DHIDDEN_ALLOCATOR"))

    assert sheet.marks(*ROUTES) == ["ok", "ok", "FAIL"]
    assert "the trace lacks the allocation" in sheet["cuGetProcAddress"]


def for_another_machine(library):
    return library[:18] + (0xF3).to_bytes(2, "little") + library[20:]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda library: None, "libgpuwatch.so is not in"),
        (lambda library: b"text\n" * 100, "invalid ELF header"),
        (lambda library: library[:20_000], "does not load"),
        (for_another_machine, f"install the {os.uname().machine} package"),
    ],
    ids=["missing", "not a library", "cut short", "another architecture"],
)
def test_a_bad_library(node, change, said):
    sheet = doctor(node, program=installed(node, change(LIBRARY.read_bytes())), status=1)

    assert sheet.problems == [("FAIL", "library")]
    assert said in sheet["library"]
    assert sheet.marks("driver", "routes") == ["ok", "skip"]


def test_a_library_of_another_version(node):
    version = node.run(GPUWATCH, "--version", record=False).stdout.split()[1]
    other = re.sub(r"\d", "9", version)
    library = LIBRARY.read_bytes().replace(version.encode(), other.encode())
    # A short string may also be built from the constants in the code.
    library = library.replace(version[:4].encode(), other[:4].encode())

    sheet = doctor(node, program=installed(node, library))

    assert sheet.problems == [("warn", "recorder")]
    assert f"the library is {other[:4]}" in sheet["recorder"]


def test_an_install_under_a_path_with_a_space(node):
    program = installed(node, LIBRARY.read_bytes(), "my tools")

    assert doctor(node, program=program, XDG_CACHE_HOME=node.dir / "cache").problems == []


def test_a_bare_name_that_the_loader_cannot_find(node):
    sheet = doctor(node, status=1, LD_PRELOAD="libgpuwatch.so")

    assert sheet.problems == [("FAIL", "preloads")]
    assert "LD_PRELOAD=$(gpuwatch lib)" in sheet["preloads"]


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("./libgpuwatch.so", "starts in another directory"),
        ("{}/libgpuwatch.so", "another build"),
        ("{}/\x1b[2Jgone.so", r"\u{1b}[2Jgone.so"),
    ],
)
def test_a_doubtful_preload(node, entry, said):
    (node.dir / "libgpuwatch.so").write_bytes(LIBRARY.read_bytes() + b"\0")

    sheet = doctor(node, LD_PRELOAD=entry.format(node.dir))

    assert sheet.problems == [("warn", "preloads")]
    assert said in sheet["preloads"]


def test_recording_switched_off(node):
    sheet = doctor(node, status=1, GPUWATCH="off")

    assert (sheet.problems, sheet.marks(*ROUTES)) == ([("FAIL", "settings")], ["ok"] * 3)


def test_a_bad_setting_is_said_once(node):
    sheet = doctor(node, GPUWATCH_MAX_MB="lots")

    assert sheet.problems == [("warn", "recorder")]
    assert 'GPUWATCH_MAX_MB="lots"' in sheet["recorder"]


@pytest.mark.parametrize("directory", ["file", "file/trace", "/proc/self/trace"])
def test_a_trace_directory_that_cannot_be_written(node, directory):
    node.write("file", "")

    sheet = doctor(node, status=1, GPUWATCH_DIR=directory)

    assert (sheet.problems, sheet.marks(*ROUTES)) == ([("FAIL", "trace directory")], ["ok"] * 3)
    assert "set GPUWATCH_DIR" in sheet["trace directory"]


def test_without_a_temporary_directory(node):
    assert doctor(node, status=1, TMPDIR=node.dir / "gone").problems == [("FAIL", "trial traces")]

    node.trace_dir.mkdir()
    assert doctor(node, TMPDIR=node.dir / "gone").verdict == "Recording works here."


@pytest.mark.parametrize("version", [(3, 8, 20, "final"), (3, 15, 0, "final"), (3, 14, 0, "beta")])
def test_a_python_that_is_not_supported(node, version):
    sheet = doctor(node, **fake_python(node, version))

    assert sheet.problems == [("warn", "Python")]
    assert "CPython 3.9 to 3.14" in sheet["Python"]


def test_a_python_whose_calls_are_not_traced_to_their_lines(node):
    # Its version is supported, and it calls the driver from a program that has no Python frames.
    source = """
        #include "driver.h"
        int main(int count, char **words) {
            puts(__builtin_strstr(words[2], "ctypes") ? (cuInit(0), "0") : "[\\"it\\", true]");
        }
    """

    sheet = doctor(node, "--python", node.compile(source))

    assert sheet.problems == [("warn", "Python")]
    assert "its stacks cannot be read" in sheet["Python"]


def test_no_python(node):
    assert doctor(node, PATH=node.dir).marks("Python") == ["skip"]
    assert doctor(node, "--python", "gone", status=1).problems == [("FAIL", "Python")]
