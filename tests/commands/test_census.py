"""`gpuwatch census`, the key for it in `top`, and `gpuwatch run --census`."""

import json
import signal

import pytest

from harness import GPUWATCH, MiB
from harness.ranks import nccl_job
from harness.terminal import Terminal

WAITS = """
    import torch
    state = {"buffer": torch.empty(100 << 18, device="cuda"), "step": 0}
    print("ready")
    input()
"""


def census(node, *arguments, status=0):
    return node.run(GPUWATCH, "census", *arguments, status=status, record=False)


@pytest.mark.torch
def test_a_job_that_is_waiting(node):
    job = node.start_python(WAITS).wait_for("ready")

    text, data = census(node).stdout, json.loads(census(node, "--format", "json").stdout)

    assert "state['buffer']" in text
    [answer] = data["censuses"]
    assert (answer["pid"], answer["gpu"], answer["trigger"]) == (job.pid, node.uuid(0), "request")
    assert [(one["name"], one["bytes"]) for one in answer["holders"]] == [
        ("state['buffer']", 100 * MiB)
    ]
    job.send()
    assert job.wait().stderr == ""
    assert len(node.report()["censuses"]) == 2
    assert node.report("--redact")["censuses"][0]["holders"][0]["name"] == "state[<key 1>]"
    assert list(node.trace_dir.iterdir()) == node.trace_files()


@pytest.mark.torch
def test_all_ranks_or_one_of_a_job_that_is_training(node):
    source = """
        def main(rank):
            join(rank)
            model = DistributedDataParallel(torch.nn.Linear(4096, 4096, False).cuda())
            print("ready")
            while True:
                model(torch.ones(8, 4096, device="cuda")).sum().backward()
    """
    node.start_python(nccl_job(node, 2, source)).wait_for("ready", 2)

    both = json.loads(census(node, "--format", "json").stdout)["censuses"]
    one = json.loads(census(node, "--format", "json", "--rank", 1).stdout)["censuses"]

    assert [(each["rank"], each["roles"]["weights"]) for each in both + one] == [
        (rank, 64 * MiB) for rank in (0, 1, 1)
    ]
    assert "no rank 2" in census(node, "--rank", 2, status=2).stderr


@pytest.mark.parametrize(
    ("mode", "reason"), [("off", "GPUWATCH_CENSUS is off"), (None, "has reported no tensor")]
)
def test_a_process_that_cannot_answer_says_why(node, mode, reason):
    source = "import minicuda as c; c.alloc(c.MiB); print('ready'); input()"
    node.start_python(source, env={"GPUWATCH_CENSUS": mode}).wait_for("ready")

    asked = census(node, status=2)

    assert asked.stdout == ""
    assert reason in asked.stderr


def test_a_stopped_process_and_one_that_has_ended(node):
    job = node.start_python("import minicuda as c; c.alloc(c.MiB); print('ready'); input()")
    job.wait_for("ready").popen.send_signal(signal.SIGSTOP)

    assert "did not answer in time" in census(node, "--timeout", 1, status=2).stderr
    assert list(node.trace_dir.iterdir()) == node.trace_files()
    job.kill()
    assert "no process in trace is running" in census(node, status=2).stderr


@pytest.mark.torch
def test_the_key_in_top(node):
    node.start_python(WAITS).wait_for("ready")
    with Terminal(node, GPUWATCH, "top") as top:
        assert "state" not in top.wait_for("c takes a census", "100 MiB")
        top.type("c")
        top.wait_for("state['buffer']")


@pytest.mark.torch
def test_run_with_a_census_at_peaks(node):
    script = node.script("import torch; table = torch.ones(100 << 18, device='cuda')\ntable += 1\n"
                         "more = torch.ones(100 << 18, device='cuda')")  # fmt: skip

    shown = node.run(GPUWATCH, "run", "--census", "peaks", node.interpreter, script, record=False)

    assert "at a peak" in shown.stdout
    assert "table" in shown.stdout
