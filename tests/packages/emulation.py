"""A pytest plugin that runs the scenarios' programs on glibc 2.17, emulated if they are foreign.

GUEST is the architecture, GUEST_PREFIX a conda environment with its Python and C library,
GUEST_PYTHON that Python, GUEST_CC the command of its C compiler, and GUEST_QEMU its emulator, if it
needs one.
"""

import json
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

import harness.node  # noqa: E402

PREFIX, QEMU = Path(os.environ["GUEST_PREFIX"]), os.environ.get("GUEST_QEMU")
SYSROOT = PREFIX / f"{os.environ['GUEST']}-conda-linux-gnu/sysroot"
PYTHON = Path(os.environ["GUEST_PYTHON"])


class Guest(harness.node.Process):
    def __init__(self, command, env, cwd, log):
        if command[0].endswith("/python3.12/bin/python"):
            command = [str(PYTHON), *command[1:]]
        if command[0] == "cc":
            unwinder = [str(PREFIX / "lib/libgcc_s.so.1")] * ("-fexceptions" in command)
            command = [*json.loads(os.environ["GUEST_CC"]), *command[1:], *unwinder]
        elif (QEMU and command[0] == str(PYTHON)) or Path(command[0]).is_relative_to(
            log.parents[1]
        ):
            folders = [env.pop("LD_LIBRARY_PATH", None), SYSROOT / "lib64", PREFIX / "lib"]
            path = ":".join(str(folder) for folder in folders if folder)
            if QEMU:
                preload = f"LD_PRELOAD={env.pop('LD_PRELOAD', '')}"
                loader = [QEMU, "-L", SYSROOT, "-E", f"LD_LIBRARY_PATH={path}", "-E", preload]
            else:
                loader = [SYSROOT / "lib64/ld-2.17.so", "--library-path", path]
            command = [*map(str, loader), *command]
        super().__init__(command, env, cwd, log)


harness.node.Process = Guest
harness.node.Node.interpreter = PYTHON
