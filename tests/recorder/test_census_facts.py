"""What the recorder says of tensors at a refusal, and that the job goes on as it would have."""

import json
from contextlib import closing

import pytest

from harness import ROOT, MiB, Node
from harness.forked import run_each

from .support import lines

pytestmark = [pytest.mark.torch, pytest.mark.xdist_group("census facts")]

PROGRAM = ROOT / "tests/programs/census_cases.py"
UNHARMED = ["retry_beside_a_data_set", "another_threads_free", "the_collector_as_it_was"]
STALE = ["replaced", "handled", "in_cycle"]
KEEPERS = ["nothing", "future", "capsule", "alias", "package"]
REFUSED = {
    "in_forward": ([32, 8192, 8192], "float32"),
    "in_backward": ([600_000, 2048], "bfloat16"),
    "in_compiled_code": ([50_000, 50_000], "float32"),
    "by_resizing": ([3, 1 << 30], None),
    "as_raw_memory": None,
}
OTHERS = ["very_many_tensors", "keys", "public_path", "groups"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with closing(Node(tmp_path_factory.mktemp("facts"), torch=True)) as node:
        node.write("lib/vendored-1.0.dist-info/RECORD", "vendored/__init__.py,,\n")
        node.write("lib/own_module.py", "def make(tensor):\n    return tensor(2000)\n")
        vendored = """
            class Cache:
                def fill(self, value):
                    self.value = value
                def grow(self, make):
                    self.more = make(2000)
        """
        node.write("lib/vendored/__init__.py", vendored)
        calls = {name: (name, {}) for name in [*UNHARMED, *REFUSED, *OTHERS]}
        calls |= {f"{name}-{how}": (name, {"how": how}) for name in STALE for how in KEEPERS}
        calls["installed"] = "installed", {"folder": str(node.dir / "lib")}
        done = run_each(node.configure(gpus=1, memory_mb=4096), PROGRAM.name, calls)
        traces = {trace[0]["env"]["GPUWATCH_RUN"]: trace for trace in node.traces()}
        yield {name: (run, traces[name]) for name, run in done.items()}


def holders(run):
    return {each["name"]: each for each in run.report()["censuses"][0]["holders"]}


def sizes(run):
    return {name: holder["bytes"] / MiB for name, holder in holders(run).items()}


@pytest.mark.parametrize("name", UNHARMED)
def test_the_job_goes_on_as_if_there_had_been_no_census(runs, name):
    run, trace = runs[name]

    # The job asserts the rest.
    assert run.status == 0
    assert lines(trace, "census")[0]["problem"] is None


def test_very_many_tensors_get_a_partial_census(runs):
    [census] = runs["very_many_tensors"][0].report()["censuses"]

    assert not census["complete"]
    assert census["tensor_bytes"] == 100 * MiB + 420_000 * 512
    assert sizes(runs["very_many_tensors"][0])["large"] == 100


def test_only_keys_that_are_fields_of_the_code_are_recorded(runs):
    run, trace = runs["keys"]

    assert sizes(run) == {
        "literal[*]": 12, "computed[*][*]": 14, "record['losses'][*]": 16, "picked['mean']": 18,
        "picked[*]": 20, "space.*": 22, "experts": 24,
    }  # fmt: skip
    assert "canary" not in json.dumps(trace)


def test_a_longer_public_path_goes_before_a_private_one(runs):
    found = sizes(runs["public_path"][0])

    assert found == {"trainer.strategy.plan.model": 24, "trainer._only_private": 10}


@pytest.mark.parametrize("how", KEEPERS)
@pytest.mark.parametrize("name", STALE)
def test_a_tensor_is_stale_only_if_nothing_else_keeps_it(runs, name, how):
    run, _ = runs[f"{name}-{how}"]

    stale = sum(holder["bytes"] for holder in holders(run).values() if holder["stale"])

    assert stale == (2000 * MiB if how == "nothing" else 0)


def test_a_package_that_an_installer_put_beside_the_users_code(runs):
    run, trace = runs["installed"]

    frames = [frame for frame in lines(trace, "frame") if "/lib/" in frame.get("file", "")]
    marked = {it["function"] for it in frames if it.get("installed")}
    assert marked == {"grow"} and "make" in {frame["function"] for frame in frames}
    [holder] = lines(trace, "census")[0]["holders"]
    assert (holder["path"], holder["stores"]) == (["cache", ".value"], [])
    assert run.status == 1


@pytest.mark.parametrize("name", REFUSED)
def test_the_refused_tensor(runs, name):
    [refusal] = [it for it in lines(runs[name][1], "refusal") if it["kind"] == "tensor"]

    expected = REFUSED[name] and dict(zip(["shape", "dtype"], REFUSED[name], strict=True))
    assert refusal.get("tensor") == expected


def test_groups_of_like_tensors(runs):
    [census] = lines(runs["groups"][1], "census")

    fields = "role", "shape", "dtype", "saved_by", "made_by", "frozen", "count"
    assert [tuple(group[field] for field in fields) for group in census["groups"][:4]] == [
        ("activations", [4096, 1024], "bfloat16", "MmBackward0", "ToCopyBackward0", False, 5),
        ("weights", [2560, 2048], "float32", None, None, True, 1),
        ("weights", [4096, 1024], "float32", None, None, False, 1),
        (None, [1024, 3072], "float32", None, None, False, 1),
    ]
