"""Jobs that look like a known mistake but need other words, or another fix."""

import pytest

from harness import GiB, MiB, line_of
from harness.ledger import rows, total


def detail(finding, label):
    return " ".join(each["text"] for each in finding["details"] if each["label"] == label)


def fill_gpu_0(node):
    source = """
        import sys, minicuda as cuda
        cuda.alloc(cuda.mem_info()[0] - cuda.MiB)
        print("holding")
        sys.stdin.read()
    """
    node.start_python(source, record=False).wait_for("holding")


@pytest.mark.torch
def test_a_list_of_tensors_that_is_filled_before_a_clean_exit_is_no_warning(node):
    node.python("""
        import torch
        images, labels = [], []
        for _ in range(100):
            images.append(torch.randn(8 << 20, device="cuda"))
            labels.append(torch.zeros(1024).cuda())
    """)
    assert node.report().problems == []


@pytest.mark.torch
def test_outputs_that_are_kept_from_a_deep_model_are_no_key_value_cache(node):
    """All layers allocate with one stack, and only the last one's tensor stays."""
    script = node.script("""
        import torch
        model = torch.nn.Sequential(*[torch.nn.Linear(64, 64) for _ in range(12)]).cuda()
        outputs = []
        with torch.no_grad():
            for step in range(30):
                batch = torch.randn(1 << 19, 64, device="cuda")
                outputs.append(model(batch))  # grows
    """)
    node.python(script)
    report = node.report()
    assert report.problems == [("memory-growth", None)]
    finding = report.finding("memory-growth")
    assert finding["site"]["line"] == line_of(script, "grows")
    assert finding["evidence"]["bytes_per_step"] == pytest.approx(128 * MiB, rel=0.15)
    assert "loss" not in finding["fix"]


def test_a_loop_that_may_be_loading_is_not_said_to_be_a_leak_for_certain(node):
    node.python("""
        import minicuda as cuda
        for layer in range(60):
            cuda.alloc(100 * cuda.MiB)
            cuda.launch()
    """)
    assert "unless it is meant" in detail(node.report().finding("memory-growth"), "why")


def test_a_buffer_that_is_replaced_with_larger_ones_is_not_said_to_be_kept(node):
    node.python("""
        import minicuda as cuda
        result = cuda.alloc(cuda.MiB)
        for step in range(1, 40):
            longer = cuda.alloc(step * 64 * cuda.MiB)
            cuda.launch(3)
            cuda.free(result)
            result = longer
    """)
    assert "is freed" in detail(node.report().finding("memory-growth"), "why")


def test_a_leak_from_the_line_that_all_buffers_come_from(node):
    node.python("""
        import minicuda as cuda
        for step in range(50):
            scratch, kept = [cuda.alloc(size * cuda.MiB) for size in (64, 8)]
            cuda.free(scratch)
    """)
    evidence = node.report().finding("memory-growth")["evidence"]
    assert evidence["bytes_per_step"] == pytest.approx(8 * MiB, rel=0.1)


def test_steps_are_counted_past_the_recorders_budget_of_native_stacks(node):
    node.python("""
        import minicuda as cuda
        for step in range(10_000):
            cuda.alloc(128 * cuda.KiB)
            cuda.free(cuda.alloc(cuda.MiB))
            cuda.launch()
    """)
    evidence = node.report().finding("memory-growth")["evidence"]
    assert evidence["steps"] == pytest.approx(10_000, rel=0.01)


def test_managed_memory_that_grows_never_fills_the_gpu(node):
    node.python("""
        import minicuda as cuda
        for step in range(50):
            cuda.alloc_managed(400 * cuda.MiB)
            cuda.launch(3)
    """)
    assert node.report().finding("memory-growth")["evidence"]["steps_until_full"] is None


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


@pytest.mark.torch
@pytest.mark.parametrize(
    ("variable", "spare"), [("kept", 32 * MiB), ("dropped", 0), ("unused", 96 * MiB)]
)
def test_state_that_the_optimizer_took_over_is_not_promised_back(node, variable, spare):
    node.configure(gpus=1, memory_mb=512, context_mb=8, context_spread_mb=0, context_growth_mb=0)
    node.python(RESUME, variable, status=1)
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
    victim, stray = node.start_ranks(script, nproc=2)
    stray.wait_for("holding")
    victim.send()
    victim.wait(1)
    stray.wait()
    finding = node.report().finding("out-of-memory")
    (row,) = rows(finding, "job-process")
    assert finding["culprit_site"]["line"] == row["site"]["line"] == line_of(script, "culprit")


def test_more_ranks_than_gpus_ask_for_a_device_that_is_not_there(node):
    script = node.script("""
        import os, minicuda as cuda
        cuda.set_device(int(os.environ["LOCAL_RANK"]))  # fails
        cuda.launch(100)
    """)
    node.configure(gpus=2).ranks(script, status=None)
    report = node.report()
    assert report.problems == [("context-failed", None)]
    finding = report.finding("context-failed")
    assert (finding["severity"], finding["ranks"], finding["gpu"]) == ("error", [2, 3], None)
    assert finding["site"]["line"] == line_of(script, "fails")


def test_a_process_that_falls_back_from_a_full_gpu_has_no_stray(node):
    fill_gpu_0(node)
    node.python("""
        import minicuda as cuda
        try:
            cuda.set_device(0)
        except cuda.OutOfMemory:
            cuda.set_device(1)
        cuda.launch(100)
    """)
    report = node.report()
    assert report.problems == []
    assert not report.finding("context-failed")["evidence"]["stray"]


def test_a_process_that_fills_the_gpu_with_its_own_contexts(node):
    source = """
        import minicuda as cuda
        cuda.init()
        while True:
            cuda.result("cuCtxCreate_v2", 0, 0)
            cuda.launch(10)
    """
    job = node.configure(gpus=1).python(source, status=1)
    finding = node.report().finding("context-failed")
    assert finding["severity"] == "error"
    opened = node.books().account(job.pid, 0).contexts_opened
    assert f"{opened} contexts" in detail(finding, "why")
    assert total(finding) == 16 * GiB


def test_a_loop_over_all_gpus_is_not_told_to_set_the_device_first(node):
    source = """
        import os, minicuda as cuda
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
        cuda.launch(100)
        for gpu in range(4):
            with cuda.device(gpu):
                cuda.mem_info()
    """
    node.ranks(source)
    findings = node.report().findings("stray-context")
    assert sorted(finding["gpu"] for finding in findings) == sorted(map(node.uuid, range(4)))
    assert all("NVML" in finding["fix"] for finding in findings)


def test_a_launcher_with_a_context_is_not_told_to_hide_the_gpus_from_its_ranks(node):
    train = node.script("""
        import os, minicuda as cuda
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
        cuda.launch(100)
    """)
    node.python(f"""
        import os, subprocess, sys, minicuda as cuda
        cuda.mem_info()
        ranks = []
        for rank in "01":
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
            ranks.append(subprocess.Popen([sys.executable, "{train}"]))
        sys.exit(max([rank.wait() for rank in ranks]))
    """)
    finding = node.report().finding("stray-context")
    assert finding["cause"] == "helper-process"
    assert "CUDA_VISIBLE_DEVICES" not in finding["fix"]


@pytest.mark.parametrize(("name", "crashed"), [("SIGUSR1", False), ("SIGABRT", True)])
def test_only_a_fault_is_called_a_crash(node, name, crashed):
    node.python(f"""
        import os, resource, signal, minicuda as cuda
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        cuda.launch(100)
        if not os.fork():
            signal.raise_signal(signal.{name})
        os.wait()
    """)
    assert ("crashed" in node.report().finding("killed")["fix"]) == crashed
