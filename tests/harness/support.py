"""Small helpers that need no simulated machine."""

import os
import re
from pathlib import Path

import pytest

import extras


def line_of(source: Path, marker: str) -> int:
    """The number of the one line whose comment is `marker`, as in `x = load()  # stray`."""
    comment = re.compile(rf"(#|//|/\*)\s*{re.escape(marker)}(?![\w-])")
    lines = source.read_text(encoding="utf-8").split("\n")
    found = [number for number, line in enumerate(lines, 1) if comment.search(line)]
    assert len(found) == 1, f"{source} has the marker {marker!r} on lines {found}"
    return found[0]


def need(name: str) -> Path:
    """The path of an entry of scripts/lib/extras.toml. Without it the test is left out, loudly."""
    extra = extras.load()[name]
    if found := extra.install() if extra.pip else extra.find():
        return found
    reason = f"{name} is missing ({extra.why}); to install: python3 scripts/lib/extras.py {name}"
    if os.environ.get("TESTS_NEED_EXTRAS"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def thorough(*values: object) -> object:
    """A case of a parametrised test that runs only with `--thorough`."""
    return pytest.param(*values, marks=pytest.mark.thorough)
