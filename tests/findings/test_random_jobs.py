"""Hundreds of random jobs, really run and recorded. The report must find just what was planted."""

import json
import random
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass, field

import pytest

from harness import REPORT, ROOT, MiB, Report

BATCHES, JOBS_IN_A_BATCH = 4, 100
LAUNCHERS = ["torchrun", "slurm", "open-mpi", "mpich", "lightning", "vllm", "ray", "plain"]
# These state no rank, so the report can only number the workers as they started.
UNRANKED = ("ray", "plain")
# Pids wrap around below this.
PIDS = 1 << 32


@dataclass
class Rank:
    home: int
    visible: list[int]
    stray: int | None = None
    stray_bytes: int = 0
    steps: list[object] = field(default_factory=list)


def identity(launcher, rank, world):
    """A rank's variables and its title."""
    variables = {
        "torchrun": f"RANK={rank} LOCAL_RANK={rank} WORLD_SIZE={world} TORCHELASTIC_RUN_ID=none",
        "slurm": f"SLURM_PROCID={rank} SLURM_LOCALID={rank} SLURM_NTASKS={world} SLURM_STEP_ID=0",
        "open-mpi": f"OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_LOCAL_RANK={rank}",
        "mpich": f"PMI_RANK={rank} MPI_LOCALRANKID={rank} PMI_SIZE={world}",
        "lightning": f"LOCAL_RANK={rank} NODE_RANK=0 WORLD_SIZE={world}",
    }
    titles = {"vllm": f"VLLM::Worker_TP{rank}", "ray": "ray::Worker.train"}
    return variables.get(launcher, "").split(), titles.get(launcher, "train")


def place_ranks(rng, gpus):
    """Any mapping of ranks to GPUs, under any list of visible devices."""
    everything = list(range(gpus))
    world = rng.randint(1, gpus) if rng.random() < 0.85 else rng.randint(1, 8)
    offset, shuffled = rng.randrange(gpus), rng.sample(everything, gpus)
    homes = rng.choice([
        [rank % gpus for rank in range(world)],
        [(rank + offset) % gpus for rank in range(world)],
        [shuffled[rank % gpus] for rank in range(world)],
        [rng.randrange(gpus) for _ in range(world)],
    ])  # fmt: skip

    def some_with(needed):
        chosen = [gpu for gpu in everything if gpu in needed or rng.random() < 0.4]
        return rng.sample(chosen, len(chosen))

    common = some_with(homes)
    view = rng.choice([
        lambda home: everything,
        lambda home: everything,
        lambda home: common,
        lambda home: [home],
        lambda home: some_with([home]),
    ])  # fmt: skip
    return [Rank(home, view(home)) for home in homes]


def write_steps(rng, ranks, allocates_once):
    model = rng.choice([1, 64, 700]) * MiB
    launches = rng.choice([10, 100, 1500])
    loop = ["loop", rng.choice([10, 40]), rng.choice([0, 1, 8])]
    work = ["launch", launches] if allocates_once else loop
    threaded = rng.random() < 0.3
    for rank in ranks:
        use = ["use", rank.visible.index(rank.home)]
        rank.steps = [[*use, "alloc", model + rng.randrange(model // 10)]]
        rank.steps += [["{", *use, *work, "}"]] * 2 if threaded else [[*use, *work]]

    able = [rank for rank in ranks if len(rank.visible) > 1]
    if able and rng.random() < 0.65:
        rank = rng.choice(able)
        others = [gpu for gpu in rank.visible if gpu != rank.home]
        rank.stray = others[0] if rng.random() < 0.5 else rng.choice(others)
        rank.stray_bytes = rng.choice([0, 512, model // 8, model, 5 * model])
        stray = ["stray", rank.visible.index(rank.stray)]
        if rank.stray_bytes:
            stray += ["alloc", rank.stray_bytes, "launch", rng.choice([0, 0, 1, 2])]
        stray = ["{", *stray, "}"] if rng.random() < 0.3 else stray
        rank.steps.insert(rng.randint(0, len(rank.steps)), stray)


def command(rng, program, launcher, ranks, uuids):
    by_uuid = rng.random() < 0.3
    processes = []
    for number, rank in enumerate(ranks):
        variables, title = identity(launcher, number, len(ranks))
        names = ",".join(uuids[gpu] if by_uuid else str(gpu) for gpu in rank.visible)
        steps = [word for step in rank.steps for word in step]
        processes.append(([*variables, f"CUDA_VISIBLE_DEVICES={names}"], title, steps))
    words = [program, *(["init"] if launcher == "torchrun" else [])]
    if launcher == "lightning":
        variables, _, steps = processes.pop(0)
        words = ["env", *variables, program, *steps]
    for variables, title, steps in processes:
        words += ["--", *variables, title, *steps, "meet"]
    return [str(word) for word in words]


def check(report, parent, launcher, ranks, uuids):
    """Returns whether the report said that it cannot tell. Anything false fails."""
    workers = [p for p in report["processes"] if p["role"] in ("rank", "main")]
    assert len(workers) == len(ranks)
    assert report["other_runs"] == []
    if launcher in UNRANKED:
        workers.sort(key=lambda worker: (worker["pid"] - parent) % PIDS)
    else:
        assert [worker["rank"] for worker in workers] == list(range(len(ranks)))
    strays = report.findings("stray-context")
    doubted = {pid for f in strays if "cannot tell" in f["summary"] for pid in f["pids"]}
    planted = []
    for rank, worker in zip(ranks, workers, strict=True):
        if worker["pid"] in doubted:
            assert rank.stray is not None, "a rank with one GPU leaves no room for doubt"
            assert worker["home_gpus"] in (None, [uuids[rank.home]])
            continue
        assert worker["home_gpus"] == [uuids[rank.home]]
        if rank.stray is not None:
            planted.append((uuids[rank.stray], [worker["pid"]], "planted_stray", rank.stray_bytes))
    found = [
        (f["gpu"], f["pids"], f["site"]["function"], f["evidence"]["allocated_bytes"])
        for f in strays
        if f["severity"] != "note"
    ]
    assert found == planted

    crowds = Counter(rank.home for rank in ranks)
    wasteful = {
        uuids[rank.home]
        for rank in ranks
        if crowds[rank.home] > 1 and any(gpu not in crowds for gpu in rank.visible)
    }
    warned = {f["gpu"] for f in report.findings("shared-gpu") if f["severity"] != "note"}
    # Where nothing calls them ranks, workers that did not overlap in time shared nothing.
    assert warned <= wasteful if doubted or launcher in UNRANKED else warned == wasteful
    assert {id for id, _ in report.problems} <= {"stray-context", "shared-gpu"}
    return bool(doubted)


@pytest.mark.parametrize("batch", range(BATCHES))
def test_the_report_finds_exactly_what_was_planted(node, batch):
    program = node.compile(ROOT / "tests/programs/scripted_job.c")
    uuids = [gpu.uuid for gpu in node.configure(gpus=8).books().gpus]
    planted = doubts = 0
    for seed in range(batch * JOBS_IN_A_BATCH, (batch + 1) * JOBS_IN_A_BATCH):
        rng = random.Random(seed)
        launcher, gpus = rng.choice(LAUNCHERS), rng.randint(1, 8)
        ranks = place_ranks(rng, gpus)
        write_steps(rng, ranks, allocates_once=seed % 2 == 0)
        words = command(rng, program, launcher, ranks, uuids)
        job = subprocess.Popen(words, env=node.configure(gpus=gpus).env(), cwd=node.dir)
        assert job.wait() == 0
        output = subprocess.check_output([REPORT, node.trace_dir, "--format", "json"])
        try:
            doubts += check(Report(json.loads(output)), job.pid, launcher, ranks, uuids)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {' '.join(words)}\n{node.report_text()}")
            raise
        planted += any(rank.stray is not None for rank in ranks)
        shutil.rmtree(node.trace_dir)
    print(f"{planted} strays were planted, and the report could not tell in {doubts} jobs")
    assert planted >= 25
    assert doubts <= planted // 10, "a report that never commits itself would pass the rest"
