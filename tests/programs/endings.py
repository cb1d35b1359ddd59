"""Ways for a Python program to end. The argument names one, and a comment marks its line."""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback

import minicuda as cuda

SECRET = "".join(["swordfish", "-of-", "patient"])


def fail():
    cuda.alloc(cuda.MiB)
    raise ValueError(SECRET)  # fail


def plain():
    fail()


def assertion():
    cuda.launch()
    assert not SECRET, SECRET  # assertion


def interrupt():
    cuda.launch()
    signal.raise_signal(signal.SIGINT)  # interrupt


def in_library():
    import json

    cuda.launch()
    json.loads(SECRET)  # in_library


def recursion():
    def deeper():
        deeper()  # recursion

    cuda.launch()
    deeper()


def own_hook():
    sys.excepthook = lambda *_: print("it failed", file=sys.stderr)
    fail()


def hook_that_leaves():
    def leave(*exception):
        traceback.print_exception(*exception)
        os._exit(3)

    sys.excepthook = leave
    fail()


class Nosy(Exception):
    """Says whenever its code is run."""

    def __getattribute__(self, name):
        print("asked for", name)
        return super().__getattribute__(name)

    def __str__(self):
        print("asked for its text")
        return SECRET

    def __del__(self):
        print("freed")


def watched():
    """Prints all that a program could notice: its audit hook's events, and the objects' traits."""

    def traits():
        objects = sys.excepthook, sys.exit, type(sys.stdout).closed
        return [(id(each), hash(each), repr(each), each.__doc__) for each in objects]

    import atexit

    cuda.driver()
    before = traits(), atexit._ncallbacks(), set(vars(sys)), set(sys.modules)
    sys.addaudithook(lambda event, _: os.write(1, f"{event}\n".encode()))
    cuda.launch(3)
    time.sleep(0.01)
    print(before == (traits(), atexit._ncallbacks(), set(vars(sys)), set(sys.modules)))
    raise Nosy  # watched


class Fields:
    """Stands in for each of CuPy's classes. Slots, like theirs, are read by C."""

    __slots__ = ("base", "data", "device_id", "dtype", "mem", "ptr", "shape", "size", "type")

    def __init__(self, **fields):
        for name, value in fields.items():
            setattr(self, name, value)


class Array(Fields):
    def __init__(self, mib):
        size = mib * cuda.MiB
        data = Fields(mem=Fields(ptr=cuda.alloc(size), size=size), device_id=0)
        super().__init__(data=data, shape=(size // 8,), dtype=Fields(type=float))

    def __del__(self):
        print("freed", self.shape)


def in_pool():
    """Its census reads frames that have ended: a generator's, and one with a cell."""

    def steps(argument):
        kept = [Array(30), Array(30)]
        yield
        raise MemoryError(  # in_pool
            f"Out of memory allocating 1,024 bytes (allocated so far: {len(kept)} bytes). {SECRET}"
        )

    sys.modules["cupy"] = type(sys)("cupy")
    sys.modules["cupy"].ndarray = Array
    captured = Array(20)
    sys.addaudithook(lambda event, _: event.startswith("gc.") and print(event))
    for _ in steps(Array(10)):
        print((lambda: captured.shape)())


def worker(method):
    process = multiprocessing.get_context(method).Process(target=fail)
    process.start()
    process.join()


def forked():
    worker("fork")


def spawned():
    worker("spawn")


def served():
    worker("forkserver")


WRAPPER = """
def run(function):
    try:
        function()
    except Exception:
        sys.exit(1)
"""


def wrapped():
    names = {"sys": sys}
    exec(compile(WRAPPER, "/env/site-packages/launch/__init__.py", "exec"), names)
    names["run"](fail)


def handled():
    try:
        fail()
    except ValueError:
        traceback.print_exc()
        sys.exit(2)


def reported_by_a_test_runner():
    try:
        fail()
    except ValueError as error:
        sys.last_value = error
        sys.excepthook(*sys.exc_info())
    sys.exit(1)


def on_a_thread():
    thread = threading.Thread(target=fail, name="loader")
    thread.start()
    thread.join()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
