"""The simulated NCCL moves small payloads, and makes its driver calls on NCCL's own threads."""

import pytest

from harness import MiB, free_port
from harness.ranks import nccl_job

pytestmark = pytest.mark.torch

COLLECTIVES = """
import os, torch, torch.distributed as dist

def check_everything(rank, world):
    def on_gpu(values, dtype=torch.long):
        return torch.tensor(values, dtype=dtype, device="cuda")
    ranks, op = list(range(world)), dist.ReduceOp
    for dtype in (torch.int8, torch.int32, torch.long, torch.half, torch.bfloat16, torch.double):
        for how, answer in ((op.SUM, sum), (op.MAX, max), (op.MIN, min)):
            dist.all_reduce(value := on_gpu([rank - 2], dtype), how)
            assert value.item() == answer(r - 2 for r in ranks), (dtype, how)
    dist.all_reduce(value := on_gpu([rank], torch.float), op.AVG)
    assert value.item() == sum(ranks) / world
    dist.all_reduce(value := torch.ones(3, device="cuda"))
    assert value.tolist() == [world] * 3
    dist.broadcast(value := on_gpu([rank]), 1)
    assert value.item() == 1
    dist.reduce(value := on_gpu([rank]), 1)
    assert value.item() == (sum(ranks) if rank == 1 else rank)
    dist.all_gather(values := [on_gpu([0]) for _ in ranks], on_gpu([rank]))
    assert [value.item() for value in values] == ranks
    dist.reduce_scatter(value := on_gpu([0]), [on_gpu([r * rank]) for r in ranks])
    assert value.item() == rank * sum(ranks)
    dist.all_to_all_single(value := on_gpu(ranks), on_gpu([10 * rank + r for r in ranks]))
    assert value.tolist() == [10 * r + rank for r in ranks]
    if rank == 0:
        dist.send(on_gpu([7]), world - 1)
    elif rank == world - 1:
        dist.recv(value := on_gpu([0]), 0)
        assert value.item() == 7
    evens = dist.new_group(ranks[::2])
    if rank % 2 == 0:
        dist.all_reduce(value := on_gpu([rank]), group=evens)
        assert value.item() == sum(ranks[::2])

    words = ["x" * (1 + 50 * r) for r in ranks]
    dist.all_gather_object(got := [None] * world, words[rank])
    assert got == words
    dist.gather_object(words[rank], got := [None] * world if rank == 0 else None)
    assert got == (words if rank == 0 else None)
    dist.scatter_object_list(got := [None], words)
    assert got == [words[rank]]
    dist.broadcast_object_list(got := [words[rank], rank, {"rank": rank}], 1)
    assert got == [words[1], 1, {"rank": 1}]
    dist.all_reduce(torch.empty(1 << 26, device="cuda"))
    dist.barrier()
"""


@pytest.mark.parametrize(
    "env",
    [{}, {"NCCL_CUMEM_ENABLE": 0}, {"NCCL_P2P_DISABLE": 1}, {"GPUSIM_MULTICAST": 1}],
    ids=["virtual-memory", "legacy-ipc", "host-memory", "multicast"],
)
def test_collectives_give_the_right_answers(node, env):
    main = "def main(rank):\n    join(rank)\n    check_everything(rank, WORLD)\n"
    node.python(nccl_job(node, 4, COLLECTIVES + main), env=env)
    assert node.report().problems == []
    # All that is left is PyTorch's cache, with the largest tensor.
    assert all(a.imported_bytes == 0 and a.live_bytes < 300 * MiB for a in node.books().accounts)


@pytest.mark.thorough
def test_they_do_across_nodes_too(node):
    main = """
def main(local):
    rank = 2 * int(os.environ["GROUP_RANK"]) + local
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(local))
    torch.cuda.set_device(local)
    dist.init_process_group("nccl")
    check_everything(rank, 4)
    dist.destroy_process_group()

torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
"""
    script = node.script(COLLECTIVES + main)
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 4}
    agents = [node.peer(gpus=2).start_python(script, env=job | {"GROUP_RANK": n}) for n in (0, 1)]
    for agent in agents:
        agent.wait()
    report = node.report()
    assert (report.problems, report["run"]["nodes"]) == ([], 2)


@pytest.mark.parametrize("old", [False, True], ids=["2.28", "older"])
def test_a_ring_is_connected_at_its_first_collective_by_the_proxy_thread(node, old):
    source = """
        def main(rank):
            join(rank)
            token = torch.ones(1, device="cuda")
            for _ in range(2):
                dist.all_reduce(token)
            os._exit(0)
        """
    node.configure(nccl_channels=4, nccl_set_up_thread=old).python(nccl_job(node, 2, source))
    for trace in node.traces():
        on_main = {line["id"]: line.get("main", False) for line in trace if line["ev"] == "site"}
        shared = [
            line
            for line in trace
            if line["ev"] == "alloc" and line["kind"] in ("virtual", "imported")
        ]
        blocks = [(line["kind"], line["bytes"] // MiB, on_main[line["site"]]) for line in shared]
        tables = [("virtual", 2, not old)] * 12
        buffers = [("virtual", 10, False)] * 4 + [("virtual", 2, False)] * 4
        imports = [("imported", 10, not old)] * 4 + [("imported", 2, not old)] * 4
        assert blocks == tables + buffers + imports
    assert [a.contexts_opened for a in node.books().accounts if a.imported_bytes] == [0, 0]


def test_two_ranks_on_one_gpu_are_refused(node):
    source = """
        def main(rank):
            dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
        """
    script = nccl_job(node, 2, source)
    assert "Duplicate GPU" in node.python(script, status=1).stderr
    finding = node.report().finding("stray-context")
    assert finding["ranks"] == [1]
    assert 'device_id=torch.device("cuda", int(os.environ["LOCAL_RANK"]))' in finding["fix"]
