"""GPUs that fill up, as people have reported it in public bug trackers."""

import pytest

from harness import GiB, MiB, line_of
from harness.ledger import assert_explained, assert_pytorch_figures, rows, total

LIBRARY = """
    #include "driver.h"
    int workspace(size_t size) {
        CUdeviceptr address;
        return cuMemAlloc_v2(&address, size) ? -1 : 0;
    }
"""


def refusal(node, script):
    finding = node.report().finding("out-of-memory")
    assert finding["severity"] == "error"
    assert finding["site"]["line"] == line_of(script, "refused")
    return finding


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
    node.configure(gpus=1).python(script, status=1)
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
    job = node.configure(gpus=1).python(script, status=1)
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


def test_the_ledger_says_which_library_holds_the_bytes_outside_the_framework(node):
    """AI-Hypercomputer/maxtext#1073. XLA takes its arena at the start, and the rest lies beside."""
    xla, nccl, cudnn = (
        node.compile(node.write(f"{name}.c", LIBRARY), "-shared")
        for name in ("xla_cuda_plugin", "nccl", "cudnn_graph")
    )
    script = node.script(f"""
        import ctypes, minicuda as cuda
        def take(library, mib):
            assert ctypes.CDLL(library).workspace(ctypes.c_size_t(mib << 20)) == 0  # refused
        cuda.launch(100)
        take("{xla}", 12288)
        take("{nccl}", 1536)
        take("{cudnn}", 1024)
        take("{nccl}", 1536)
    """)
    node.configure(gpus=1).python(script, status=1)
    finding = refusal(node, script)
    assert_explained(finding, node.books())
    held = {row["library"]: row["bytes"] for row in rows(finding) if row["library"]}
    assert held == {"XLA": 12 * GiB, "NCCL": 1536 * MiB, "cuDNN": GiB}
    assert all(name in node.report_text() for name in held)


@pytest.mark.parametrize("apart", [False, True], ids=["same-process", "own-process"])
def test_a_renderers_memory_is_shown_as_seen_by_nvml_only(node, apart):
    """TensorAuto/OpenTau#402"""
    render = "import sys, minicuda as cuda; cuda.graphics_alloc(0, 5 * cuda.GiB); print('drawn')"
    node.configure(gpus=1)
    if apart:
        node.start_python(f"{render}; sys.stdin.read()", record=False).wait_for("drawn")
    script = node.script(f"""
        import minicuda as cuda
        cuda.alloc(9 * cuda.GiB)
        cuda.launch(100)
        {"" if apart else render}
        cuda.alloc(3 * cuda.GiB)  # refused
    """)
    node.python(script, status=1)
    finding = refusal(node, script)
    assert_explained(finding, node.books())
    (row,) = (row for row in rows(finding) if "seen by NVML only" in row["what"])
    assert 5 * GiB <= row["bytes"] <= 5 * GiB + 420 * MiB
    assert total(finding, "allocations") == 9 * GiB
    assert (finding["cause"] == "outside-process") == apart


@pytest.mark.parametrize("scratch", [False, True], ids=["only-the-leak", "with-temporaries"])
def test_memory_grows_on_each_repeat_of_one_operation(node, scratch):
    """pytorch/pytorch#99196"""
    script = node.script(f"""
        import minicuda as cuda
        def transform():
            plan = cuda.alloc(24 * cuda.MiB)  # grows
            if {scratch}:
                cuda.free(cuda.alloc(200 * cuda.MiB))
            cuda.launch(3)
        signal = cuda.alloc(cuda.GiB)
        for repeat in range(200):
            transform()
    """)
    node.python(script)
    report = node.report()
    assert report.problems == [("memory-growth", None)]
    finding = report.finding("memory-growth")
    assert finding["site"]["line"] == line_of(script, "grows")
    assert finding["bytes"] == pytest.approx(200 * 24 * MiB, rel=0.02)


@pytest.mark.parametrize("closes", [False, True], ids=["bug", "fixed"])
def test_imports_that_are_never_closed_grow_and_are_counted_once(node, closes):
    """vllm-project/vllm#51258. The trainer sends each layer's weights to the server."""
    script = node.script(f"""
        import multiprocessing, minicuda as cuda
        def serve(trainer):
            for handle in iter(trainer.recv, None):
                weights = cuda.ipc_open(handle)  # grows
                cuda.launch(10)
                if {closes}:
                    cuda.ipc_close(weights)
                trainer.send("loaded")
        server, trainer = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=serve, args=(trainer,))
        process.start()
        for weights in [cuda.alloc(128 * cuda.MiB) for layer in range(40)]:
            cuda.launch(50)
            server.send(cuda.ipc_export(weights))
            server.recv()
        server.send(None)
        process.join()
        print(process.pid)
    """)
    server = int(node.configure(gpus=1).python(script).stdout)
    report = node.report()
    report.assert_matches(node.books())
    assert report["gpus"][0]["peak_bytes"] == 40 * 128 * MiB
    assert report.problems == ([] if closes else [("memory-growth", None)])
    if not closes:
        finding = report.finding("memory-growth")
        assert (finding["pids"], finding["site"]["line"]) == ([server], line_of(script, "grows"))
        assert finding["bytes"] == pytest.approx(40 * 128 * MiB, rel=0.03)


@pytest.mark.parametrize("outsider", [0, 2 * GiB], ids=["alone", "with-an-outsider"])
def test_our_own_ranks_are_no_outsiders_when_nvmls_pids_are_foreign(node, outsider):
    """NVIDIA/nvidia-docker#1483"""
    node.configure(gpus=1, nvml_pid_shift=50000)
    hold = "import sys, minicuda as cuda; cuda.alloc({}); print('holding'); sys.stdin.read()"
    if outsider:
        node.start_python(hold.format(outsider), record=False).wait_for("holding")
    script = node.script("""
        import os, sys, minicuda as cuda
        input()
        cuda.launch(100)
        cuda.alloc((5 + int(os.environ["RANK"])) * cuda.GiB)  # refused
        print("holding")
        sys.stdin.read()
    """)
    *holders, victim = node.start_ranks(script, nproc=3)
    for rank in holders:
        rank.send()
        rank.wait_for("holding")
    victim.send()
    victim.wait(1)
    finding = refusal(node, script)
    assert finding["cause"] == "other-ranks"
    assert sorted(row["rank"] for row in rows(finding, "job-process")) == [0, 1]
    assert total(finding, "outside-process") == pytest.approx(
        outsider, abs=420 * MiB * bool(outsider)
    )
    assert total(finding) == 16 * GiB


@pytest.mark.parametrize("pause_at", [30, 55], ids=["halfway", "near-the-end"])
def test_a_leak_is_found_wherever_the_samples_fall(node, pause_at):
    """The program waits for a sample that lists its line, whose least value is then long past."""
    script = node.script(f"""
        import glob, time, minicuda as cuda
        def samples():
            return open(*glob.glob("trace/*")).read().count('"complete":true')
        for step in range(60):
            cuda.alloc(32 * cuda.MiB)  # grows
            cuda.launch(3)
            if step in (0, {pause_at}):
                before, patience = samples(), time.monotonic() + 3
                while samples() == before and time.monotonic() < patience:
                    time.sleep(0.01)
    """)
    node.python(script)
    assert node.report().finding("memory-growth")["site"]["line"] == line_of(script, "grows")
