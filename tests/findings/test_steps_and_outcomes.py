"""Loops whose steps, rates, holders and outcomes are known. The report agrees, or is silent."""

import contextlib
import random

import pytest

from harness import MiB
from harness.forked import run_each
from harness.node import Node

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("steps")]

FITS, FAILS = 8, 400
OUTCOMES = {
    "logs_and_dies": ("error", {"batches": [FITS] * 3 + [FAILS], "diagnose": True}),
    "skips_all_that_follow": ("error", {"batches": [FITS] * 3 + [FAILS] * 12}),
    "skips_all_but_the_last": ("error", {"batches": [FITS] + [FAILS] * 12 + [FITS]}),
    "skips_every_other": ("error", {"batches": [FAILS, FITS] * 8}),
    "then_does_a_little": ("error", {"batches": [FAILS], "after": "a little"}),
    "then_runs_another_model": ("error", {"batches": [FAILS], "after": "another model"}),
    "skips_one": ("note", {"batches": [FITS] * 5 + [FAILS] + [FITS] * 5}),
    "skips_a_few": ("note", {"batches": ([FAILS] + [FITS] * 20) * 4}),
    "halves_until_it_fits": ("note", {"batches": [2048, 1024, 512, 256, 32]}),
    "dies_much_later": ("note", {"batches": [FAILS] + [FITS] * 20, "after": "dies"}),
}


def random_leak(seed):
    choose = random.Random(seed).choice
    trains = choose([True, False])
    return {
        "steps": choose([25, 60, 150, 250]),
        "mebibytes": choose([4, 12, 20, 64]),
        "holder": choose(["history", "val_outputs", "train_cache", "zz"]),
        "style": choose(["whole", "one by one", "residual", "resident"]),
        "depth": choose([1, 3, 12]),
        "trains": trains,
        "every": choose([1, 1, 2]),
        "passes": choose([1, 2]) if trains else 1,
    }


LEAKS = {f"seed_{seed}": random_leak(seed) for seed in range(12)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with contextlib.closing(Node(tmp_path_factory.mktemp("steps"), torch=True)) as node:
        calls = {name: ("attempts", given) for name, (_, given) in OUTCOMES.items()}
        calls |= {name: ("leak", given) for name, given in LEAKS.items()}
        calls["search"] = "search_with_new_models", {}
        node.configure(gpus=1, memory_mb=4096)
        yield run_each(node, "steps.py", calls, env={"GPUWATCH_CENSUS": "peaks"})


@pytest.mark.parametrize("name", OUTCOMES)
def test_a_refusal_is_a_note_only_if_comparable_work_followed(runs, name):
    severity, given = OUTCOMES[name]
    report = runs[name].report()
    finding = report.finding("out-of-memory")

    assert (finding["severity"], finding["evidence"]["got_past"]) == (severity, severity == "note")
    assert finding["evidence"]["errors"] == sum(batch >= 256 for batch in given["batches"])
    assert finding["cause"] != "fragmentation"
    assert len(report.problems) == (severity == "error")


@pytest.mark.parametrize("name", ["search", "halves_until_it_fits"])
def test_a_search_that_ends_well_is_one_note(runs, name):
    [finding] = runs[name].report().findings()

    assert finding["severity"] == "note"
    assert "search" in finding["summary"]


@pytest.mark.parametrize("name", LEAKS)
def test_a_count_or_a_rate_is_right_to_a_tenth_or_is_not_given(runs, name):
    run, given = runs[name], LEAKS[name]
    report = run.report()
    each = given["mebibytes"] * MiB / given["every"]

    assert bool(report.findings("out-of-memory")) == bool(run.status)
    for leak in report.findings("memory-growth"):
        evidence = leak["evidence"]
        # One that ran out had filled what its last step did not need.
        kept = leak["holder"]["bytes"] if run.status else given["steps"] * each
        assert leak["holder"]["name"] == given["holder"] + "[*]"
        assert evidence["steps"] is None or evidence["steps"] == pytest.approx(kept / each, rel=0.1)
        assert evidence["bytes_per_step"] in (None, pytest.approx(each, rel=0.1))
        assert leak["bytes"] == pytest.approx(kept, rel=0.2)
        assert evidence["steps_until_full"] != 0
        assert (evidence["bytes_per_minute"] or 0) <= 4096 * MiB
        for refusal in report.findings("out-of-memory"):
            assert (refusal["cause"], refusal["severity"]) == ("growth", "error")
            assert refusal["evidence"]["cause_bytes"] == leak["bytes"]
            assert refusal["evidence"]["steps_fitted"] in (
                None,
                pytest.approx(kept / each, rel=0.1),
            )
            assert "[memory-growth]" not in run.text()


def test_most_leaks_are_found_and_have_their_figures(runs):
    found = [leak for name in LEAKS for leak in runs[name].report().findings("memory-growth")]
    complete = [leak for leak in found if leak["evidence"]["bytes_per_step"]]

    assert len(found) >= 0.9 * len(LEAKS)
    assert len(complete) >= 0.75 * len(LEAKS)
