"""Seeded PyTorch jobs that do the same on every run, for scripts/differential.

    random_jobs.py FOLDER SEED...

Each job is forked from one import of PyTorch, has a simulated machine of its own in FOLDER/SEED,
and leaves its output, its pid and its exit status there. The GPU has 4 GiB.
"""

import collections
import functools
import gc
import importlib
import os
import random
import signal
import sys
import threading
import time
import weakref
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

kept = []


def tensor(mebibytes, **options):
    return torch.empty(mebibytes << 18, device="cuda", **options)


def refused():
    try:
        tensor(9000)
    except torch.OutOfMemoryError:
        return True
    return False


def large_heap(dice):
    count = dice.choice([2_000, 20_000, 100_000])
    make = dice.choice(
        [
            lambda number: [number],
            lambda number: {"id": number, "parts": []},
            lambda _: torch.empty(4),
            lambda number: torch.empty(4, device="cuda") if number % 4 == 0 else (number, []),
        ]
    )
    kept.append(dice.choice([list, collections.deque])(map(make, range(count))))


def train(dice):
    """With a batch that may be refused in the forward pass, the backward pass or the optimizer."""
    width = dice.choice([512, 2048, 6144])
    with torch.device("cuda"):
        layers = [
            it for _ in range(dice.randint(1, 6)) for it in (nn.Linear(width, width), nn.GELU())
        ]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    rows, recomputes, halves = (
        dice.choice([64, 256, 1024]) << 18,
        dice.random() < 0.3,
        dice.random() < 0.3,
    )
    for _ in range(4):
        try:
            batch = torch.empty(rows // width, width, device="cuda", requires_grad=True)
            with torch.autocast("cuda", enabled=halves):
                output = (
                    checkpoint(model, batch, use_reentrant=False) if recomputes else model(batch)
                )
            output.float().mean().backward()
            optimizer.step()
            print("stepped")
        except torch.OutOfMemoryError:
            print("halving the batch")
            rows //= 2
        batch = output = None
        # Autograd's thread lets go of a failed pass only after the caller has its error.
        torch.ones((), device="cuda", requires_grad=True).exp().backward()
        optimizer.zero_grad()


def retry(dice):
    def attempt(size):
        first = tensor(size)
        return (first.sin() + first.cos()).numel()

    size = dice.randint(1000, 3000)
    while size:
        try:
            return print("made", attempt(size))
        except torch.OutOfMemoryError:
            size //= 2
        torch.cuda.empty_cache()
        print("left", torch.cuda.memory_allocated())
    return None


def beside(work):
    """Is refused while another thread works. That thread alone is granted memory meanwhile."""
    torch.cuda.empty_cache()
    begun = threading.Event()
    thread = threading.Thread(target=work, args=[begun])
    thread.start()
    begun.wait()
    outcome = refused()
    thread.join()
    print("refused", outcome)


def serving_thread(dice):
    """Each request fits only if the one before has really been freed."""
    torch.cuda.empty_cache()
    size, pause = (torch.cuda.mem_get_info()[0] >> 20) * 6 // 10, dice.choice([0.002, 0.01, 0.03])

    def serve(begun):
        for _ in range(4):
            request = tensor(size)
            begun.set()
            time.sleep(pause)
            alive = weakref.ref(request)
            del request
            assert alive() is None
            torch.cuda.empty_cache()

    beside(serve)


def collector_thread(dice):
    """Switches the collector on and off, and fills tuples, which nothing else may refer to."""
    rounds = dice.randint(20, 200)

    def switch(begun):
        begun.set()
        for number in range(rounds):
            wanted = number % 2 == 0
            (gc.enable if wanted else gc.disable)()
            time.sleep(0.0002)
            assert gc.isenabled() == wanted
            assert len(tuple(item for item in range(300))) == 300
        gc.disable()

    gc.collect()
    beside(switch)


class Noisy:
    """Prints whatever is done to it."""

    def __init__(self, *contents):
        object.__setattr__(self, "contents", contents)

    def __getattribute__(self, name):
        print("read", name)
        return object.__getattribute__(self, name)

    def __hash__(self):
        print("hashed")
        return 1

    def __eq__(self, other):
        print("compared")
        return self is other


class Wrapper(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        options = {"device": inner.device, "dispatch_sizes_strides_policy": "sizes"}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **options)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), options=None):
        print("dispatched", function)
        return function(*(getattr(it, "inner", it) for it in arguments), **options or {})


class Garbage:
    def __init__(self):
        self.links = self, tensor(100)

    def __del__(self):
        print("finalised on", threading.current_thread().name)


def odd_objects(dice):
    def lazy_clone():
        clone = tensor(20)._lazy_clone()
        return clone, clone._lazy_clone(), clone.untyped_storage()

    def future():
        result = torch.futures.Future()
        result.set_result(tensor(150))
        return result

    def written_view():
        base = tensor(20, requires_grad=True) * 2
        view = base[:5]
        base.mul_(2)
        return view

    def hooked():
        hooks = Noisy, lambda packed: packed.contents[0]
        with torch.autograd.graph.saved_tensors_hooks(lambda it: hooks[0](it.detach()), hooks[1]):
            return tensor(20, requires_grad=True).sin().sin()

    def suspended():
        stream = (piece for piece in tensor(20).chunk(4))
        return next(stream), stream

    makers = [
        lazy_clone, future, written_view, hooked, suspended,
        lambda: {Noisy(): Noisy(tensor(20))},
        lambda: Wrapper(tensor(20)),
        lambda: Garbage() and None,
        lambda: functools.partial(print, tensor(20)),
        lambda: torch.empty(1 << 30, device="meta"),
    ]  # fmt: skip
    kept.extend(make() for make in dice.sample(makers, 4))
    print("refused", refused())


def clean_up(dice):
    del kept[dice.randint(0, len(kept)) :]
    gc.collect()
    torch.cuda.empty_cache()


def end(dice):
    """Straight after a refusal, in one of the ways that a job can."""
    way = dice.choice(["return", "exit", "raise", "interrupt", "_exit", "_exit", "_exit", "kill"])
    print("ending by", way, refused(), flush=True)
    if way == "exit":
        sys.exit(7)
    elif way == "raise":
        tensor(8000)
    elif way == "_exit":
        os._exit(3)
    elif way != "return":
        signal.raise_signal(signal.SIGINT if way == "interrupt" else signal.SIGKILL)


def job(seed):
    dice = random.Random(seed)
    os.environ["GPUWATCH_CENSUS"] = dice.choice(["refusal", "refusal", "peaks"])
    # The job collects where it says so: the moment of an automatic collection is luck.
    gc.disable()
    sys.setswitchinterval(dice.choice([0.0002, 0.005]))
    sys.addaudithook(lambda event, _: event.startswith(("gc.", "sys._current")) and print(event))
    acts = [
        large_heap,
        train,
        train,
        retry,
        serving_thread,
        collector_thread,
        odd_objects,
        clean_up,
    ]
    for act in dice.choices(acts, k=dice.randint(1, 5)):
        act(dice)
        print(
            act.__name__,
            torch.cuda.memory_allocated(),
            torch.cuda.memory_reserved(),
            gc.isenabled(),
        )
    end(dice)


def fork_each(folder, seeds):
    """Returns in each child, with its seed, so that Python ends there as it usually does."""
    for seed in seeds:
        own = folder / seed
        own.mkdir(parents=True)
        if not (child := os.fork()):
            os.environ.update(GPUSIM_DIR=str(own), GPUWATCH_DIR=str(own / "trace"))
            for number, name in enumerate(["stdout", "stderr"], 1):
                os.dup2(os.open(own / name, os.O_WRONLY | os.O_CREAT), number)
            signal.alarm(300)
            return int(seed)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        (own / "end").write_text(f"{child} {status}")
    os._exit(0)


signal.signal(signal.SIGINT, signal.default_int_handler)
# Optimizers import a compiler. Triton is left out of it, as it would list frozen objects at exit.
sys.modules["triton"] = None
importlib.import_module("torch._dynamo")
gc.freeze()
job(fork_each(Path(sys.argv[1]), sys.argv[2:]))
