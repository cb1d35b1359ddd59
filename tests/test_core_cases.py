"""Each example, under real PyTorch: the mistake gives its finding, and the fix gives none."""

import difflib
import re
from pathlib import Path

import pytest

from harness import GiB, MiB, wait_until
from harness.examples import FOLDER, MANIFEST, Example, recording
from harness.ledger import assert_explained, assert_pytorch_figures, rows, total

FINISHING = [name for name, entry in MANIFEST.items() if not entry.get("hangs")]
# These are also run with each of two and four ranks.
ANY_RANKS = [
    "optimizer-load-without-map-location",
    "map-location-misses-device",
    "constant-on-gpu-at-import",
    "call-before-set-device",
    "no-set-device",
]
two_and_four = pytest.mark.parametrize("ranks", [2, 4])


def place(site):
    return Path(site["file"]), site["line"]


class Case:
    """A recorded example and its report."""

    def __init__(self, name, node, temporary, fixed=False, ranks=None):
        self.example = Example(name, fixed, ranks)
        recorded = recording(self.example, temporary)
        self.status, self.stderr, self.books = recorded.status, recorded.stderr, recorded.books
        self.trace_dir = node.trace_dir = recorded.trace_dir
        self.report, self.text = node.report(), node.report_text()

    def line(self, text, file=None):
        return self.example.place(text, file)

    def stray(self, cause, gpu, ranks, line):
        """It costs what the books say that those ranks held away from their own GPUs."""
        finding = self.report.finding("stray-context")
        assert (finding["cause"], finding["ranks"]) == (cause, ranks)
        assert finding["gpu"] == self.books.gpus[gpu].uuid
        assert place(finding["site"]) == line
        assert finding["pids"] == sorted(self.report.process(rank=rank)["pid"] for rank in ranks)
        homes = {self.report.process(rank=rank)["pid"]: rank for rank in ranks}
        accounts = [a for a in self.books.accounts if homes.get(a.pid, a.gpu) != a.gpu]
        allocated = sum(account.peak_bytes for account in accounts)
        contexts = sum(account.context_peak_bytes for account in accounts)
        assert finding["bytes"] == pytest.approx(allocated + contexts, abs=contexts * 0.05)
        assert line[0].read_text().split("\n")[line[1] - 1].strip() in self.text
        return finding

    def refusal(self, line):
        finding = self.report.finding("out-of-memory")
        assert (self.status, finding["severity"]) == (1, "error")
        assert place(finding["site"]) == line
        assert_pytorch_figures(finding, self.stderr)
        assert_explained(finding, self.books)
        return finding

    def assert_fix_is_the_twins(self, finding):
        """The code that the report offers is a line of the fixed program."""
        code = finding["fix"].partition("\n")[2].strip()
        assert code
        assert code in Example(self.example.name, fixed=True).script.read_text()


@pytest.fixture
def case(node, tmp_path_factory):
    return lambda name, **options: Case(name, node, tmp_path_factory, **options)


def test_every_example_is_listed_and_its_twin_differs_only_by_a_few_lines():
    assert {path.name for path in FOLDER.glob("*/")} == MANIFEST.keys()
    readme = (FOLDER / "README.md").read_text()
    for name in MANIFEST:
        assert f"| `{name}` |" in readme
        changed = [
            line
            for fixed in (FOLDER / name / "fixed").glob("*.py")
            for line in difflib.ndiff(
                (FOLDER / name / fixed.name).read_text().split("\n"), fixed.read_text().split("\n")
            )
            if line[0] in "+-"
        ]
        assert 1 <= len(changed) <= 6, (name, changed)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "ranks"),
    [(name, ranks) for name in FINISHING for ranks in ([2, 4] if name in ANY_RANKS else [None])],
)
def test_the_fixed_program_finishes_with_no_warning(case, name, ranks):
    fixed = case(name, fixed=True, ranks=ranks)
    assert fixed.status == 0, fixed.stderr
    assert fixed.report.problems == []
    assert fixed.report["warnings"] == []
    assert any(gpu["peak_bytes"] for gpu in fixed.report["gpus"])


@pytest.mark.torch
def test_a_checkpoint_loaded_with_no_map_location(case):
    bug = case("load-without-map-location")
    assert (bug.status, bug.report["run"]["world_size"]) == (0, 4)
    assert bug.report.problems == [("stray-context", "checkpoint-load")]
    stray = bug.stray("checkpoint-load", 0, [1, 2, 3], bug.line("torch.load"))
    assert stray["site"]["function"] == "resume"
    bug.assert_fix_is_the_twins(stray)
    bug.report.assert_matches(bug.books)
    for rank, gpu in enumerate(bug.books.gpus):
        assert bug.report.process(rank=rank)["home_gpus"] == [gpu.uuid]


@pytest.mark.torch
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_only_the_optimizers_load_lacks_map_location_and_gpu_0_runs_out(case, ranks):
    bug, guests = case("optimizer-load-without-map-location", ranks=ranks), list(range(1, ranks))
    load = bug.line('torch.load("optimizer.pt")')
    expected = [("out-of-memory", "other-ranks"), ("stray-context", "checkpoint-load")]
    assert bug.report.problems == expected
    bug.assert_fix_is_the_twins(bug.stray("checkpoint-load", 0, guests, load))
    refusal = bug.refusal(bug.line("loss = model(batch)"))
    assert (refusal["ranks"], place(refusal["culprit_site"])) == ([0], load)
    others = {row["rank"]: place(row["site"]) for row in rows(refusal, "job-process")}
    assert others == dict.fromkeys(guests, load)


@pytest.mark.torch
@two_and_four
def test_spawned_ranks_whose_map_location_misses_the_device(case, ranks):
    bug, guests = case("map-location-misses-device", ranks=ranks), [0, *range(2, ranks)]
    load = bug.line("torch.load")
    expected = [("out-of-memory", "other-ranks"), ("stray-context", "checkpoint-load")]
    assert bug.report.problems == expected
    stray = bug.stray("checkpoint-load", 1, guests, load)
    assert "the map missed GPU 1" in stray["fix"]
    refusal = bug.refusal(bug.line("loss = model(batch)"))
    assert (refusal["ranks"], place(refusal["culprit_site"])) == ([1], load)
    others = {row["rank"]: place(row["site"]) for row in rows(refusal, "job-process")}
    assert others == dict.fromkeys(guests, load)


@pytest.mark.torch
def test_a_checkpoint_kept_on_the_gpu_beside_the_model(case):
    bug = case("checkpoint-kept-on-gpu")
    load = bug.line("torch.load")
    assert bug.report.problems == [("out-of-memory", "checkpoint-load")]
    refusal = bug.refusal(bug.line("optimizer.load_state_dict"))
    assert place(refusal["culprit_site"]) == load
    held = [row for row in rows(refusal, "tensors") if row["site"] and place(row["site"]) == load]
    # The bfloat16 weights take 3% of the GPU. The checkpoint has them and two moments in float32.
    assert sum(row["bytes"] for row in held) == pytest.approx(6 * 0.03 * 2 * GiB, rel=0.05)
    bug.assert_fix_is_the_twins(refusal)


@pytest.mark.torch
def test_the_first_folds_worker_starves_the_second_fold(node):
    """Not a shared recording: the orphan has to be alive when the report is made."""
    example = Example("worker-left-running")
    second = example.run(node, status=1)
    books, report = node.books(), node.report()
    (worker,) = (process for process in books.processes if process.alive)
    assert report.problems == [("orphan-process", None), ("out-of-memory", "outside-process")]

    orphan, held = report.finding("orphan-process"), worker.gpus[0].held_bytes
    assert orphan["pids"] == [worker.pid]
    assert orphan["bytes"] == pytest.approx(held, abs=16 * GiB / 100)
    refusal = report.finding("out-of-memory")
    assert refusal["pids"] == [second.pid]
    assert place(refusal["site"]) == example.place("torch.zeros")
    assert_pytorch_figures(refusal, second.stderr)
    assert_explained(refusal, books)
    (row,) = rows(refusal, "outside-process")
    assert (row["pid"], row["command"].split()[-1]) == (worker.pid, "score")
    assert row["age_seconds"] >= 1


@pytest.mark.torch
def test_validation_without_no_grad(case):
    bug = case("validation-without-no-grad")
    assert bug.report.problems == [("out-of-memory", "retained-activations")]
    assert bug.report.findings("memory-growth") == []
    path, line = bug.line("return float(loss.item())")
    refusal = bug.refusal((path, line - 1))
    assert refusal["site"]["function"] == "validate"
    assert "no_grad" in refusal["fix"]


@pytest.mark.torch
def test_a_training_batch_that_is_too_big_is_never_told_to_use_no_grad(case):
    bug = case("batch-too-big")
    assert bug.report.problems == [("out-of-memory", "working-set")]
    bug.refusal(bug.line("loss = model(batch)"))
    assert "no_grad" not in bug.text


@pytest.mark.torch
def test_a_running_total_that_keeps_every_steps_graph(case):
    bug = case("loss-keeps-graph")
    piles_up = bug.line("loss = model(held_out)")
    assert bug.report.problems == [("memory-growth", None), ("out-of-memory", "growth")]
    growth = bug.report.finding("memory-growth")
    assert place(growth["site"]) == piles_up
    assert growth["evidence"]["bytes_per_step"] == pytest.approx(0.02 * 16 * GiB, rel=0.1)
    assert "detach" in growth["fix"]
    (raised,) = re.findall(r'train\.py", line (\d+), in main', bug.stderr)
    refusal = bug.refusal((piles_up[0], int(raised)))
    assert place(refusal["culprit_site"] or refusal["site"]) == piles_up
    assert growth["bytes"] == pytest.approx(total(refusal, "tensors"), rel=0.1)


@pytest.mark.torch
def test_a_loader_with_more_workers_than_the_host_allows(case):
    bug = case("too-many-loader-workers")
    assert "Resource temporarily unavailable" in bug.stderr
    assert bug.report.problems == [("fork-failed", "process-limit")]
    finding = bug.report.finding("fork-failed")
    assert place(finding["site"]) == bug.line("in loader:")
    # There was room for 32 more tasks, of which the process's own threads took a few.
    started = finding["evidence"]["children"]
    assert 16 <= started <= 40
    assert re.search(rf"\b{started}\b", bug.text)
    assert "num_workers" in finding["fix"]


@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "cause", "text", "file"),
    [
        ("constant-on-gpu-at-import", "import-time", 'to("cuda")', "preprocess.py"),
        # empty_cache() comes first, but in this PyTorch it opens no context.
        ("call-before-set-device", "default-device", "mem_get_info", None),
        ("no-set-device", "default-device", ".cuda()", None),
    ],
)
@two_and_four
def test_a_call_that_falls_on_gpu_0(case, name, cause, text, file, ranks):
    bug = case(name, ranks=ranks)
    assert (bug.status, bug.report.problems) == (0, [("stray-context", cause)])
    bug.stray(cause, 0, list(range(1, ranks)), bug.line(text, file))
    bug.report.assert_matches(bug.books)


def test_an_older_pytorchs_empty_cache_before_set_device(node):
    """A driver client stands in for the versions whose empty_cache() opened a context."""
    node.write("site-packages/torch/cuda/memory.py", "from minicuda import synchronize\n"
               "def empty_cache():\n    synchronize()\n")  # fmt: skip
    script = node.script("""
        import os, sys, minicuda as cuda
        sys.path.insert(0, os.path.abspath("site-packages"))
        from torch.cuda.memory import empty_cache
        empty_cache()
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
        cuda.alloc(cuda.GiB)
        cuda.launch(100)
    """)
    node.ranks(script, nproc=4)
    report = node.report()
    assert report.problems == [("stray-context", "empty-cache")]
    stray = report.finding("stray-context")
    assert (stray["ranks"], stray["site"]["line"]) == ([1, 2, 3], 4)


@pytest.mark.torch
def test_visible_devices_set_after_an_import_initialised_cuda(case):
    bug = case("visible-devices-set-late")
    assert [account.gpu for account in bug.books.accounts] == [0]
    assert bug.report.problems == [("late-visible-devices", None)]
    finding = bug.report.finding("late-visible-devices")
    assert place(finding["site"]) == bug.line("is_available", "settings.py")


@pytest.mark.torch
def test_data_parallel_gathers_its_outputs_on_gpu_0(case):
    bug = case("data-parallel-gathers-outputs")
    assert bug.report.problems == [("gpu-imbalance", None)]
    assert bug.report.findings("stray-context") == []
    finding = bug.report.finding("gpu-imbalance")
    assert finding["gpu"] == bug.books.gpus[0].uuid
    first, *others = (bug.books.accounts[gpu].peak_bytes for gpu in range(4))
    assert finding["bytes"] == pytest.approx(first - max(others), rel=0.15)
    assert place(finding["site"]) == bug.line("loss = cross_entropy")


@pytest.mark.torch
@pytest.mark.parametrize("fixed", [False, True], ids=["shared", "right-mapping"])
@two_and_four
def test_nodes_are_reported_while_they_hang(node, fixed, ranks):
    example = Example("ranks-share-a-gpu", fixed, ranks)
    agents = example.start_on_nodes(node)
    for _, agent in agents:
        agent.wait_for("is waiting", count=2)

    places = [example.place("dist.barrier")] * (ranks - 1) + [example.place("time.sleep")]

    def once_all_wait():
        """On a slow machine a rank is also idle, at another line, while its peers start."""
        report = node.report()
        idle = [p for p in report["processes"] if p["rank"] is not None and p["idle_us"]]
        return [p["last_site"] and place(p["last_site"]) for p in idle] == places and report

    report = wait_until(once_all_wait, f"ranks idle at {places}")
    text = node.report_text()
    assert all(agent.returncode is None for _, agent in agents)
    for rank in range(ranks):
        process, (machine, _) = report.process(rank=rank), agents[rank // 2]
        gpu = rank % 2 if fixed else rank // 2
        assert (process["end"], process["home_gpus"]) == ("running", [machine.uuid(gpu)])
        assert next(g for g in process["gpus"] if g["standing"] == "home")["live_bytes"] > 4 * MiB
        path, line = places[rank]
        assert f"{path.name}:{line}" in text

    if fixed:
        assert report.problems == []
        assert "not the cause" in " ".join(text.split())
    else:
        assert report.problems == [("shared-gpu", None)] * len(agents)
        shared = {finding["gpu"]: finding["ranks"] for finding in report.findings("shared-gpu")}
        assert shared == {each.uuid(n): [2 * n, 2 * n + 1] for n, (each, _) in enumerate(agents)}
