"""A new user meets a resume that runs out of memory under real torchrun, and fixes it."""

import json
import re

import pytest

from harness import GPUWATCH
from harness.browser import chromium, visit
from harness.examples import Example, recording
from harness.terminal import Terminal

pytestmark = pytest.mark.torch

NAME = "optimizer-load-without-map-location"
LOAD = 'torch.load("optimizer.pt")'
STEP = "    train(DistributedDataParallel"


@pytest.mark.thorough
def test_top_shows_the_stray_and_run_ends_with_the_verdict(node):
    example = Example(NAME)
    # The copy waits for a file, so that the job is surely running while `top` is looked at.
    wait = '    while not os.path.exists("go"): __import__("time").sleep(0.05)\n'
    script = node.write("resume.py", example.script.read_text().replace(STEP, wait + STEP))
    command = [*example.command(example.configure(node))[:-1], script]
    place = f"resume.py:{example.place(LOAD)[1]}"
    run = node.start(GPUWATCH, "run", "--", *command, record=False)
    with Terminal(node, GPUWATCH, "top", columns=120) as top:
        row = re.compile(r"rank 2 +stray")
        top.wait_for("warning[stray-context]: ranks 1-2", place, "running", row)
    node.write("go", "")
    verdict = run.wait(1).stdout
    assert "error[out-of-memory]" in verdict
    assert place in verdict
    assert 'map_location="cpu"' in verdict
    for checkpoint in node.dir.glob("*.pt"):
        checkpoint.unlink()


@pytest.mark.thorough
def test_the_guard_stops_at_the_load(node):
    example = Example(NAME)
    command = example.command(example.configure(node))
    run = node.run(GPUWATCH, "run", "--guard=abort", "--", *command, record=False, status=1)
    assert re.search(rf"resume\.py\D+{example.place(LOAD)[1]}\b.*resume", run.stderr)
    assert "OutOfMemoryError" not in run.stderr
    report = node.report()
    assert report.problems == [("stray-context", "checkpoint-load")]
    assert report.finding("stray-context")["site"]["line"] == example.place(LOAD)[1]
    for checkpoint in node.dir.glob("*.pt"):
        checkpoint.unlink()


@pytest.mark.xdist_group("browser")
def test_the_page_shows_ranks_1_and_2_filling_gpu_0(node, tmp_path_factory):
    made = recording(Example(NAME), tmp_path_factory)
    node.run_report(made.trace_dir, "--format", "html", "-o", "report.html")
    with chromium() as browser, visit(browser, node.dir / "report.html") as page:
        page.locator(".finding.error a.moment").click()
        tip = " ".join(page.locator("#gpu-0 .tip:visible").inner_text().split())
    assert "rank 0 was refused" in tip
    holders = made.books.refusals[-1].holders.values()
    strays = sorted(account.live_bytes >> 20 for account in holders)[:2]
    assert sorted(map(int, re.findall(r"rank [12] \(stray\) (\d+) MiB", tip))) == strays


@pytest.mark.thorough
def test_the_gate_opens_after_the_fix_and_the_baseline_shows_what_it_won(node, tmp_path_factory):
    bug, fix = (recording(Example(NAME, fixed), tmp_path_factory) for fixed in (False, True))
    node.run_report(bug.trace_dir, "--fail-on", "warning", status=1)
    node.run_report(fix.trace_dir, "--fail-on", "warning", status=0)
    against = [fix.trace_dir, "--baseline", bug.trace_dir]
    changes = json.loads(node.run_report(*against, "--format", "json").stdout)["baseline"]
    gone = {mistake["id"]: mistake["bytes"] for mistake in changes["gone"]}
    assert gone.keys() >= {"out-of-memory", "stray-context"}
    assert changes["new"] == []
    refusal = bug.books.refusals[-1]
    strays = sum(own.held_bytes for pid, own in refusal.holders.items() if pid != refusal.pid)
    # Copying from GPU 0 gave ranks 1 and 2 a context on each other's GPU too.
    unused = [own for own in bug.books.accounts if own.gpu > 0 and own.allocations == 0]
    strays += sum(own.context_peak_bytes for own in unused)
    assert gone["stray-context"] == pytest.approx(strays, rel=0.05)
    said = re.search(
        r"About (\d+) MiB won back", " ".join(node.run_report(*against).stdout.split())
    )
    assert int(said[1]) == pytest.approx(strays >> 20, rel=0.05)
