"""The hooks that pip calls to build from source (PEP 517), for this machine alone."""

from __future__ import annotations

import platform
import shutil
import subprocess
import sys
from pathlib import Path

from . import archives, project


def _check_machine() -> None:
    if platform.system() != "Linux" or platform.machine() not in project.ARCHITECTURES:
        sys.exit("gpuwatch runs on Linux with glibc, on x86-64 and aarch64.")
    if missing := [tool for tool in ("cargo", "cc") if not shutil.which(tool)]:
        sys.exit(
            "Building gpuwatch needs Rust (https://rustup.rs) and a C compiler, and PATH has no "
            f"{' and no '.join(missing)}. A wheel from scripts/package needs neither."
        )


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    _check_machine()
    command = ["cargo", "build", "--locked", "--profile=dist", *project.PACKAGES]
    if subprocess.call(command, cwd=project.ROOT) != 0:
        sys.exit("cargo could not build gpuwatch; its message is above.")
    built = Path(project.metadata()["target_directory"]) / "dist"
    return archives.wheel(built, [f"linux_{platform.machine()}"], Path(wheel_directory)).name


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: object = None
) -> str:
    """Without this, pip compiles everything just to learn the version."""
    _check_machine()
    folder = Path(metadata_directory) / f"gpuwatch-{project.field('version')}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_bytes(archives.core_metadata())
    return folder.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    top = f"gpuwatch-{project.field('version')}"
    files = {f"{top}/PKG-INFO": (archives.core_metadata(), 0o644)}
    for name in filter(None, project.output("git", "ls-files", "-z").split("\0")):
        path = project.ROOT / name
        if path.is_file():
            mode = 0o755 if path.stat().st_mode & 0o100 else 0o644
            files[f"{top}/{name}"] = path.read_bytes(), mode
    return archives.write_tar(Path(sdist_directory) / f"{top}.tar.gz", files).name
