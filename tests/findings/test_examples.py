"""Every example has a fixed twin, which finishes with no warning."""

import difflib

import pytest

from harness import thorough
from harness.examples import FOLDER, MANIFEST


def test_every_example_is_listed_and_its_twin_differs_only_by_a_few_lines():
    assert {path.name for path in FOLDER.glob("*/")} == MANIFEST.keys()
    readme = (FOLDER / "README.md").read_text()
    for name in MANIFEST:
        assert f"| `{name}` |" in readme
        changed = [
            line
            for fixed in (FOLDER / name / "fixed").glob("*.py")
            for line in difflib.ndiff(
                (FOLDER / name / fixed.name).read_text().split("\n"), fixed.read_text().split("\n")
            )
            if line[0] in "+-"
        ]
        assert 1 <= len(changed) <= 6, (name, changed)


@pytest.mark.torch
@pytest.mark.parametrize("name", ["loss-keeps-graph", thorough("no-set-device")])
def test_the_fixed_program_finishes_with_no_warning(case, name):
    """The corpus has every twin's trace."""
    fixed = case(name, fixed=True)
    assert fixed.status == 0, fixed.stderr
    assert fixed.report.problems == []
    assert fixed.report["warnings"] == []
    assert any(gpu["peak_bytes"] for gpu in fixed.report["gpus"])
