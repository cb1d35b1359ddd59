"""A small CUDA client on ctypes, for programs that need the driver but not PyTorch.

Like the CUDA runtime it starts lazily, and each thread works on device 0 until it calls
`set_device`. Anything else in the driver is one `call` or `result` away. Runs on Python 3.9 up.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30


class Error(RuntimeError):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{function} failed with CUDA error {code}")
        self.code = code


class OutOfMemory(Error):
    pass


class IpcHandle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_uint8 * 64),)


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def status(function: str, *arguments: Any) -> int:
    """Calls a driver function and returns its status. Integers are passed as 64 bits."""
    wide = [ctypes.c_uint64(a) if isinstance(a, int) else a for a in arguments]
    return int(getattr(driver(), function)(*wide))


def call(function: str, *arguments: Any) -> None:
    """Calls a driver function, and raises if it fails."""
    code = status(function, *arguments)
    if code != 0:
        raise (OutOfMemory if code == 2 else Error)(function, code)


def result(function: str, *arguments: Any) -> int:
    """Calls a function whose first argument is where it stores an integer, and returns that."""
    out = ctypes.c_uint64()
    call(function, ctypes.byref(out), *arguments)
    return out.value


_primaries: dict[int, int] = {}
_opening = threading.Lock()


def init() -> None:
    call("cuInit", 0)


def device_count() -> int:
    """Initialises the driver, and opens no context."""
    init()
    return result("cuDeviceGetCount")


def set_device(ordinal: int) -> None:
    """Opens the device's primary context if need be, and makes it this thread's."""
    with _opening:
        if ordinal not in _primaries:
            init()
            _primaries[ordinal] = result("cuDevicePrimaryCtxRetain", ordinal)
    call("cuCtxSetCurrent", _primaries[ordinal])


def _context() -> int:
    out = ctypes.c_uint64()
    status("cuCtxGetCurrent", ctypes.byref(out))
    return out.value


def _ready() -> None:
    if not _context():
        set_device(0)


@contextmanager
def device(ordinal: int) -> Iterator[None]:
    """Works on another device for a while. Going back opens no context."""
    before = _context()
    set_device(ordinal)
    try:
        yield
    finally:
        call("cuCtxSetCurrent", before)


def alloc(size: int) -> int:
    _ready()
    return result("cuMemAlloc_v2", size)


def free(address: int) -> None:
    call("cuMemFree_v2", address)


def alloc_managed(size: int) -> int:
    _ready()
    return result("cuMemAllocManaged", size, 1)


def alloc_async(size: int, stream: int = 0) -> int:
    _ready()
    return result("cuMemAllocAsync", size, stream)


def free_async(address: int, stream: int = 0) -> None:
    call("cuMemFreeAsync", address, stream)


def alloc_pinned(size: int) -> int:
    _ready()
    return result("cuMemHostAlloc", size, 0)


def free_pinned(address: int) -> None:
    call("cuMemFreeHost", address)


def properties(ordinal: int | None) -> ctypes.Array[ctypes.c_int32]:
    """For `cuMemCreate` and `cuMemPoolCreate`: shareable memory on a device, or on the host."""
    location = (2, 0) if ordinal is None else (1, ordinal)
    return (ctypes.c_int32 * 22)(1, 1, *location)


def launch(count: int = 1, stream: int = 0) -> None:
    _ready()
    for _ in range(count):
        call("cuLaunchKernel", 1, 1, 1, 1, 1, 1, 1, 0, stream, 0, 0)


def synchronize() -> None:
    _ready()
    call("cuCtxSynchronize")


def mem_info() -> tuple[int, int]:
    """The free and the total bytes of the current GPU."""
    _ready()
    total = ctypes.c_uint64()
    return result("cuMemGetInfo_v2", ctypes.byref(total)), total.value


def ipc_export(address: int) -> bytes:
    handle = IpcHandle()
    call("cuIpcGetMemHandle", ctypes.byref(handle), address)
    return bytes(handle)


def ipc_open(handle: bytes) -> int:
    _ready()
    return result("cuIpcOpenMemHandle_v2", IpcHandle.from_buffer_copy(handle), 1)


def ipc_close(address: int) -> None:
    call("cuIpcCloseMemHandle", address)


def graphics_alloc(ordinal: int, size: int) -> None:
    """Takes memory as a renderer does, where only NVML sees it. Simulated GPUs only."""
    init()
    call("gpusimGraphicsAlloc", ordinal, size)
