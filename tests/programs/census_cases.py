"""Jobs for what a census says, and for what it must leave alone. The GPU has 4 GiB."""

import gc
import sys
import threading
import time
import types

import torch
from forked import run_each
from torch import nn


def tensor(mebibytes, **options):
    return torch.empty(mebibytes << 18, device="cuda", **options)


def refuse():
    try:
        tensor(5000)
    except torch.OutOfMemoryError:
        return
    raise AssertionError("it fitted")


def retry_beside_a_data_set():
    """The census has more to look at than it has time for."""
    one = torch.zeros(1)
    data = [[one, [number]] for number in range(1_500_000)]

    def step(size):
        first = tensor(size)
        return (first.sin() + first.cos()).numel()

    try:
        step(1500)
    except torch.OutOfMemoryError:
        pass
    else:
        raise AssertionError("it fitted")
    assert torch.cuda.memory_allocated() == 0 and len(data) > 0
    step(700)


def another_threads_free():
    data, begun, left = [[number] for number in range(300_000)], threading.Event(), []
    unnamed = torch.futures.Future()
    unnamed.set_result(tensor(200))

    def serve():
        for _ in range(20):
            request = tensor(2500)
            begun.set()
            time.sleep(0.005)
            del request
            left.append(torch.cuda.memory_allocated() >> 20)

    server = threading.Thread(target=serve)
    server.start()
    begun.wait()
    refuse()
    server.join()
    assert left == [200] * 20 and len(data) > 0


def the_collector_as_it_was():
    gc.enable()
    kept = tensor(100, requires_grad=True)
    for _ in range(2000):
        kept = kept.view(-1)
    gc.collect()
    collections = [stats["collections"] for stats in gc.get_stats()]
    refuse()
    assert gc.isenabled() and gc.get_count()[0] < 100
    assert collections == [stats["collections"] for stats in gc.get_stats()]


def very_many_tensors():
    large, small = tensor(100), [torch.empty(1, device="cuda") for _ in range(420_000)]
    refuse()
    return large, small


def keys():
    secret = "".join(reversed("yranac"))
    literal = {"canary_one": tensor(10), "canary_two": tensor(2)}
    computed = {secret: [tensor(14)], "step": 1}
    record = {"losses": [tensor(16)], "step": 1}
    picked = {"mean": tensor(18), f"{secret}_three": tensor(20)}
    space = types.SimpleNamespace(**{secret: tensor(22)})
    experts = nn.ModuleDict({secret: nn.Linear(1024, 6144, False, device="cuda")})
    refuse()
    return literal, computed, record, picked["mean"], space, experts


class Trainer:
    def __init__(self, model):
        self._shortcut = model
        self.strategy = types.SimpleNamespace(plan=types.SimpleNamespace(model=model))
        self._only_private = tensor(10)


def public_path():
    trainer = Trainer(nn.Linear(1024, 6144, False, device="cuda"))
    refuse()
    return trainer


def give_to_cpp(how, value):
    if how == "future":
        keeper = torch.futures.Future()
        keeper.set_result(value)
        return keeper
    if how == "capsule":
        return torch.utils.dlpack.to_dlpack(value)
    if how == "alias":
        return torch.utils.dlpack.to_dlpack(value.detach())
    if how == "package":
        torch.nn.functional.remembered = value
    return None


def replaced(how):
    result = tensor(2000)
    keeper = give_to_cpp(how, result)
    result = tensor(2000)
    return keeper


def handled(how):
    keepers = []

    def attempt():
        scratch = tensor(2000)
        keepers.append(give_to_cpp(how, scratch))
        raise ValueError

    try:
        attempt()
    except ValueError:
        tensor(2000)


def in_cycle(how):
    class Owner:
        def __init__(self):
            self.own, self.data = self, tensor(2000)

    keeper = give_to_cpp(how, Owner().data)
    tensor(2000)
    return keeper


def installed(folder):
    sys.path.insert(0, folder)
    import own_module
    import vendored

    cache = vendored.Cache()
    cache.fill(own_module.make(tensor))
    cache.grow(tensor)


def in_forward():
    torch.empty(32, 8192, 64, device="cuda") @ torch.empty(32, 64, 8192, device="cuda")


def in_backward():
    table = nn.Embedding(600_000, 2048, device="cuda", dtype=torch.bfloat16)
    table(torch.zeros(4, dtype=torch.long, device="cuda")).sum().backward()


def in_compiled_code():
    outer = torch.compile(lambda it: (it[:, None] * it).half(), backend="aot_eager")
    outer(torch.empty(50_000, device="cuda"))


def by_resizing():
    torch.empty(0, device="cuda").resize_(3, 1 << 30)


def as_raw_memory():
    tensor(10)
    torch.cuda.caching_allocator_alloc(5000 << 20)


def groups():
    layer = nn.Linear(1024, 4096, False, device="cuda")
    frozen = nn.Linear(2048, 2560, False, device="cuda").requires_grad_(False)
    inputs = torch.empty(8, 1024, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        outputs = [layer(inputs) for _ in range(5)]
    turned = torch.empty(1024, 3072, device="cuda").t()
    refuse()
    return frozen, outputs, turned


gc.disable()
run_each(globals())
