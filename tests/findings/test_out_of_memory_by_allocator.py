"""Beyond PyTorch's plain cache: private pools, expandable segments, and other allocators."""

import pytest

from harness import GiB, MiB, line_of
from harness.fork_server import forked_python
from harness.ledger import assert_explained, rows, total

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}

# `gib` makes a tensor, and has no frame of its own.
START = """
    import ctypes, functools, os, sys, torch
    gib = functools.partial(torch.empty, 2**20, 2**10, dtype=torch.uint8, device="cuda")
"""

# A pluggable pool of virtual memory that can be given back behind PyTorch's back, as vLLM's is.
SLEEPING_POOL = """
    #include "driver.h"
    typedef unsigned long long Handle;
    int cuMemCreate(Handle *, size_t, const int *, Handle), cuMemRelease(Handle);
    int cuMemAddressReserve(CUdeviceptr *, size_t, size_t, CUdeviceptr, Handle);
    int cuMemMap(CUdeviceptr, size_t, size_t, Handle, Handle), cuMemUnmap(CUdeviceptr, size_t);
    static struct { CUdeviceptr at; size_t bytes; } blocks[16];
    static int count;

    static void back(int block) {
        Handle handle;
        int properties[8] = {1, 0, 1, 0};
        CHECK(cuMemCreate(&handle, blocks[block].bytes, properties, 0));
        CHECK(cuMemMap(blocks[block].at, blocks[block].bytes, 0, handle, 0));
        CHECK(cuMemRelease(handle));
    }
    void *take(size_t bytes, int device, void *stream) {
        blocks[count].bytes = bytes;
        CHECK(cuMemAddressReserve(&blocks[count].at, bytes, 0, 0, 0));
        back(count);
        return (void *)blocks[count++].at;
    }
    void give_back(void *at, size_t bytes, int device, void *stream) {
        cuMemUnmap((CUdeviceptr)at, bytes);
    }
    void fall_asleep(void) {
        for (int i = 0; i < count; i++) cuMemUnmap(blocks[i].at, blocks[i].bytes);
    }
    void wake_up(void) { for (int i = 0; i < count; i++) back(i); }
"""


@pytest.mark.torch
@pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["segments", "expandable"])
def test_memory_that_graphs_keep_is_not_fragmentation(node, env):
    script = node.script(f"""{START}
    graphs = [torch.cuda.CUDAGraph() for _ in range(3)]
    for graph in graphs:
        shared = graphs[0].pool() if "fixed" in sys.argv and graph is not graphs[0] else None
        with torch.cuda.graph(graph, pool=shared):
            result = gib(4).fill_(1)[0, 0].clone()  # captured
    gib(6)  # refused
    """)
    node.configure(gpus=1).python(script, status=1, env=env)
    report = node.report()
    assert report.problems == [("out-of-memory", "graph-pools")]
    finding = report.finding("out-of-memory")
    assert finding["site"]["line"] == line_of(script, "refused")
    assert finding["culprit_site"]["line"] == line_of(script, "captured")
    assert finding["evidence"]["cause_bytes"] == pytest.approx(12 * GiB, rel=0.01)
    assert "pool=" in finding["fix"]
    assert total(finding, "tensors", "cache") == pytest.approx(12 * GiB, rel=0.01)
    node.python(script, "fixed", env=env, record=False)


@pytest.mark.torch
def test_fragmentation_beside_a_small_graph_is_still_that(node):
    script = node.script(f"""{START}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.ones(2**24, device="cuda")
    gib(14)
    pieces = [gib(1) for _ in range(14)][::2]
    gib(4)
    """)
    forked_python(node.configure(gpus=1), script, status=1)
    assert node.report().problems == [("out-of-memory", "fragmentation")]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("calls", "in_pool"),
    [("pass", 6), ("library.fall_asleep()", 0), ("library.fall_asleep(); library.wake_up()", 6)],
    ids=["awake", "asleep", "woken"],
)
def test_a_pluggable_pool_is_counted_once_and_not_while_it_sleeps(node, calls, in_pool):
    library = node.compile(SLEEPING_POOL, "-shared")
    script = node.script(f"""{START}
    library = ctypes.CDLL("{library}")
    allocator = torch.cuda.memory.CUDAPluggableAllocator("{library}", "take", "give_back")
    pool = torch.cuda.MemPool(allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        weights = [gib(3), gib(3)]  # weights
    {calls}
    batch = gib({14 - in_pool})  # batch
    try:
        gib(4)
    finally:
        os._exit(1)
    """)
    forked_python(node.configure(gpus=1), script, status=1)
    finding = node.report().finding("out-of-memory")
    assert finding["cause"] == "working-set"
    assert_explained(finding, node.books())
    lines = {row["site"]["line"]: (row["bytes"], row["basis"]) for row in rows(finding, "tensors")}
    expected = {"weights": in_pool, "batch": 14 - in_pool}
    assert lines == {
        line_of(script, n): (gib * GiB, "measured") for n, gib in expected.items() if gib
    }
    assert total(finding, "library", "cache") == 0


@pytest.mark.torch
@pytest.mark.parametrize("frees", [False, True], ids=["fatal", "retried"])
def test_an_expandable_segment_is_refused_the_request_and_not_a_chunk(node, frees):
    script = node.script(f"""{START}
    with torch.cuda.stream(torch.cuda.Stream()):
        earlier = gib(12)
    if {frees}:
        del earlier
    gib(6).fill_(1)  # refused
    """)
    node.configure(gpus=1).python(script, status=int(not frees), env=EXPANDABLE)
    assert {refusal.bytes for refusal in node.books().refusals} == {20 * MiB}
    finding = node.report().finding("out-of-memory")
    assert (finding["bytes"], finding["severity"]) == (6 * GiB, "note" if frees else "error")
    assert finding["site"]["line"] == line_of(script, "refused")
    assert total(finding, "library") == 0


@pytest.mark.torch
def test_the_async_backend_refuses_at_a_fraction_without_asking_the_driver(node):
    script = node.script(
        f"{START}    gib(1); torch.cuda.set_per_process_memory_fraction(0.25); gib(8)"
    )
    env = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    assert "OutOfMemoryError" in node.configure(gpus=1).python(script, status=1, env=env).stderr
    assert node.books().refusal_count == 0
    assert_claims_nothing(node, "cudaMallocAsync")


def assert_claims_nothing(node, allocator):
    assert node.report()["coverage"]["sees_refusals"] is False
    for format in ("text", "markdown", "html"):
        text = " ".join(node.report_text("--format", format).split())
        assert "no problem" not in text.lower()
        assert allocator in text


@pytest.mark.parametrize("status", [0, 1], ids=["caught", "fatal"])
def test_a_refusal_inside_xlas_pool_is_never_called_no_problem(node, status):
    source = """
        #include "driver.h"
        void preallocate(void) {
            CUdeviceptr pool;
            use_device(0);
            CHECK(cuMemAlloc_v2(&pool, 12288 * MiB));
        }
    """
    plugin = node.compile(source, "-shared").rename(node.dir / "xla_cuda_plugin.so")
    node.python(
        f"import ctypes; ctypes.CDLL('{plugin}').preallocate(); exit({status})", status=status
    )
    assert node.report()["coverage"]["unseen_allocators"] == ["XLA's pool"]
    assert_claims_nothing(node, "XLA")


def test_nor_is_a_failure_under_an_allocator_that_is_not_known(node):
    node.python("import minicuda as cuda; cuda.alloc(12 * cuda.GiB); exit(1)", status=1)
    assert_claims_nothing(node, "allocator")


@pytest.mark.torch
def test_under_pytorchs_own_allocator_a_failure_is_known_not_to_be_a_refusal(node):
    node.python(f"{START}    gib(1).view(7)", status=1)
    assert node.report()["coverage"]["sees_refusals"] is True
    assert "no problem with GPU memory" in " ".join(node.report_text().split())


@pytest.mark.torch
def test_training_on_an_autograd_thread_that_has_no_name(node):
    """So it is before PyTorch 2.3. A preload keeps today's from naming it."""
    source = "int pthread_setname_np(void *thread, const char *name) { return 0; }"
    nameless = node.compile(source, "-shared", cuda=False)
    script = node.script("""
        import sys, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).cuda()
        def predict(rows):
            return model(torch.ones(rows, 1024, device="cuda"))
        def validate():
            return model(torch.ones(2**19, 1024, device="cuda"))
        for rows in [256] * 12 + [2**19] * ("train" in sys.argv):
            predict(rows).sum().backward()
        validate()
    """)
    env = {"LD_PRELOAD": f"{nameless}:{node.env()['LD_PRELOAD']}"}
    node.configure(gpus=1).python(script, "train", status=1, env=env)
    assert not any("autograd" in line.get("thread", "") for line in node.trace())
    finding = node.report().finding("out-of-memory")
    assert finding["cause"] == "larger-input"
    assert "no_grad" not in finding["fix"]
    node.python(script, status=1, env=env)
    assert node.report().finding("out-of-memory")["cause"] == "retained-activations"
