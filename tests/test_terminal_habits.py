"""What people expect of any command-line program."""

import os
import re
import subprocess

import pytest

from harness import GPUWATCH, REPORT
from harness.jobs import STRAY, small_gpus, starve_rank_0
from harness.terminal import Terminal


@pytest.mark.parametrize("command", [[REPORT], [GPUWATCH], [GPUWATCH, "run"], [GPUWATCH, "top"]])
def test_help_has_examples(node, command):
    examples = node.run(*command, "--help", record=False).stdout.split("Examples:")[1]
    assert "gpuwatch" in examples


def test_the_version_has_the_commit_that_traces_have(node):
    node.python("import minicuda; minicuda.alloc(1)")
    first = node.trace()[0]
    for program in (REPORT, GPUWATCH):
        shown = node.run(program, "--version", record=False).stdout
        assert shown == f"{program.name} {first['version']} ({first['commit']})\n"


def test_colour_width_and_pipes(node):
    starve_rank_0(small_gpus(node), node.write("train.py", STRAY))
    node.ranks(STRAY, nproc=3, env={"GPUWATCH_DIR": "before"})
    for env, coloured in (({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)):
        with Terminal(node, REPORT, "--baseline=before", columns=50, rows=200, env=env) as terminal:
            assert terminal.wait() == 0
        assert (b"\x1b[1" in terminal.output) == coloured
        lines = re.sub(r"\x1b\[[0-9;]*\w", "", terminal.output.decode()).splitlines()
        # Code is never wrapped, so that it can be pasted.
        assert [line for line in lines if len(line) > 50 and not re.search(r"\w\(", line)] == []

    formats = [[REPORT, "--format", name] for name in ("text", "json", "html", "perfetto")]
    others = [[GPUWATCH, "top"], [GPUWATCH, "lib"], [GPUWATCH, "completions", "zsh"]]
    gated = [REPORT, "--format=markdown", "--fail-on=error"]
    for command in (*formats, *others, [REPORT, "--help"], gated):
        reader, writer = os.pipe()
        os.close(reader)
        done = subprocess.run(
            command, stdout=writer, stderr=subprocess.PIPE, cwd=node.dir, check=False
        )
        os.close(writer)
        assert done.returncode == (command is gated), command
        assert command is gated or done.stderr == b""


def test_bash_completes_both_programs(node):
    asks = [(GPUWATCH, "completions"), (REPORT, "--completions")]
    script = node.write("completions", "".join(node.run(*ask, "bash").stdout for ask in asks))

    def complete(*words):
        return node.run("bash", "-c", f"""
            source {script}
            COMP_WORDS=({" ".join(words)}); COMP_CWORD={len(words) - 1}
            $(complete -p {words[0]} | sed 's/.*-F //; s/ .*//') {words[0]} {words[-1]} {words[-2]}
            echo "${{COMPREPLY[@]}}"
        """).stdout.strip()  # fmt: skip

    assert complete("gpuwatch", "to") == "top"
    assert complete("gpuwatch-report", "--red") == "--redact"
    assert complete("gpuwatch-report", "--format", "pe") == "perfetto"
    for shell in ("zsh", "fish"):
        assert all("fail-on" in node.run(*ask, shell).stdout for ask in asks)
