"""On every supported CPython, a recorded stack is the one that the interpreter itself shows."""

import json

import pytest

from harness import ROOT, line_of, need

PROGRAM = ROOT / "tests/clients/python_stacks.py"
VERSIONS = ["3.9", "3.10", "3.11", "3.12", "3.13", "3.13t", "3.14", "3.14t"]


def stacks_by_size(trace):
    """The Python stack of each block, from the ledger's rows and the `alloc` lines alike."""
    frames = {line["id"]: line for line in trace if line["ev"] == "frame"}
    sites = {line["id"]: line.get("python", []) for line in trace if line["ev"] == "site"}
    rows = [row for line in trace if line["ev"] == "sample" for row in line.get("sites", [])]
    blocks = {row["live"]: row["site"] for row in rows if row["allocations"] == 1}
    blocks |= {line["bytes"]: line["site"] for line in trace if line["ev"] == "alloc"}
    return {size: [frames[id] for id in sites[site]] for size, site in blocks.items()}


def check_stacks(node, python):
    job = node.run(python, PROGRAM)
    truth = json.loads(job.stdout)
    recorded = stacks_by_size(node.trace())

    assert job.stderr == ""
    assert truth["reused"] >= 6, "too few code objects took a freed one's address"
    assert len(truth["stacks"]) > 30
    innermost = [str(PROGRAM), line_of(PROGRAM, "innermost"), "allocate"]
    for size, expected in truth["stacks"].items():
        stack, frames = [innermost, *expected["stack"]], recorded[int(size)]
        places = [[frame["file"], frame["line"]] for frame in frames]
        assert places == [frame[:2] for frame in stack], expected["case"]
        for frame, (_, _, *names) in zip(frames, stack, strict=True):
            assert frame["function"] in names, expected["case"]
    return truth["version"]


@pytest.mark.parametrize("version", VERSIONS)
def test_stacks_on_each_version(node, version):
    assert check_stacks(node, need(f"python{version}")) == version


def test_stacks_on_the_python_that_runs_the_tests(node):
    check_stacks(node, node.interpreter)
