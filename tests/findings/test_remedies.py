"""Remedies are applied, and the job then completes. What was saved is PyTorch's own figure: the
peak on a GPU that is large enough, less the peak with the remedy. `scripts/bench remedies` does
the same for many more jobs."""

import contextlib
import random
import re

import pytest

from harness.forked import run_each
from harness.node import Node

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("remedies")]

AUTOCAST = 'torch.autocast("cuda", torch.bfloat16)'
# Each has the remedies that must be among those offered, and those that must not.
JOBS = {
    "dies_early": ("train", {"batch": 512}, {"smaller-batch"}, set()),
    "dies_late": ("train", {"batch": 128}, {"smaller-batch", "checkpointing"}, set()),
    "dies_in_backward": (
        "train", {"batch": 40, "shape": [256, 2, 30000]},
        {"fewer-logits", "smaller-batch"}, {"checkpointing"},
    ),
    "dies_in_the_second_step": (
        "train", {"batch": 20, "shape": [1024, 12, 1000]},
        {"smaller-batch", "checkpointing", "smaller-optimizer"}, set(),
    ),
    "has_autocast": (
        "train", {"batch": 256, "within": AUTOCAST}, {"smaller-batch"}, {"mixed-precision"},
    ),
    "dies_in_the_optimizer": (
        "train", {"batch": 1, "shape": [2048, 6, 1000]}, {"fused-optimizer"}, {"smaller-batch"},
    ),
    "one_long_input": ("train", {"batch": 16, "long": 4096}, {"smaller-input"}, set()),
    "predicts": ("predict", {"batch": 1024}, {"smaller-batch"}, {"checkpointing"}),
}  # fmt: skip


def random_job(seed):
    choose = random.Random(seed).choice
    shape = [choose([256, 512, 1024]), choose([3, 8, 16]), choose([500, 8000, 30000])]
    each = 256 * 4 * (shape[0] * shape[1] * 10 + shape[2] * 3)
    batch = 8 * (int(choose([1.1, 1.6, 3, 7]) * (4 << 30) / each) // 8 + 1)
    optimizer = choose(["AdamW(...)", "AdamW(..., fused=True)", "SGD(..., momentum=0.9)"])
    return "train", {"batch": batch, "shape": shape, "optimizer": optimizer}, set(), set()


JOBS |= {f"seed_{seed}": random_job(seed) for seed in range(3)}


def applied(given, remedy):
    code, parts = remedy["code"], remedy["divide_by"]
    match remedy["id"]:
        case "smaller-batch":
            return given | {"batch": int(given["batch"] / parts)}
        case "smaller-input":
            return given | {"long": int(given["long"] / parts)}
        case "less-fragmentation":
            return given | {"allocator": code.partition("=")[2]}
        case "mixed-precision":
            return given | {"within": code.removeprefix("with ").removesuffix(":")}
        case "fused-optimizer" | "smaller-optimizer":
            return given | {"optimizer": code.removeprefix("torch.optim.")}
        case "fewer-logits" if not code:
            return given | {
                "chunk": int(re.search(r"(\d+) (positions )?at a time", remedy["text"])[1])
            }
        case "checkpointing" | "less-precision" | "fewer-logits":
            return given | {"before": code}
    raise AssertionError(remedy)


@pytest.fixture(scope="module")
def tried(tmp_path_factory):
    """For each job: its finding, its peak with room to spare, and a run with each remedy."""
    with contextlib.closing(Node(tmp_path_factory.mktemp("remedies"), torch=True)) as node:
        calls = {name: job[:2] for name, job in JOBS.items()}
        roomy = run_each(node.configure(gpus=1, memory_mb=200_000), "steps.py", calls, record=False)
        failed = run_each(node.configure(memory_mb=4096), "steps.py", calls)
        assert {name for name, run in failed.items() if run.status != 1} == set()
        found = {name: run.report().finding("out-of-memory") for name, run in failed.items()}
        mended = {
            f"{name}.{remedy['id']}": (function, applied(given, remedy))
            for name, (function, given) in calls.items()
            for remedy in found[name]["remedies"]
        }
        yield found, roomy, run_each(node, "steps.py", mended, record=False)


@pytest.mark.parametrize("name", JOBS)
def test_the_first_remedy_works_and_so_does_each_that_is_called_enough(tried, name):
    found, roomy, mended = tried
    finding, (_, _, wanted, unwanted) = found[name], JOBS[name]
    remedies = finding["remedies"]
    offered = {remedy["id"] for remedy in remedies}

    assert wanted <= offered
    assert not unwanted & offered
    assert finding["fix"] == ":\n".join(filter(None, [remedies[0]["text"], remedies[0]["code"]]))
    # What the job lacked at the refusal is no more than what its whole step lacks.
    evidence = finding["evidence"]
    lacking = evidence["request_bytes"] - evidence["free_bytes"]
    room = evidence["reserved_bytes"] + evidence["free_bytes"]
    assert lacking <= evidence["shortfall_bytes"] <= max(lacking, 1.15 * roomy[name].peak - room)
    for place, remedy in enumerate(remedies):
        run = mended[f"{name}.{remedy['id']}"]
        if place == 0 or remedy["enough"]:
            assert run.status == 0, remedy
        # What fragmentation takes is not in tensors.
        if run.status == 0 and remedy["id"] != "less-fragmentation":
            saved = roomy[name].peak - run.peak
            assert remedy["saves_bytes"] <= saved * 1.15, (remedy, saved)
            assert remedy["at_least"] or remedy["saves_bytes"] >= saved * 0.85, (remedy, saved)


def test_a_job_that_died_in_its_first_pass_gets_a_bound_and_no_promise(tried):
    early, second = (tried[0][name] for name in ("dies_early", "dies_in_the_second_step"))

    assert [each["evidence"]["steps_fitted"] for each in (early, second)] == [0, 1]
    assert (early["remedies"][0]["at_least"], early["remedies"][0]["enough"]) == (True, None)
    assert (second["remedies"][0]["at_least"], second["remedies"][0]["enough"]) == (False, True)


def test_one_long_input_is_compared_with_those_that_fitted(tried):
    finding = tried[0]["one_long_input"]

    assert (finding["cause"], finding["evidence"]["steps_fitted"]) == ("larger-input", 3)
    assert finding["remedies"][0]["divide_by"] == pytest.approx(4096 / 256, rel=0.1)
    assert finding["evidence"]["phase"] == "training"


def test_the_loss_in_chunks_has_the_same_value_and_gradients(tried, node):
    [code] = [it["code"] for it in tried[0]["dies_in_backward"]["remedies"] if "logits" in it["id"]]
    comparison = """
head, states = torch.nn.Linear(8, 50), torch.randn(3, 400, 8, requires_grad=True)
targets = torch.randint(50, (3, 400))
targets[0, :300] = -100
plain = torch.nn.functional.cross_entropy(head(states).flatten(0, 1), targets.flatten())
losses = plain, loss_in_chunks(head, states, targets)
results = [(it, *torch.autograd.grad(it, [states, head.weight])) for it in losses]
torch.testing.assert_close(*results)
"""
    node.python(f"import torch\n{code}\n{comparison}", record=False)
