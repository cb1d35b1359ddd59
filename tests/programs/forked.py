"""Importing PyTorch takes seconds, so programs are forked from one import, before CUDA starts."""

import contextlib
import json
import os
import sys

import torch
import torch._dynamo  # Every optimizer imports it, which takes as long again.


def run_each(functions):
    """Each argument is `RUN=FUNCTION` and its arguments in JSON, and becomes a run of that name.

    The argument `env` is not the function's: it has variables for the run.
    Prints each run's name, its exit status, and the peak of its tensors.
    """
    for argument in sys.argv[1:]:
        run, _, call = argument.partition("=")
        name, _, arguments = (call or run).partition(" ")
        if os.fork() == 0:
            given = json.loads(arguments or "{}")
            os.environ.update(given.pop("env", {}), GPUWATCH_RUN=run)
            status = 0
            try:
                with contextlib.redirect_stdout(sys.stderr):
                    functions[name](**given)
            except torch.OutOfMemoryError:
                status = 1
            print(run, status, torch.cuda.max_memory_allocated(), flush=True)
            os._exit(status)
        assert os.waitstatus_to_exitcode(os.wait()[1]) in (0, 1), argument
