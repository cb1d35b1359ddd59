"""Lets PyTorch's autograd threads finish before Python shuts down on simulated GPUs.

With no kernels to wait for, a program can exit while such a thread is still releasing the last
graph. PyTorch then aborts, with or without the recorder.
"""

import atexit
import os
import sys
import time


def autograd_is_busy() -> bool:
    for task in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{task}/stat", "rb") as stat:
                name, _, rest = stat.read().rpartition(b") ")
        except OSError:  # The thread has ended.
            continue
        if b"(pt_autograd" in name and not rest.startswith(b"S"):
            return True
    return False


@atexit.register
def wait_for_autograd() -> None:
    # A thread also sleeps while it waits for the GIL, so one quiet look is not enough.
    quiet, deadline = 0, time.monotonic() + 5
    while "torch" in sys.modules and quiet < 4 and time.monotonic() < deadline:
        time.sleep(0.02)
        quiet = 0 if autograd_is_busy() else quiet + 1
