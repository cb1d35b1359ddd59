"""Imports PyTorch once, and runs a script in a forked child for each line of JSON on stdin."""

import json
import os
import runpy
import signal
import sys
import traceback

import torch
import torch._dynamo  # Every optimizer imports it, which takes as long again.
import torch.multiprocessing  # noqa: F401


def become(argv, env, cwd, out, err, timeout):
    os.setsid()
    signal.alarm(timeout)
    for number, path in enumerate([os.devnull, out, err]):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


for line in sys.stdin:
    if (child := os.fork()) == 0:
        become(**json.loads(line))
    # Until it is collected, its pid cannot become another group's.
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    os.killpg(child, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
