"""The real packages, as users get them. `scripts/package --check` runs this; it takes a while.

The file's name keeps it out of scripts/test.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import devenv
import extras
from fit.support import FITS, PROGRAMS, fit
from harness import ROOT, Report, torch_python
from harness.examples import Example
from shipping import elf, project, toolchain

from . import bare_root

DIST = Path(os.environ["PACKAGES"])
MACHINE = os.uname().machine
EXAMPLE = Example("load-without-map-location")

RECORDER_TESTS = ["tests/recorder", "tests/commands/test_doctor.py"]

# Lookups, forks and stacks.
GUEST_TESTS = [
    f"tests/recorder/test_{name}.py"
    for name in ("clients", "python_stacks", "native_stacks", "linking", "processes", "threads")
]
NOT_FOR_GUESTS = [
    # These need a library or a program of the host's.
    "jemalloc", "tcmalloc", "cudarc", "bindings", "without_cuda", "daemon_threads", "the_loader",
    "exec_of_another", "constructor_that", "(vfork_and_posix and (exec or spawn]))",
    # The guest's only Python is 3.12.
    "3.9", "3.10", "3.11", "3.13", "3.14",
    # qemu has a thread of its own, and has no seccomp.
    "takes_no_signal", "pthread_exit", "no_thread_can", "exit_and_wait",
    # qemu itself aborts when the child of a process with threads starts a thread.
    "thousands_of_forks",
]  # fmt: skip
NOT_FOR_QEMU = [
    # qemu is too slow for a handler's bounded wait.
    "inside_malloc",
    # The kernel cannot `exec` a foreign program.
    "before_an_exec",
    # qemu has no robust futexes, so a process that exits inside the simulator keeps its lock.
    "handler_at_any_moment",
]


def only(pattern: str, folder: Path = DIST) -> Path:
    (path,) = folder.glob(f"gpuwatch-{project.field('version')}-{pattern}")
    return path


def built_for() -> list[str]:
    return [name for name in project.ARCHITECTURES if any(DIST.glob(f"*{name}.whl"))]


def unpack(architecture: str, prefix: Path) -> Path:
    prefix.mkdir()
    tarball = only(f"linux-{architecture}.tar.gz")
    devenv.run("tar", "-xzf", tarball, "--strip-components=1", "-C", prefix)
    return prefix


@pytest.fixture
def clone(tmp_path):
    assert not project.commit().endswith("-dirty"), "this check builds from a commit"
    devenv.run("git", "clone", "--quiet", ROOT, tmp_path / "another place")
    return tmp_path / "another place"


def check_verdict(report: Report) -> None:
    assert report.problems == [("stray-context", "checkpoint-load")]
    finding = report.finding("stray-context")
    assert finding["ranks"] == [1, 2, 3]
    assert finding["site"]["line"] == EXAMPLE.place("torch.load(")[1]


def test_the_checksums():
    subprocess.run(["sha256sum", "--check", "--strict", "SHA256SUMS"], cwd=DIST, check=True)


@pytest.mark.torch
@pytest.mark.parametrize("source", ["tarball", "wheel", "git URL"])
def test_an_install_records_a_torchrun_job_and_tells_what_fits(node, source):
    prefix = node.dir / "prefix"
    if source == "tarball":
        unpack(MACHINE, prefix)
    else:
        devenv.run(sys.executable, "-m", "venv", prefix)
        wanted = only(f"*{MACHINE}.whl") if source == "wheel" else f"git+{ROOT.as_uri()}"
        devenv.pip_install(prefix / "bin/python", wanted)
    script = shutil.copy(EXAMPLE.script, node.dir)
    clean = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "HOME": node.dir, "GPUWATCH_DIR": None}

    def run(*command):
        return node.run(*command, record=False, env=clean)

    job = run("gpuwatch", "run", "--", *node.torchrun_command(4), script)

    assert "warning[stray-context]" in job.stdout + job.stderr
    check_verdict(Report(json.loads(run("gpuwatch-report", "--format=json").stdout)))
    assert run("gpuwatch", "lib").stdout == f"{prefix}/lib/libgpuwatch.so\n"
    assert "Recording works here." in run("gpuwatch", "doctor", "--python", torch_python()).stdout
    commit = project.commit().removesuffix("-dirty")
    assert commit in run("gpuwatch", "--version").stdout
    assert all(trace[0]["commit"].startswith(commit) for trace in node.traces())
    job = ["--gpu=t4", "--", torch_python(), PROGRAMS / "to_fit.py", "plain", 4]
    answer = fit(node, *job, program=[prefix / "bin/gpuwatch"], status=FITS)["fit"]
    assert answer["phases"] == ["training", "evaluation"]


def test_a_build_in_another_place_gives_the_same_bytes(clone):
    # The first build's compiler, though this one asks for fewer architectures.
    env = toolchain.environment(built_for()) | {"CARGO_TARGET_DIR": str(clone / "target")}
    subprocess.run([clone / "scripts/package", f"--arch={MACHINE}"], env=env, check=True)

    for pattern in (f"*{MACHINE}.tar.gz", f"*{MACHINE}.whl"):
        assert only(pattern, clone / "dist").read_bytes() == only(pattern).read_bytes()


def run_scenarios(target: Path, *arguments: str, **env: str) -> None:
    """The harness takes its files from `target/release`."""
    pytest_ = [sys.executable, "-m", "pytest", "-q", "--quick", f"--basetemp={target}/tmp"]
    env = {**os.environ, **env, "CARGO_TARGET_DIR": str(target)}
    subprocess.run([*pytest_, *arguments], cwd=ROOT, env=env, check=True)


def test_the_packaged_files_pass_the_recorders_tests(tmp_path):
    """They have another unwinder, other optimisation and older symbol versions."""
    devenv.build([*devenv.SIM_PACKAGES, "cudarc-client"])
    release = tmp_path / "release"
    release.mkdir()
    for path in [*devenv.RELEASE.iterdir(), *unpack(MACHINE, tmp_path / "prefix").glob("*/*")]:
        if path.is_file():
            shutil.copy(path, release)

    # The test of panics finds its places by symbols, which are stripped.
    run_scenarios(tmp_path, "-k", "not a_panic_inside", *RECORDER_TESTS)


@pytest.mark.parametrize("guest", project.ARCHITECTURES)
def test_lookups_forks_and_stacks_on_the_oldest_glibc(tmp_path, guest, monkeypatch):
    glibc = ".".join(map(str, elf.GLIBC))
    platform = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[guest]
    packages = [f"--platform={platform}", f"sysroot_{platform}={glibc}", "python=3.12"]
    with monkeypatch.context() as solving:
        solving.setenv("CONDA_OVERRIDE_GLIBC", glibc)
        system = extras.Extra(f"glibc-{glibc}-{guest}", "old systems", conda=packages).install()
    sysroot = system / f"{guest}-conda-linux-gnu/sysroot"
    zig = [str(devenv.venv("package") / "bin/python"), "-m", "ziglang"]
    compiler = json.dumps([*zig, "cc", "-target", f"{guest}-linux-gnu.{glibc}"])
    env = {"GUEST": guest, "GUEST_PREFIX": str(system), "GUEST_CC": compiler}
    loader = [sysroot / f"lib64/ld-{glibc}.so", "--library-path", sysroot / "lib64"]
    if guest != MACHINE:
        name, path = f"qemu-{guest}", f"bin/qemu-execve-{guest}"
        qemu = extras.Extra(name, "emulation", conda=[f"qemu-execve-{guest}=10"], path=path)
        env |= {"GUEST_QEMU": str(qemu.install()), "GUEST_PYTHON": str(system / "bin/python")}
        loader.insert(0, env["GUEST_QEMU"])
    else:
        # This loader, when run by name, gets a position-independent Python's `stdin` wrong.
        patchelf = extras.Extra("patchelf", "old systems", conda=["patchelf"], path="bin/patchelf")
        python, libraries = system / "bin/python3.12", f"{sysroot}/lib64:{system}/lib"
        env["GUEST_PYTHON"] = str(shutil.copy(python, system / "bin/guest-python"))
        for change in (
            ["--set-interpreter", loader[0]],
            ["--force-rpath", "--set-rpath", libraries],
        ):
            devenv.run(patchelf.install(), *change, env["GUEST_PYTHON"])

    simulator = [f"--package=sim-{name}" for name in ("core", "driver", "nvml", "runtime")]
    built = toolchain.build(toolchain.environment(built_for()), guest, simulator, "release")
    prefix, release = unpack(guest, tmp_path / "prefix"), tmp_path / "release"
    release.mkdir()
    for library in [prefix / "lib" / project.LIBRARY, *built.glob("libsim_*.so")]:
        shutil.copy(library, release)
    for program in (built / "gpusim-books", prefix / "bin/gpuwatch-report"):
        command = shlex.join(map(str, [*loader, program]))
        (release / program.name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (release / program.name).chmod(0o755)

    left_out = NOT_FOR_GUESTS + (NOT_FOR_QEMU if guest != MACHINE else [])
    wanted = " and ".join(f"not {word}" for word in left_out)
    run_scenarios(tmp_path, "-p", "packages.emulation", "-k", wanted, *GUEST_TESTS, **env)


@pytest.mark.skipif(not bare_root.is_possible(), reason="bare roots need root and debootstrap")
def test_the_dockerfiles_steps(tmp_path, clone):
    def stand_in(image):
        root = bare_root.Root(tmp_path / image.partition(":")[0].replace("/", "-"))
        if image.startswith("rust:"):
            assert image == f"rust:{toolchain.CONDA_RUST}-bookworm"
            root.install("gcc", "libc6-dev", "git", "ca-certificates")
            root.read_only[toolchain.pinned_rust().install().parent] = "/opt/rust"
            root.env["PATH"] += ":/opt/rust/bin"
        else:
            root.install("python3")
            (packages,) = torch_python().parents[1].glob("lib/python3.11/site-packages")
            root.read_only[packages] = "/usr/local/lib/python3.11/dist-packages"
        return root

    arguments = {"GPUWATCH_REF": project.commit()}
    image = bare_root.build(ROOT / "deploy/Dockerfile", clone, arguments, stand_in)

    # The simulator comes in from outside, as a container's driver does.
    image.read_only[devenv.SIM] = str(devenv.SIM)
    shutil.copy(EXAMPLE.script, image.path("/root"))
    gpus = devenv.simulator_env(image.env | {"GPUSIM_DIR": "/tmp"}, runtime=True)
    flags = " ".join(devenv.torchrun_flags(4, devenv.free_port()))
    image.run(f"cd && python3 -m torch.distributed.run {flags} {EXAMPLE.script.name}", **gpus)
    check_verdict(Report(json.loads(image.run("gpuwatch-report --format=json /trace"))))
    assert project.commit() in image.run("gpuwatch --version")
