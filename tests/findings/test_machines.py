"""GPUs whose memory means something else: WSL2, a GPU that shares the host's RAM, and MPS."""

import pytest

from harness import LIBRARY, GiB, MiB, line_of

from .support import detail

TAKES = """
    import sys, minicuda as cuda
    cuda.launch(100)
    for gib in sys.argv[1:]:
        cuda.alloc(int(gib) * cuda.GiB)  # takes
        cuda.launch(100)
    print("holding")
    sys.stdin.read()
"""


def wsl(node):
    """Its driver grants more than the GPU has, gives no sizes, and has this library loaded."""
    node.configure(gpus=1, memory_mb=8192, overcommit=True, nvml_lists="zero-bytes")
    dxcore = node.compile(node.write("dxcore.c", "int dxcore;"), "-shared", cuda=False)
    return {"LD_PRELOAD": f"{LIBRARY}:{dxcore}"}


@pytest.mark.parametrize("gib", [6, 11])
def test_under_wsl_memory_beyond_the_gpu_has_spilled(node, gib):
    script = node.script(TAKES)
    node.python(script, gib, env=wsl(node))
    report = node.report()
    assert report["gpus"][0]["memory"] == "wsl"
    assert any("WSL2" in gap for gap in report["coverage"]["gaps"])
    assert report["processes"][0]["gpus"][0]["context_bytes"] is None
    assert report.problems == ([("host-memory", "spill")] if gib > 8 else [])
    if gib > 8:
        finding = report.finding("host-memory")
        assert (finding["bytes"], finding["site"]["line"]) == (3 * GiB, line_of(script, "takes"))


def test_under_wsl_a_refusals_ledger_keeps_what_has_spilled(node):
    node.python(TAKES, 11, 20_000, env=wsl(node), status=1)
    finding = node.report().finding("out-of-memory")
    assert max(row["bytes"] for row in finding["evidence"]["ledger"]["rows"]) == 11 * GiB
    assert "WSL2" in detail(finding, "host")


def test_on_a_gpu_that_shares_the_hosts_ram_the_rest_is_the_hosts(node):
    """An untraced process that NVML does not list stands for the host's own use."""
    node.configure(gpus=1, memory_mb=8192, integrated=True, nvml="absent")
    node.start_python(TAKES, 5, record=False).wait_for("holding")
    node.python(TAKES, 1, 3, status=1)
    report = node.report()
    finding = report.finding("out-of-memory")
    assert (report["gpus"][0]["memory"], finding["cause"]) == ("shared", "unknown")
    assert "shares the host's RAM" in detail(finding, "host")
    assert "the host's own use" in " ".join(node.report_text().split())
    assert "nvidia-smi" not in finding["fix"]


def test_under_mps_each_client_has_its_own_figure(node):
    node.configure(gpus=1, memory_mb=8192, mps=True)
    other = node.start_python(TAKES, 5, record=False).wait_for("holding")
    node.python(TAKES, 1, 3, status=1)
    report, books = node.report(), node.books()
    finding = report.finding("out-of-memory")
    assert (report["gpus"][0]["mps"], finding["cause"]) == (True, "outside-process")
    [row] = [row for row in finding["evidence"]["ledger"]["rows"] if row.get("pid") == other.pid]
    account = books.account(other.pid, 0)
    assert row["bytes"] == pytest.approx(5 * GiB + account.context_peak_bytes, abs=MiB)
