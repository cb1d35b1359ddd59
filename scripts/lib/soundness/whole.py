"""Runs jobs to their ends on the bare simulator, each in a fork, so that PyTorch is imported once.

A line of input has a job's source and its card's variables. The answer is `ran` or `refused`.
"""

import json
import os
import sys
import tempfile

import torch
import torch._dynamo  # Every optimizer imports it.

REFUSED = 3


def run(source: str) -> int:
    try:
        exec(source, {"__name__": "__main__"})
    except RuntimeError as error:
        if "out of memory" not in str(error) and "ALLOC_FAILED" not in str(error):
            raise
        return REFUSED
    return 0


if __name__ == "__main__":
    assert not torch.cuda.is_initialized()
    for line in sys.stdin:
        source, card = json.loads(line)
        with tempfile.TemporaryDirectory() as state:
            if not (child := os.fork()):
                os.environ.update(card, GPUSIM_DIR=state)
                os._exit(run(source))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print({0: "ran", REFUSED: "refused"}.get(status, "failed"), flush=True)
