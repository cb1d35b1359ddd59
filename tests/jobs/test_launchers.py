"""Each launcher's ranks are told from its other processes, and put on the right GPUs.

torchrun, mp.spawn, mpirun, Accelerate and Lightning are the real ones. SLURM, Ray and vLLM are
played by their documented variables, titles and process trees.
"""

import os
import re

import pytest

from harness import LIBRARY, free_port, line_of, need, wait_until
from harness.sandbox import own_boot, sandbox

# Ranks that are not the first of their node open a context on its GPU 0.
TRAIN = """
    import os, sys, minicuda as cuda
    cuda.alloc(cuda.MiB)  # stray
    cuda.set_device(int(os.environ[sys.argv[1]]))
    cuda.alloc(cuda.GiB)
    cuda.launch(100)
"""


def assert_ranks(report, *nodes, per_node=2):
    """One run, whose ranks fill the nodes in turn and each work on the GPU of their local rank."""
    assert report["other_runs"] == []
    gpus = [gpu.uuid for node in nodes for gpu in node.books().gpus[:per_node]]
    ranks = [p for p in report["processes"] if p["role"] == "rank"]
    assert [(p["rank"], p["home_gpus"]) for p in ranks] == [(n, [g]) for n, g in enumerate(gpus)]
    assert report["coverage"]["complete"]
    return ranks


def assert_strays(report, script, *nodes):
    """The second rank of each node has a context on that node's GPU 0."""
    assert report.problems == [("stray-context", "default-device")] * len(nodes)
    found = [(f["gpu"], f["ranks"], f["site"]["line"]) for f in report.findings("stray-context")]
    line = line_of(script, "stray")
    assert found == [(node.uuid(0), [2 * n + 1], line) for n, node in enumerate(nodes)]


@pytest.mark.torch
@pytest.mark.thorough
def test_torchrun_on_two_nodes_gives_one_report(node):
    script = node.script("""
        import os, torch, torch.distributed as dist
        dist.init_process_group("nccl")
        scale = torch.ones(1, device="cuda")  # stray
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        model = torch.nn.Linear(256, 256).cuda()
        for step in range(10):
            model(torch.ones(8, 256, device="cuda")).sum().backward()
        dist.barrier()
        dist.destroy_process_group()
    """)
    nodes, port = [node.peer(gpus=2), node.peer(gpus=2)], free_port()
    agents = [
        each.start(
            *sandbox(over=own_boot(each)),
            *node.torchrun_command(2, "--nnodes=2", f"--node-rank={number}", port=port),
            script,
        )
        for number, each in enumerate(nodes)
    ]
    for agent in agents:
        agent.wait()
    report = node.report()
    ranks = assert_ranks(report, *nodes)
    assert [rank["host"] for rank in ranks] == ["node1", "node1", "node2", "node2"]
    assert [rank["parent_pid"] for rank in ranks] == [a.pid for a in agents for _ in range(2)]
    assert [report.process(pid=agent.pid)["role"] for agent in agents] == ["launcher"] * 2
    assert (report["run"]["launcher"], report["run"]["world_size"]) == ("torchrun", 4)
    assert_strays(report, script, *nodes)
    assert node.report_text().count("[stray-context]") == 1


@pytest.mark.torch
def test_a_restart_shows_both_attempts_and_why_the_first_ended(node):
    script = node.script("""
        import os, pathlib, signal, time, minicuda as cuda
        rank = int(os.environ["LOCAL_RANK"])
        cuda.set_device(rank)
        cuda.alloc(10 * cuda.GiB)
        cuda.launch(100)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            if rank == 0:
                pathlib.Path("training").touch()
                signal.pause()
            while not os.path.exists("training"):
                time.sleep(0.01)
            cuda.alloc(7 * cuda.GiB)  # refused
    """)
    node.run(*node.torchrun_command(2, "--max-restarts=1"), script)
    report = node.report()
    assert report["other_runs"] == []
    first, second = report["run"]["attempts"]
    assert (first["outcome"], second["outcome"]) == ("failed", "finished")
    assert "rank 1" in first["summary"]
    assert "was refused 7.0 GiB on GPU 1" in first["summary"]
    ranks = [
        (p["attempt"], p["rank"], p["end"]) for p in report["processes"] if p["role"] == "rank"
    ]
    assert ranks == [(1, 0, "killed"), (1, 1, "exited"), (2, 0, "exited"), (2, 1, "exited")]
    assert [id for id, _ in report.problems] == ["out-of-memory"]
    refusal = report.finding("out-of-memory")
    assert (refusal["attempt"], refusal["site"]["line"]) == (1, line_of(script, "refused"))
    text = " ".join(node.report_text().split())
    assert "attempt 1 of 2: rank 1 was refused 7.0 GiB on GPU 1" in text
    assert "attempt 2 of 2: finished" in text


@pytest.mark.torch
def test_mp_spawn_with_loader_workers_and_a_pin_memory_thread(node):
    script = node.script("""
        import os, torch, torch.multiprocessing as mp
        def train(index):
            os.write(1, f"{index} {os.getpid()}\\n".encode())
            torch.cuda.set_device(index)
            model = torch.nn.Linear(64, 64).cuda()
            batches = torch.utils.data.DataLoader(
                torch.ones(160, 64), 8, num_workers=2, pin_memory=True,
                multiprocessing_context="fork",
            )
            for batch in batches:
                model(batch.cuda()).sum().backward()
        if __name__ == "__main__":
            mp.spawn(train, nprocs=torch.cuda.device_count())
    """)
    job = node.configure(gpus=2).python(script)
    report = node.report()
    assert report.problems == []
    ranks = assert_ranks(report, node)
    assert sorted(job.stdout.splitlines()) == [f"{p['rank']} {p['pid']}" for p in ranks]
    assert not any(rank["rank_inferred"] for rank in ranks)
    assert report["run"]["launcher"] == "mp.spawn"


@pytest.mark.torch
@pytest.mark.thorough
def test_accelerate(node):
    script = node.script("""
        import torch
        from accelerate import Accelerator
        scale = torch.ones(1, device="cuda")  # stray
        accelerator = Accelerator()
        model = torch.nn.Linear(256, 256).to(accelerator.device)
        for step in range(10):
            accelerator.backward(model(torch.ones(8, 256, device=accelerator.device)).sum())
        accelerator.end_training()
    """)
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    env = {"HF_HOME": node.dir, "HF_HUB_OFFLINE": 1}
    node.configure(gpus=2).run(node.interpreter, *launch, *address, script, env=env)
    report = node.report()
    assert_ranks(report, node)
    assert_strays(report, script, node)
    assert report["run"]["launcher"] == "Accelerate"


@pytest.mark.torch
def test_lightning_whose_first_rank_starts_the_others(node):
    script = node.script("""
        import torch, pytorch_lightning as pl
        scale = torch.ones(1, device="cuda")  # stray
        class Model(pl.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(64, 64)
            def training_step(self, batch):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        trainer = pl.Trainer(devices=2, max_epochs=1, barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(160, 64), 8))
    """)
    job = node.configure(gpus=2).python(script)
    # The first rank does not wait for the second.
    wait_until(lambda: all(p["end"] != "running" for p in node.report()["processes"]))
    report = node.report()
    first, second = assert_ranks(report, node)
    assert first["pid"] == second["parent_pid"] == job.pid
    assert_strays(report, script, node)
    assert report["run"]["launcher"] == "Lightning"


def mpirun(node, *words):
    """Runs on this machine alone, with only the ranks under the preload."""
    local = ["--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"]
    root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
    return node.run(need("mpirun"), *root, *local, *words, record=False)


def test_open_mpi_run_twice_is_two_runs(node):
    script = node.script(TRAIN)
    job = ["-n", 2, "-x", f"LD_PRELOAD={LIBRARY}", node.interpreter, script]
    mpirun(node, *job, "OMPI_COMM_WORLD_LOCAL_RANK")
    report = node.report()
    assert_ranks(report, node)
    assert_strays(report, script, node)
    assert (report["run"]["launcher"], report["run"]["world_size"]) == ("MPI", 2)
    mpirun(node, *job, "OMPI_COMM_WORLD_LOCAL_RANK")
    assert [run["id"] for run in node.report()["other_runs"]] == [report["run"]["id"]]


def test_open_mpi_that_does_not_pass_the_preload_to_every_rank(node):
    """`-x` holds only for the part of the command line that it stands in."""
    program = [node.interpreter, node.script(TRAIN), "OMPI_COMM_WORLD_LOCAL_RANK"]
    mpirun(node, "-n", 1, "-x", f"LD_PRELOAD={LIBRARY}", *program, ":", "-n", 3, *program)
    report = node.report()
    assert report.problems == [("missing-ranks", None)]
    assert report.finding("missing-ranks")["ranks"] == [1, 2, 3]
    assert "mpirun -x LD_PRELOAD" in report.finding("missing-ranks")["fix"]


def srun(task, *, tasks, per_node):
    return {
        "SLURM_JOB_ID": 4711, "SLURM_STEP_ID": 0, "SLURM_NTASKS": tasks, "SLURM_PROCID": task,
        "SLURM_STEP_NUM_TASKS": tasks, "SLURM_NNODES": tasks // per_node,
        "SLURM_LOCALID": task % per_node, "SLURM_NODEID": task // per_node,
    }  # fmt: skip


def test_slurm_with_a_task_for_each_gpu(node):
    script, nodes = node.script(TRAIN), [node.peer(), node.peer()]
    for task in range(4):
        nodes[task // 2].python(script, "SLURM_LOCALID", env=srun(task, tasks=4, per_node=2))
    report = node.report()
    assert_ranks(report, *nodes)
    assert_strays(report, script, *nodes)
    assert (report["run"]["id"], report["run"]["launcher"]) == ("slurm-4711.0", "SLURM")


def test_torchruns_variables_win_over_sruns(node):
    script, nodes = node.script(TRAIN), [node.peer(), node.peer()]
    for rank in range(4):
        elastic = {"RANK": rank, "LOCAL_RANK": rank % 2, "GROUP_RANK": rank // 2, "WORLD_SIZE": 4}
        env = {**srun(rank // 2, tasks=2, per_node=1), **elastic}
        nodes[rank // 2].python(script, "LOCAL_RANK", env=env)
    report = node.report()
    assert_ranks(report, *nodes)
    assert report["run"]["world_size"] == 4


def test_a_batch_script_that_runs_one_process_is_not_one_of_its_tasks(node):
    batch = {"SLURM_JOB_ID": 4711, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    node.python(TRAIN, "SLURM_LOCALID", env=batch)
    assert node.report().problems == []


# What `setproctitle` does: overwrite the command line in place.
TITLES = """
    import ctypes, os
    def set_title(title):
        with open("/proc/self/stat") as stat:
            start, end = map(int, stat.read().rpartition(")")[2].split()[45:47])
        ctypes.memmove(start, title.encode().ljust(end - start, b"\\0"), end - start)
"""


def test_ray_workers_that_get_their_ranks_after_they_start_cuda(node):
    """The raylet starts idle workers. Ray Train then narrows each, and later gives it a rank."""
    node.write("titles.py", TITLES)
    worker = node.script("""
        import os, sys, titles, minicuda as cuda
        rank = int(sys.argv[1])
        titles.set_title("ray::RayTrainWorker")
        os.environ.update(RAY_JOB_ID="02000000", CUDA_VISIBLE_DEVICES="0,1")
        cuda.device_count()
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank % 2), NODE_RANK=str(rank // 2))
        os.environ.update(WORLD_SIZE="4", LOCAL_WORLD_SIZE="2", MASTER_PORT="40123")
        cuda.alloc(cuda.MiB)  # stray
        cuda.set_device(rank % 2)
        cuda.alloc(cuda.GiB)
        cuda.launch(100)
    """)
    raylet = f"""
        import subprocess, sys
        for started in [subprocess.Popen([sys.executable, "{worker}", r]) for r in sys.argv[1:]]:
            assert started.wait() == 0
    """
    head, other = node.peer(), node.peer()
    head.python(raylet, 1, 0)
    missing = node.report().finding("missing-ranks")
    assert (missing["ranks"], missing["severity"]) == ([2, 3], "warning")
    assert "runtime_env" in missing["fix"]

    other.python(raylet, 3, 2)
    report = node.report()
    assert_ranks(report, head, other)
    assert_strays(report, worker, head, other)
    assert report["run"]["launcher"] == "Ray"


BATCH_SCRIPT = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 1}


@pytest.mark.parametrize(
    "env", [{}, BATCH_SCRIPT, {**BATCH_SCRIPT, "SLURM_STEP_ID": 0}], ids=["shell", "sbatch", "srun"]
)
@pytest.mark.parametrize(
    "titles",
    [("TP0", "TP1"), ("PP0_TP0", "PP1_TP0"), ("TP0_EP0", "TP1_EP1"), ("DP0_TP0", "DP0_TP1")],
    ids=["tp", "pp", "ep", "dp"],
)
def test_vllm_whose_ranks_are_only_in_process_titles(node, titles, env):
    """The API server starts the engine core, which starts a worker for each GPU."""
    node.write("titles.py", TITLES)
    script = node.script(f"""
        import multiprocessing, titles, minicuda as cuda
        spawn = multiprocessing.get_context("spawn")
        def worker(gpu, everyone):
            titles.set_title("VLLM::Worker_" + {titles}[gpu])
            cuda.alloc(cuda.MiB)  # stray
            cuda.set_device(gpu)
            cuda.alloc(14 * cuda.GiB)
            cuda.launch(100)
            everyone.wait()
        def engine_core():
            titles.set_title("VLLM::EngineCore")
            cuda.device_count()
            everyone = spawn.Barrier(2)
            workers = [spawn.Process(target=worker, args=(gpu, everyone)) for gpu in (1, 0)]
            [worker.start() for worker in workers]
            [worker.join() for worker in workers]
        if __name__ == "__main__":
            cuda.device_count()
            core = spawn.Process(target=engine_core)
            core.start()
            core.join()
    """)
    server = node.python(script, env=env)
    report = node.report()
    ranks = assert_ranks(report, node)
    assert_strays(report, script, node)
    assert report["run"]["launcher"] == "vLLM"
    core = report.process(pid=ranks[0]["parent_pid"])
    assert (core["role"], core["parent_pid"]) == ("launcher", server.pid)

    tree = node.report_text().partition("\nProcesses\n")[2].splitlines()[:3]
    for line, name in zip(tree, (server.pid, core["pid"], "ranks 0-1"), strict=True):
        assert str(name) in line
    depths = [re.search(r"\w", line).start() for line in tree]
    assert depths[0] < depths[1] < depths[2]
    assert report["run"]["command"][-1] == str(script)


def test_a_server_with_two_engines_and_a_probe_is_one_attempt(node):
    """vLLM inspects the model in a short-lived process, and starts an engine for each replica."""
    script = node.script("""
        import multiprocessing, time, minicuda as cuda
        spawn = multiprocessing.get_context("spawn")
        def run(target, *arguments):
            children = [spawn.Process(target=target, args=each) for each in arguments]
            [child.start() for child in children]
            [child.join() for child in children]
        def worker(gpu, everyone):
            cuda.set_device(gpu)
            cuda.launch(100)
            everyone.wait()
        def engine(gpu, everyone):
            cuda.device_count()
            run(worker, (gpu, everyone))
        if __name__ == "__main__":
            cuda.device_count()
            run(cuda.device_count, ())
            time.sleep(0.2)
            everyone = spawn.Barrier(2)
            run(engine, (0, everyone), (1, everyone))
    """)
    node.python(script)
    report = node.report()
    assert (len(report["run"]["attempts"]), report["other_runs"], report["findings"]) == (1, [], [])
    homes = sorted(p["home_gpus"] for p in report["processes"] if p["role"] == "rank")
    assert homes == [[node.uuid(0)], [node.uuid(1)]]


def test_ranks_spawned_on_two_nodes_that_meet_at_one_address(node):
    """`mp.spawn` is played by its `_wrap`, whose `i` is all that states a rank."""
    node.write("torch/multiprocessing/spawn.py", "def _wrap(fn, i, args):\n    fn(i, *args)\n")
    script = node.script("""
        import multiprocessing, minicuda as cuda
        from torch.multiprocessing.spawn import _wrap
        def train(index):
            cuda.set_device(index)
            cuda.launch(100)
        fork = multiprocessing.get_context("fork")
        for index in range(2):
            fork.Process(target=_wrap, args=(train, index, ())).start()
    """)
    nodes = [node.peer(), node.peer()]
    for each in nodes:
        each.python(script, env={"MASTER_ADDR": "node1", "MASTER_PORT": 29500})
    assert all(rank["rank_inferred"] for rank in assert_ranks(node.report(), *nodes))
