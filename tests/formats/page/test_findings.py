"""What the page says first: findings, remedies and gates."""

import pytest

from harness import MiB, line_of

from .support import as_shown, in_a_browser, is_on_screen, page_of, size_after, sizes, texts, words

pytestmark = in_a_browser


def test_the_findings_come_first_and_lead_to_their_moment(either, starved):
    line = line_of(starved.with_name("train.py"), "stray")
    with either(starved) as page:
        assert texts(page, "nav a")[:2] == ["Findings", "At the refusal"]
        error, warning = texts(page, "main > :first-child .finding")
        assert "out-of-memory" in error
        assert f"train.py:{line} in restore" in warning
        page.click(".finding.error a.moment")
        tip = words(page, "#gpu-0 .tip")
        for rank in (1, 2):
            assert (
                f"rank {rank} (stray) 128 MiB rank {rank} stray context (estimated) 50 MiB" in tip
            )
        assert "rank 0 64 MiB" in tip
        assert "rank 0 was refused 700 MiB" in tip

        strays = ["stray" in cell for cell in texts(page, ".matrix td")]
        assert strays == [False] * 3 + [True, False, False] * 2
        free = 1024 - 3 * 50 - 2 * 128 - 64
        assert words(page, ".request") == f"✕ asked for 700 MiB, with {free} MiB free"
        assert sum(sizes(words(page, "#ledger .legend"))) == 1024 * MiB
        largest = f"allocations (largest line: train.py:{line} in restore) 128 MiB"
        assert texts(page, ".flame button").count(largest) == 2


def paste(page):
    page.evaluate("() => document.body.append(document.createElement('textarea'))")
    page.press("textarea", "Control+v")
    return page.evaluate("() => document.querySelector('textarea').value")


@pytest.mark.torch
def test_a_remedy_has_its_saving_and_a_button_that_copies_its_code(either, example):
    file, made = example("loss-keeps-graph")
    refusal = made.books.refusals[-1]
    with either(file) as page:
        assert texts(page, ".finding h3 code") == ["total"]
        remedy = words(page, ".remedy")
        assert 0.8 * refusal.used_bytes < size_after("saves at least", remedy) < refusal.used_bytes
        assert "(estimated) ✓ enough" in remedy
        page.click(".remedy .copy")
        page.evaluate("""async () => {
            const button = document.querySelector(".remedy .copy");
            while (button.textContent === "Copy") await new Promise(requestAnimationFrame);
        }""")
        assert words(page, ".remedy .copy") == "Copied"
        pasted = paste(page)
    assert pasted == "total += loss.item()"


@pytest.mark.torch
def test_the_command_that_would_settle_a_remedy_is_copied_without_a_clipboard_object(
    chromium, example
):
    file, made = example("batch-too-big")
    with chromium(file) as page:
        page.evaluate("() => delete Navigator.prototype.clipboard")
        page.click("#try-it .copy")
        pasted = paste(page)
    assert pasted.startswith("gpuwatch fit --memory 16GiB -- ")
    assert pasted.endswith(str(made.example.script))


@pytest.mark.torch
def test_the_parts_of_an_imbalance_add_up(chromium, example):
    file, _ = example("data-parallel-gathers-outputs")
    with chromium(file) as page:
        cost, *rest = (text for text in texts(page, ".finding dd") if sizes(text))
    whole, first = sizes(cost)
    parts = [-sizes(text)[0] if " less " in text else sizes(text)[0] for text in rest]
    assert first + sum(parts) == pytest.approx(whole, rel=0.015)


@pytest.mark.torch
def test_one_new_error_is_one_new_finding_and_its_names_are_code(chromium, example, node):
    before = node.dir / "before"
    node.python("import minicuda; minicuda.alloc(1)", env={"GPUWATCH_DIR": before})
    example("loss-keeps-graph")
    with chromium(page_of(node, "--baseline", before, "--fail-on=warning", status=1)) as page:
        assert words(page, "h1") == "✕ Gate failed: 1 error"
        assert ": 1 new finding, 0 gone" in words(page, "#baseline")
        assert words(page, "#gate h3").endswith("is met by 1 new finding")
        assert texts(page, "#baseline td code") == ["total"]
        assert "`" not in words(page, "body")


def test_a_failed_gate_is_the_verdict_and_a_healthy_run_has_no_empty_section(either, node):
    source = "import sys, minicuda as c; c.alloc(int(sys.argv[1]) * c.MiB); c.launch()"
    script, before = node.write("train.py", source), node.dir / "before"
    node.python(script, 100, env={"GPUWATCH_DIR": before})
    node.python(script, 300)
    gate = ["--baseline", before, "--fail-on-growth"]

    with either(page_of(node, *gate, "5%", status=1)) as page:
        assert words(page, "h1") == "✕ Gate failed"
        assert "--fail-on-growth" in words(page, "#gate")
        assert size_after("rose by", words(page, "#gate")) == as_shown(200 * MiB)
        assert is_on_screen(page, "#gate")
    with either(page_of(node, *gate, "1GiB")) as page:
        assert words(page, "h1") == "✓ No problem found"
        assert texts(page, "#gate, #findings") == []
        assert texts(page, "nav a") == texts(page, "section h2")


def test_a_job_that_opened_no_context_still_has_a_page(chromium, node):
    node.python("import minicuda; minicuda.init()")
    with chromium(page_of(node)) as page:
        assert "No process held memory" in words(page, "#memory")


def test_an_exception_is_the_verdict_with_its_line(chromium, node):
    script = node.write("train.py", "import minicuda\nminicuda.alloc(1)\nint('x')  # raises")
    node.python(script, status=1)
    with chromium(page_of(node)) as page:
        assert "failed" in words(page, "h1")
        assert "ValueError" in words(page, "#findings")
        assert f"train.py:{line_of(script, 'raises')}" in words(page, "#findings")
