"""Steps that repeat are recorded without most of their stacks, and the figures stay PyTorch's."""

import collections
import contextlib
import json

import pytest

from harness import ROOT, MiB, line_of
from harness.forked import run_each
from harness.node import Node

from .support import lines

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("repeating")]

PROGRAM = ROOT / "tests/programs/repeating.py"
CALLS = {
    "plain": ("epochs", {"accumulated": 1}),
    "accumulating": ("epochs", {"accumulated": 4}),
    "two_threads": ("two_threads", {}),
    "late_leak": ("late_leak", {}),
    "replaced_code": ("replaced_code", {}),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with contextlib.closing(Node(tmp_path_factory.mktemp("repeating"), torch=True)) as node:
        yield run_each(node.configure(gpus=2, memory_mb=1200), PROGRAM.name, CALLS)


def books(run):
    return json.loads((run.node.dir / f"{run.name}.json").read_text())


def trace_of(run):
    [trace] = [it for it in run.node.traces() if run.name in it[0]["env"].values()]
    return trace


def samples(run):
    return lines(trace_of(run), "sample")


def tensors_by_site(run):
    rows = (row for sample in samples(run) for row in sample.get("sites", []))
    return {row["site"]: row["allocations"] for row in rows if row["kind"] == "tensor"}


@pytest.mark.parametrize("name", CALLS)
def test_totals_are_pytorchs_own(runs, name):
    truth, gpus = books(runs[name]), samples(runs[name])[-1]["gpus"]

    assert len(gpus) == 1 + (name == "two_threads")
    for gpu in gpus:
        for figure in ("allocations", "peak"):
            assert gpu["tensors"][figure] == truth[figure][gpu["gpu"]]


@pytest.mark.parametrize("name", ["plain", "accumulating"])
def test_every_step_is_counted_at_its_own_line(runs, name):
    report, counts = runs[name].report(), tensors_by_site(runs[name])

    assert report.problems == []
    # The last is still under way. A step ends only once it has trained or its pass comes again, so
    # the first pass of a later epoch joins the last of an evaluation.
    assert samples(runs[name])[-1]["steps"]["finished"] == books(runs[name])["steps"] - 3
    # A pass and its input have a tensor for each step, in training and in evaluation.
    assert min(list(counts.values()).count(steps) for steps in (600, 300)) >= 2


def test_a_leak_that_starts_in_the_middle_of_a_pass_has_its_line_and_its_size(runs):
    report, kept = runs["late_leak"].report(), books(runs["late_leak"])["kept"]
    finding = report.finding("out-of-memory")

    assert finding["cause"] == "growth"
    assert finding["holder"]["name"] == "model.kept[*]"
    assert finding["holder"]["bytes"] == kept * MiB
    assert finding["culprit_site"]["line"] == line_of(PROGRAM, "leaks")
    assert finding["evidence"]["steps_fitted"] == pytest.approx(1000 + kept, abs=1)


def test_once_code_was_replaced_at_its_address_no_line_is_inferred_again(runs):
    trace, tensors = trace_of(runs["replaced_code"]), tensors_by_site(runs["replaced_code"])
    files = {frame["id"]: frame.get("file") for frame in lines(trace, "frame")}
    counts = collections.Counter()
    for site in lines(trace, "site"):
        if site.get("python"):
            counts[files[site["python"][0]]] += tensors.get(site["id"], 0)

    assert counts["first.py"] + counts["second.py"] == 600
    assert counts["third.py"] == 300
