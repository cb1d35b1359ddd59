"""The README and the guide show what their commands print, and the manual matches the programs."""

import os
import re
import shlex
import shutil
import sys

import pytest

from harness import GPUWATCH, RELEASE, ROOT, torch_python

README = (ROOT / "README.md").read_text()
GUIDE = (ROOT / "docs/guide.md").read_text()
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTION = r"(?<![\w-])--[a-z][a-z-]*"


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"```(\w*)\n(.*?)```", page, re.DOTALL)


def steady(text):
    """Without what differs from run to run: pids, run ids, dates, and so where lines wrap."""
    text = re.sub(r"process\s+\d+", "process PID", " ".join(text.split()))
    return re.sub(r"run \w{8} of [\d-]+ [\d:]+ UTC", "run ID of DATE", text)


class Reader:
    """Types a page's commands on a machine with one GPU of 16 GiB."""

    def __init__(self, node, program, path):
        # A simulated context's size otherwise depends on the pid.
        self.node = node.configure(gpus=1, context_spread_mb=0)
        self.program = node.write("train.py", program.read_text())
        self.path = os.pathsep.join(map(str, [*path, torch_python().parent, os.defpath]))
        self.printed = ""

    def types(self, commands):
        env = {"PATH": self.path, "COLUMNS": 100, "GPUWATCH_DIR": None}
        if "gpuwatch fit" in commands:
            # It brings its own simulator, to a machine that has no GPU.
            simulated = self.node.env(record=False).keys() - {"PATH", "HOME", "LANG", "TMPDIR"}
            env = dict.fromkeys(simulated) | env
        done = self.node.run("sh", "-ec", commands, env=env, record=False, status=None)
        self.printed = done.stdout
        assert done.returncode == self.printed.startswith(("error[", "does not fit")), done

    def sees(self, sample):
        assert sample.strip(), "an empty sample shows nothing"
        assert f" {steady(sample)} " in f" {steady(self.printed)} ", self.printed

    def edits(self, diff):
        [(old, new)] = re.findall(r"-(.*\n)\+(.*\n)", diff)
        assert new.strip() in self.printed, "the report did not give this fix"
        assert self.program.read_text().count(old) == 1
        self.program.write_text(self.program.read_text().replace(old, new))


@pytest.mark.torch
def test_the_readmes_commands_print_its_reports(node):
    report, install, run, _scripts, fit, answer = (text for _, text in blocks(README))
    build, set_up = install.split("\n", 1)
    # scripts/test has built this already, and other tests are using the files.
    assert build == "cargo build --release"
    (node.dir / "target").symlink_to(RELEASE.parent)
    shutil.copytree(ROOT / "examples", node.dir / "examples")
    reader = Reader(node, ROOT / re.search(r"\]\((examples/\S+\.py)\)", README)[1], path=[])

    for commands, sample in [(run, report), (fit, answer)]:
        reader.types(set_up + commands)
        reader.sees(sample)
        assert steady(reader.printed).startswith(steady(sample))


@pytest.mark.torch
def test_the_guide_leads_from_the_error_to_a_fixed_job(node):
    reader = Reader(node, ROOT / "examples/train.py", path=[RELEASE])
    actions = {"sh": reader.types, "text": reader.sees, "diff": reader.edits}

    for language, text in blocks(GUIDE):
        actions[language](text)

    assert reader.printed.startswith("trained\nok: ")


def test_the_scripts_of_the_readme_and_the_guide_take_their_arguments(node):
    """test_scripts.py runs them to their ends."""
    shown = re.findall(r"(?m)(?:^|`)(scripts/[^`#\n]+)", README + GUIDE)
    assert len(shown) >= 5
    for line in shown:
        script, *arguments = shlex.split(line)
        # The script checks the arguments before it; `simulate` takes those after it as a command.
        arguments.insert(1 if script.endswith("simulate") else len(arguments), "--help")
        assert node.run(sys.executable, ROOT / script, *arguments, record=False).stdout
        assert os.access(ROOT / script, os.X_OK)


@pytest.fixture
def options(node):
    """Each command of `gpuwatch`, and the long options that its help lists."""

    def usage(*command):
        return node.run(GPUWATCH, *command, "--help", record=False).stdout

    commands = re.findall(r"(?m)^  (\w+)  ", usage().split("Commands:")[1].split("Options:")[0])
    return {
        command: set(re.findall(rf"(?m)^ +(?:-\w, )?({OPTION})", usage(command)))
        for command in commands
        if command != "help"
    }


def test_every_command_line_in_the_manual_has_only_real_options(options):
    pattern = r"(?m)(?:^|`|\$\() *gpuwatch[ -]([a-z]+)\b([^`|#)\n]*)"
    shown = [
        (page.name, command, rest.split(" -- ")[0])
        for page in PAGES
        for code in re.findall(r"(?s)```(?:sh)\n.*?```|`[^`\n]+`", page.read_text())
        for command, rest in re.findall(pattern, code)
        # The names of the recorder's threads.
        if command not in ("trace", "nvml")
    ]
    assert len(shown) > 30
    for page, command, rest in shown:
        assert command in options, page
        assert set(re.findall(OPTION, rest)) <= options[command], (page, command)


def test_every_command_and_option_is_in_the_manual(options):
    commands = (ROOT / "docs/commands.md").read_text()
    elsewhere = {"fit": "fit.md", "doctor": "deployment.md"}
    assert {"run", "report", "fit", "export", "prune"} <= options.keys()
    for command, known in options.items():
        assert f"`gpuwatch {command}" in commands
        page = commands + (ROOT / "docs" / elsewhere.get(command, "commands.md")).read_text()
        assert known - {"--help"} <= set(re.findall(OPTION, page)), command


def test_each_findings_section_starts_with_what_was_seen_and_what_to_change(node):
    complaint = node.run_report("--allow", "none", status=2).stderr
    ids = re.split(", | and ", re.search("the findings are (.*)", complaint)[1])
    page = (ROOT / "docs/findings.md").read_text()
    sections = dict(re.findall(r"(?ms)^## (\S+)\n\n(.*?)(?=^## |\Z)", page))

    assert sections.keys() == set(ids)
    for name, text in sections.items():
        seen, change, *_ = text.split("\n\n")
        assert seen.startswith("**You saw**"), name
        assert change.startswith(("**Change**", "**What to change**")), name


def test_the_table_of_metrics_has_the_exporters_names_and_labels(node):
    job = "import minicuda as c; c.alloc(1); c.status('cuMemAlloc_v2', bytes(8), 1 << 40)"
    node.start_python(f"{job}; c.alloc(1); print('ready'); input()").wait_for("ready")
    node.run(GPUWATCH, "export", "--textfile", "metrics", "--once", record=False)
    series = re.findall(r"(?m)^gpuwatch_(\w+)(.*)", (node.dir / "metrics").read_text())

    table = (ROOT / "docs/commands.md").read_text().split("| Metric")[1].split("\n\n")[0]
    rows = re.findall(r"(?m)^\| `(\w+)` \|([^|]*)", table)

    shown = {name: set(re.findall(r"\w+", labels)) for name, labels in rows}
    assert shown == {name: set(re.findall(r'(\w+)="', labels)) for name, labels in series}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_has_its_target(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings
            ]
            assert anchor in anchors, link
