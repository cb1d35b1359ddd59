"""The census on the page: roles, holders and modules."""

import contextlib

import pytest

from harness import GPUWATCH, GiB, MiB, Node, line_of

from .support import as_shown, boxes, in_a_browser, page_of, size_after, sizes, texts, words

pytestmark = [in_a_browser, pytest.mark.torch]

# Each of six blocks has 16 MiB of weights in either layer, and makes 128 MiB and then 32.
MODEL = """
    import sys, torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.Linear(1024, 4096, bias=False)
            self.down = nn.Linear(4096, 1024, bias=False)
        def forward(self, x):
            wide = self.up(x)
            return self.down(wide)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Embedding(2048, 1024).requires_grad_(False)
            self.blocks = nn.ModuleList(Block() for _ in range(6))
        def forward(self, x):
            x = self.stem(x)
            for block in self.blocks:
                x = block(x)
            return x

    model = Model().cuda()
    history = {"loss": []}
    for _ in range(4):
        history["loss"].append(torch.empty(25 << 20, device="cuda"))  # store
    output = model(torch.zeros(8192, dtype=torch.long, device="cuda"))
    print("made")
    if sys.stdin.readline():
        torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
"""
WEIGHTS, ACTIVATIONS, HISTORY = (6 * 32 + 8) * MiB, (6 * 160 + 32) * MiB, 400 * MiB


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Its page when it is asked for a census, its page after its refusal, and its books."""
    with contextlib.closing(Node(tmp_path_factory.mktemp("census"), torch=True)) as node:
        running = node.configure(gpus=1, memory_mb=2560).start_python(node.write("train.py", MODEL))
        running.wait_for("made")
        node.run(GPUWATCH, "census", node.trace_dir, record=False)
        healthy = page_of(node).rename(node.dir / "healthy.html")
        running.send("go")
        running.wait(1)
        return healthy, page_of(node), node.books()


def test_the_gpu_at_the_refusal_is_drawn_by_role(either, job):
    _, file, books = job
    with either(file) as page:
        legend = words(page, "#ledger .legend")
        assert size_after("weights", legend) == as_shown(WEIGHTS)
        assert size_after("activations", legend) == as_shown(ACTIVATIONS)
        assert size_after("other tensors", legend) == pytest.approx(HISTORY, abs=40 * MiB)
        free = books.gpus[0].total_bytes - books.refusals[-1].used_bytes
        assert size_after("free", legend) == as_shown(free)
        parts, [asked] = boxes(page, ".strip .part"), boxes(page, ".asked")
    per_byte = (parts[-1]["right"] - parts[0]["left"]) / (2560 * MiB)
    widths = [pytest.approx(size * per_byte, abs=3) for size in sizes(legend)]
    assert [part["width"] for part in parts] == widths
    assert asked["left"] == pytest.approx(parts[-1]["left"], abs=3)
    assert asked["width"] == pytest.approx(GiB * per_byte, abs=3)


def test_holders_are_named_and_the_modules_open(either, job):
    _, file, _ = job
    line = line_of(file.with_name("train.py"), "store")
    with either(file) as page:
        output, history, model = texts(page, ".census tbody tr")[:3]
        assert output.startswith("output ")
        assert "activations, through autograd's graph" in output
        assert history == f"history['loss'][*] 4 tensors stored at train.py:{line} 400 MiB"
        assert model == "model 13 tensors: weights 200 MiB"

        closed = ["model 200 MiB 992 MiB", ".blocks.* 192 MiB 960 MiB", ".stem frozen 8 MiB 32 MiB"]
        assert texts(page, ".module:not(.headings)") == closed
        page.click("details details > summary.module")
        within = [".up 96 MiB 768 MiB", ".down 96 MiB 192 MiB"]
        assert texts(page, ".module:not(.headings)") == [*closed[:2], *within, closed[2]]
        page.press("summary.module", "Enter")
        assert texts(page, ".module:not(.headings)") == closed[:1]


def test_the_refused_tensor_and_the_largest_shapes_are_shown(chromium, job):
    with chromium(job[1]) as page:
        assert texts(page, "#ledger dd")[0].startswith("uint8 [1073741824] in ")
        wide, kept = texts(page, ".groups tbody tr")[:2]
        assert wide.startswith("float32 [8192, 4096] 6 tensors, activations, saved by ")
        assert (sizes(wide), kept) == ([768 * MiB], "float32 [26214400] 4 tensors 400 MiB")
        assert "OutOfMemoryError" in words(page, ".matrix tbody th")


def test_a_healthy_jobs_census_comes_first_and_is_set_against_its_gpu(chromium, job):
    healthy, _, _ = job
    with chromium(healthy) as page:
        assert texts(page, "h2")[0] == "Tensors"
        legend = words(page, "#census .legend")
        assert size_after("activations", legend) == as_shown(ACTIVATIONS)
        assert sum(sizes(legend)) == pytest.approx(2560 * MiB, abs=3 * MiB)
