"""Attaches each part to the module that it needs, once the job has imported that."""

from __future__ import annotations

import atexit
import sys
from importlib.machinery import ModuleSpec
from typing import Any, Callable

from . import calls, files, frameworks, loops, notes, source, tensors, training, values


def attach_torch(torch: Any) -> None:
    values.attach(torch)
    files.attach_torch(torch)
    training.count_steps(torch)
    training.feed_loaders(torch)
    tensors.log_emptying(torch._C, "_cuda_emptyCache")
    tensors.log_emptying(torch._C, "_accelerator_emptyCache")
    calls.is_traced = torch.compiler.is_dynamo_compiling
    atexit.register(finish)


def finish() -> None:
    loops.look()
    notes.save()


AFTER: dict[str, Callable[[Any], None]] = {
    "runpy": source.steer_run_path,
    "torch": attach_torch,
    "safetensors.torch": files.attach_safetensors,
    "transformers.trainer": frameworks.attach_trainer,
    "transformers.generation.utils": frameworks.attach_generation,
    "lightning.pytorch.loops": frameworks.attach_lightning,
    "pytorch_lightning.loops": frameworks.attach_lightning,
}


class AfterImport:
    """Finds a module as the other finders would, and attaches to it once it has run."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in AFTER:
            return None
        others = (it for it in sys.meta_path if it is not self)
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec and spec.loader:
            spec.loader = Attaching(spec.loader, AFTER[name])  # type: ignore[assignment]
        return spec


class Attaching:
    def __init__(self, loader: Any, attach: Callable[[Any], None]) -> None:
        self.loader, self.attach = loader, attach

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.attach(module)


def start() -> None:
    if "runpy" in sys.modules:
        source.steer_run_path(sys.modules["runpy"])
    sys.meta_path.insert(0, AfterImport())
    source.start()
    files.start()
