"""`gpuwatch fit` on PyTorch jobs, checked against the same jobs on the bare simulator."""

import pytest

import soundness
from harness import GiB, line_of, torch_python

from .support import CANNOT_TELL, DOES_NOT_FIT, FITS, PROGRAMS, fit

pytestmark = pytest.mark.torch

JOB = PROGRAMS / "to_fit.py"
WEIGHTS = 8 * 2048 * 2048 * 4
BY_HAND = """
import torch
weight = torch.ones(1024, 1024, device="cuda", requires_grad=True)
def train():
    loss = (torch.ones(1024, 1024, device="cuda") @ weight).sum()
    loss.backward()
    return loss
"""


def plain(*numbers):
    return ["--", torch_python(), JOB, "plain", *numbers]


def test_it_passes_no_job_that_dies_and_knows_the_smallest_card(tmp_path):
    """`scripts/bench soundness` has a hundred of these."""
    checks = list(soundness.check(range(2), tmp_path))

    assert [it for it in checks if it.fits is not it.runs or not it.has_right_need] == []


def test_with_accumulation_the_whole_need_has_the_optimizers_state(node):
    report = fit(node, "--memory", "1GiB", *plain(64, 20, 3), status=DOES_NOT_FIT)

    answer, ran = report["fit"], node.python(JOB, "plain", 64, 20, 3, record=False)
    assert (answer["steps"], answer["reserved_bytes"]) == (3, int(ran.stdout))
    assert answer["phases"] == ["training"]
    census = answer["census"]
    assert (census["roles"]["weights"], census["roles"]["optimizer"]) == (WEIGHTS, 2 * WEIGHTS)
    assert census["complete"] and census["named_bytes"] > 0.95 * census["tensor_bytes"]
    assert report["findings"][0]["remedies"]


@pytest.mark.parametrize("steps", ["range(100_000)", "iter(int, 1)"])
def test_a_leak_does_not_fit_and_the_answer_says_when(node, steps):
    script = node.script(f"""{BY_HAND}
history = []
for _ in {steps}:  # loop
    train()
    history.append(torch.ones(5 << 20, device="cuda"))
    print(len(history))
""")
    # With its end known, it is cut long before the card is full.
    cut = ["--steps", 300] if "range" in steps else []
    words = ["--gpu", "h100", *cut, "--", torch_python(), script]
    answer = fit(node, *words, status=DOES_NOT_FIT)["fit"]

    hopper = {"GPUSIM_CAPABILITY": 90}
    whole_run = node.configure(gpus=1, memory_mb=81_559).python(script, status=1, env=hopper)
    made = len(whole_run.stdout.split())
    assert answer["full_after_steps"] == pytest.approx(made, rel=0.03)
    place = f"{script.name}:{line_of(script, 'loop')}"
    assert f"gains 20 MiB a step in the loop at {place}," in answer["summary"]
    whole = pytest.approx(100_000 / made * answer["capacity_bytes"], rel=0.05)
    assert answer["needed_bytes"] == (whole if cut else None)


def test_what_may_need_more_than_was_seen_leaves_no_answer(node):
    script = node.script(f"""{BY_HAND}
def count():
    return int(train().item() * 1000)
rows = count() + 1
torch.ones(rows, 1024, device="cuda")  # size
if train() > 3:  # path
    torch.ones(1, device="cuda")
else:
    torch.ones(2, device="cuda")
for _ in range(8):
    try:
        torch.ones(1 << 40, device="cuda")
    except torch.OutOfMemoryError:
        train()
for _ in range(50):
    train()
""")
    answer = fit(node, "--gpu", "h100", "--", torch_python(), script, status=CANNOT_TELL)["fit"]

    assert "catching the error" in answer["summary"]
    assert f"a size at {script.name}:{line_of(script, 'size')} " in answer["caveats"][0]
    assert f"the path at {script.name}:{line_of(script, 'path')} " in answer["caveats"][1]


def test_a_job_that_made_no_step_is_not_said_to_fit(node):
    script = node.script(f"""{BY_HAND}
import sys
optimizer = torch.optim.SGD([weight])
for line in sys.stdin:
    train()
""")
    answer = fit(node, "--gpu", "h100", "--", torch_python(), script, status=CANNOT_TELL)["fit"]

    assert "no step" in answer["summary"]


@pytest.mark.thorough
def test_a_loop_in_an_installed_package_is_cut_too_and_one_that_is_counted_on_is_not(node):
    node.write(
        "site-packages/runner.py", "def run(step):\n    for _ in range(10**7):\n        step()"
    )
    script = node.script(f"""{BY_HAND}
import sys
sys.path.append("site-packages")
import runner
runner.run(train)
count = 0
for _ in range(50_000):
    torch.ones(1, device="cuda")
    count += 1
torch.ones(1 << 30, device="cuda")[{{50_000: 0}}[count]]
""")
    answer = fit(node, "--gpu", "h100", "--", torch_python(), script, status=FITS)["fit"]

    assert answer["needed_bytes"] > 4 * GiB


def test_a_library_that_is_not_simulated_gives_no_verdict(node):
    source = "import torch; torch.fft.fft(torch.ones(4096, device='cuda'))"
    words = ["--gpu", "h100", "--", torch_python(), "-c", source]

    assert any("cuFFT" in it for it in fit(node, *words, status=CANNOT_TELL)["fit"]["caveats"])


def test_a_report_whose_remedy_is_uncertain_ends_with_the_line_that_settles_it(node):
    node.configure(gpus=1, memory_mb=1024)
    node.python(JOB, "plain", 64, status=1, env={"GPUWATCH_ARGUMENTS": "masked"})

    line = f"gpuwatch fit --memory 1GiB -- {torch_python()} {JOB} plain 64"
    assert node.report()["fit_command"] == line
    assert node.report_text().rstrip().endswith(line)


def test_a_job_that_dies_in_its_first_pass_gets_a_batch_that_is_enough(node):
    report = fit(node, "--memory", "2GiB", *plain(512, 1, 3), status=DOES_NOT_FIT)

    remedy = report["findings"][0]["remedies"][0]
    assert (remedy["id"], remedy["enough"], remedy["at_least"]) == ("smaller-batch", True, False)
    batch, card = int(512 / remedy["divide_by"]), soundness.sized_variables(2048)
    node.python(JOB, "plain", batch, 1, 3, record=False, env=card)
    node.python(JOB, "plain", 2 * batch, 1, 3, record=False, env=card, status=1)


@pytest.mark.parametrize(("evaluated", "enough"), [(8, True), (1024, None)])
def test_no_remedy_is_enough_while_another_phase_is_too_large_as_well(node, evaluated, enough):
    script = node.script(f"""
        import torch
        widths = [8] + [512] * 8
        model = torch.nn.Sequential(*map(torch.nn.Linear, widths, widths[1:])).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            batch = torch.ones(1024, 1024, 8, device="cuda")
            model(batch).sum().backward()
            optimizer.step()
        for _ in range(3):
            with torch.no_grad():
                model(torch.ones({evaluated}, 1024, 8, device="cuda"))
        """)
    report = fit(node, "--memory", "4GiB", "--", torch_python(), script, status=DOES_NOT_FIT)

    remedies = report["findings"][0]["remedies"]
    assert [it["enough"] for it in remedies if it["id"] == "smaller-batch"] == [enough]
