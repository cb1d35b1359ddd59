"""What cargo and git know about this checkout."""

from __future__ import annotations

import functools
import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[3]
ARCHITECTURES = ("x86_64", "aarch64")
SIMULATED = ("driver", "nvml", "runtime", "cublas", "cublaslt", "cudnn", "nccl", "tensors")
PACKAGES = ["--package=gpuwatch-preload", "--package=gpuwatch-report"]
PACKAGES += [f"--package=sim-{part}" for part in ("core", *SIMULATED)]
# What `gpuwatch fit` needs, as it is built and as it is shipped. Under these names, and in a folder
# of its own, neither a loader nor ldconfig takes a part for NVIDIA's library.
SIMULATOR = {f"libsim_{part}.so": f"{part}.sim" for part in SIMULATED} | {
    "gpusim-books": "gpusim-books"
}
LIBRARY = "libgpuwatch.so"
PROGRAMS = ("gpuwatch", "gpuwatch-report")

# The earliest time that a zip file can hold.
YEAR_1980 = 315_532_800


class PackagingError(Exception):
    """A step failed, for a reason that the user can act on."""


def triple(architecture: str) -> str:
    return f"{architecture}-unknown-linux-gnu"


def output(*command: str | Path, env: dict[str, str] | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=env, capture_output=True, text=True, check=False
        )
    except FileNotFoundError:
        raise PackagingError(f"{command[0]} is not installed") from None
    if done.returncode != 0:
        raise PackagingError(f"`{' '.join(map(str, command))}` failed:\n{done.stderr}")
    return done.stdout


@functools.cache
def metadata() -> dict[str, Any]:
    """Every package that any Linux build of the workspace uses, tests included."""
    platforms = [f"--filter-platform={triple(name)}" for name in ARCHITECTURES]
    return json.loads(output("cargo", "metadata", "--locked", "--format-version=1", *platforms))


def field(name: str) -> str:
    """A field of Cargo.toml's `workspace.package`."""
    (package,) = (each for each in metadata()["packages"] if each["name"] == "gpuwatch-preload")
    return str(package[name])


def is_repository() -> bool:
    """Unpacked sources may sit inside somebody else's repository, so git is not asked."""
    return (ROOT / ".git").exists()


def commit() -> str:
    if not is_repository():
        return "unknown"
    changed = output("git", "status", "--porcelain", "--untracked-files=no")
    return output("git", "rev-parse", "--short=12", "HEAD").strip() + ("-dirty" if changed else "")


def timestamp() -> int:
    """The time that every packaged file gets."""
    given = os.environ.get("SOURCE_DATE_EPOCH")
    if not given and is_repository():
        given = output("git", "show", "--no-patch", "--no-show-signature", "--format=%ct", "HEAD")
    return max(int(given or 0), YEAR_1980)
