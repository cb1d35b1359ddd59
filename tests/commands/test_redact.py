"""--redact takes host names, user names, directories and arguments out of every format."""

import json
import re
import shutil
import subprocess
from collections import defaultdict

import pytest

from harness import GPUWATCH, ROOT, Report, line_of, need
from harness.examples import Example, recording
from harness.jobs import STRAY, small_gpus, starve_rank_0

CORPUS = ROOT / "tests/corpus"
FORMATS = ["text", "json", "markdown", "html", "perfetto"]


def test_nothing_private_survives_in_any_format(node):
    """Everything private here has "canary" in it, in every place that a trace can hold it."""
    small_gpus(node, hostname="canaryhost.canarycorp.invalid")
    node.trace_dir = node.dir / "canary traces"
    env = {"USER": "canaryuser", "MASTER_ADDR": "canarymaster", "GPUWATCH_RUN": "canaryrun"}
    env["GPUWATCH_ARGUMENTS"] = "masked"
    source = STRAY.replace("# stray", "# stray /canarydata").replace("restore", "of_canaryuser")
    script = node.write("canary project/train_canaryhost.py", source)
    waits = "import minicuda as c; c.alloc(c.MiB); print('on'); input()"
    other = node.write("canaryhome/other.py", waits)
    unrecorded = node.dir / "canaryprogram"
    unrecorded.symlink_to(node.interpreter)
    node.start(unrecorded, other, "canaryarg", record=False).wait_for("on")
    older = {"GPUWATCH_RUN": "canaryolder", "USER": "canaryother", "GPUWATCH_ARGUMENTS": "masked"}
    node.start_python(other, "--name=canaryvalue", env=older).wait_for("on")
    starve_rank_0(node, script, "--data", "/canarydisk/set", "canaryword", env=env)
    traces = [path for path in node.trace_files() if b"canaryrun" in path.read_bytes()]
    damaged = traces[0].rename(node.trace_dir / "canaryfile.jsonl")
    with damaged.open("a") as file:
        file.write('{"ev":"note","t":1,"what":"stopped","detail":"no room in /canary a/canary"}\n')
        file.write('{"ev":"sample","t":"canarytext"}\n{"canary')
    (node.trace_dir / "canaryjunk.jsonl").write_text('{"ev":"canary\n')

    plain = node.report()
    for word in ("host", "user", "run", "older", "data", "disk", "arg", "value", "file", "junk"):
        assert f"canary{word}" in json.dumps(plain), "the test does not cover this"
    for name in FORMATS:
        for more in ([], ["--baseline", node.trace_dir]):
            shown = node.run_report(node.trace_dir, "--redact", "--format", name, *more)
            assert "canary" not in (shown.stdout + shown.stderr).lower()
            assert str(node.dir.parent) not in shown.stdout
    for name in ("text", "json"):
        assert "canary" not in node.report_text("--redact", "--list-runs", "--format", name)

    redacted = node.report("--redact", "--run", "canaryrun")
    assert redacted.problems == plain.problems
    assert len(redacted["warnings"]) == len(plain["warnings"]) > 0
    assert redacted.process(rank=0)["host"] == "host-1"
    site = redacted.finding("stray-context")["site"]
    assert (site["file"], site["line"]) == ("train_redacted.py", line_of(script, "stray"))


def test_nodes_stay_apart(node):
    for each in (node.configure(hostname="alpha"), node.peer(hostname="beta")):
        place = {"RANK": int(each is not node), "WORLD_SIZE": 2, "GPUWATCH_RUN": "both"}
        each.python("import minicuda; minicuda.alloc(1)", env=place)
    hosts = [process["host"] for process in node.report("--redact")["processes"]]
    assert hosts == ["host-1", "host-2"]


def test_a_native_programs_directory_goes(node):
    source = '#include "driver.h"\nint main(void) { use_device(0); launch(); }'
    (node.dir / "canary").mkdir()
    program = shutil.move(node.compile(source), node.dir / "canary")
    for name in FORMATS:
        options = ["--redact", "--format", name]
        shown = node.run(GPUWATCH, "run", *options, program, "canary", record=False).stdout
        assert "GPU 0" in shown
        assert "canary" not in shown


@pytest.mark.parametrize("archive", sorted(CORPUS.glob("*.zst")), ids=lambda path: path.name)
def test_no_finding_changes_whatever_hosts_and_users_are_called(node, archive):
    """Beside each recorded job are users named after every word in its stacks and censuses."""
    cases = defaultdict(list)
    for line in subprocess.check_output([need("zstd"), "-dc", archive], text=True).splitlines():
        if line.startswith('{"ev":"process"'):
            lines = cases[json.loads(line)["boot_id"]]
        if line.startswith('{"ev":"'):
            lines.append(line)
    assert cases
    for case, lines in cases.items():
        if case.endswith(".fixed"):
            continue
        named = " ".join(line for line in lines if re.match('{"ev":"(frame|census)"', line))
        first = json.loads(lines[0]) | {"env": {}, "ancestors": [], "unix_us": 1, "boot_id": "b"}
        words = sorted(set(re.findall(r"(?<![A-Za-z])[A-Za-z]{3,12}(?![A-Za-z])", named)))
        users = [first | {"id": word, "pid": n, "user": word} for n, word in enumerate(words)]
        node.trace_dir = node.write(f"{case}/job.jsonl", "\n".join([*lines, ""])).parent
        plain = Report(json.loads(node.report_text("--format=json")))
        node.write(f"{case}/users.jsonl", "".join(json.dumps(user) + "\n" for user in users))

        assert node.report("--redact").diagnosis == plain.diagnosis, case


@pytest.mark.torch
def test_pytorchs_findings_are_the_same_redacted(node, tmp_path_factory):
    made = recording(Example("optimizer-load-without-map-location"), tmp_path_factory)
    node.trace_dir = made.trace_dir
    plain, redacted = node.report(), node.report("--redact")

    def essence(report):
        keys = ("id", "cause", "severity", "ranks", "bytes")
        return [[f[key] for key in keys] + [(f["site"] or {}).get("line")] for f in report]

    assert essence(redacted["findings"]) == essence(plain["findings"])
    assert redacted["run"]["launcher"] == "torchrun"
    assert "map_location" in redacted.finding("stray-context")["fix"]
    for private in (made.example.folder.name, "optimizer.pt", ".cache", str(made.trace_dir.parent)):
        assert private not in json.dumps(redacted)
