"""Runs tests of CPython's own suite, and reads each one's outcome."""

import subprocess
import xml.etree.ElementTree as ElementTree
from collections.abc import Mapping, Sequence
from pathlib import Path

# The interpreter that Debian's package of the tests belongs to.
PYTHON = "/usr/bin/python3.11"

# The recorder only starts at a CUDA call, and an idle one would prove little.
WITH_A_CONTEXT = "import minicuda, test.libregrtest as t; minicuda.alloc(1 << 20); t.main()"


def outcomes(arguments: Sequence[str], env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Each test's name, and "passed", "skipped", "failure" or "error". The log is in `folder`."""
    folder.mkdir()
    results = folder / "results.xml"
    command = [PYTHON, "-c", WITH_A_CONTEXT, "--timeout=1800", f"--junit-xml={results}", *arguments]
    with (folder / "log").open("w") as log:
        none = subprocess.DEVNULL
        subprocess.call(command, env=env, cwd=folder, stdin=none, stdout=log, stderr=log)
    found = {}
    for case in ElementTree.parse(results).iter("testcase"):
        marks = {mark.tag for mark in case} & {"skipped", "failure", "error"}
        found[case.attrib["name"]] = min(marks, default="passed")
    return found
