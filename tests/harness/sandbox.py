"""Runs a command in private namespaces, where it sees a host that the test has made up.

Nothing here changes the machine: the mounts exist only for that command and its children.
"""

import functools
import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

import pytest

from .node import Node, Word

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount"]
OWN_PIDS = ["--pid", "--fork", "--mount-proc", "--kill-child"]


@functools.cache
def _refusal() -> str | None:
    try:
        tried = subprocess.run([*UNSHARE, *OWN_PIDS, "true"], capture_output=True, check=False)
    except FileNotFoundError:
        return "unshare is not installed"
    return tried.stderr.decode().strip() if tried.returncode else None


def sandbox(
    *, over: Mapping[str, Path] | None = None, shm_mb: int | None = None, own_pids: bool = False
) -> list[Word]:
    """The words before a command. `over` puts the test's own files in place of the host's."""
    if refusal := _refusal():
        reason = f"private namespaces are not allowed here ({refusal})"
        if os.environ.get("TESTS_NEED_EXTRAS"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
    steps = [f"mount --bind {shlex.quote(str(own))} {path}" for path, own in (over or {}).items()]
    if shm_mb:
        steps.append(f"mount -t tmpfs -o size={shm_mb}m shm /dev/shm")
    script = " && ".join([*steps, 'exec "$@"'])
    return [*UNSHARE, *(OWN_PIDS if own_pids else []), "sh", "-c", script, "sh"]


def own_boot(node: Node) -> dict[str, Path]:
    """For `over`: a boot id of the node's own, so that it is another machine in every way."""
    digits = node.uuid(0).removeprefix("GPU-")
    return {"/proc/sys/kernel/random/boot_id": node.write("boot_id", f"{digits}\n")}


def cgroup(node: Node, *, limit: int, used: int, cache: int = 0) -> dict[str, Path]:
    """For `over`: a cgroup whose files a test can change, in the node's folder `cgroup`."""
    node.write("cgroup/memory.max", f"{limit}\n")
    node.write("cgroup/memory.current", f"{used}\n")
    node.write("cgroup/memory.stat", f"active_file 0\ninactive_file {cache}\n")
    node.write("cgroup/memory.events", "oom 0\noom_kill 0\n")
    # A host with version 1 of cgroups sends the recorder to this subfolder.
    (node.dir / "cgroup/memory").symlink_to(".")
    return {"/sys/fs/cgroup": node.dir / "cgroup"}
