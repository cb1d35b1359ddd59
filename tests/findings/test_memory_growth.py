"""`memory-growth`: leaks, and growth that only looks like one."""

import re

import pytest

from harness import GiB, MiB, line_of
from harness.fork_server import forked_python
from harness.ledger import total

from .support import detail, place


@pytest.mark.torch
def test_a_running_total_that_keeps_every_steps_graph(case):
    bug = case("loss-keeps-graph")
    piles_up = bug.line("loss = model(held_out)")
    assert bug.report.problems == [("memory-growth", None), ("out-of-memory", "growth")]
    growth = bug.report.finding("memory-growth")
    assert place(growth["site"]) == piles_up
    assert growth["evidence"]["bytes_per_step"] == pytest.approx(0.02 * 16 * GiB, rel=0.1)
    assert growth["fix"].endswith("total += loss.item()")
    (raised,) = re.findall(r'train\.py", line (\d+), in main', bug.stderr)
    refusal = bug.refusal((piles_up[0], int(raised)))
    assert place(refusal["culprit_site"]) == bug.line("total += loss")
    assert growth["bytes"] == pytest.approx(total(refusal, "tensors"), rel=0.1)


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
    forked_python(node, script)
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
