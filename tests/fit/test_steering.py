"""A job's loops are cut short, and what it reads from the GPU does no harm. All share one run."""

import contextlib
import json

import pytest

from harness import Node, line_of, torch_python

from .support import FITS, PROGRAMS, start_fit

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("steering")]

JOB = PROGRAMS / "to_steer.py"
RIGHT = {
    "late_branches": [["evaluation", "rare", "second stage"], 99_999],
    "open_loop": [["last words"], True],
    "cheap_loop": 100,
    "longest_in_a_loader": [9, True],
    "longest_in_a_stream": 9,
    "longest_in_a_list": 9,
    "longest_by_its_number": 9,
    "endless_items": "ended",
    "harmless_numbers": [True] * 5,
    "sizes_from_the_data": [3, 4, 2, 4],
    "selections": [300, 300, 300],
    "costly_sides": [[True], 50],
}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    with contextlib.closing(Node(tmp_path_factory.mktemp("steering"), torch=True)) as node:
        words = ["-v", "--format=json", "--gpu=t4", "--", torch_python(), JOB]
        yield start_fit(node, *words).wait(FITS)


@pytest.mark.parametrize("case", RIGHT)
def test_the_job_comes_to_what_it_would_on_a_real_gpu_or_more(done, case):
    lines = [it.removeprefix("CASE ") for it in done.stderr.splitlines() if it.startswith("CASE ")]
    assert dict(map(json.loads, lines))[case] == RIGHT[case]


def test_the_answer_names_the_line_that_was_taken_to_select_everything(done):
    [caveat] = json.loads(done.stdout)["fit"]["caveats"]
    assert f"to_steer.py:{line_of(JOB, 'selects')} selects" in caveat
