"""--fail-on, --allow, --baseline and --fail-on-growth."""

import shutil
import textwrap

import pytest

from harness import GPUWATCH, MiB, line_of
from harness.jobs import STRAY, small_gpus, starve_rank_0

STRAYED = ("stray-context", "default-device")


def record(node, *arguments, source=STRAY, nproc=3, **env):
    script = node.write("train.py", source)
    node.ranks(script, *arguments, nproc=nproc, env=env)
    return script


@pytest.fixture
def elsewhere(node):
    """Another machine with other GPUs, another name and traces of its own."""
    peer = small_gpus(node).peer()
    peer.trace_dir = peer.dir / "trace"
    return peer


def test_fail_on_goes_by_severity_in_every_format(node):
    record(small_gpus(node))
    node.report_text()
    node.report_text("--fail-on", "error")
    for name in ("text", "json", "markdown", "html", "perfetto"):
        assert "stray-context" in node.report_text("--format", name, "--fail-on=warning", status=1)


def test_an_allowed_finding_is_still_listed_as_a_note(node):
    starve_rank_0(small_gpus(node), node.script(STRAY))
    report = node.report("--allow", "out-of-memory", "--fail-on", "error")
    assert [each["severity"] for each in report["findings"]] == ["warning", "note"]
    assert report.problems == [STRAYED]
    gate = ["--fail-on", "warning", "--allow", "out-of-memory", "--allow"]
    node.report(*gate, "stray-context:import-time", status=1)
    text = node.report_text(*gate, "stray-context:default-device")
    assert "note[stray-context]" in text
    assert "accepted by --allow" in text
    for name in ("text", "markdown", "html"):
        shown = node.report_text(*gate, "stray-context", "--format", name)
        assert "no problem" not in shown.lower()


@pytest.mark.parametrize(
    ("arguments", "help"),
    [
        (["--allow", "stray"], "stray-context"),
        (["--allow", "stray-context:growth"], "checkpoint-load"),
        (["--allow", "killed:x"], "has no causes"),
        (["--fail-on", "note"], "warning"),
        (["--fail-on-growth", "5%"], "--baseline"),
        (["--baseline", "trace", "--fail-on-growth", "5"], "200MiB"),
        (["--baseline", "nowhere"], "nowhere"),
    ],
)
def test_a_gate_that_could_never_fail_is_refused(node, arguments, help):
    node.python("import minicuda; minicuda.alloc(1)")
    assert help in node.run_report(node.trace_dir, *arguments, status=2).stderr


def test_a_fix_shows_as_a_finding_gone_and_bytes_won_back(node, elsewhere):
    script = record(elsewhere)
    record(node, "fixed")
    against = ["--baseline", elsewhere.trace_dir]
    changes = node.report(*against, "--fail-on=warning", "--fail-on-growth=0")["baseline"]
    assert changes["new"] == changes["unchanged"] == []
    assert [(gone["id"], gone["bytes"]) for gone in changes["gone"]] == [
        ("stray-context", 2 * (128 + 50) * MiB)
    ]
    assert [gpu["after_bytes"] for gpu in changes["gpus"]] == [96 * MiB] * 3
    assert changes["gpus"][0]["before_bytes"] >= 128 * MiB
    [site] = changes["sites"]
    assert site["before_site"]["line"] == line_of(script, "stray")
    assert (site["before_bytes"], site["after_bytes"]) == (256 * MiB, 0)
    for name in ("text", "markdown", "html"):
        assert "356 MiB won back" in node.report_text(*against, "--format", name)
    back = elsewhere.report("--baseline", node.trace_dir, "--fail-on=warning", status=1)
    assert [new["id"] for new in back["baseline"]["new"]] == ["stray-context"]


def test_a_known_finding_is_not_new_on_other_lines_hosts_and_gpus(node, elsewhere):
    record(elsewhere, nproc=2)
    moved = "# a\n# b\n# c\n" + textwrap.dedent(STRAY).lstrip()
    record(node, source=moved, nproc=2, CUDA_VISIBLE_DEVICES="2,1")
    changes = node.report("--baseline", elsewhere.trace_dir, "--fail-on=warning")["baseline"]
    assert [(same["id"], same["cause"]) for same in changes["unchanged"]] == [STRAYED]
    assert changes["new"] == changes["gone"] == changes["sites"] == []
    assert [gpu["label"] for gpu in changes["gpus"]] == ["GPU 2", "GPU 1"]


def test_gpus_go_by_their_names_where_only_one_run_has_ranks(node, elsewhere):
    elsewhere.python("""
        import minicuda as cuda
        for gpu in (0, 1):
            cuda.set_device(gpu)
            cuda.alloc((gpu + 1) * cuda.MiB)
            cuda.launch(50)
    """)
    record(node, "fixed")
    gpus = node.report("--baseline", elsewhere.trace_dir)["baseline"]["gpus"]
    assert [(gpu["label"], gpu["before_bytes"], gpu["after_bytes"]) for gpu in gpus] == [
        ("GPU 0", MiB, 96 * MiB),
        ("GPU 1", 2 * MiB, 96 * MiB),
        ("GPU 2", None, 96 * MiB),
    ]


def test_a_gate_with_nothing_to_compare_cannot_pass(node, elsewhere):
    record(node, GPUWATCH_RUN="only")
    elsewhere.python("import minicuda; minicuda.init()")
    shutil.copytree(node.trace_dir, node.dir / "copy")

    assert "with itself" in node.run_report("--baseline=trace").stderr
    for gate in ("--fail-on=warning", "--fail-on-growth=5%"):
        for words in (
            ["--baseline=trace"],
            ["--baseline=copy"],
            ["--baseline=trace", "--baseline-run=only"],
            ["--baseline", elsewhere.trace_dir],
            ["--baseline=trace", elsewhere.trace_dir],
        ):
            assert "nothing to compare" in node.run_report(*words, gate, status=2).stderr


def test_a_gate_covers_every_job_unless_one_is_named(node):
    record(small_gpus(node), GPUWATCH_RUN="strays")
    record(node, "fixed", GPUWATCH_RUN="sound")

    gated = node.run_report("--fail-on=warning", status=1)

    assert "is met by 1 finding in run strays" in gated.stderr
    assert "stray-context" not in gated.stdout
    node.run_report("--fail-on=warning", "--run=sound")


def test_each_job_is_compared_with_its_own_earlier_run(node):
    """The small job doubles, which the large one, before and after it, must not hide."""
    source = "import os, minicuda as cuda; cuda.alloc(int(os.environ['{}']) * cuda.MiB)"
    small, large, new = (node.write(f"{it}.py", source.format(it)) for it in ("S", "L", "N"))

    def pipeline(*scripts, size, status, options=()):
        line = "; ".join(f"S={size} L=900 N=1 {node.interpreter} {it}" for it in scripts)
        return node.run(GPUWATCH, "run", *options, "sh", "-c", line, record=False, status=status)

    pipeline(small, large, size=100, status=0, options=["--dir=main"])
    gate = ["--baseline=main", "--fail-on-growth=5%"]
    pipeline(large, small, size=100, status=0, options=["--dir=same", *gate])
    grown = pipeline(small, large, size=200, status=1, options=gate)
    unknown = pipeline(new, large, small, size=100, status=2, options=["--dir=more", *gate])

    assert "rose by 100 MiB from 100 MiB in run" in grown.stderr
    assert "+100 MiB" in grown.stdout
    assert "nothing to compare" in unknown.stderr
    node.run_report(node.trace_dir, *gate, status=1)
    shutil.copytree(node.dir / "main", node.trace_dir / "earlier")
    node.run_report(node.trace_dir, "--baseline=trace", "--fail-on-growth=5%", status=1)


def test_a_runs_own_directory_gives_the_job_before_it(node):
    for name in ("first", "second", "probe", "third"):
        call = "init()" if name == "probe" else "alloc(1)"
        node.python(f"import minicuda; minicuda.{call}", env={"GPUWATCH_RUN": name})
    for run, before in (("third", "second"), ("second", "first")):
        report = node.report("--run", run, "--baseline", node.trace_dir)
        assert report["baseline"]["run"]["id"] == before


def test_a_run_that_failed_before_the_stray_line_has_won_nothing_back(node, elsewhere):
    record(elsewhere)
    early = "import minicuda as c, os; c.set_device(int(os.environ['RANK'])); c.launch(9); exit(1)"
    node.ranks(early, nproc=3, status=1)
    text = node.report_text("--baseline", elsewhere.trace_dir)
    assert "1 gone" in text and "This run did not finish" in text
    assert "won back" not in text


def test_the_same_kind_of_mistake_in_another_function_is_new(node, elsewhere):
    record(elsewhere)
    record(node, source=STRAY.replace("restore", "warm_up"))
    text = node.report_text("--baseline", elsewhere.trace_dir, "--fail-on=warning", status=1)
    assert "won back" not in text


def test_growth_of_the_peak_fails_past_its_limit_and_names_the_line(node):
    record(small_gpus(node), "fixed", GPUWATCH_RUN="main")
    moved = "# a\n" + textwrap.dedent(STRAY).lstrip()
    script = record(node, "fixed", source=moved, WEIGHTS_MB=88, GPUWATCH_RUN="branch")
    against = ["--baseline", node.trace_dir, "--fail-on-growth"]
    for limit, status in (("25%", 0), ("24.9%", 1), ("24MiB", 0), ("23MiB", 1)):
        changes = node.report(*against, limit, status=status)["baseline"]
    assert changes["run"]["id"] == "main"
    [site] = changes["sites"]
    line = line_of(script, "weights")
    assert (site["before_site"]["line"], site["site"]["line"]) == (line - 1, line)
    assert site["after_bytes"] - site["before_bytes"] == 3 * 24 * MiB
    node.report("--run", "main", "--baseline-run", "branch", *against, "0")
