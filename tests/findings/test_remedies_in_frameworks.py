"""Advice is in the framework's own settings, and the job completes once it is applied."""

import contextlib

import pytest

from harness import ROOT, line_of
from harness.forked import run_each
from harness.node import Node
from harness.ranks import nccl_job

# The corpus replays such jobs, and `scripts/bench remedies` applies their settings.
pytestmark = [
    pytest.mark.torch,
    pytest.mark.thorough,
    pytest.mark.xdist_group("remedies-in-frameworks"),
]

PROGRAM = ROOT / "tests/programs/framework_jobs.py"
# Each call, and then its cause, its phase, and the first setting that a remedy changes.
FAILING = {
    "big": (("trainer", {"batch": 48}), "working-set", "training", "per_device_train_batch_size"),
    "logits": (("trainer", {"evaluated": 64}), "growth", "evaluation", "eval_accumulation_steps"),
    "lightning": (("fit", {}), "working-set", "training", "batch_size"),
}
OFFLINE = {"HF_HUB_OFFLINE": 1}
OTHERS = {
    "search": ("trainer", {"batch": 32, "search": True}),
    "generate": ("generate", {}),
    "thread": ("on_a_worker_thread", {}),
}


def first_setting(finding):
    return next(
        remedy["code"] for remedy in finding["remedies"] if "(..., " in (remedy["code"] or "")
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with contextlib.closing(Node(tmp_path_factory.mktemp("frameworks"), torch=True)) as node:
        node.configure(gpus=1, memory_mb=4096)
        env = OFFLINE | {"HF_HOME": node.dir}
        calls = {name: job[0] for name, job in FAILING.items()}
        first = run_each(node, PROGRAM.name, calls | OTHERS, env=env)
        mended = {}
        for name, (function, given) in calls.items():
            code = first_setting(first[name].report().finding("out-of-memory"))
            mended[f"{name}.mended"] = function, given | {"settings": code}
        yield first | run_each(node, PROGRAM.name, mended, env=env)


@pytest.mark.parametrize("name", FAILING)
def test_the_first_setting_that_is_offered_works(runs, name):
    _, cause, phase, setting = FAILING[name]
    finding, mended = runs[name].report().finding("out-of-memory"), runs[f"{name}.mended"]

    assert (runs[name].status, finding["severity"]) == (1, "error")
    assert (finding["cause"], finding["evidence"]["phase"]) == (cause, phase)
    assert setting in first_setting(finding)
    assert finding["site"]["file"] == str(PROGRAM)
    assert (mended.status, mended.report().problems) == (0, [])


def test_the_trainers_own_function_is_named_beside_the_users_line(runs):
    assert runs["big"].report().finding("out-of-memory")["site"]["line"] == line_of(
        PROGRAM, "trains"
    )
    assert "() in trainer.py" in runs["big"].text()


def test_the_trainers_search_for_a_batch_is_one_note(runs):
    [finding] = runs["search"].report().findings()

    assert (runs["search"].status, finding["severity"]) == (0, "note")
    assert "search" in finding["summary"]


def test_generation_gets_no_warning_for_its_cache(runs):
    assert (runs["generate"].status, runs["generate"].report().problems) == (0, [])


def test_a_thread_that_runs_only_a_package_gets_the_line_that_waits_for_it(runs):
    site = runs["thread"].report().finding("out-of-memory")["site"]

    assert (site["file"], site["line"]) == (str(PROGRAM), line_of(PROGRAM, "waits"))


def test_ranks_that_place_their_model_automatically_are_told_to_name_their_gpu(node):
    source = """
        from transformers import GPT2Config, GPT2LMHeadModel
        if not os.path.exists("saved"):
            GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=96)).save_pretrained("saved")
        def main(rank):
            model = GPT2LMHeadModel.from_pretrained("saved", device_map={}, use_kernels=False)
            torch.cuda.set_device(rank)
            with torch.no_grad():
                for _ in range(30):
                    model(torch.zeros(4, 64, dtype=torch.long).to(model.device))
        """
    node.python(nccl_job(node, 2, source.format('"auto"')), env=OFFLINE | {"GPUWATCH_RUN": "auto"})
    fixes = {finding["fix"] for finding in node.report("--run", "auto").findings()}
    [code] = {fix.partition("device_map=")[2].removesuffix(")") for fix in fixes} - {""}
    node.python(nccl_job(node, 2, source.format(code)), env=OFFLINE | {"GPUWATCH_RUN": "mended"})

    assert not any("torch.cuda.set_device" in fix for fix in fixes)
    assert node.report("--run", "mended").problems == []


def test_a_rank_with_a_long_input_is_compared_with_the_others(node):
    source = """
        def main(rank):
            torch.cuda.set_device(rank)
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(16))).cuda()
            while rank and not os.path.exists("done"):
                time.sleep(0.05)
            for _ in range(3):
                model(torch.ones(16384 * (1 + 7 * rank), 1024, device="cuda")).sum().backward()
            open("done", "w").close()
        """
    node.configure(memory_mb=4096).python(nccl_job(node, 2, source), status=1)
    finding = node.report().finding("out-of-memory")

    assert (finding["cause"], finding["ranks"]) == ("larger-input", [1])
    assert "rank 0" in finding["summary"]
    assert finding["remedies"][0]["divide_by"] == pytest.approx(8, rel=0.1)
