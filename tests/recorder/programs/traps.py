"""Keeps tensors in objects that notice being touched in any way, and is then refused."""

import gc
import sys
import threading
from contextlib import suppress

import torch
from torch.utils.checkpoint import checkpoint

METHODS = """
    __getattribute__ __setattr__ __repr__ __str__ __hash__ __eq__ __iter__ __len__ __getitem__
    __contains__ __dir__ __instancecheck__ __subclasscheck__ __format__ keys values items get
    parameters named_parameters children
"""
touched, armed = [], False


def tensor(mebibytes, **options):
    return torch.empty(mebibytes << 18, device="cuda", **options)


def trap(name, real):
    def method(*arguments, **options):
        if armed:
            touched.append(name)
        return real(*arguments, **options)

    return method


def traps(base):
    own = [name for name in METHODS.split() if any(vars(one).get(name) for one in base.__mro__)]
    return {name: trap(name, getattr(base, name)) for name in own}


Meta = type("Meta", (type,), traps(type))


def hostile(base, **more):
    lie = property(trap("__class__", lambda _: int))
    return Meta("Hostile", (base,), {**traps(base), "__class__": lie, **more})


plain = hostile(object, __getattr__=trap("__getattr__", print), __bool__=trap("__bool__", bool))()
plain.kept = tensor(10)
masked = hostile(object, __dict__=property(trap("__dict__", print)))()
listed = hostile(list)([tensor(12)])
key = hostile(str)("key")
table = hostile(dict)({key: tensor(14), plain: tensor(2)})
keyed = {key: tensor(16), "other": 1}
sys.modules[key] = hostile(type(sys))("lazy")

overrides = {
    "__torch_function__": classmethod(trap("function", torch.Tensor.__torch_function__.__func__)),
    "grad": property(trap("grad", print)),
}
subclassed = tensor(18).as_subclass(type("Subclass", (torch.Tensor,), overrides))
layers = type("Layers", (torch.nn.Module,), traps(torch.nn.Module))()
layers.weight = torch.nn.Parameter(tensor(20))
layers.lazy = torch.nn.LazyLinear(4, device="cuda")


class Dispatching(torch.Tensor):
    """Python answers for its sizes."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    __torch_dispatch__ = classmethod(trap("dispatch", lambda *_: NotImplemented))


wrapper = torch.Tensor._make_wrapper_subclass(
    Dispatching, [4], device="cuda", dispatch_sizes_strides_policy="sizes", dispatch_device=True
)
wrapper.inner = tensor(26)
storage = tensor(28)._lazy_clone()
storage = storage._lazy_clone().untyped_storage(), storage
vars(plain)[key] = vars(layers)[key] = globals()[key] = [1]

with torch.autograd.graph.saved_tensors_hooks(lambda x: [x], trap("unpack", lambda x: x[0])):
    packed = (tensor(22, requires_grad=True) * 2).sin()
inputs = tensor(24, requires_grad=True)
recomputed = checkpoint(trap("recompute", torch.sin), inputs, use_reentrant=False)


class Finalised:
    def __del__(self):
        """The job's own thread may collect it afterwards."""
        if threading.get_ident() != threading.main_thread().ident:
            touched.append("__del__")


class Finder:
    find_spec = trap("import", lambda *_: None)


gc.collect()
garbage = Finalised()
garbage.cycle, garbage.kept = garbage, tensor(200)
del garbage

sys.addaudithook(trap("audit", lambda *_: None))
threading.settrace(trap("trace", print))
threading.setprofile(trap("profile", print))
sys.meta_path.insert(0, Finder())
allocated, modules, armed = torch.cuda.memory_allocated(), len(sys.modules), True
with suppress(torch.OutOfMemoryError):
    tensor(5000)
armed = False
assert len(sys.modules) == modules and gc.isenabled()
assert torch.cuda.memory_allocated() <= allocated
print("touched", touched)
