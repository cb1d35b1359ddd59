"""Builds for glibc 2.17 on either architecture, with nothing of this machine in the result."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import devenv
import extras

from . import elf, project

CONDA_RUST = "1.94.0"
TARGET = devenv.TARGET / "portable"


def pinned_rust() -> extras.Extra:
    libraries = [f"rust-std-{project.triple(name)}" for name in project.ARCHITECTURES]
    packages = [f"{name}={CONDA_RUST}" for name in ("rust", *libraries)]
    return extras.Extra(f"rust-{CONDA_RUST}", "cross builds", conda=packages, path="bin")


def _has_standard_library(architecture: str) -> bool:
    target = f"--target={project.triple(architecture)}"
    return Path(project.output("rustc", "--print=target-libdir", target).strip()).is_dir()


def _rust_folder(architectures: Sequence[str]) -> list[Path]:
    """Nothing if the Rust on PATH will do. A standard library suits only its own compiler."""
    missing = [project.triple(name) for name in architectures if not _has_standard_library(name)]
    if not missing:
        return []
    if found := pinned_rust().find():
        return [found]
    if shutil.which("rustup") and subprocess.call(["rustup", "target", "add", *missing]) == 0:
        return []
    if not shutil.which("micromamba"):
        raise project.PackagingError(
            f"Rust has no standard library for {' or '.join(missing)}: install rustup or "
            "micromamba, or choose one architecture with --arch"
        )
    return [pinned_rust().install()]


def environment(architectures: Sequence[str]) -> dict[str, str]:
    folders = [*_rust_folder(architectures), devenv.venv("package") / "bin"]
    tuning = ("RUSTFLAGS", "CARGO_PROFILE_", "CFLAGS")
    env = {name: value for name, value in os.environ.items() if not name.startswith(tuning)}
    env["PATH"] = os.pathsep.join([*map(str, folders), env["PATH"]])

    # Panic messages hold source paths. Those of the workspace are relative already.
    sysroot = project.output("rustc", "--print=sysroot", env=env).strip()
    compiler = project.output("rustc", "-vV", env=env).split("commit-hash: ")[1].split()[0]
    neutral = {
        os.environ.get("CARGO_HOME") or Path.home() / ".cargo": "/cargo",
        f"{sysroot}/lib/rustlib/src/rust": f"/rustc/{compiler}",
        TARGET: "/target",
    }
    flags = (f"--remap-path-prefix={path}={name}" for path, name in neutral.items())
    return env | {
        "CARGO_ENCODED_RUSTFLAGS": "\x1f".join(flags),
        "CARGO_TARGET_DIR": str(TARGET),
        "GPUWATCH_COMMIT": project.commit(),
    }


def build(
    env: dict[str, str], architecture: str, packages: Sequence[str], profile: str = "dist"
) -> Path:
    """Returns the folder that holds the built files."""
    triple = project.triple(architecture)
    target = f"--target={triple}.{'.'.join(map(str, elf.GLIBC))}"
    command = ["cargo", "zigbuild", "--locked", f"--profile={profile}", target, *packages]
    if subprocess.call(command, cwd=project.ROOT, env=env, stdout=2) != 0:
        raise project.PackagingError(f"the build for {architecture} failed")
    return TARGET / triple / profile
