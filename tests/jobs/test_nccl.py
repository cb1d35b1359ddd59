"""Jobs under NCCL: its buffers and imports excuse no stray, and are no leak until they are one."""

import pytest

from harness import GiB, MiB, line_of, wait_until
from harness.fork_server import forked_python
from harness.ledger import assert_explained, rows
from harness.ranks import nccl_job

pytestmark = pytest.mark.torch

CHANNELS = 24
# Three pages of tables for each channel, and a ring's buffers to receive and to send.
SET_UP, RING = CHANNELS * 6 * MiB, CHANNELS * 12 * MiB

# Each is one way that a real driver or NCCL may behave: settings, and variables.
WORLDS = {
    "imports-name-the-exporter": ({}, {}),
    "imports-name-the-importer": ({"import_names": "importer"}, {}),
    "imports-name-nothing": ({"import_names": "nothing"}, {}),
    "legacy-ipc": ({}, {"NCCL_CUMEM_ENABLE": 0}),
    "multicast": ({"multicast": 1}, {}),
    "multicast-names-the-importer": ({"multicast": 1, "multicast_names": "importer"}, {}),
    "set-up-on-a-thread": ({"nccl_set_up_thread": 1}, {}),
}
worlds = pytest.mark.parametrize("world", WORLDS)


def run(node, script, world, **options):
    settings, env = WORLDS[world]
    return forked_python(node.configure(**settings), script, env=env, **options)


@worlds
def test_a_stray_and_a_helpers_context_are_found_among_nccls_imports(node, world):
    script = nccl_job(
        node,
        2,
        """
        def helper():
            torch.ones(1, device="cuda:1")  # helper
        def main(rank):
            if rank == 0:
                process = mp.get_context("fork").Process(target=helper)
                process.start()
                process.join()
            scale = torch.ones(1, device="cuda")  # stray
            join(rank)
            train()
        """,
    )
    run(node, script, world)
    report, books = node.report(), node.books()
    found = {f["cause"]: (f["gpu"], f["site"]["line"]) for f in report.findings()}
    assert found == {
        "default-device": (books.gpus[0].uuid, line_of(script, "stray")),
        "helper-process": (books.gpus[1].uuid, line_of(script, "helper")),
    }
    report.assert_matches(books)


@worlds
def test_connections_are_no_leak_however_late_they_are_made(node, world):
    script = nccl_job(
        node,
        4,
        """
        def main(rank):
            join(rank)
            token = torch.ones(1, device="cuda")
            pair, _ = dist.new_subgroups(2)
            for shift in (1, 2, 3):
                train(3)
                send = dist.P2POp(dist.isend, token, (rank + shift) % 4)
                receive = dist.P2POp(dist.irecv, torch.empty_like(token), (rank - shift) % 4)
                dist.batch_isend_irecv([send, receive])
            dist.all_reduce(token, group=pair)
        """,
    )
    run(node, script, world)
    report, books = node.report(), node.books()
    assert report.findings() == []
    report.assert_matches(books)
    for rank, gpu in enumerate(books.gpus):
        process = report.process(rank=rank)
        assert process["home_gpus"] == [gpu.uuid]
        assert books.account(process["pid"], rank).peak_bytes > 5 * RING


LEAK = """
    def main(rank):
        join(rank)
        for step in range({steps}):
            train(1)
            group = dist.new_group()  # leak
            dist.all_reduce(torch.ones(1, device="cuda"), group=group)  # connects
            {afterwards}
"""


@pytest.mark.parametrize("world", ["imports-name-the-exporter", "legacy-ipc", "set-up-on-a-thread"])
def test_a_communicator_for_every_step_is_a_leak(node, world):
    script = nccl_job(node, 2, LEAK.format(steps=12, afterwards=""))
    run(node, script, world)
    report = node.report()
    assert report.problems == [("memory-growth", None)] * 2
    each = RING + SET_UP * (world != "legacy-ipc")
    for finding in report.findings("memory-growth"):
        assert finding["site"]["line"] == line_of(script, "leak")
        assert finding["evidence"]["steps"] == 12
        assert finding["bytes"] == pytest.approx(12 * each, rel=0.05)
        assert "destroy_process_group(group)" in finding["fix"]


def test_destroying_each_communicator_mends_that(node):
    mended = LEAK.format(steps=50, afterwards="dist.destroy_process_group(group)")
    forked_python(node, nccl_job(node, 2, mended))
    assert node.report().findings() == []


def test_communicators_that_fill_the_gpu_are_the_cause(node):
    script = nccl_job(node, 2, LEAK.format(steps=100, afterwards=""))
    forked_python(node.configure(memory_mb=8192), script, status=1)
    finding = node.report().findings("out-of-memory")[0]
    assert (finding["cause"], finding["severity"]) == ("growth", "error")
    assert finding["culprit_site"]["line"] == line_of(script, "leak")
    assert_explained(finding, node.books())


def test_groups_that_are_made_at_the_start_are_no_leak(node):
    source = """
        def main(rank):
            join(rank)
            groups = [dist.new_group() for _ in range(12)]
            train(2)
            for group in groups:
                dist.all_reduce(torch.ones(1, device="cuda"), group=group)
        """
    forked_python(node, nccl_job(node, 2, source))
    assert node.report().findings() == []


@worlds
def test_nccls_memory_is_one_row_of_the_ledger(node, world):
    source = """
        def main(rank):
            join(rank)
            dist.all_reduce(torch.ones(1, device="cuda"))
            if rank == 0:
                weights = torch.empty(8192 * MiB, dtype=torch.uint8, device="cuda")
                torch.empty(8192 * MiB, dtype=torch.uint8, device="cuda")
            dist.barrier()
        """
    run(node, nccl_job(node, 2, source), world, status=1)
    finding, books = node.report().finding("out-of-memory"), node.books()
    assert_explained(finding, books)
    (nccl,) = (row for row in rows(finding, "library") if row["library"] == "NCCL")
    (held,) = books.refusals[-1].holders.values()
    assert nccl["bytes"] == held.live_bytes - 8 * GiB >= RING
    assert rows(finding, "job-process", "outside-process") == []


@pytest.mark.parametrize("world", ["imports-name-the-exporter", "legacy-ipc", "set-up-on-a-thread"])
def test_a_connection_that_the_cache_starves(node, world):
    source = """
        def main(rank):
            join(rank)
            token = torch.ones(1, device="cuda")
            dist.all_reduce(token)
            if rank == 0:
                free = torch.cuda.mem_get_info()[0]
                torch.empty(free - 100 * MiB, dtype=torch.uint8, device="cuda")
            if "fixed" in sys.argv:
                torch.cuda.empty_cache()
            dist.gather(token, [token.clone(), token.clone()] if rank == 0 else None)  # refused
        """
    script = nccl_job(node, 2, source)
    assert "out of memory" in run(node, script, world, status=1).stderr
    report = node.report()
    assert report.problems == [("out-of-memory", "cache-starves-library")]
    finding = report.finding("out-of-memory")
    assert (finding["ranks"], finding["bytes"]) == ([0], 10 * MiB)
    assert finding["site"]["line"] == line_of(script, "refused")
    assert finding["evidence"]["library"] == "NCCL"
    assert finding["fix"].endswith("torch.cuda.empty_cache()")
    assert_explained(finding, node.books())
    forked_python(node, script, "fixed", record=False)


def test_a_refused_multicast_binding(node):
    script = nccl_job(node, 2, "def main(rank):\n    join(rank); train()  # refused\n")
    forked_python(node.configure(multicast=1, refuse="cuMulticastBindMem"), script, status=1)
    finding = node.report().findings("out-of-memory")[0]
    assert (finding["severity"], finding["bytes"]) == ("error", None)
    assert finding["evidence"]["call"] == "cuMulticastBindMem"
    assert finding["site"]["file"] == str(script)


@pytest.mark.parametrize("names", ["nothing", "importer"])
def test_a_multicast_object_is_no_import(node, names):
    source = """
        def main(rank):
            join(rank)
            train()
            dist.barrier()
            os._exit(0)
        """
    forked_python(node.configure(multicast=1, multicast_names=names), nccl_job(node, 2, source))
    books = node.books()
    for process in (node.report().process(rank=rank) for rank in range(2)):
        booked = {a.uuid: a.imported_bytes for a in books.process(process["pid"]).gpus.values()}
        assert {gpu["uuid"]: gpu["imported_bytes"] for gpu in process["gpus"]} == booked
        assert sorted(booked.values()) == [0, RING]


def test_ranks_that_see_only_their_own_gpu(node):
    source = """
        def main(rank):
            os.environ.update(CUDA_VISIBLE_DEVICES=str(rank), LOCAL_RANK="0")
            join(rank)
            train()
        """
    forked_python(node, nccl_job(node, 2, source))
    report, books = node.report(), node.books()
    assert report.findings() == []
    assert [report.process(rank=rank)["home_gpus"] for rank in (0, 1)] == [
        [gpu.uuid] for gpu in books.gpus
    ]
    report.assert_matches(books)


@pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fixed"])
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_barrier_before_set_device(node, ranks, fixed):
    """pytorch/pytorch#159262"""
    source = f"""
        def main(rank):
            if {fixed}:
                torch.cuda.set_device(rank)
            dist.init_process_group("nccl")
            dist.barrier()  # stray
            torch.cuda.set_device(rank)
            train()
        """
    script = nccl_job(node, ranks, source)
    forked_python(node, script)
    report = node.report()
    assert report.problems == [("stray-context", "collective")] * (not fixed)
    for finding in report.findings():
        assert (finding["gpu"], finding["ranks"]) == (node.uuid(0), list(range(1, ranks)))
        assert finding["site"]["line"] == line_of(script, "stray")
        assert "set_device" in finding["fix"]


@pytest.mark.parametrize(
    ("ranks", "fixed"), [(2, False), (2, True), (4, False), (4, True), (8, False)]
)
def test_all_gather_object_on_gpu_tensors_is_said_once(node, ranks, fixed):
    """pytorch/pytorch#150798"""
    source = f"""
        def main(rank):
            join(rank)
            train()
            loss, losses = torch.ones(1, device="cuda"), [None] * WORLD
            dist.all_gather_object(losses, loss.cpu() if {fixed} else loss)  # stray
        """
    script = nccl_job(node, ranks, source)
    forked_python(node, script)
    report, books = node.report(), node.books()
    assert sum(a.contexts_opened for a in books.accounts) == (ranks if fixed else ranks**2)
    assert report.problems == [("stray-context", "collective")] * (0 if fixed else ranks)
    for rank, gpu in enumerate(books.gpus):
        assert report.process(rank=rank)["home_gpus"] == [gpu.uuid]
        for finding in (f for f in report.findings() if f["gpu"] == gpu.uuid):
            assert finding["ranks"] == [other for other in range(ranks) if other != rank]
            assert finding["site"]["line"] == line_of(script, "stray")
    assert node.report_text().count("[stray-context]") == (not fixed)


def test_a_job_that_hangs_in_its_first_collective(node):
    source = """
        def main(rank):
            join(rank)
            token = torch.ones(1, device="cuda")
            if rank == 3:
                sys.stdout.write("late\\n")
                time.sleep(600)  # late
            dist.all_reduce(token)  # waits
        """
    script = nccl_job(node, 4, source)
    node.start_python(script).wait_for("late")
    lines = [line_of(script, "waits")] * 3 + [line_of(script, "late")]

    def once_all_wait():
        report = node.report()
        idle = [p for p in report["processes"] if p["rank"] is not None and p["idle_us"]]
        return [(p["last_site"] or {}).get("line") for p in idle] == lines and report

    report = wait_until(once_all_wait, f"four ranks idle at lines {lines}")
    assert report.findings() == []
    assert report["hang"]["mapping_ok"] is True
    report.assert_matches(node.books())


@pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fixed"])
def test_a_process_group_goes_by_local_rank_and_not_by_set_device(node, fixed):
    source = f"""
        def main(rank):
            device = rank + 2
            torch.cuda.set_device(device)
            if {fixed}:
                torch.distributed.init_process_group("nccl", device_id=torch.device("cuda", device))
            else:
                dist.init_process_group("nccl")  # stray
            for _ in range(20):
                torch.ones(8, device="cuda").sin()
            dist.barrier()
        """
    script = nccl_job(node, 2, source)
    forked_python(node.configure(gpus=4), script)
    report = node.report()
    assert report.problems == [("stray-context", "collective")] * (0 if fixed else 2)
    for finding in report.findings():
        assert finding["site"]["line"] == line_of(script, "stray")
        assert all(line in script.read_text() for line in finding["fix"].split("\n")[1:])


def test_ranks_that_never_set_a_device_share_gpu_0_and_that_is_said_once(node):
    source = """
        def main(rank):
            dist.init_process_group("nccl")
            model = torch.nn.Linear(1024, 1024).cuda()
            for _ in range(10):
                model(torch.ones(8, 1024, device="cuda")).sum().backward()
        """
    forked_python(node, nccl_job(node, 4, source))
    report = node.report()
    assert report.problems == [("shared-gpu", None)]
    assert report.finding("shared-gpu")["ranks"] == [0, 1, 2, 3]
