"""Records the corpus in tests/corpus, which src/analysis/tests/corpus.rs replays.

NAME.toml lists the cases of tests/programs/NAME.py, or of examples/, with their right answers.
NAME.jsonl.zst has their traces, each case on a host of its name, and the sources that ran.
"""

import json
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import devenv

from .examples import Example
from .forked import Run, run_each
from .node import Node
from .process import wait_until
from .report import Json
from .support import need

FOLDER = devenv.ROOT / "tests/corpus"
PROGRAMS = sorted(path.stem for path in FOLDER.glob("*.toml"))
# Where the traces say that the checkout was.
PROJECT = "/project"


def manifest(program: str) -> Json:
    return tomllib.loads((FOLDER / f"{program}.toml").read_text())


def calls(program: str) -> dict[str, tuple[str, Json]]:
    """Each run's function and arguments. A case with a twin also has the run `CASE.fixed`."""
    whole, found = manifest(program), {}
    for name, own in whole["cases"].items():
        case = whole.get("defaults", {}) | own
        env = {"GPUSIM_MEMORY_MB": str(case["gpu_mib"]), **case.get("env", {})}
        function, given = case.get("function", name), {"env": env, **case.get("arguments", {})}
        if case.get("twin"):
            found[f"{name}.fixed"] = function, given | {"fixed": True}
            given = given | {"fixed": False}
        found[name] = function, given
    return found


def run_cases(node: Node, program: str, names: Iterable[str]) -> dict[str, Run]:
    packages = [str(need(name)) for name in manifest(program).get("extras", [])]
    env: dict[str, Any] = {"HF_HUB_OFFLINE": 1, "HF_HOME": node.dir}
    env["PYTHONPATH"] = ":".join([node.env()["PYTHONPATH"], *packages])
    chosen = {name: calls(program)[name] for name in names}
    # A package may start NVML as it is imported, which then knows only this size.
    node.configure(gpus=1, memory_mb=manifest(program)["defaults"]["gpu_mib"])
    return run_each(node, f"{program}.py", chosen, env=env, timeout=1800)


def scrubbed(lines: list[Json], case: str, node: Node) -> Iterator[str]:
    """A trace without the host, the user, the paths and the other processes of this machine."""
    header = lines[0]
    host = f"{case}/{header['host']}" if header["host"].startswith("node") else case
    pythons = [it for it in header["ancestors"] if it.get("preloaded")]
    header |= {"host": host, "boot_id": case, "uid": 1000, "user": "user", "ancestors": pythons}
    places = {
        re.escape(str(devenv.CACHE)) + r'/extras/[^/"]+': "/venv/site-packages",
        re.escape(str(devenv.venv_path("torch"))): "/venv",
        re.escape(str(node.dir)): "/job",
        re.escape(str(devenv.TARGET)): f"{PROJECT}/target",
        re.escape(str(devenv.ROOT)): PROJECT,
        re.escape(sys.base_prefix) + "/": "/usr/",
        r'/tmp/torchinductor_[^/"]+': "/tmp/torchinductor_user",
        # The other runs' arguments.
        r',"[\w.]+=\w+ \{(?:[^"\\]|\\.)*"': "",
    }
    for line in lines:
        text = json.dumps(line, separators=(",", ":"))
        for old, new in places.items():
            text = re.sub(old, new, text)
        assert f"{Path.home()}/" not in text, text
        yield text


def record_program(program: str, folder: Path) -> Iterator[str]:
    with closing(Node(folder, torch=True)) as node:
        run_cases(node, program, calls(program))
        for lines in node.traces():
            yield from scrubbed(lines, lines[0]["env"]["GPUWATCH_RUN"], node)


def all_idle(node: Node) -> bool:
    return all(it["idle_us"] for it in node.report()["processes"] if it["rank"] is not None)


def record_examples(folder: Path) -> Iterator[str]:
    for name in manifest("examples")["cases"]:
        for case, fixed in [(name, False), (f"{name}.fixed", True)]:
            example = Example(name, fixed)
            with closing(Node(folder / case, torch=True)) as node:
                if not example.entry.get("hangs"):
                    example.run(node, status=None)
                else:
                    for _, agent in example.start_on_nodes(node):
                        agent.wait_for("is waiting", count=2)
                    wait_until(partial(all_idle, node), "every rank to be idle")
                for lines in node.traces():
                    yield from scrubbed(lines, case, node)


def record(program: str) -> Path:
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        is_examples = program == "examples"
        lines = list(record_examples(folder) if is_examples else record_program(program, folder))
    files = sorted(set(re.findall(rf'"file":"{PROJECT}/([^"]+\.py)"', "".join(lines))))
    for file in files:
        text = (devenv.ROOT / file).read_text()
        lines.append(json.dumps({"ev": "source", "file": f"{PROJECT}/{file}", "text": text}))
    archive = FOLDER / f"{program}.jsonl.zst"
    command: list[str | Path] = [need("zstd"), "-19", "--quiet", "--force", "-o", archive]
    subprocess.run(command, input="\n".join([*lines, ""]), text=True, check=True)
    return archive
