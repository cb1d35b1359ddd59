"""Run a script as on a host that has room for only 32 more processes and threads.

The limit is RLIMIT_NPROC, set on this process alone: the machine is neither changed nor exhausted.
"""

import contextlib
import ctypes
import os
import resource
import runpy
import sys
from pathlib import Path

ROOM = 32
# The limit counts all the tasks of one user, so runs that overlap need different ones.
SPARE_UID = 30000 + os.getpid() % 30000
CAPABILITY_VERSION = 0x20080522
CAP_SYS_ADMIN = 21
CAP_SYS_RESOURCE = 24


def give_up_exemption() -> None:
    """The kernel does not hold root to the limit. Be counted as another user; keep file access."""
    os.setresuid(SPARE_UID, 0, 0)
    libc = ctypes.CDLL(None, use_errno=True)
    header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
    sets = (ctypes.c_uint32 * 6)()
    if libc.capget(header, sets) == 0:
        sets[0] &= ~(1 << CAP_SYS_ADMIN | 1 << CAP_SYS_RESOURCE)
        if libc.capset(header, sets) == 0:
            return
    raise OSError(ctypes.get_errno(), "cannot drop the capabilities that override the limit")


def tasks_of_this_user() -> int:
    tasks = 0
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # The process has ended meanwhile.
            status = dict(line.split(":", 1) for line in path.read_text().splitlines())
            if int(status["Uid"].split()[0]) == os.getuid():
                tasks += int(status["Threads"])
    return tasks


def main() -> None:
    if os.getuid() == 0:
        give_up_exemption()
    limit = tasks_of_this_user() + ROOM
    resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
    os.environ["OMP_NUM_THREADS"] = "1"  # A thread for each core would use up the room.
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
