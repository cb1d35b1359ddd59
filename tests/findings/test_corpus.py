"""Recording still gives such traces as the corpus has."""

import contextlib
import json

import pytest

from harness import Report
from harness.corpus import FOLDER, manifest, run_cases
from harness.examples import MANIFEST
from harness.node import Node

# Between them: each way to a holder, threads, a limit, the operators' names and each kind.
LIVE = {
    "common_mistakes": [
        "episode_kept_for_its_backward", "backbone_is_not_frozen", "optimizer_outlives_its_model",
        "first_model_stays_for_the_second", "schedulers_keep_each_fold", "buffer_gains_a_graph",
        "comprehension_keeps_graphs", "function_keeps_its_result_on_ctx", "generator_sums_graphs",
        "default_argument_is_shared", "hook_is_added_at_each_step", "old_model_has_another_user",
        "bare_weights_are_no_orphans", "totals_by_a_variable_key",
    ],
    "loops": [
        "server_that_survives", "server_that_runs_out", "leak_under_a_fraction",
        "folds_in_a_cycle", "full_ring_and_a_long_input", "a_few_large_results",
    ],
    "tensor_kinds": [
        "tied_language_model", "attention_by_hand", "cell_without_the_cache", "adapters_by_hand",
        "decoding_with_a_list", "square_images",
    ],
}  # fmt: skip


def essence(report):
    def each(finding):
        holder, dominant = finding["holder"] or {}, finding["dominant"] or {}
        remedy = finding["remedies"][0]["id"]
        return finding["id"], finding["cause"], holder.get("name"), dominant.get("kind"), remedy

    return [each(finding) for finding in report.findings()]


@pytest.mark.torch
@pytest.mark.parametrize("program", LIVE)
def test_a_new_recording_has_the_findings_of_the_stored_one(tmp_path, program):
    with contextlib.closing(Node(tmp_path, torch=True)) as node:
        for name, run in run_cases(node, program, LIVE[program]).items():
            stored = node.run_report(
                FOLDER / f"{program}.jsonl.zst", "--format=json", "--run", name
            )
            expected = essence(Report(json.loads(stored.stdout)))
            assert expected, name
            assert essence(run.report()) == expected, name


def test_every_example_is_in_the_corpus():
    assert manifest("examples")["cases"].keys() == MANIFEST.keys()
