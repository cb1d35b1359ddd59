"""`stray-context`: contexts on the wrong GPU.

Where the cause is not in today's PyTorch, a few lines in `site-packages` stand in for the package.
"""

import pytest

from harness import line_of, thorough
from harness.ledger import rows

from .support import place


def only_stray(node, cause, script=None):
    """The run's one problem: contexts on GPU 0, which cost what the books say."""
    report, books = node.report(), node.books()
    assert report.problems == [("stray-context", cause)]
    finding = report.finding("stray-context")
    assert finding["gpu"] == books.gpus[0].uuid
    if script:
        assert finding["site"]["file"].endswith(script.name)
        assert finding["site"]["line"] == line_of(script, "stray")
    accounts = [books.account(pid, 0) for pid in finding["pids"]]
    assert all(account.contexts_opened == 1 for account in accounts)
    assert finding["evidence"]["allocated_bytes"] == sum(a.peak_bytes for a in accounts)
    assert (finding["bytes"] or 0) <= sum(a.peak_bytes + a.context_peak_bytes for a in accounts)
    return finding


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
def test_only_the_optimizers_load_lacks_map_location_and_gpu_0_runs_out(case):
    ranks = 3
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
@pytest.mark.thorough
def test_spawned_ranks_whose_map_location_misses_the_device(case):
    ranks = 3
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
@pytest.mark.parametrize(
    ("name", "cause", "text", "file"),
    [
        thorough("constant-on-gpu-at-import", "import-time", 'to("cuda")', "preprocess.py"),
        # empty_cache() comes first, but in this PyTorch it opens no context.
        thorough("call-before-set-device", "default-device", "mem_get_info", None),
        ("no-set-device", "default-device", ".cuda()", None),
    ],
)
def test_a_call_that_falls_on_gpu_0(case, name, cause, text, file):
    ranks = 2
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


@pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fixed"])
def test_the_pin_memory_thread_starts_on_device_0(node, fixed):
    """pytorch/pytorch#58626"""
    script = node.script(f"""
        import os, threading, minicuda as cuda
        rank = int(os.environ["LOCAL_RANK"])
        def pin_memory_loop():
            if {fixed}:
                cuda.set_device(rank)
            for batch in range(50):
                cuda.free_pinned(cuda.alloc_pinned(8 * cuda.MiB))  # stray
        cuda.set_device(rank)
        cuda.alloc(cuda.GiB)
        pinner = threading.Thread(target=pin_memory_loop)
        pinner.start()
        cuda.launch(200)
        pinner.join()
    """)
    node.ranks(script)
    if fixed:
        assert node.report().problems == []
    else:
        assert only_stray(node, "thread-default-device", script)["ranks"] == [1, 2, 3]


def test_a_native_watchdog_thread_is_named_with_its_library(node):
    """meta-pytorch/torchcomms#777"""
    source = """
        #define _GNU_SOURCE
        #include <pthread.h>
        #include "driver.h"
        void *watch_for_timeouts(void *unused) {
            pthread_setname_np(pthread_self(), "comms_watchdog");
            use_device(0);
            return unused;
        }
        void start_watchdog(void) {
            pthread_t thread;
            CHECK(pthread_create(&thread, NULL, watch_for_timeouts, NULL));
            CHECK(pthread_join(thread, NULL));
        }
    """
    library = node.compile(node.write("comms.c", source), "-shared")
    node.ranks(f"""
        import ctypes, os, minicuda as cuda
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
        ctypes.CDLL("{library}").start_watchdog()
        cuda.alloc(cuda.GiB)
        cuda.launch(200)
    """)
    finding = only_stray(node, "thread-default-device")
    assert finding["ranks"] == [1, 2, 3]
    assert finding["site"]["function"] == "watch_for_timeouts"
    text = node.report_text()
    assert "comms_watchdog" in text
    assert "libcomms.so" in text


@pytest.mark.torch
def test_safetensors_loads_to_cuda_with_no_index(node):
    """huggingface/lerobot#4042"""
    script = node.script("""
        import torch, torch.multiprocessing as mp
        from safetensors.torch import load_file, save_file
        save_file(torch.nn.Linear(2048, 2048).state_dict(), "policy.safetensors")
        def train(rank):
            torch.cuda.set_device(rank)
            policy = torch.nn.Linear(2048, 2048).cuda()
            policy.load_state_dict(load_file("policy.safetensors", device="cuda"))  # stray
            for step in range(20):
                policy(torch.ones(8, 2048, device="cuda"))
        mp.start_processes(train, nprocs=3, start_method="fork")
    """)
    node.configure(gpus=3)
    node.python(script)
    finding = only_stray(node, "checkpoint-load", script)
    assert finding["ranks"] == [1, 2]
    assert "device=" in finding["fix"]


def test_a_servers_tokenizer_and_helpers_each_open_a_context(node):
    """sgl-project/sglang#40072"""
    script = node.script("""
        import multiprocessing, minicuda as cuda
        def scheduler(gpu, everyone):
            cuda.set_device(gpu)
            cuda.alloc(8 * cuda.GiB)
            cuda.launch(500)
            everyone.wait()
        def helper(everyone):
            cuda.mem_info()  # stray
            everyone.wait()
        if __name__ == "__main__":
            spawn = multiprocessing.get_context("spawn")
            everyone = spawn.Barrier(4)
            workers = [spawn.Process(target=scheduler, args=(gpu, everyone)) for gpu in (0, 1)]
            helpers = [spawn.Process(target=helper, args=(everyone,)) for _ in range(2)]
            for process in workers + helpers:
                process.start()
            print(*sorted(process.pid for process in helpers))
            for process in workers + helpers:
                process.join()
    """)
    job = node.python(script)
    finding = only_stray(node, "helper-process", script)
    assert finding["pids"] == [int(pid) for pid in job.stdout.split()]
    assert [p["role"] for p in node.report()["processes"]] == ["rank", "rank", "helper", "helper"]


@pytest.mark.parametrize("ranks", [0, 2], ids=["one-process", "two-ranks"])
def test_each_loader_worker_initialises_the_gpu(node, ranks):
    """google/grain#820. The workers inherit their rank's variables, and put a constant on GPU 0."""
    script = node.script("""
        import multiprocessing, os, minicuda as cuda
        def read_batches(queue):
            cuda.alloc(2 * cuda.MiB)  # stray
            cuda.launch(2)
            queue.put(os.getpid())
        if __name__ == "__main__":
            cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
            cuda.alloc(4 * cuda.GiB)
            spawn = multiprocessing.get_context("spawn")
            queue = spawn.SimpleQueue()
            for _ in range(3):
                spawn.Process(target=read_batches, args=(queue,)).start()
            for _ in range(3):
                print(queue.get())
                cuda.launch(100)
    """)
    jobs = node.ranks(script, nproc=ranks) if ranks else [node.python(script)]
    workers = sorted(int(pid) for job in jobs for pid in job.stdout.split())
    assert only_stray(node, "helper-process", script)["pids"] == workers
    assert all(node.report().process(pid=pid)["rank"] is None for pid in workers)


def test_a_loop_over_all_gpus_is_not_told_to_set_the_device_first(node):
    source = """
        import os, minicuda as cuda
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
        cuda.launch(100)
        for gpu in range(4):
            with cuda.device(gpu):
                cuda.mem_info()
    """
    node.ranks(source)
    findings = node.report().findings("stray-context")
    assert sorted(finding["gpu"] for finding in findings) == sorted(map(node.uuid, range(4)))
    assert all("NVML" in finding["fix"] for finding in findings)


def test_a_launcher_with_a_context_is_not_told_to_hide_the_gpus_from_its_ranks(node):
    train = node.script("""
        import os, minicuda as cuda
        cuda.set_device(int(os.environ["LOCAL_RANK"]))
        cuda.launch(100)
    """)
    node.python(f"""
        import os, subprocess, sys, minicuda as cuda
        cuda.mem_info()
        ranks = []
        for rank in "01":
            os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
            ranks.append(subprocess.Popen([sys.executable, "{train}"]))
        sys.exit(max([rank.wait() for rank in ranks]))
    """)
    finding = node.report().finding("stray-context")
    assert finding["cause"] == "helper-process"
    assert "CUDA_VISIBLE_DEVICES" not in finding["fix"]
