"""`gpuwatch fit` from the wheel, outside the checkout, as a user who is not root."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import devenv
from harness import RELEASE, need, thorough, torch_python
from shipping import archives

from .support import FITS, PROGRAMS, fit

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("installed")]

NOBODY = 65534
WEIGHTS = 8 * 2048 * 2048 * 4


@pytest.fixture(scope="module")
def home():
    """Has the installed wheel in `env`, and the job."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wheel = archives.wheel(RELEASE, [f"linux_{os.uname().machine}"], folder)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        pip = [sys.executable, "-m", "pip", "--python", folder / "env/bin/python"]
        subprocess.run([*pip, "install", "--quiet", "--no-index", wheel], check=True)
        shutil.copy(PROGRAMS / "to_fit.py", folder)
        if os.geteuid() == 0:
            os.chown(folder, NOBODY, NOBODY)
        yield folder


def as_a_user(node):
    """The words that leave root. Python and PyTorch may be in root's home, so the command gets a
    private view of that with nothing else in it."""
    if os.geteuid() != 0:
        return []
    needed = [it for it in (devenv.CACHE, Path(sys.base_prefix)) if it.is_relative_to(Path.home())]
    view, steps = node.dir / "view", []
    for folder in needed:
        inside = view / folder.relative_to(Path.home())
        inside.mkdir(parents=True)
        steps.append(f"mount --bind {folder} {inside}")
    steps += [f"mount --rbind {view} {Path.home()}"] * bool(needed) + ['exec "$@"']
    leave = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return ["unshare", "--mount", "sh", "-c", " && ".join(steps), "sh", *leave]


CUDA_12 = ["torch-2.6", "transformers-4.51"]


# test_whole_job.py has the frameworks under the pinned PyTorch.
@pytest.mark.parametrize(
    ("job", "extras"),
    [("fsdp2", []), thorough("fsdp2", CUDA_12), thorough("trainer", CUDA_12)],
    ids=["13", "12", "12-trainer"],
)
def test_it_answers_under_this_cuda_version(node, home, extras, job):
    ranks = 2 if job == "fsdp2" else 1
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", ranks] if ranks > 1 else []
    env = {"HOME": home, "TMPDIR": None, "BUILT_FOR_CUDA": 12 if extras else 13}
    env["PYTHONPATH"] = ":".join(str(need(name)) for name in extras) or None
    words = ["--gpu", "h100", "--gpus", ranks, "--", torch_python(), *launcher]
    before = set(home.iterdir())

    report = fit(
        node, *words, "to_fit.py", job, 4,
        program=[*as_a_user(node), home / "env/bin/gpuwatch"], env=env, cwd=home, status=FITS,
    )  # fmt: skip

    answer = report["fit"]
    assert answer["phases"] == ["training", "evaluation"]
    assert sum(bool(process["gpus"]) for process in report["processes"]) == ranks
    assert [it["id"] for it in report["findings"] if it["severity"] != "note"] == []
    # Weights, gradients and Adam's two moments.
    assert 4 * WEIGHTS / ranks * (job != "trainer") < answer["reserved_bytes"]
    assert set(home.iterdir()) == before
