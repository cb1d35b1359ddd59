"""Contexts on the wrong GPU, as people have reported them in public bug trackers.

Where the cause is not in today's PyTorch, a few lines in `site-packages` stand in for the package.
"""

import pytest

from harness import GiB, MiB, line_of


def install(node, files):
    """Writes a stand-in package, and returns the environment in which it can be imported."""
    for name, text in files.items():
        node.write(f"site-packages/{name}", text)
    return {"PYTHONPATH": f"{node.dir}/site-packages:{node.env()['PYTHONPATH']}"}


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


def test_gpu_0_is_so_full_that_the_stray_context_is_refused(node):
    """Lightning-AI/pytorch-lightning#3016"""
    hog = """
        import sys, minicuda as cuda
        cuda.alloc(cuda.mem_info()[0] - 50 * cuda.MiB)
        print("full")
        sys.stdin.read()
    """
    colleague = node.start_python(hog, record=False).wait_for("full")
    script = node.script("""
        import minicuda as cuda
        cuda.set_device(2)
        cuda.alloc(cuda.GiB)
        cuda.launch(100)
        with cuda.device(0):  # refused
            cuda.synchronize()
    """)
    job = node.python(script, status=1)
    report = node.report()
    assert [id for id, _ in report.problems] == ["context-failed"]
    finding = report.finding("context-failed")
    assert (finding["gpu"], finding["pids"]) == (node.uuid(0), [job.pid])
    assert finding["site"]["line"] == line_of(script, "refused")
    (row,) = (r for r in finding["evidence"]["ledger"]["rows"] if r["pid"] == colleague.pid)
    assert row["bytes"] == node.books().account(colleague.pid, 0).held_bytes > 15 * GiB


def test_a_late_list_of_visible_devices_puts_two_ranks_on_one_gpu(node):
    """pytorch/pytorch#171804"""
    script = node.script("""
        import os, minicuda as cuda
        assert cuda.device_count() == 2  # initialises
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LOCAL_RANK"]
        cuda.alloc(512 * cuda.MiB)
        cuda.launch(100)
    """)
    node.configure(gpus=2).ranks(script, nproc=2)
    report = node.report()
    assert [id for id, _ in report.problems] == ["late-visible-devices", "shared-gpu"]
    late, shared = report.finding("late-visible-devices"), report.finding("shared-gpu")
    assert late["site"]["line"] == line_of(script, "initialises")
    assert (shared["gpu"], shared["ranks"]) == (node.uuid(0), [0, 1])
    assert shared["bytes"] >= 512 * MiB


def test_an_import_initialises_cuda_before_a_fork(node):
    """deepspeedai/DeepSpeed#8078"""
    probe = node.write(
        "kernels.py",
        """
        import minicuda
        HAS_GPU = minicuda.device_count() > 0  # initialises
        """,
    )
    script = node.script("""
        import multiprocessing, kernels, minicuda as cuda
        def work():
            cuda.alloc(cuda.MiB)  # calls
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()  # forks
        worker.join()
        raise SystemExit(worker.exitcode)
    """)
    node.python(script, status=1)
    report = node.report()
    assert report.problems == [("cuda-after-fork", None)]
    finding = report.finding("cuda-after-fork")
    assert finding["site"]["file"].endswith("kernels.py")
    assert finding["site"]["line"] == line_of(probe, "initialises")
    assert finding["evidence"]["fork_site"]["line"] == line_of(script, "forks")
    assert finding["evidence"]["call_site"]["line"] == line_of(script, "calls")
