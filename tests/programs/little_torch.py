"""As much of PyTorch as the census looks at, for interpreters on which PyTorch is not installed.

It reports tensors and refusals as the real allocator does. The process must have `little_c10.c`.
"""

import ctypes
import opcode  # noqa: F401
import sys
import types

import minicuda

MiB = 1 << 20
CUDA_0 = 1
allocated, next_address = 0, 1 << 40


def hook(name, count):
    function = getattr(ctypes.PyDLL(None), name)
    function.argtypes = [ctypes.c_int64] * count
    return function


report = hook("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", 5)
report_refusal = hook("_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", 4)
make_error = hook("_ZN3c105ErrorC2ENS_14SourceLocationESs", 0)


class TensorBase:
    __slots__ = ("address", "dtype", "grad", "grad_fn", "nbytes", "ndim", "requires_grad", "shape")


class Tensor(TensorBase):
    def __init__(self, mebibytes):
        global allocated, next_address
        self.address, self.nbytes = next_address, mebibytes * MiB
        self.grad, self.grad_fn, self.ndim, self.requires_grad = None, None, 1, False
        self.dtype, self.shape = "float32", (self.nbytes // 4,)
        allocated, next_address = allocated + self.nbytes, next_address + self.nbytes
        report(self.address, self.nbytes, allocated, allocated, CUDA_0)

    def __del__(self, report=report):
        global allocated
        if allocated is not None:
            allocated -= self.nbytes
            report(self.address, -self.nbytes, allocated, allocated, CUDA_0)


class Parameter(Tensor):
    pass


class Module:
    def __init__(self, **parts):
        self._parameters = {k: v for k, v in parts.items() if isinstance(v, Parameter)}
        self._modules = {k: v for k, v in parts.items() if isinstance(v, Module)}


class Optimizer:
    def __init__(self, state):
        self.state = state


def refuse():
    report_refusal(1 << 30, allocated, allocated, CUDA_0)
    make_error()


MODULES = {
    "torch": {
        "__file__": "/site-packages/torch/__init__.py",
        **{name: name for name in ("float32", "float16", "bfloat16")},
    },
    "torch._C": {
        "TensorBase": TensorBase,
        "StorageBase": type("StorageBase", (), {}),
        "_data_address": TensorBase.address.__get__,
    },
    "torch._C._autograd": {"SavedTensor": type("SavedTensor", (), {"data": property(id)})},
    "torch.nn.parameter": {"Parameter": Parameter},
    "torch.nn.modules.module": {"Module": Module},
    "torch.optim.optimizer": {"Optimizer": Optimizer},
}
for name, contents in MODULES.items():
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(contents)
minicuda.set_device(0)
