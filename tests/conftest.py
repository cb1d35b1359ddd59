"""The fixtures of every scenario, and the list of what a run left out."""

import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pytest

import devenv

pytest.register_assert_rewrite("harness")

from harness import Node  # noqa: E402


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="leave out the PyTorch scenarios")
    parser.addoption("--thorough", action="store_true", help="add older versions and slow variants")


def pytest_sessionstart() -> None:
    # A shell's background job ignores these, and would pass that on to every scenario.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)
    devenv.stage()
    if not (devenv.SIM / "driver/libcuda.so.1").exists():
        raise pytest.UsageError("the simulator is not built; run the tests with scripts/test")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("torch") and config.getoption("--quick"):
            item.add_marker(pytest.mark.skip("--quick leaves out the PyTorch scenarios"))
        elif item.get_closest_marker("thorough") and not config.getoption("--thorough"):
            item.add_marker(pytest.mark.skip("older versions and slow variants need --thorough"))


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    if reasons:
        terminalreporter.section(f"{len(skipped)} TESTS WERE LEFT OUT", "!", yellow=True, bold=True)
    for reason, count in sorted(reasons.items()):
        terminalreporter.line(f"{count:4}  {reason}", yellow=True)


@pytest.fixture
def node(request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Node]:
    """A simulated machine. In a test marked `torch`, its commands get PyTorch and the runtime."""
    with closing(Node(tmp_path, torch=bool(request.node.get_closest_marker("torch")))) as machine:
        yield machine
