"""`out-of-memory`: its causes, and refusals that are no failure.

Expected values come from the program, from the books or from the error that PyTorch prints.
"""

import pytest

from harness import GiB, MiB, line_of
from harness.fork_server import forked_python
from harness.ledger import assert_explained, assert_pytorch_figures, rows, total

from .support import refusal

HOLDER = """
    import sys, minicuda as cuda
    cuda.alloc(int(sys.argv[1]))
    print("holding")
    sys.stdin.read()
"""


LEAK = """
    import minicuda as cuda
    weights = cuda.alloc(2 * cuda.GiB)
    while True:
        scratch = cuda.alloc(500 * cuda.MiB)  # scratch
        cuda.alloc(100 * cuda.MiB)  # leak
        cuda.launch(10)
        cuda.free(scratch)
"""


@pytest.fixture(autouse=True)
def one_gpu(node):
    node.configure(gpus=1)


def hold_from_outside(node, size):
    return node.start_python(HOLDER, size, record=False).wait_for("holding")


def refused(node, cause, script, marker="refused", also=(), books=True):
    """The run's refusal: it has this cause and line, and its ledger agrees with the books."""
    report = node.report()
    assert report.problems == sorted([("out-of-memory", cause), *also], key=str)
    finding = report.finding("out-of-memory")
    assert finding["site"]["line"] == line_of(script, marker)
    if books:
        assert_explained(finding, node.books())
    return finding


PRELUDE = """
        import torch
        def take(mib):
            return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
"""


# The weights are 32 MiB, and Adam's state twice that. The last line is refused whatever was loaded.
RESUME = """
    import sys, torch
    model = torch.nn.Sequential(*[torch.nn.Linear(2048, 2048, bias=False) for _ in range(2)]).cuda()
    def step():
        model(torch.randn(8, 2048, device="cuda")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    def resume():
        checkpoint = torch.load("checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        if sys.argv[1] != "unused":
            optimizer.load_state_dict(checkpoint["optimizer"])
        return None if sys.argv[1] == "dropped" else checkpoint
    optimizer = torch.optim.Adam(model.parameters())
    step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "checkpoint.pt")
    optimizer = torch.optim.Adam(model.parameters())
    checkpoint = resume()
    if sys.argv[1] != "unused":
        step()
    torch.cuda.empty_cache()
    torch.empty(torch.cuda.mem_get_info()[0] + (20 << 20), dtype=torch.uint8, device="cuda")
"""


def test_a_request_above_the_whole_gpu_is_too_large_whoever_else_is_there(node):
    hold_from_outside(node, 6 * GiB)
    script = node.script("""
        import minicuda as cuda
        cuda.alloc(17 * cuda.GiB)  # refused
    """)
    node.python(script, status=1)
    assert refused(node, "too-large", script)["bytes"] == 17 * GiB


def test_a_refusal_with_the_gpu_half_empty_is_a_cap(node):
    node.configure(cap_mb=8192)
    script = node.script("""
        import minicuda as cuda
        cuda.alloc(7 * cuda.GiB)
        cuda.alloc(cuda.GiB)  # refused
    """)
    node.python(script, status=1)
    refused(node, "memory-cap", script)


def test_a_process_that_is_not_recorded_is_named_from_nvml(node):
    outsider = hold_from_outside(node, 9 * GiB)
    script = node.script("""
        import minicuda as cuda
        cuda.alloc(6 * cuda.GiB)
        cuda.alloc(cuda.GiB)  # refused
    """)
    node.python(script, status=1)
    (row,) = rows(refused(node, "outside-process", script), "outside-process")
    assert row["pid"] == outsider.pid
    assert row["command"] == outsider.command[0].rpartition("/")[2]
    assert f"process {outsider.pid}" in node.report_text()


def test_ranks_that_share_the_only_gpu_starve_each_other(node):
    script = node.script("""
        import os, sys, minicuda as cuda
        input()
        cuda.launch(100)
        cuda.alloc(9 * cuda.GiB)  # refused
        print("holding")
        sys.stdin.read()
    """)
    first, second = node.start_ranks(script, nproc=2)
    first.send()
    first.wait_for("holding")
    second.send()
    second.wait(1)
    first.wait()
    assert refused(node, "other-ranks", script)["ranks"] == [1]


@pytest.mark.parametrize("outside", [0, 400 * MiB], ids=["alone", "beside-a-small-process"])
def test_a_leak_is_growth(node, outside):
    """The outsider's bytes would have let the request fit, but the leak accounts for far more."""
    if outside:
        hold_from_outside(node, outside)
    script = node.script(LEAK)
    job = node.python(script, status=1)
    marker = "leak" if f"line {line_of(script, 'leak')}," in job.stderr else "scratch"
    finding = refused(node, "growth", script, marker, also=[("memory-growth", None)])
    growth = node.report().finding("memory-growth")
    assert growth["site"]["line"] == line_of(script, "leak")
    assert (finding.get("culprit_site") or finding["site"])["line"] == line_of(script, "leak")


def test_a_model_that_does_not_fit_is_the_working_set(node):
    script = node.script("""
        import minicuda as cuda
        weights = cuda.alloc(6 * cuda.GiB)
        gradients = cuda.alloc(6 * cuda.GiB)
        cuda.launch(10)
        moments = cuda.alloc(12 * cuda.GiB)  # refused
    """)
    node.python(script, status=1)
    refused(node, "working-set", script)


def test_a_gpu_filled_by_something_unseen_is_unknown_and_still_has_its_ledger(node):
    node.configure(nvml="absent")
    outsider = hold_from_outside(node, 14 * GiB)
    script = node.script("""
        import minicuda as cuda
        cuda.alloc(cuda.GiB)
        cuda.alloc(cuda.GiB)  # refused
    """)
    node.python(script, status=1)
    report = node.report()
    assert report.problems == [("out-of-memory", "unknown")]
    finding = report.finding("out-of-memory")
    assert total(finding) == 16 * GiB
    assert total(finding, "allocations") == GiB
    assert total(finding, "unexplained") >= node.books().account(outsider.pid, 0).live_bytes
    assert "unexplained" in node.report_text()


def test_a_refusal_that_the_job_got_past_is_a_note(node):
    script = node.script("""
        import minicuda as cuda
        size = 24 * cuda.GiB
        while True:
            try:
                cuda.alloc(size)  # refused
                break
            except cuda.OutOfMemory:
                size //= 2
        cuda.launch(100)
    """)
    node.python(script)
    report = node.report()
    assert report.problems == []
    assert report.finding("out-of-memory")["site"]["line"] == line_of(script, "refused")


@pytest.mark.torch
def test_holes_in_the_cache_are_fragmentation(node):
    script = node.script(f"""{PRELUDE}
        large = [take(1024) for _ in range(14)]
        del large
        pieces = [take(256) for _ in range(56)]
        del pieces[::2]
        torch.empty(2 << 30, dtype=torch.uint8, device="cuda")  # refused
    """)
    job = forked_python(node, script, status=1)
    finding = refused(node, "fragmentation", script)
    assert_pytorch_figures(finding, job.stderr)
    assert "expandable_segments" in finding["fix"]


@pytest.mark.torch
def test_a_library_is_starved_by_the_unused_cache(node):
    library = node.compile(
        node.write("collectives.c", """
            #include "driver.h"
            int make_buffers(size_t size) {
                CUdeviceptr buffers;
                return cuMemAlloc_v2(&buffers, size) ? -1 : 0;
            }
        """),
        "-shared",
    )  # fmt: skip
    script = node.script(f"""{PRELUDE}
        import ctypes
        collectives = ctypes.CDLL("{library}")
        weights = take(2048)
        assert collectives.make_buffers(ctypes.c_size_t(512 << 20)) == 0
        take(12 * 1024)
        assert collectives.make_buffers(ctypes.c_size_t(2 << 30)) == 0  # refused
    """)
    forked_python(node, script, status=1)
    finding = refused(node, "cache-starves-library", script)
    assert finding["bytes"] == 2 * GiB
    assert "empty_cache" in finding["fix"]
    assert "libcollectives" in node.report_text()


@pytest.mark.torch
def test_one_long_batch_after_many_steps_is_not_growth(node):
    """The forward pass climbs layer by layer to a new peak, as a leak does step by step."""
    script = node.script("""
        import torch
        layers = [(torch.nn.Linear(64, 64), torch.nn.ReLU()) for _ in range(40)]
        model = torch.nn.Sequential(*sum(layers, ())).cuda()
        for rows in [100_000] * 12 + [2_000_000]:
            batch = torch.randn(rows, 64, device="cuda")
            model(batch).mean().backward()  # refused
    """)
    job = forked_python(node, script, status=1)
    assert_pytorch_figures(refused(node, "larger-input", script), job.stderr)


@pytest.mark.torch
def test_a_memory_fraction_is_a_cap_though_the_driver_refuses_nothing(node):
    script = node.script(f"""{PRELUDE}
        torch.cuda.set_per_process_memory_fraction(0.5)
        weights = take(7 * 1024)
        torch.empty(2 << 30, dtype=torch.uint8, device="cuda")  # refused
    """)
    job = forked_python(node, script, status=1)
    assert node.books().refusals == []
    finding = refused(node, "memory-cap", script, books=False)
    assert_pytorch_figures(finding, job.stderr)


@pytest.mark.torch
def test_refusals_that_pytorch_or_the_program_got_past_are_notes(node):
    """First the allocator empties its cache and tries again; then the program halves its batch."""
    forked_python(
        node,
        f"""{PRELUDE}
        take(10 * 1024)
        take(12 * 1024)
        try:
            batch = [take(9 * 1024), take(9 * 1024)]
        except torch.OutOfMemoryError:
            batch = take(9 * 1024)
        for _ in range(20):
            batch[:1024].sum()
    """,
    )
    assert len(node.books().refusals) >= 2
    report = node.report()
    assert report.problems == []
    assert report.findings("out-of-memory")


@pytest.mark.torch
@pytest.mark.parametrize("allocator", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_tensors_are_attributed_to_their_lines_with_each_allocator(node, allocator):
    """The last two tensors reuse the first one's memory, so driver calls alone would not tell."""
    script = node.script("""
        import torch
        GiB = 1 << 30
        torch.zeros(6 * GiB, dtype=torch.uint8, device="cuda")  # freed
        weights = torch.empty(4 * GiB, dtype=torch.uint8, device="cuda")  # weights
        table = torch.empty(2 * GiB, dtype=torch.uint8, device="cuda")  # table
        torch.empty(11 * GiB, dtype=torch.uint8, device="cuda")  # refused
    """)
    job = node.python(script, status=1, env={"PYTORCH_CUDA_ALLOC_CONF": allocator or None})
    # An expandable segment takes pages until one is refused, then gives them back. The books
    # have that moment, and the ledger has the later one that PyTorch's error describes.
    finding = refused(node, "working-set", script, books="expandable" not in allocator)
    context = node.books().account(job.pid, 0).context_peak_bytes
    assert total(finding, "free") == pytest.approx(10 * GiB - context, abs=16 * GiB / 100)
    assert finding["bytes"] == 11 * GiB
    if "Async" not in allocator:
        assert_pytorch_figures(finding, job.stderr)
    held = {row["site"]["line"]: row["bytes"] for row in rows(finding, "tensors", "allocations")}
    assert held == {line_of(script, "weights"): 4 * GiB, line_of(script, "table"): 2 * GiB}


@pytest.mark.torch
def test_nccl_is_refused_while_pytorchs_cache_sits_unused(node):
    """THUDM/slime#1086"""
    script = node.script("""
        import torch, torch.cuda.nccl
        weights = torch.ones(1 << 28, device="cuda")
        for _ in range(100):
            weights.add_(1)
        rest = torch.cuda.mem_get_info()[0] - (16 << 20)
        torch.empty(rest, dtype=torch.uint8, device="cuda")
        torch.cuda.nccl.all_reduce([weights])  # refused
    """)
    forked_python(node.configure(gpus=1), script, status=1)
    assert node.report().problems == [("out-of-memory", "cache-starves-library")]
    finding = refusal(node, script)
    assert_explained(finding, node.books())
    assert total(finding, "cache") > 14 * GiB
    assert "NCCL" in node.report_text()


@pytest.mark.torch
def test_much_is_reserved_and_little_allocated(node):
    """sgl-project/SpecForge#739. A small result of each batch pins that batch's large segment."""
    script = node.script("""
        import torch
        def take(mib):
            return torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
        batches = [take(2500) for _ in range(6)]
        del batches
        results = [(take(2450), take(50)) for _ in range(6)]
        results = [small for _, small in results]
        torch.empty(3000 << 20, dtype=torch.uint8, device="cuda")  # refused
    """)
    job = forked_python(node.configure(gpus=1), script, status=1)
    assert node.report().problems == [("out-of-memory", "fragmentation")]
    finding = refusal(node, script)
    assert_pytorch_figures(finding, job.stderr)
    assert finding["evidence"]["reserved_bytes"] > 20 * finding["evidence"]["allocated_bytes"]


def test_a_pod_is_refused_at_its_share_with_the_gpu_half_empty(node):
    """NVIDIA/k8s-device-plugin#764"""
    script = node.script("""
        import minicuda as cuda
        cuda.alloc(6 * cuda.GiB)
        cuda.launch(100)
        cuda.alloc(2 * cuda.GiB)  # refused
    """)
    node.configure(gpus=1, cap_mb=8192, nvml_pid_shift=40000)
    node.python(script, status=1, env={"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=8192M"})
    assert node.report().problems == [("out-of-memory", "memory-cap")]
    finding = refusal(node, script)
    assert finding["bytes"] == 2 * GiB
    assert total(finding, "free") == 16 * GiB - node.books().refusals[0].used_bytes
    assert "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT" in node.report_text()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("variable", "spare"), [("kept", 32 * MiB), ("dropped", 0), ("unused", 96 * MiB)]
)
def test_state_that_the_optimizer_took_over_is_not_promised_back(node, variable, spare):
    node.configure(gpus=1, memory_mb=512, context_mb=8, context_spread_mb=0, context_growth_mb=0)
    forked_python(node, RESUME, variable, status=1)
    finding = node.report().finding("out-of-memory")
    assert finding["cause"] == ("checkpoint-load" if spare else "working-set")
    if spare:
        assert finding["evidence"]["cause_bytes"] == spare


def test_the_culprit_is_the_line_that_held_memory_then_and_not_an_earlier_peaks(node):
    script = node.script("""
        import os, sys, minicuda as cuda
        if os.environ["RANK"] == "1":
            cuda.free(cuda.alloc(9 * cuda.GiB))
            cuda.alloc(5 * cuda.GiB)  # culprit
            cuda.set_device(1)
            cuda.launch(100)
            print("holding")
            sys.stdin.read()
        else:
            input()
            cuda.launch(100)
            cuda.alloc(12 * cuda.GiB)
    """)
    victim, stray = node.configure(gpus=2).start_ranks(script, nproc=2)
    stray.wait_for("holding")
    victim.send()
    victim.wait(1)
    stray.wait()
    finding = node.report().finding("out-of-memory")
    (row,) = rows(finding, "job-process")
    assert finding["culprit_site"]["line"] == row["site"]["line"] == line_of(script, "culprit")
