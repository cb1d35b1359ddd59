"""The commands that a newcomer runs first."""

import json
import subprocess
import sys

import pytest

import extras
from harness import REPORT, ROOT, MiB, Report, need


def script(name, *arguments, cwd):
    command = [sys.executable, ROOT / "scripts" / name, "--no-build", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def demo(tmp_path, *arguments):
    """The text that it printed, and the JSON report on the traces that it kept."""
    done = script("demo", "--trace", "kept", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    text = subprocess.check_output([REPORT, "--format=json", tmp_path / "kept"])
    return done.stdout, Report(json.loads(text))


def test_the_demo_shows_a_stray_context_and_its_line(tmp_path):
    text, report = demo(tmp_path)
    assert report.problems == [("stray-context", "default-device")]
    assert report.finding("stray-context")["ranks"] == [1, 2, 3]
    assert "stray-context" in text and "cuda.alloc(512 * cuda.MiB)" in text


def test_the_fixed_demo_is_quiet(tmp_path):
    _, report = demo(tmp_path, "--fixed")
    assert report.problems == []
    assert sorted(process["rank"] for process in report["processes"]) == [0, 1, 2, 3]


@pytest.mark.torch
@pytest.mark.thorough
def test_the_demo_runs_an_example_that_fails(tmp_path):
    text, report = demo(tmp_path, "--torch", "batch-too-big")
    assert "out-of-memory" in text
    assert report.problems == [("out-of-memory", "working-set")]


def test_the_demo_lists_the_examples_for_an_unknown_name(tmp_path):
    done = script("demo", "--torch", "no-such-example", cwd=tmp_path)
    assert done.returncode == 2 and "load-without-map-location" in done.stderr


def test_simulate_records_prints_the_books_and_exits_as_the_command_did(tmp_path):
    program = f"import minicuda; minicuda.alloc({MiB}); exit(7)"
    done = script("simulate", "--record", "--books", sys.executable, "-c", program, cwd=tmp_path)
    assert done.returncode == 7
    assert json.loads(done.stdout)["processes"][0]["gpus"][0]["live_bytes"] == MiB
    assert len(list(tmp_path.glob("trace/*.jsonl"))) == 1


@pytest.mark.parametrize(
    ("strict", "outcome"), [("", pytest.skip.Exception), ("1", pytest.fail.Exception)]
)
def test_a_missing_extra_leaves_a_test_out_but_fails_ci(monkeypatch, strict, outcome):
    missing = extras.Extra("absent", "this test", apt=["absent"], program="no-such-program")
    monkeypatch.setattr(extras, "load", lambda: {"absent": missing})
    monkeypatch.setenv("TESTS_NEED_EXTRAS", strict)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="absent") as raised:
        need("absent")
    assert raised.type is outcome
