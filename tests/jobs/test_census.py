"""The census under frameworks and on real models, against their shapes and PyTorch's MemTracker."""

import json
import os

import pytest

from harness import ROOT, MiB, line_of, need, thorough, torch_python
from harness.ranks import nccl_job

pytestmark = pytest.mark.torch


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


def assert_adds_up(census, named=0.95):
    assert census["complete"]
    assert sum(census["roles"].values()) == census["tensor_bytes"]
    assert sum(holder["bytes"] for holder in census["holders"]) == census["named_bytes"]
    assert census["named_bytes"] >= named * census["tensor_bytes"]


def check_roles(node, model, env=None):
    done = node.configure(gpus=1).python(ROOT / "tests/programs/roles.py", model, env=env)

    truth = json.loads(done.stdout)
    forward, backward = node.report()["censuses"]
    for census, expected in ((forward, truth["forward"]), (backward, truth["backward"])):
        assert_adds_up(census)
        for role in ("weights", "gradients", "optimizer"):
            assert census["roles"][role] == pytest.approx(expected[role], rel=0.02), role
    assert forward["roles"]["activations"] == pytest.approx(truth["forward"]["activations"], 0.05)
    assert min(backward["roles"][role] for role in ("weights", "gradients", "optimizer")) > 0
    return truth["version"]


@pytest.mark.parametrize("model", ["gpt2", "resnet", *map(thorough, ["llama", "bert", "vit"])])
def test_roles_agree_with_memtracker(node, model):
    check_roles(node, model)


@pytest.mark.thorough
def test_roles_on_an_older_pytorch(node):
    older = need("torch-2.11")
    libraries = torch_python().parent.parent.glob("lib/*/site-packages/nvidia/*/lib")
    usual = node.env()
    env = {
        "PYTHONPATH": os.pathsep.join([str(older), usual["PYTHONPATH"]]),
        "LD_LIBRARY_PATH": os.pathsep.join([usual["LD_LIBRARY_PATH"], *map(str, libraries)]),
    }

    assert check_roles(node, "encoder", env).startswith("2.11.")


def test_modules_frozen_weights_and_copies(node):
    source = """
        import copy, torch
        from torch import nn
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up = nn.Linear(1024, 4096, bias=False)
                self.down = nn.Linear(4096, 1024, bias=False)
            def forward(self, x):
                wide = self.up(x)
                return self.down(wide)
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem = nn.Embedding(2048, 1024).requires_grad_(False)
                self.blocks = nn.ModuleList(Block() for _ in range(6))
            def forward(self, x):
                x = self.stem(x)
                for block in self.blocks:
                    x = block(x)
                return x, torch.empty(1 << 40, device="cuda")
        model = Model().cuda()
        average = copy.deepcopy(model).requires_grad_(False)
        model(torch.zeros(8192, dtype=torch.long, device="cuda"))
    """
    node.configure(gpus=1).python(source, status=1)

    [census] = node.report()["censuses"]
    modules = by_name(census["modules"])
    sizes = {
        name: (one["weights"] / MiB, one["activations"] / MiB) for name, one in modules.items()
    }
    assert sizes["model.blocks.*.up"] == (6 * 16, pytest.approx(6 * 128, abs=40))
    assert sizes["model.blocks.*.down"] == (6 * 16, 6 * 32)
    assert (sizes["model.stem"], sizes["average.blocks.*.up"]) == ((8, 32), (6 * 16, 0))
    trained = {name for name, one in modules.items() if one["weights"] and not one["frozen"]}
    assert trained == {"model.blocks.*.up", "model.blocks.*.down"}
    assert (modules["average.stem"]["copy_of"], modules["model.stem"]["copy_of"]) == ("model", None)
    for name in ("text", "markdown", "html", "perfetto"):
        assert "model.blocks.*.up" in node.report_text("--format", name).replace("\\", "")


def test_a_refusal_on_autograds_thread(node):
    source = """
        import torch
        with torch.device("cuda"):
            model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, False) for _ in range(9)))
        model(torch.empty(8, 8192, device="cuda")).sum().backward()
    """
    node.configure(gpus=1, memory_mb=4096).python(source, status=1)

    [census] = node.report()["censuses"]
    assert_adds_up(census)
    assert census["roles"]["weights"] == 9 * 256 * MiB
    # Five more matrices fit beside the context.
    assert census["roles"]["gradients"] == 5 * 256 * MiB


WRAPPED = """
    from torch.distributed.fsdp import fully_shard
    def main(rank):
        join(rank)
        with torch.device("cuda"):
            model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, False) for _ in range(4)))
        {wrap}
        optimizer, kept = torch.optim.Adam(model.parameters()), []
        for step in range(3):
            optimizer.zero_grad()
            model(torch.empty(64, 4096, device="cuda")).sum().backward()
            optimizer.step()
        try:
            torch.empty(1 << 40, device="cuda")
        except torch.OutOfMemoryError:
            pass
"""


@pytest.mark.parametrize(
    ("wrap", "mebibytes"),
    [
        ("model = DistributedDataParallel(model)", 256),
        ("[fully_shard(part) for part in [*model, model]]", 128),
    ],
    ids=["DDP", "FSDP2"],
)
def test_each_rank_of_a_distributed_model(node, wrap, mebibytes):
    node.python(nccl_job(node, 2, WRAPPED.format(wrap=wrap)))

    censuses = node.report()["censuses"]
    assert sorted(census["rank"] for census in censuses) == [0, 1]
    for census in censuses:
        assert_adds_up(census)
        roles = [census["roles"][role] / MiB for role in ("weights", "gradients", "optimizer")]
        assert roles == [mebibytes, mebibytes, 2 * mebibytes]
        assert {one["sharded"] for one in census["modules"] if one["weights"]} == {"shard" in wrap}
        if "Distributed" in wrap:
            assert by_name(census["holders"])["model.reducer"]["bytes"] == 256 * MiB


@pytest.mark.thorough
def test_a_compiled_model(node):
    source = """
        import torch
        with torch.device("cuda"):
            layers = [m for _ in range(4) for m in (torch.nn.Linear(2048, 2048), torch.nn.GELU())]
        model = torch.compile(torch.nn.Sequential(*layers), backend="aot_eager")
        losses = []
        for step in range(100):
            losses.append(model(torch.empty(4096, 2048, device="cuda")).mean())  # blame
    """
    script = node.configure(gpus=1, memory_mb=4096).script(source)
    node.python(script, status=1)

    report = node.report()
    finding = report.finding("out-of-memory")
    assert_adds_up(report["censuses"][0])
    assert (finding["cause"], finding["holder"]["name"]) == ("growth", "losses[*]")
    assert finding["culprit_site"]["line"] == line_of(script, "blame")


@pytest.mark.thorough
def test_lightning(node):
    source = """
        import lightning, torch
        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net, self.outputs = torch.nn.Linear(2048, 2048), []
            def training_step(self, batch, number):
                output = self.net(torch.empty(8192, 2048, device="cuda"))
                self.outputs.append(output.detach())  # blame
                return output.mean()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        trainer = lightning.Trainer(max_epochs=1, barebones=True, devices=1)
        trainer.fit(Task(), torch.utils.data.DataLoader(range(100)))
    """
    script = node.configure(gpus=1, memory_mb=4096).script(source)
    node.python(script, status=1)

    report = node.report()
    finding = report.finding("out-of-memory")
    assert_adds_up(report["censuses"][0])
    name = "trainer.lightning_module.outputs[*]"
    assert (finding["cause"], finding["holder"]["name"]) == ("growth", name)
    assert finding["culprit_site"]["line"] == line_of(script, "blame")
    assert report["censuses"][0]["roles"]["optimizer"] == pytest.approx(32 * MiB, rel=0.01)
