"""Healthy jobs on the libraries that users run. None gets a warning, and each matches the books."""

import pytest

from harness import MiB, line_of, thorough, wait_until
from harness.fork_server import forked_python
from harness.ranks import nccl_job

pytestmark = pytest.mark.torch


def healthy(node, workers):
    report, books = node.report(), node.books()
    assert report.problems == []
    assert report["run"]["outcome"] == "finished"
    assert report["coverage"]["complete"]
    report.assert_matches(books)
    homes = [p["home_gpus"] for p in report["processes"] if p["role"] in ("rank", "main")]
    assert homes == [[gpu.uuid] for gpu in books.gpus[:workers]]
    return report


def test_a_resnet_under_ddp_with_cudnn_benchmark(node):
    source = """
        import torchvision
        def main(rank):
            join(rank)
            torch.backends.cudnn.benchmark = True
            model = DistributedDataParallel(torchvision.models.resnet50().cuda())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            for step in range(12):
                images = torch.randn(32, 3, 224, 224, device="cuda")
                labels = torch.zeros(32, dtype=torch.long, device="cuda")
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
                optimizer.zero_grad()
        """
    forked_python(node, nccl_job(node, 2, source))
    healthy(node, 2)


@pytest.mark.parametrize("benchmark", [False, True], ids=["heuristics", "benchmark"])
def test_workspaces_that_cudnn_does_without_are_a_note(node, benchmark):
    """PyTorch catches the refusal of a workspace, and goes on with a smaller one or none."""
    script = node.script(f"""
        import torch
        torch.backends.cudnn.benchmark = {benchmark}
        # The search is told what the GPU has free, and not what the process may take.
        torch.cuda.set_per_process_memory_fraction(0.2)
        layer = torch.nn.Conv2d(64, 64, 3, padding=1).cuda()
        images = torch.randn(256, 64, 128, 128, device="cuda")
        with torch.no_grad():
            for step in range(10):
                layer(images)  # refused
    """)
    forked_python(node.configure(gpus=1), script)
    finding = healthy(node, 1).finding("out-of-memory")
    assert (finding["severity"], finding["site"]["line"]) == ("note", line_of(script, "refused"))
    assert finding["bytes"] >= 2048 * MiB


def test_attention_through_cudnn(node):
    script = node.script("""
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel
        query = torch.randn(8, 16, 1024, 64, device="cuda", dtype=torch.half, requires_grad=True)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            for step in range(10):
                result = torch.nn.functional.scaled_dot_product_attention(query, query, query)
                assert "Cudnn" in result.grad_fn.name()
                result.sum().backward()
    """)
    forked_python(node.configure(gpus=1), script)
    healthy(node, 1)


def test_a_hugging_face_trainer_on_two_ranks(node):
    script = node.script("""
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
        config = LlamaConfig(
            vocab_size=4096, hidden_size=256, intermediate_size=1024, num_hidden_layers=2,
            num_attention_heads=4, use_cache=False,
        )
        texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4096, (256, 128))]
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=8, max_steps=16, bf16=True, logging_steps=4,
            eval_strategy="steps", eval_steps=8, save_steps=16, report_to=[], disable_tqdm=True,
        )
        model = LlamaForCausalLM(config)
        Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:32]).train()
        assert torch.distributed.get_backend() == "nccl"
    """)
    node.configure(gpus=2).torchrun(script, nproc=2, env={"HF_HOME": node.dir, "HF_HUB_OFFLINE": 1})
    healthy(node, 2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_fsdp2_with_a_distributed_checkpoint_as_its_last_act(node, ranks):
    source = """
        import torch.distributed.checkpoint as checkpoint
        from torch.distributed.fsdp import fully_shard
        def main(rank):
            join(rank)
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).cuda()
            for part in (*model, model):
                fully_shard(part)
            optimizer = torch.optim.AdamW(model.parameters())
            for step in range(12):
                model(torch.randn(64, 1024, device="cuda")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            checkpoint.save({"model": model.state_dict()}, checkpoint_id="saved")
        """
    forked_python(node, nccl_job(node, ranks, source))
    assert (node.dir / "saved/.metadata").exists()
    healthy(node, ranks)


@pytest.mark.thorough
def test_lightning_on_two_gpus(node):
    node.configure(gpus=2).python("""
        import torch, lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1024, 1024)
            def training_step(self, batch):
                assert torch.distributed.get_backend() == "nccl"
                loss = self.layer(batch).sum()
                self.log("loss", loss, sync_dist=True, on_epoch=True)
                return loss
            def validation_step(self, batch):
                self.log("validation", self.layer(batch).sum(), sync_dist=True)
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        data = torch.utils.data.DataLoader(torch.ones(320, 1024), 8)
        trainer = lightning.Trainer(devices=2, max_epochs=2, enable_progress_bar=False)
        trainer.fit(Model(), data, data)
    """)
    # The first rank does not wait for the second.
    wait_until(lambda: all(p["end"] != "running" for p in node.report()["processes"]))
    healthy(node, 2)


COMPILED = """
    import torch
    from torch import nn
    model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.LayerNorm(4096), nn.Linear(4096, 8))
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    compiled = torch.compile(model, mode={mode!r})
    for step in range(20):
        compiled(torch.randn({rows}, 1024, device="cuda")).sum().backward()  # step
        optimizer.step()
        optimizer.zero_grad()
"""


def compiling(node):
    cache = node.dir.with_name(f"{node.dir.name}-cache")
    return {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_HOME": cache}


@pytest.mark.parametrize("mode", ["default", thorough("reduce-overhead")])
def test_a_compiled_model(node, mode):
    script = node.script(COMPILED.format(mode=mode, rows=4096))
    forked_python(node.configure(gpus=1, module_mb=1), script, env=compiling(node))
    report = healthy(node, 1)
    files = {line.get("file", "") for line in node.trace() if line["ev"] == "frame"}
    assert any(file.startswith(str(compiling(node)["TORCHINDUCTOR_CACHE_DIR"])) for file in files)
    largest = report["top_sites"][0]["site"]
    assert (largest["file"], largest["line"]) == (str(script), line_of(script, "step"))
    assert "current_callable" not in node.report_text()


def test_a_refusal_in_a_compiled_backward_pass_names_the_users_line(node):
    script = node.script("""
        import torch
        layers = (torch.nn.Linear(16384, 16384, device="cuda") for _ in range(3))
        model = torch.compile(torch.nn.Sequential(*layers, torch.nn.GELU()))
        loss = model(torch.randn(8, 16384, device="cuda")).sum()
        loss.backward()  # refused
    """)
    forked_python(node.configure(gpus=1, memory_mb=5120), script, env=compiling(node), status=1)
    site = node.report().finding("out-of-memory")["site"]
    assert (site["file"], site["line"]) == (str(script), line_of(script, "refused"))
    assert "-cache/" not in node.report_text()


def test_a_triton_kernel_that_cannot_be_loaded(node):
    script = node.script(COMPILED.format(mode="default", rows=64))
    node.configure(gpus=1, refuse=["cuModuleLoad", "cuModuleLoadData"])
    assert "out of memory" in forked_python(node, script, env=compiling(node), status=1).stderr
    finding = node.report().finding("out-of-memory")
    assert (finding["severity"], finding["bytes"]) == ("error", None)
    assert (finding["site"]["file"], finding["site"]["line"]) == (
        str(script),
        line_of(script, "step"),
    )


def test_a_graphed_step(node):
    source = """
        def main(rank):
            join(rank)
            model = torch.nn.Linear(4096, 4096).cuda()
            optimizer = torch.optim.Adam(model.parameters(), capturable=True)
            batch = torch.randn(1024, 4096, device="cuda")
            def step():
                optimizer.zero_grad()
                model(batch).sum().backward()
                dist.all_reduce(model.weight.grad)
                optimizer.step()
            with torch.cuda.stream(torch.cuda.Stream()):
                step()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                step()
            for _ in range(100):
                graph.replay()
        """
    forked_python(node.configure(module_mb=1), nccl_job(node, 2, source))
    report, books = healthy(node, 2), node.books()
    rank = report.process(rank=0)
    assert rank["gpus"][0]["launches"] == books.account(rank["pid"], 0).launches > 100
