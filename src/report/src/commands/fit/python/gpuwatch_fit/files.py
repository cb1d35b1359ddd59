"""Lets the job save and move files as it would outside the sandbox, where files take RAM."""

from __future__ import annotations

import errno
import functools
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from . import notes

# The weights of a larger checkpoint are left out, as a hole that reads as zeros.
LARGEST_WRITTEN = 64 << 20
CHANGES = ("open", "os.remove", "os.rename", "os.truncate", "shutil.rmtree")
# Landlock has to leave `/dev/shm` open. These were in it before the job.
SHARED_BEFORE = tuple(filter(None, os.environ.get("GPUWATCH_FIT_SHARED", "").split("\n")))


def bytes_on_gpu(value: Any, depth: int = 0) -> int:
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() * value.is_cuda
    if isinstance(value, torch.nn.Module):
        value = list(value.parameters())
    if depth > 6 or not isinstance(value, (Mapping, list, tuple)):
        return 0
    parts = value.values() if isinstance(value, Mapping) else value
    return sum(bytes_on_gpu(part, depth + 1) for part in parts)


def make_room(path: Any) -> None:
    """In a mirror, a large file is a link to an original that cannot be written."""
    is_link = isinstance(path, (str, os.PathLike)) and os.path.islink(path)
    if (
        is_link
        and notes.SANDBOX != "none"
        and not os.path.realpath(path).startswith(("/dev/", "/proc/"))
    ):
        os.unlink(path)


def attach_torch(torch: Any) -> None:
    save = torch.save

    @functools.wraps(save)
    def save_sparsely(obj: Any, *arguments: Any, **options: Any) -> None:
        size = bytes_on_gpu(obj)
        make_room(arguments[0] if arguments else options.get("f"))
        is_zip = options.get("_use_new_zipfile_serialization", True)
        if size <= LARGEST_WRITTEN or not is_zip or not hasattr(torch.serialization, "skip_data"):
            return save(obj, *arguments, **options)
        with torch.serialization.skip_data():
            return save(obj, *arguments, **options)

    torch.save = torch.serialization.save = save_sparsely


def attach_safetensors(module: Any) -> None:
    save = module.save_file
    names = {dtype: name for name, dtype in module._TYPES.items()}

    @functools.wraps(save)
    def save_sparsely(tensors: Any, filename: Any, metadata: Any = None, **options: Any) -> None:
        make_room(filename)
        sizes = {name: it.numel() * it.element_size() for name, it in tensors.items()}
        # They may have been copied to the host already.
        is_made_up = sys.modules["torch"].cuda.is_initialized()
        is_known = all(it.dtype in names for it in tensors.values())
        if sum(sizes.values()) <= LARGEST_WRITTEN or not (is_made_up and is_known):
            return save(tensors, filename, metadata, **options)
        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        end = 0
        for name, it in sorted(tensors.items(), key=lambda pair: -pair[1].element_size()):
            offsets = [end, end := end + sizes[name]]
            header[name] = {"dtype": names[it.dtype], "shape": it.shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(filename, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)

    module.save_file = save_sparsely


def moving_directories(rename: Any) -> Any:
    """An overlay refuses to rename a directory that came from below it. Its files can be moved."""

    @functools.wraps(rename)
    def move(src: Any, dst: Any, **options: Any) -> None:
        try:
            rename(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV or options or not os.path.isdir(src):
                raise
            import shutil

            if os.path.lexists(dst):
                os.rmdir(dst)
            shutil.copytree(os.fsdecode(src), os.fsdecode(dst), symlinks=True)
            shutil.rmtree(src)

    return move


def before_change(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in CHANGES or not isinstance(path := arguments[0], (str, os.PathLike)):
        return
    if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
        return
    paths = arguments[: 2 if event == "os.rename" else 1]
    if SHARED_BEFORE and any(os.path.realpath(it).startswith(SHARED_BEFORE) for it in paths):
        raise PermissionError(errno.EACCES, "Permission denied by the sandbox", path)
    if event == "open" and arguments[2] & os.O_TRUNC:
        make_room(path)


def start() -> None:
    if notes.SANDBOX != "none":
        os.rename, os.replace = map(moving_directories, (os.rename, os.replace))
        sys.addaudithook(before_change)
