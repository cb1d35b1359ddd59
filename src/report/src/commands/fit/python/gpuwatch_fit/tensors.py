"""The simulator's own view of this process's tensors: see `cuda-stubs/tensors`."""

from __future__ import annotations

import ctypes
import sys

from . import notes

# The calls are short, so they keep the GIL.
_library = ctypes.PyDLL(None)
COUNTS = (ctypes.c_uint64 * 3).in_dll(_library, "gpusim_tensor_counts")
ALLOCATIONS, LIVE, HIGHEST = range(3)

tag, set_tag = _library.gpusim_tensor_tag, _library.gpusim_set_tensor_tag
tag.argtypes, tag.restype = [ctypes.c_uint64], ctypes.c_uint64
set_tag.argtypes, set_tag.restype = [ctypes.c_uint64, ctypes.c_uint64], None


def take_highest() -> int:
    """The most bytes that were live since the last call."""
    highest, COUNTS[HIGHEST] = COUNTS[HIGHEST], COUNTS[LIVE]
    return highest


def log_emptying(module: object, name: str) -> None:
    """Has the log of requests show each call of a function that empties PyTorch's cache."""
    empty = getattr(module, name, None)
    if empty:

        def logged() -> None:
            _library.gpusim_cache_emptied()
            empty()

        logged.__wrapped__ = empty  # type: ignore[attr-defined]
        setattr(module, name, logged)


def trim_cache(peak: int) -> None:
    """Where no request is refused, sizes that keep growing would pile up cache without end."""
    torch = sys.modules["torch"]
    if notes.CARD_BYTES and torch.cuda.memory_reserved() > notes.CARD_BYTES + 4 * peak:
        torch._C._cuda_emptyCache.__wrapped__()
