"""Findings that name what keeps the memory. Each fix is tried: the fixed twin must be quiet."""

import textwrap

import pytest

from harness import GiB, MiB, line_of
from harness.fork_server import forked_python

from .support import detail

pytestmark = pytest.mark.torch

PRELUDE = """
import functools, gc, sys, threading
import torch
from torch import nn

def network(width=2048, depth=4):
    with torch.device("cuda"):
        pairs = [(nn.Linear(width, width), nn.ReLU()) for _ in range(depth)]
    return nn.Sequential(*sum(pairs, ()))

def batch(mebibytes, width=2048):
    return torch.empty((mebibytes << 18) // width, width, device="cuda")
"""


@pytest.fixture(autouse=True)
def one_gpu(node):
    node.configure(gpus=1, memory_mb=4096)


def job(node, source):
    return node.script(PRELUDE + textwrap.dedent(source))


def failure(node, script):
    assert "OutOfMemoryError" in forked_python(node, script, status=1).stderr
    finding = node.report().finding("out-of-memory")
    assert finding["severity"] == "error"
    return finding


def code(finding):
    return textwrap.dedent(finding["fix"].partition("\n")[2]).strip()


def assert_fixed(node, script, edit):
    """Changes the line marked `# blame`. The job then ends well, and with no warning."""
    lines, place = script.read_text().split("\n"), line_of(script, "blame") - 1
    text = lines[place].lstrip()
    lines[place] = textwrap.indent(edit(text), lines[place].removesuffix(text))
    node.trace_dir = node.dir / "fixed"
    forked_python(node, node.write("fixed.py", "\n".join(lines)), env={"GPUWATCH_CENSUS": "peaks"})
    assert node.report().problems == []


LEAKS = {
    "a total": ("total", "graph", """
        def evaluate(model):
            total = 0
            for step in range(80):
                loss = model(batch(32)).mean()
                total += loss  # blame
        evaluate(network())
    """),
    "a list of embeddings": ("vectors[*]", "graph", """
        encoder, vectors = network(), []
        for step in range(80):
            vectors.append(encoder(batch(32)).mean(0))  # blame
    """),
    "an attribute, through a method": ("meter.values['loss'][*]", "graph", """
        class Meter:
            def __init__(self):
                self.values = {"loss": [], "steps": 0}
            def record(self, loss):
                self.values["loss"].append(loss)  # blame
        def main():
            model, meter = network(), Meter()
            for step in range(80):
                meter.record(model(batch(32)).mean())
        main()
    """),
    "a meter in a dictionary": ("meters[*].sum", "graph", """
        class Average:
            def __init__(self):
                self.sum = 0
            def update(self, value, count):
                self.sum += value * count  # blame
        model, meters = network(), {"val/loss": Average()}
        for step in range(80):
            meters["val/loss"].update(model(batch(32)).mean(), 4)
    """),
    "a hook's store": ("seen[*]", "reference", """
        model, seen = network(), []
        def remember(module, inputs, output):
            seen.append(output.detach())  # blame
        model[2].register_forward_hook(remember)
        for step in range(60):
            model(batch(64)).mean().backward()
    """),
}  # fmt: skip


@pytest.mark.parametrize("leak", LEAKS)
def test_a_leak_is_blamed_on_the_line_that_stores_it(node, leak):
    name, through, source = LEAKS[leak]
    script = job(node, source)

    finding = failure(node, script)

    assert finding["cause"] == "growth"
    assert (finding["holder"]["name"], finding["holder"]["through"]) == (name, through)
    assert finding["holder"]["bytes"] > 1.5 * GiB
    assert f"`{name}`" in finding["summary"]
    assert finding["culprit_site"]["line"] == line_of(script, "blame")
    assert_fixed(node, script, lambda _: code(finding))


def test_a_recurrent_state_that_is_never_detached(node):
    source = """
        cell, state = network(), batch(16)
        for step in range(100):
            state = cell(state + batch(16))  # blame
            state.mean().backward(retain_graph=True)
    """
    script = job(node, source)

    finding = failure(node, script)

    assert (finding["cause"], finding["holder"]["name"]) == ("growth", "state")
    assert finding["culprit_site"]["line"] == line_of(script, "blame")
    assert_fixed(node, script, lambda line: f"{code(finding)}\n{line}")


def test_a_functions_cache(node):
    source = """
        @functools.cache  # blame
        def mask(length):
            return batch(64)
        model = network()
        for step in range(80):
            model(mask(step)).mean().backward()
    """
    script = job(node, source)

    finding = failure(node, script)

    assert (finding["cause"], finding["holder"]["name"]) == ("growth", "mask")
    assert finding["culprit_site"]["line"] == line_of(script, "blame")
    assert "maxsize" in finding["fix"]
    assert_fixed(node, script, lambda _: "@functools.lru_cache(maxsize=2)")


def test_finished_models_in_a_dictionary(node):
    source = """
        def train():
            model = network(depth=6)
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(5):
                model(batch(8)).mean().backward()
                optimizer.step()
            return model, optimizer
        trials = {}
        for seed in range(20):
            trials[seed] = train()  # blame
            print(seed)
    """
    script = job(node, source)

    finding = failure(node, script)

    assert (finding["cause"], finding["holder"]["name"]) == ("growth", "trials[*]")
    assert finding["culprit_site"]["line"] == line_of(script, "blame")
    # Each has weights, gradients and two moments.
    assert f"gathered {finding['holder']['bytes'] // (4 * 96 * MiB)} models" in finding["summary"]
    assert_fixed(node, script, lambda _: "trials[seed] = len(train())")


def stale(node, script, name, through, mebibytes):
    finding = failure(node, script)
    assert finding["cause"] == "stale-reference"
    assert (finding["holder"]["name"], finding["holder"]["through"]) == (name, through)
    assert finding["holder"]["bytes"] / MiB == pytest.approx(mebibytes, rel=0.05)
    return finding


def test_the_last_passs_result(node):
    source = """
        model = network(depth=12)
        for step in range(5):
            output = model(batch(160))  # blame
    """
    script = job(node, source)

    # The input, and what each ReLU gave.
    finding = stale(node, script, "output", "graph", 12 * 160)

    assert finding["culprit_site"]["line"] == line_of(script, "blame")
    assert_fixed(node, script, lambda line: f"{code(finding)}\n{line}")


def test_a_retry_inside_the_except_block(node):
    source = """
        def attempt(size):
            parts = [batch(size) for _ in range(3)]
            return batch(size)
        try:
            attempt(1100)
        except torch.OutOfMemoryError:
            attempt(500); sys.exit()  # blame
        attempt(500)
    """
    script = job(node, source)

    finding = stale(node, script, "sys.exc_info()", "exception", 3300)

    assert "try again after it" in finding["fix"]
    assert_fixed(node, script, lambda _: "pass")


def test_a_cycle_that_awaits_collection(node):
    source = """
        class Server:
            def __init__(self):
                self.weights = batch(2000)
                self.queue = Queue(self)
        class Queue:
            def __init__(self, server):
                self.server = server
        server = Server()
        gc.collect()
        del server
        server = Server()  # blame
    """
    script = job(node, source)

    finding = stale(node, script, "Server", "cycle", 2000)

    assert "`Server` and `Queue`" in finding["summary"]
    assert_fixed(node, script, lambda line: f"{code(finding)}\n{line}")


def test_what_something_else_still_uses_is_not_stale(node):
    source = """
        def attempt():
            kept.append(scratch := batch(2000))
            raise ValueError
        kept = []
        try:
            attempt()
        except ValueError:
            result = kept[0]
            result = batch(2000)
    """

    finding = failure(node, job(node, source))

    assert (finding["cause"], finding["holder"]["name"]) == ("working-set", "kept[*]")


@pytest.mark.parametrize("indent", ["", "def main():\n"], ids=["global", "closure"])
def test_a_variable_that_the_callee_reads_is_not_stale(node, indent):
    body = "x = batch(1300)\ndef twice(): return x + 1, x + 2\nx = twice()\n"
    source = f"{indent}{textwrap.indent(body, '    ')}main()" if indent else body

    finding = failure(node, job(node, source))

    assert finding["cause"] == "working-set"


def test_tensors_inside_the_items_of_a_container(node):
    source = """
        import dataclasses
        @dataclasses.dataclass
        class Transition:
            choice: torch.Tensor
        policy, replay = network(), []
        for step in range(80):
            transition = Transition(policy(batch(32)).mean(0))
            replay.append(transition)  # blame
    """
    script = job(node, source)

    finding = failure(node, script)

    assert finding["holder"]["name"] == "replay[*].choice"
    assert finding["culprit_site"]["line"] == line_of(script, "blame")
    # `transition.detach()` would not run.
    assert finding["fix"] == "call .detach() on what goes into replay"


SHELL = """
    from IPython.core.interactiveshell import InteractiveShell
    shell = InteractiveShell.instance(user_ns={{"batch": batch, "network": network}})
    shell.run_line_magic("xmode", "Minimal")
    def cell(text):
        return shell.run_cell(text, store_history=True).success
    cell("def work(size):\\n    parts = [batch(size) for _ in range(3)]\\n    batch(size)")
    {earlier}
    pass  # blame
    sys.exit(0 if cell("work(500)") else "OutOfMemoryError")
"""


@pytest.mark.parametrize(
    ("earlier", "name", "through"),
    [
        ('cell("work(1100)")', "sys.last_traceback", "exception"),
        ('cell("model = network(8192, 12)\\nmodel"); cell("del model")', "Out[*]", "reference"),
    ],
    ids=["the last error", "an earlier cell's value"],
)
def test_a_notebooks_history(node, earlier, name, through):
    script = job(node, SHELL.format(earlier=earlier))

    finding = stale(node, script, name, through, 3300 if through == "exception" else 12 * 256)

    assert_fixed(node, script, lambda _: f"assert cell({code(finding)!r})")


def test_a_teacher_that_records_gradients(node):
    source = """
        student, teacher = network(depth=2), network(depth=24)
        optimizer = torch.optim.Adam(student.parameters())
        for step in range(3):
            inputs = batch(160)
            target = teacher(inputs).detach()  # blame
            (student(inputs) - target).mean().backward()
            optimizer.step()
    """
    script = job(node, source)

    finding = failure(node, script)

    assert (finding["cause"], finding["holder"]["name"]) == ("retained-activations", "teacher(...)")
    assert_fixed(node, script, lambda _: code(finding))


def test_a_servers_cache_when_its_worker_is_refused(node):
    source = """
        class Service:
            def __init__(self):
                self.cache = {}
            def serve(self):
                for request in range(100):
                    self.cache[request] = batch(64).relu()  # blame
        service = Service()
        threading.excepthook = lambda failed: print(failed.exc_type, file=sys.stderr)
        worker = threading.Thread(target=service.serve)
        worker.start()
        worker.join()
        sys.exit(1)
    """
    script = job(node, source)

    finding = failure(node, script)

    assert finding["holder"]["name"] == "service.cache[*]"
    assert finding["culprit_site"]["line"] == line_of(script, "blame")


SLOW_LEAK = """
    model, kept = network(), []
    for step in range(40):
        output = model(batch(8))
        output.mean().backward()
        kept.append(output.detach())  # blame
"""


def test_at_peaks_a_slow_leak_is_named_without_a_failure(node):
    script = job(node, SLOW_LEAK)

    forked_python(node, script, env={"GPUWATCH_CENSUS": "peaks"})

    report = node.report()
    finding = report.finding("memory-growth")
    assert finding["holder"]["name"] == "kept[*]"
    assert "`kept[*]`" in finding["summary"]
    assert finding["culprit_site"]["line"] == line_of(script, "blame")
    assert {census["trigger"] for census in report["censuses"]} == {"peak"}


def test_a_leak_without_a_census_says_how_to_get_one(node):
    forked_python(node, job(node, SLOW_LEAK))

    report = node.report()
    assert (report["censuses"], report.finding("memory-growth")["holder"]) == ([], None)
    assert "GPUWATCH_CENSUS=peaks" in detail(report.finding("memory-growth"), "note")


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"GPUWATCH_CENSUS": "off"}, "GPUWATCH_CENSUS is off"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, "cudaMallocAsync"),
    ],
    ids=["off", "cudaMallocAsync"],
)
def test_a_refusal_without_a_census_says_why(node, env, reason):
    node.python(job(node, "kept = batch(2000); batch(2000)"), env=env, status=1)

    finding = node.report().finding("out-of-memory")
    assert finding["holder"] is None
    assert "could not look" in detail(finding, "note")
    assert reason in detail(finding, "note")


def test_a_program_that_never_trains_is_told_to_turn_gradients_off(node):
    script = job(node, "predictions = network(depth=40)(batch(128))  # blame")

    # All the code that runs must be the program's own, so it is not forked from a server.
    node.python(script, status=1)

    assert "torch.no_grad()" in node.report().finding("out-of-memory")["fix"]
    assert_fixed(node, script, lambda line: f"with torch.no_grad():\n    {line}")


def test_a_key_is_not_taken_for_a_variable_of_its_name(node):
    script = job(
        node,
        """
        for m in range(3):
            pass
        tables = {"m": [batch(1024) for _ in range(3)], "steps": 0}
        batch(1024)
        """,
    )
    holder = failure(node, script)["holder"]
    assert (holder["name"], holder["site"]) == ("tables['m'][*]", None)


def test_an_object_that_has_tensors_is_not_given_a_tensors_method(node):
    script = job(
        node,
        """
        import dataclasses
        @dataclasses.dataclass
        class Record:
            outputs: list
        model, records = network(), []
        for step in range(200):
            output = model(batch(32)).detach()
            records.append(Record([output]))  # blame
        """,
    )
    finding = failure(node, script)
    assert finding["holder"]["name"] == "records[*].outputs[*]"
    assert finding["holder"]["site"]["line"] == line_of(script, "blame")
    assert code(finding) == ""
