"""Calls that state no size, such as launches and module loads, can lack memory too."""

import pytest

from harness import GiB, MiB, line_of
from harness.fork_server import forked_python
from harness.ledger import assert_explained, rows, total

PREPARE = """
    import ctypes, minicuda as cuda
    cuda.set_device(0)
    out = ctypes.pointer(ctypes.c_uint64())
    memory = cuda.result("cuMemCreate", 2 * cuda.MiB, cuda.properties(0), 0)
    address = cuda.result("cuMemAddressReserve", 2 * cuda.MiB, 0, 0, 0)
    weights = cuda.alloc(cuda.mem_info()[0] - 20 * cuda.MiB)  # weights
"""

CALLS = {
    "cuLaunchKernel": "1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0",
    "cuLaunchKernelEx": "(ctypes.c_uint32 * 14)(*[1] * 6), 1, 0, 0",
    "cuModuleLoadData": "out, b''",
    "cuLibraryLoadData": "out, b'', 0, 0, 0, 0, 0, 0",
    "cuKernelGetFunction": "out, 1",
    "cuGraphInstantiateWithFlags": "out, 0, 0",
    "cuCtxSetLimit": "0, 65536",
}
# These take no memory on the simulator, unless it is told to refuse them.
FORCED = {
    "cuStreamCreate": "out, 0",
    "cuEventCreate": "out, 0",
    "cuMemMap": "address, 2 * cuda.MiB, 0, memory, 0",
    "cuMemSetAccess": "address, 2 * cuda.MiB, 0, 0",
    "cuMulticastBindMem": "0, 0, memory, 0, 0, 0",
    "cuMemPoolCreate": "out, cuda.properties(0)",
    "cuMemcpyHtoDAsync_v2": "weights, out, 8, 0",
    "cuGraphLaunch": "0, 0",
    "cuMemFree_v2": "weights",
}


@pytest.mark.parametrize("call", CALLS | FORCED)
def test_any_call_that_lacks_memory_is_a_refusal(node, call):
    script = node.script(f"{PREPARE}    cuda.call({call!r}, {(CALLS | FORCED)[call]})  # refused\n")
    node.configure(gpus=1, module_mb=64, refuse=call * (call in FORCED))
    node.python(script, status=1, env={"CUDA_MODULE_LOADING": "EAGER"})
    report = node.report()
    assert report.problems == [("out-of-memory", "working-set")]
    finding = report.finding("out-of-memory")
    assert (finding["bytes"], finding["evidence"]["request_bytes"]) == (None, None)
    assert (finding["evidence"]["call"], finding["site"]["line"]) == (
        call,
        line_of(script, "refused"),
    )
    assert rows(finding)[0]["site"]["line"] == line_of(script, "weights")
    assert_explained(finding, node.books())
    for format in ("text", "markdown", "html", "perfetto"):
        assert "refused 0 B" not in node.report_text("--format", format)


def test_with_much_free_the_cause_is_not_guessed(node):
    node.configure(gpus=1).python(
        """
        import minicuda as cuda
        cuda.alloc(4 * cuda.GiB)
        cuda.call("cuCtxSetLimit", 0, 512 * cuda.KiB)
        """,
        status=1,
    )
    finding = node.report().finding("out-of-memory")
    assert (finding["cause"], finding["severity"]) == ("unknown", "error")
    assert total(finding, "free") > 11 * GiB


def test_other_failures_of_those_calls_leave_no_trace(node):
    node.python("import minicuda as cuda; assert cuda.status('cuModuleLoadData', 0, 0) == 3")
    assert node.trace_files() == []


def test_a_released_recorders_failed_launch_is_a_refusal(node):
    node.configure(gpus=1).python(
        "import minicuda as cuda; cuda.alloc(cuda.GiB); exit(1)", status=1
    )
    (path,) = node.trace_files()
    with path.open("a") as trace:
        trace.write('{"ev":"failure","t":9000000,"call":"cuLaunchKernel","result":2,"site":0}\n')
    finding = node.report().finding("out-of-memory")
    assert (finding["severity"], finding["bytes"]) == ("error", None)


@pytest.mark.torch
@pytest.mark.parametrize("kept", [False, True], ids=["cached", "kept"])
def test_pytorchs_first_launch_of_a_kernel_on_a_full_gpu(node, kept):
    script = node.script(f"""
        import sys, torch
        batch = torch.ones(8, device="cuda")
        free = torch.cuda.mem_get_info()[0]
        block = torch.empty(free - (30 << 20), dtype=torch.uint8, device="cuda")
        if not {kept}:
            del block
        if "fixed" in sys.argv:
            torch.cuda.empty_cache()
        batch.sin_()  # refused
    """)
    job = forked_python(node.configure(gpus=1, module_mb=64), script, status=1)
    assert "CUDA error: out of memory" in job.stderr
    report = node.report()
    assert report.problems == [
        ("out-of-memory", "working-set" if kept else "cache-starves-library")
    ]
    finding = report.finding("out-of-memory")
    assert (finding["bytes"], finding["site"]["line"]) == (None, line_of(script, "refused"))
    assert total(finding, "tensors" if kept else "cache") > 15 * GiB
    assert total(finding, "free") < 64 * MiB
    assert_explained(finding, node.books())
    forked_python(node, script, "fixed", status=int(kept), record=False)
