"""Ranks that work together must cut a loop at the same pass, or a collective would never end."""

from __future__ import annotations

import os
import sys
import time
import zlib

from . import notes

# Ranks in one collective reach the end of its pass within moments of each other.
LONGEST_WAIT = 30


def collectives() -> int:
    """A count that rises with each collective of this process."""
    distributed = getattr(sys.modules.get("torch"), "distributed", None)
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return 0
    if distributed.get_world_size() == 1:
        return 0
    count = 0
    for group in list(distributed.distributed_c10d._world.pg_map):
        try:
            count += group._get_sequence_number_for_group()
        except RuntimeError:  # This backend keeps no count.
            continue
    return count


def least(question: str, wish: int) -> int | None:
    """The least of all ranks' wishes, or None if some rank is not asking this."""
    distributed = sys.modules["torch"].distributed
    path = f"{notes.FOLDER}/{zlib.crc32(question.encode())}.votes"
    votes = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
    try:
        os.write(votes, bytes([wish]))
        ranks, deadline = distributed.get_world_size(), time.monotonic() + LONGEST_WAIT
        # A rank that wants to go on knows the outcome.
        while wish and len(cast := os.pread(votes, ranks, 0)) < ranks and 0 not in cast:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.001)
        return wish and min(cast)
    finally:
        os.close(votes)
