"""Random jobs do the same with the recorder as without it."""

import subprocess
import sys

import pytest

from harness import ROOT


@pytest.mark.torch
def test_the_first_seeds():
    command = [sys.executable, ROOT / "scripts/differential", "--no-build", "--seeds=16"]

    done = subprocess.run(command, capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.startswith("0 of 16 jobs differ")
