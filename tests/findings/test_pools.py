"""Refusals in libraries' own pools, and the census of their arrays.

JAX is real, on its CPU backend. CuPy's arrays and its error are real, over an allocator of the
test's: its own links a runtime that the simulator cannot serve. The other errors are stand-ins,
with the words that each library's source has.
"""

import pytest

from harness import GPUWATCH, GiB, MiB, line_of, need

from .support import detail


def with_extra(node, name):
    return {"PYTHONPATH": f"{need(name)}:{node.env()['PYTHONPATH']}"}


def holders(census):
    own = (holder for holder in census["holders"] if holder["function"] is None)
    return {holder["name"]: holder["bytes"] / MiB for holder in own}


JAX_JOB = """
    import resource, sys, minicuda, jax, jax.numpy as jnp
    minicuda.launch(10)

    class Agent:
        def __init__(self):
            self.params = {"w": jnp.ones((1024, 1024)), "b": jnp.ones((1024, 512), jnp.bfloat16)}

        @property
        def noisy(self):
            print("the job's code was run")

    def train(agent):
        replay = jnp.ones((32768, 1024))  # replay
        donated = jnp.ones((4096, 1024))
        kept = [jax.jit(lambda x: x + 1, donate_argnums=0)(donated).block_until_ready()]
        print("ready")
        sys.stdin.readline()
        resource.setrlimit(resource.RLIMIT_AS, (1 << 40, 1 << 40))
        return jnp.zeros((1 << 20, 1 << 20)).block_until_ready()  # refused

    data = [[row] for row in range(5000)] + [[jnp.ones((512, 512))]]
    agent = Agent()
    train(agent)
"""


def test_a_real_jax_job_has_its_line_its_size_and_its_holder(node):
    script, env = node.script(JAX_JOB), with_extra(node, "jax")
    bare = node.start_python(script, env=env, record=False)
    job = node.start_python(script, env=env).wait_for("ready")
    asked = node.run(GPUWATCH, "census", node.trace_dir, record=False).stdout
    assert "replay" in asked
    outputs = [(each.wait(1).stdout, each.stderr) for each in (bare, job)]
    assert outputs[0] == outputs[1]

    report = node.report()
    assert report.problems == [("out-of-memory", "framework-pool")]
    finding = report.finding("out-of-memory")
    assert (finding["bytes"], finding["gpu"]) == (4 << 40, None)
    assert finding["site"]["line"] == line_of(script, "refused")
    assert finding["holder"]["name"] == "replay"
    assert finding["culprit_site"]["line"] == line_of(script, "replay")
    assert [census["trigger"] for census in report["censuses"]] == ["request", "refusal"]
    for census in report["censuses"]:
        assert (census["arrays"], census["complete"]) == ("on-host", True)
        expected = {"replay": 128, "kept[*]": 16, "agent.params[*]": 5, "data[*][*]": 1}
        assert holders(census) == expected
        forms = [(group["shape"], group["dtype"]) for group in census["groups"]]
        assert forms[0] == ([32768, 1024], "float32")
        assert ([1024, 512], "bfloat16") in forms


CUPY_JOB = """
    import sys, cupy, minicuda
    limit, taken = int(sys.argv[1]), 0

    def allocate(size):
        global taken
        try:
            if limit and taken + size > limit:
                raise MemoryError
            address = minicuda.alloc(size)
        except (MemoryError, minicuda.OutOfMemory):
            raise cupy.cuda.memory.OutOfMemoryError(size, taken, limit) from None
        taken += size
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None, 0), 0)

    def nearest(queries):
        delta = cupy.empty((1024, 1024, 384), cupy.float64)  # delta
        row = delta[0]
        return cupy.empty(delta.shape, delta.dtype)

    cupy.cuda.set_allocator(allocate)
    nearest(cupy.empty((1024, 1024), cupy.float32))
"""


@pytest.mark.parametrize(("card", "limit"), [(16, 4 * GiB), (5, 0)], ids=["limit", "full"])
def test_cupys_arrays_are_named_and_its_limit_is_blamed_only_if_it_has_one(node, card, limit):
    script = node.script(CUPY_JOB)
    env = with_extra(node, "cupy")
    node.configure(gpus=1, memory_mb=card * 1024).python(script, limit, env=env, status=1)
    report = node.report()
    assert report.problems == [("out-of-memory", "framework-pool")]
    finding = report.finding("out-of-memory")
    assert (finding["bytes"], finding["gpu"]) == (3 * GiB, node.uuid(0))
    assert finding["holder"]["name"] == "delta"
    assert finding["culprit_site"]["line"] == line_of(script, "delta")
    assert holders(finding["evidence"]["ledger"]["census"]) == {"delta": 3072, "queries": 4}
    assert "float64 [1024, 1024, 384]" in detail(finding, "what")
    ids = [remedy["id"] for remedy in finding["remedies"]]
    assert (ids[0] == "raise-limit", "raise-limit" in ids) == (bool(limit), bool(limit))
    assert finding["evidence"]["pool_limit_bytes"] == (limit or None)


STAND_IN = """
    import sys, minicuda as cuda
    cuda.alloc(12 * cuda.GiB)
    cuda.launch(100)
    error = type(sys.argv[1], (Exception,), {})(sys.stdin.read())
    if sys.argv[1] == "ResourceExhaustedError":
        error._message, error.args = error.args[0], ()
    try:
        raise error
    except Exception as cause:
        raise RuntimeError("the step failed") from cause  # fails
"""
XLA = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate "
ASYNC = (
    "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
    "Currently allocated     : 12.00 GiB\nRequested               : 1.50 GiB\n"
    "Device limit            : 16.00 GiB\nFree (according to CUDA): 3.60 GiB\n"
    "PyTorch limit (set by user-supplied memory fraction)\n                        : 12.80 GiB"
)
# The exception's class and message, the request, and a word of the first remedy.
MESSAGES = [
    ("XlaRuntimeError", XLA + "2147483904 bytes.\nswordfish", 2 * GiB + 256, "XLA_PYTHON_CLIENT"),
    ("JaxRuntimeError", XLA + "2.50GiB with allocator GPU_0_bfc on device 0.", 2560 * MiB, "XLA_"),
    ("JaxRuntimeError", XLA + "9.00GiB.", 9 * GiB, "smaller batch"),
    (
        "ValueError",
        "RESOURCE_EXHAUSTED: Failed to allocate request for 1.00GiB (1073741825B) "
        "on device ordinal 0",
        GiB + 1,
        "XLA_",
    ),
    ("ResourceExhaustedError", XLA + "1024 bytes.", 1024, "memory_limit"),
    (
        "ResourceExhaustedError",
        "OOM when allocating tensor with shape[32,512,512] and type half on "
        "/job:localhost/replica:0/task:0/device:GPU:0 by allocator GPU_0_bfc [Op:swordfish]",
        16 * MiB,
        "memory_limit",
    ),
    (
        "MemoryError",
        "std::bad_alloc: out_of_memory: RMM failure at:pool_memory_resource_impl.cpp:73: "
        "Maximum pool size exceeded (failed to allocate 1.250000 GiB): Not enough room to grow",
        1280 * MiB,
        "maximum_pool_size",
    ),
    (
        "MemoryError",
        "RMM failure at:pool_memory_resource.hpp:196: Maximum pool size exceeded",
        None,
        "maximum_pool_size",
    ),
    (
        "Fail",
        "Available memory of 536870912 is smaller than requested bytes of 1073741824",
        GiB,
        "gpu_mem_limit",
    ),
    ("OutOfMemoryError", ASYNC, 1536 * MiB, "set_per_process_memory_fraction"),
]


def stand_in(node, name, message, source=STAND_IN):
    script = node.script(source)
    node.trace_dir = script.with_suffix("")
    job = node.start_python(script, name)
    job.send(message)
    job.wait(1)
    assert b"swordfish" not in node.trace_files()[0].read_bytes()
    return script, node.report()


def test_each_librarys_message_gives_its_size_and_its_own_setting(node):
    for name, message, size, advice in MESSAGES:
        script, report = stand_in(node, name, message)
        assert report.problems == [("out-of-memory", "framework-pool")], message
        finding = report.finding("out-of-memory")
        assert (finding["bytes"], finding["gpu"]) == (size, node.uuid(0)), message
        assert finding["site"]["line"] == line_of(script, "fails")
        assert advice in finding["fix"]
        assert not any(remedy["enough"] for remedy in finding["remedies"])


def test_a_better_cause_wins_and_other_messages_are_no_refusal(node):
    _, report = stand_in(node, "JaxRuntimeError", XLA + "20.00GiB.")
    assert report.problems == [("out-of-memory", "too-large")]
    for message in [
        "OOM when allocating tensor with shape[8] and type float on /device:CPU:0 by allocator cpu",
        "RESOURCE_EXHAUSTED: Out of host memory while trying to allocate 1.00GiB.",
        "Unable to allocate 7.28 TiB for an array with shape (1000000, 1000000)",
    ]:
        assert stand_in(node, "MemoryError", message)[1].problems == []


def test_pytorchs_assertion_on_mig_is_the_refusal_before_it(node):
    asks = "cuda.status('cuMemAlloc_v2', cuda.ctypes.byref(cuda.ctypes.c_uint64()), 5 * cuda.GiB)"
    source = STAND_IN.replace("cuda.launch(100)", f"cuda.launch(100); {asks}")
    message = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp":995'
    _, report = stand_in(node, "RuntimeError", message, source)
    finding = report.finding("out-of-memory")
    assert (finding["cause"], finding["bytes"]) == ("working-set", 5 * GiB)
    assert "assertion about NVML" in detail(finding, "note")


@pytest.mark.torch
def test_the_real_cuda_malloc_async_backend_at_its_memory_fraction(node):
    script = node.script("""
        import torch
        torch.cuda.set_per_process_memory_fraction(0.25)
        kept = torch.empty(3 << 30, dtype=torch.uint8, device="cuda")
        more = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")  # refused
    """)
    node.python(script, env={"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, status=1)
    finding = node.report().finding("out-of-memory")
    assert (finding["cause"], finding["bytes"]) == ("framework-pool", 2 * GiB)
    assert finding["site"]["line"] == line_of(script, "refused")
    assert finding["evidence"]["pool_limit_bytes"] == 4 * GiB
    assert "set_per_process_memory_fraction" in finding["fix"]
