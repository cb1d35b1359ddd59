"""daemon_shutdowns.py HELPER COUNT: that many interpreters end while daemon threads allocate."""

import _thread
import ctypes
import os
import sys

helper = ctypes.CDLL(sys.argv[1])


def churn(depth):
    return churn(depth - 1) if depth else helper.churn()


def allocate(depth):
    return allocate(depth - 1) if depth else helper.keep_allocating()


count = int(sys.argv[2])
for number in range(count):
    if os.fork() == 0:
        _thread.start_new_thread(churn, (400,))
        _thread.start_new_thread(allocate, (40,))
        helper.freeze_after(200 + 900 * number // count)
        sys.exit(7)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
