"""`out-of-memory` in the examples, under real PyTorch."""

import textwrap

import pytest

from harness import GiB
from harness.fork_server import forked_python
from harness.ledger import rows

from .support import place


@pytest.mark.torch
def test_a_checkpoint_kept_on_the_gpu_beside_the_model(case):
    bug = case("checkpoint-kept-on-gpu")
    load = bug.line("torch.load")
    assert bug.report.problems == [("out-of-memory", "checkpoint-load")]
    refusal = bug.refusal(bug.line("optimizer.load_state_dict"))
    assert place(refusal["culprit_site"]) == load
    held = [row for row in rows(refusal, "tensors") if row["site"] and place(row["site"]) == load]
    # The bfloat16 weights take 3% of the GPU. The checkpoint has them and two moments in float32.
    assert sum(row["bytes"] for row in held) == pytest.approx(6 * 0.03 * 2 * GiB, rel=0.05)
    bug.assert_fix_is_the_twins(refusal)


@pytest.mark.torch
def test_validation_without_no_grad(case, node):
    bug = case("validation-without-no-grad")
    assert bug.report.problems == [("out-of-memory", "retained-activations")]
    assert bug.report.findings("memory-growth") == []
    path, line = bug.line("return float(loss.item())")
    refusal = bug.refusal((path, line - 1))
    assert refusal["site"]["function"] == "validate"
    assert "no_grad" in refusal["fix"]
    culprit = refusal["culprit_site"]
    lines = path.read_text().split("\n")
    lines[culprit["line"] - 1] = textwrap.indent(refusal["remedies"][0]["code"], "    ")
    forked_python(node, "\n".join(lines), record=False)


@pytest.mark.torch
def test_a_training_batch_that_is_too_big_is_never_told_to_use_no_grad(case, node):
    bug = case("batch-too-big")
    assert bug.report.problems == [("out-of-memory", "working-set")]
    remedy = bug.refusal(bug.line("loss = model(batch)"))["remedies"][0]
    assert "no_grad" not in bug.text
    assert remedy["id"] == "smaller-batch"
    smaller = f"int(rows_for(1.5) / {remedy['divide_by']})"
    forked_python(
        node, bug.example.script.read_text().replace("rows_for(1.5)", smaller), record=False
    )
