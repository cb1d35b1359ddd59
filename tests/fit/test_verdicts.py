"""What `gpuwatch fit` says of jobs whose need is plain from their source."""

import sys

import pytest

from harness import GiB, MiB

from .support import (
    CANNOT_TELL,
    CONTEXT,
    DOES_NOT_FIT,
    FITS,
    H100_RESERVED,
    fit,
    start_fit,
)

OVERHEAD, H100 = (CONTEXT + H100_RESERVED) * MiB, 81_559 * MiB
TAKES = """
    import sys, minicuda as cuda
    cuda.alloc(10 * cuda.GiB)
    cuda.free(cuda.alloc(int(sys.argv[1]) * cuda.GiB))
    cuda.launch(10)
    """


def job(node, source=TAKES):
    return ["--", sys.executable, node.script(source)]


def test_a_job_that_fits_has_its_peak_with_all_overheads(node):
    answer = fit(node, "--gpu", "H100-80GB", *job(node), 20, status=FITS)["fit"]

    assert (answer["fits"], answer["capacity_bytes"]) == (True, H100)
    assert (answer["needed_bytes"], answer["is_close"]) == (30 * GiB + OVERHEAD, False)


def test_a_job_that_does_not_fit_has_its_whole_need(node):
    report = fit(node, "--gpu", "h100", *job(node), 200, status=DOES_NOT_FIT)

    assert report["fit"]["needed_bytes"] == 210 * GiB + OVERHEAD
    assert [trial["unlimited"] for trial in report["fit"]["trials"]] == [False, True]
    assert "out-of-memory" in [finding["id"] for finding in report["findings"]]


@pytest.mark.parametrize(("size", "status"), [(62, FITS), (63, CANNOT_TELL), (69, DOES_NOT_FIT)])
def test_near_the_limit_the_text_says_that_a_real_card_may_differ(node, size, status):
    text = start_fit(node, "--gpu", "h100", *job(node), size).wait(status).stdout

    assert "a real card may decide otherwise" in " ".join(text.split())
    assert "simulated" in text


def test_a_search_leaves_the_margin_and_has_tried_the_next_value(node):
    answer = fit(node, "--gpu", "h100", "--search", "1..512", *job(node), "{}", status=FITS)["fit"]

    largest = (H100 - H100 // 14 - OVERHEAD) // GiB - 10
    verdicts = {trial["value"]: trial["fits"] for trial in answer["trials"]}
    assert (answer["largest"], verdicts[largest], verdicts[largest + 1]) == (largest, True, None)
    assert answer["needed_bytes"] == (10 + largest) * GiB + OVERHEAD
    assert len(answer["trials"]) <= 7


@pytest.mark.parametrize(
    ("card", "size", "overhead"),
    [
        ("rtx2080-super", "8GiB", 408 + 137),
        ("v100", "16GiB", 236 + 362),
        ("t4", "15GiB", 388 + 132),
    ],
)
def test_a_size_has_the_overheads_of_its_card(node, card, size, overhead):
    words = job(node, "import minicuda as cuda; cuda.alloc(cuda.GiB); cuda.launch(1000)")
    for option in (["--gpu", card], ["--memory", size]):
        assert (
            fit(node, *option, *words, status=FITS)["fit"]["needed_bytes"] == GiB + overhead * MiB
        )


def test_a_search_in_which_nothing_fits(node):
    words = ["--memory", "8GiB", "--search", "1..9", *job(node), "{}"]
    answer = fit(node, *words, status=DOES_NOT_FIT)["fit"]

    assert (answer["fits"], answer["largest"]) == (False, None)


UNTOLD = {
    "raise KeyError('tokenizer')": "failed",
    "import os; os.abort()": "SIGABRT",
    "cuda.status('cuGetExportTable', 0, 0)": "not simulated",
    "import time; time.sleep(600)": "time limit",
}


@pytest.mark.parametrize("ending", UNTOLD)
def test_any_other_failure_is_never_called_a_fit(node, ending):
    source = f"import minicuda as cuda; cuda.alloc(cuda.GiB)\n{ending}"
    limit = "1s" if "sleep" in ending else "5m"
    words = ["--gpu", "t4", "--time-limit", limit, *job(node, source)]
    answer = fit(node, *words, status=CANNOT_TELL)["fit"]

    assert (answer["fits"], answer["needed_bytes"]) == (None, None)
    assert UNTOLD[ending] in answer["summary"]
    assert ("KeyError: 'tokenizer'" in answer["output"]) == ("KeyError" in ending)


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
@pytest.mark.parametrize(
    ("command", "cause"), [("true", "used no GPU"), ("no-such-program", "could not be run")]
)
def test_a_job_that_leaves_no_trace_is_explained(node, form, command, cause):
    done = start_fit(node, "--gpu", "t4", "--format", form, "--", command).wait(CANNOT_TELL)

    assert cause in done.stdout


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["--gpu", "h1000"], "h200, h100, a100"),
        (["--memory", "24"], "with its unit"),
        (["--gpu", "t4", "--search", "9..1"], "1..512"),
        (["--gpu", "t4", "--search", "1..9"], "needs {} in the command"),
        ([], "--gpu"),
    ],
)
def test_bad_options_are_refused_with_the_cause(node, words, advice):
    assert advice in start_fit(node, *words, "--", "true").wait(CANNOT_TELL).stderr


def test_a_stray_context_is_found_before_any_gpu_is_booked(node):
    rank = node.script("""
        import os, minicuda as cuda
        cuda.alloc(cuda.MiB)
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
        cuda.alloc(cuda.GiB)
        cuda.launch(100)
        """)
    launcher = f"for r in 0 1; do RANK=$r LOCAL_RANK=$r WORLD_SIZE=2 $0 {rank} & done; wait"
    words = ["--gpu", "h100", "--gpus", 2, "--", "sh", "-c", launcher, sys.executable]

    assert "stray-context" in [it["id"] for it in fit(node, *words, status=FITS)["findings"]]
