"""What the tests of several findings share."""

from pathlib import Path

import pytest

from harness import line_of, thorough

two_and_four = pytest.mark.parametrize("ranks", [2, thorough(4)])


def place(site):
    return Path(site["file"]), site["line"]


def refusal(node, script):
    finding = node.report().finding("out-of-memory")
    assert finding["severity"] == "error"
    assert finding["site"]["line"] == line_of(script, "refused")
    return finding


def detail(finding, label):
    return " ".join(each["text"] for each in finding["details"] if each["label"] == label)
