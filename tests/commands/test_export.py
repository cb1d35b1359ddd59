"""`gpuwatch export`, alone and under a real Prometheus on loopback."""

import contextlib
import json
import re
import resource
import socket
import stat
import subprocess
import time
import urllib.request

import pytest

from harness import GPUWATCH, ROOT, free_port, need, wait_until

RULES = ROOT / "deploy/alerts.yaml"
HOLDS = """
    import os, sys, minicuda as cuda
    rank = int(os.environ.get("RANK", 0))
    cuda.set_device(rank)
    cuda.alloc((rank + 1) * 100 * cuda.MiB)
    for _ in range(rank):
        cuda.status("cuMemAlloc_v2", bytes(8), 1 << 40)
    cuda.alloc(100 * cuda.MiB)
    print("holding")
    sys.stdin.read()
"""


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        url, timeout=60
    ) as answer:
        return answer.read().decode()


def once(node, *options):
    file = node.dir / "gpuwatch.prom"
    node.run(
        GPUWATCH, "export", node.trace_dir, "--textfile", file, "--once", *options, record=False
    )
    return file.read_text()


def serve(node, *before):
    command = [*before, GPUWATCH, "export", node.trace_dir, "--listen", "127.0.0.1:0"]
    server = node.start(*command, record=False)
    return wait_until(lambda: re.search(r"http://\S+/metrics", server.stderr))[0]


def series(text, name, *keys):
    """Each value of a metric, by some of its labels."""
    found = re.findall(rf"^gpuwatch_{name}{{(.*)}} (\S+)$", text, re.MULTILINE)
    rows = [(dict(re.findall(r'(\w+)="((?:[^"\\]|\\.)*)"', it)), value) for it, value in found]
    return {tuple(labels[key] for key in keys): float(value) for labels, value in rows}


def test_a_running_job_by_rank_and_kind_and_nothing_once_it_has_finished(node):
    url = serve(node)
    assert series(get(url), "memory_bytes") == {}
    ranks = node.start_ranks(HOLDS, "--data", "/private", nproc=2, env={"GPUWATCH_RUN": 'a"\n'})
    [rank.wait_for("holding") for rank in ranks]

    wait_until(lambda: get(url).count('kind="context"') == 2)
    text = get(url)

    memory = series(text, "memory_bytes", "uuid", "rank", "kind")
    for rank, process in enumerate(ranks):
        account = node.books().account(process.pid, rank)
        assert memory[account.uuid, str(rank), "allocations"] == account.live_bytes
        assert memory[account.uuid, str(rank), "context"] == pytest.approx(
            account.context_peak_bytes, rel=0.1
        )
    assert series(text, "refusals_total", "rank") == {("0",): 0, ("1",): 1}
    assert series(text, "findings", "id", "severity") == {("out-of-memory", "note"): 1}
    beats = series(text, "last_heartbeat_timestamp_seconds", "rank")
    assert beats == dict.fromkeys([("0",), ("1",)], pytest.approx(time.time(), abs=60))
    assert "/" not in text and "private" not in text
    subprocess.run(
        [need("prometheus") / "promtool", "check", "metrics"], input=text.encode(), check=True
    )

    [rank.wait() for rank in ranks]
    wait_until(lambda: "run=" not in get(url))


@pytest.mark.torch
def test_tensors_cache_and_libraries_add_up_to_the_books(node):
    job = node.start_python("""
        import sys, torch
        kept = torch.empty(1024, 1024, 25, device="cuda")
        kept[0] @ kept[0].T, torch.empty(300 << 20, dtype=torch.uint8, device="cuda")
        print(torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), "holding")
        sys.stdin.read()
    """).wait_for("holding")
    tensors, reserved = map(int, job.stdout.split()[:2])

    wait_until(lambda: series(once(node), "memory_bytes", "kind").get(("tensors",)) == tensors)

    kinds = series(once(node), "memory_bytes", "kind")
    assert kinds["cache",] == reserved - tensors
    assert kinds["library",] == node.books().accounts[0].live_bytes - reserved > 0


def test_a_run_that_failed_keeps_only_its_reasons_and_only_for_a_while(node):
    node.python("import minicuda as cuda; cuda.alloc(1 << 40)", status=1)

    text = once(node)

    assert series(text, "findings", "id", "cause", "severity") == {
        ("out-of-memory", "too-large", "error"): 1
    }
    assert series(text, "memory_bytes") == series(text, "last_heartbeat_timestamp_seconds") == {}
    assert "run=" not in once(node, "--linger", "0s")


def test_a_run_has_the_id_that_its_report_has_though_earlier_ones_are_forgotten(node):
    url, slurm = serve(node), {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0}
    for _ in range(3):
        job = node.start_python(HOLDS, env=slurm).wait_for("holding")
        wanted = {(node.report()["run"]["id"],)}
        wait_until(lambda: series(get(url), "memory_bytes", "run").keys() == wanted)  # noqa: B023
        job.wait()
        wait_until(lambda: "run=" not in get(url))


def test_a_runs_id_stays_when_an_earlier_trace_comes_late(node):
    """As from a node whose file system is slow, or whose clock is behind."""
    peer = node.peer()
    peer.trace_dir = peer.dir / "trace"
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "first", "MASTER_PORT": 1}
    for rank, each in enumerate((peer, node)):
        each.start_python(HOLDS, env={"RANK": rank, **job}).wait_for("holding")
    url = serve(node)
    [(early,)] = wait_until(lambda: series(get(url), "memory_bytes", "run"))

    (node.trace_dir / "peer").symlink_to(peer.trace_dir)

    wait_until(lambda: ("0",) in series(get(url), "memory_bytes", "rank"))
    assert series(get(url), "memory_bytes", "run").keys() == {(early,)}
    assert node.report()["run"]["id"] != early, "the test does not cover this"
    assert node.report("--run", early)["run"]["processes"] == 2


@pytest.mark.parametrize(("descriptors", "idle"), [(1024, 600), (64, 300)])
def test_idle_and_slow_connections_do_not_keep_a_scrape_out(node, descriptors, idle):
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    url = serve(node, "sh", "-c", f'ulimit -n {descriptors}; exec "$@"', "-")
    address = ("127.0.0.1", int(url.split(":")[2].partition("/")[0]))
    with contextlib.ExitStack() as held:
        for number in range(idle):
            client = held.enter_context(socket.create_connection(address))
            client.send([b"", b"GET /metr", b"GET /metrics HTTP/1.1\r\n\r\n", b"\0"][number % 4])
        node.start_python(HOLDS).wait_for("holding")

        wait_until(lambda: series(get(url), "memory_bytes", "kind"))


def test_node_exporter_can_read_the_file_whatever_the_umask(node):
    node.trace_dir.mkdir()
    line = f"umask 077; {GPUWATCH} export trace --textfile out.prom --once"

    node.run("sh", "-c", line, record=False)

    assert stat.S_IMODE((node.dir / "out.prom").stat().st_mode) == 0o644


def test_series_are_bounded(node):
    [rank.wait_for("holding") for rank in node.start_ranks(HOLDS)]

    text = once(node, "--max-series", 9)

    assert text.count("run=") == 9
    assert series(text, "findings")
    assert int(re.search(r"^gpuwatch_dropped_series (\d+)", text, re.MULTILINE)[1]) >= 16


def test_bad_usage(node):
    node.python("import minicuda as cuda; cuda.alloc(1)")
    trace, taken = node.trace_files()[0], serve(node).split("/")[2]
    for arguments, cause in [
        ([], "--listen"),
        (["--listen", taken], "cannot listen"),
        (["--listen", "9841"], "cannot listen"),
        (["--textfile", "absent/x.prom"], "cannot write"),
        (["--textfile", trace], "is a trace"),
        (["absent", "--textfile", "x.prom", "--once"], "cannot read absent"),
    ]:
        assert cause in node.run(GPUWATCH, "export", *arguments, record=False, status=2).stderr


def test_prometheus_scrapes_a_running_job_and_the_shipped_rule_fires_on_its_leak(node):
    programs, port = need("prometheus"), free_port()
    subprocess.run([programs / "promtool", "check", "rules", RULES], check=True)
    scrape = {"job_name": "gpuwatch", "static_configs": [{"targets": [serve(node).split("/")[2]]}]}
    every = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config = {"global": every, "rule_files": [str(RULES)], "scrape_configs": [scrape]}
    node.write("prometheus.yaml", json.dumps(config))
    flags = ["--config.file=prometheus.yaml", f"--web.listen-address=127.0.0.1:{port}"]
    node.start(programs / "prometheus", *flags, record=False)
    leak = """
        import sys, time, minicuda as cuda
        for step in range(100):
            cuda.free(cuda.alloc(cuda.MiB))
            cuda.alloc(8 * cuda.MiB)
            time.sleep(0.005)
        sys.stdin.read()
    """
    node.start_python(leak, env={"GPUWATCH_RUN": "leaks"})
    node.start_python(HOLDS, env={"GPUWATCH_RUN": "sound", "CUDA_VISIBLE_DEVICES": 1})

    def firing():
        with contextlib.suppress(OSError):
            alerts = json.loads(get(f"http://127.0.0.1:{port}/api/v1/alerts"))["data"]["alerts"]
            return [alert["labels"] for alert in alerts if alert["state"] == "firing"]

    alerts = wait_until(firing)

    assert [(alert["alertname"], alert["run"]) for alert in alerts] == [("GpuMemoryLeak", "leaks")]
