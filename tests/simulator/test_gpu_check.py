"""scripts/gpu-check on simulated GPUs: it says that they are, and its checks can fail."""

import json
import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import LIBRARY, REPORT, ROOT

SCRIPT = ROOT / "scripts/gpu-check"
PATIENT = ("--rounds", 1, "--time-limit", 900, "--output", "results")


def verdicts(output):
    found = re.findall(r"^(pass|FAIL|could not be tried): (.+)\n    (.+)$", output, re.MULTILINE)
    return {title: (verdict, reason) for verdict, title, reason in found}


def causes(node, traces):
    report = json.loads(node.run_report(traces, "--format", "json").stdout)
    return [(finding["id"], finding["cause"]) for finding in report["findings"]]


def about(results, words):
    (result,) = (result for title, result in results.items() if words in title)
    return result


@pytest.mark.torch
@pytest.mark.thorough
def test_on_simulated_gpus_it_says_so_and_passes_nothing_that_needs_hardware(node):
    node.configure(gpus=2, nvml_pid_shift=100000, multicast=1, reserved_mb=479, module_mb=2)
    beside = node.dir / "copied"
    beside.mkdir()
    for file in (SCRIPT, LIBRARY, REPORT):
        shutil.copy(file, beside)
    output = node.python(beside / SCRIPT.name, *PATIENT, record=False, timeout=800).stdout

    assert "These GPUs are simulated" in output
    assert str(beside / LIBRARY.name) in output
    results = verdicts(output)
    passed = [title for title, (verdict, _) in results.items() if verdict == "pass"]
    assert passed == ["PyTorch's tensors, gradient mode and refusals are recorded"]
    assert "1 passed, 0 failed, 18 could not be tried" in output
    doubts = [t for t, (_, reason) in results.items() if not reason.startswith("only hardware can")]
    by_machine = {
        "which pids NVML gives inside a container",
        "recording adds at most 2% to a training step",
    }
    assert set(doubts) <= {*passed, *by_machine}
    assert about(results, "imported handle")[1].endswith("imported on device 1, names device 0")
    assert "it names nothing" in about(results, "multicast")[1]
    assert "1536 KiB takes 2048 KiB" in about(results, "pages")[1]
    assert "another PID namespace's" in about(results, "container")[1]
    assert re.search(r"[\d.]+ ms without the recorder, [\d.]+ ms with", about(results, "step")[1])

    saved = node.dir / "results"
    assert (saved / "results.txt").read_text() == output
    probes = {path.parent.name for path in saved.glob("*/*.jsonl")}
    assert probes >= {"memory", "nccl", "convolution", "compiled", "graph", "step"}
    private = (str(node.dir), str(ROOT), str(Path.home()) + "/", f'"{platform.node()}"')
    for probe in probes:
        shareable = saved / "shareable" / probe
        for path in shareable.iterdir():
            assert not [part for part in private if part in path.read_text()], path
        assert causes(node, shareable) == causes(node, saved / probe)


@pytest.mark.torch
@pytest.mark.thorough
def test_a_runtime_that_goes_past_the_hooks_fails_its_check(node):
    node.configure(gpus=1, private_primary=1)
    check = node.start_python(SCRIPT, *PATIENT, record=False).wait_for("integrity")
    verdict, reason = about(verdicts(check.stdout), "cuDevicePrimaryCtxRetain")
    assert verdict == "FAIL"
    assert "only inferred" in reason


def test_without_the_built_files_it_says_where_to_put_them(node):
    check = node.python(SCRIPT, "--built", node.dir, record=False, status=2)
    assert "libgpuwatch.so and gpuwatch-report are not in" in check.stderr


def test_without_pytorch_it_names_the_cause(node):
    check = node.run(sys.executable, SCRIPT, *PATIENT, record=False, status=2)
    assert "No module named 'torch'" in check.stderr


def test_it_never_mixes_its_traces_with_a_folders_earlier_contents(node):
    earlier = node.write("results/results.txt", "earlier")
    check = node.python(SCRIPT, *PATIENT, record=False, status=2)
    assert "is not empty" in check.stderr
    assert earlier.read_text() == "earlier"
