"""--redact takes host names, user names, directories and arguments out of every format."""

import json
import shutil

import pytest

from harness import GPUWATCH, line_of
from harness.examples import Example, recording
from harness.jobs import STRAY, small_gpus, starve_rank_0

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
