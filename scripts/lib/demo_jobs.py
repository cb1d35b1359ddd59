"""Launches the demo's jobs on simulated machines, and cleans up after them."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path
from typing import Any, Self

import devenv

Command = list[str | Path]


def examples() -> dict[str, dict[str, Any]]:
    return tomllib.loads((devenv.ROOT / "examples/examples.toml").read_text())


class Demo:
    def __init__(self, traces: Path) -> None:
        traces.mkdir(parents=True, exist_ok=True)
        self.trace = Path(tempfile.mkdtemp(prefix=time.strftime("%H%M%S-"), dir=traces.resolve()))
        self._scratch = tempfile.TemporaryDirectory(prefix="gpuwatch-demo-")
        self._work = Path(self._scratch.name)
        self._started: list[subprocess.Popen[str]] = []
        self._nodes: set[Path] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for state in self._nodes:
            devenv.kill_processes_of(state)
        for process in self._started:
            process.wait()
        self._scratch.cleanup()

    def _start(
        self, command: Command, settings: dict[str, Any], *, torch: bool, node: int = 0,
        output: int = 2,
    ) -> "subprocess.Popen[str]":  # fmt: skip
        state = self._work / f"node{node}"
        self._nodes.add(state)
        env = {name: value for name, value in os.environ.items() if name in devenv.INHERITED}
        env |= {name: str(value) for name, value in settings.items()}
        env |= {"GPUSIM_DIR": str(state), "GPUSIM_SEED": str(node), "LANG": "C.UTF-8"}
        env |= {"LD_PRELOAD": str(devenv.RELEASE / "libgpuwatch.so")}
        env |= {"GPUWATCH_DIR": str(self.trace), "PYTHONUNBUFFERED": "1"}
        if node:
            renamer = self._work / "hostname.so"
            devenv.run("cc", "-shared", "-fPIC", "-o", renamer, devenv.HOSTNAME_SOURCE)
            env |= {"LD_PRELOAD": f"{env['LD_PRELOAD']}:{renamer}", "GPUSIM_HOSTNAME": state.name}
        env = devenv.simulator_env(env, runtime=torch)
        process = subprocess.Popen(command, env=env, cwd=self._work, stdout=output, text=True)
        self._started.append(process)
        return process

    def run_small_job(self, fixed: bool) -> None:
        """Four ranks with torchrun's variables, on a driver client that needs no download."""
        script = devenv.ROOT / "cuda-stubs/demo" / ("fixed" if fixed else "") / "train.py"
        devenv.say(f"Recording four ranks of {os.path.relpath(script)} on simulated GPUs")
        job = {"WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4, "MASTER_ADDR": "127.0.0.1"}
        envs = [{**job, "RANK": rank, "LOCAL_RANK": rank} for rank in range(4)]
        ranks = [self._start([sys.executable, script], env, torch=False) for env in envs]
        if any(rank.wait() for rank in ranks):
            raise devenv.SetupError("the job failed")

    def run_example(self, name: str, fixed: bool) -> None:
        """Runs it as examples.toml says. Failing is what many of them are there to do."""
        entry, folder = examples()[name], devenv.ROOT / "examples" / name
        script = folder / ("fixed" if fixed else "") / entry["script"]
        devenv.say(f"{name}{', fixed' if fixed else ''}: {entry['about']}")
        machine = {"GPUSIM_GPUS": entry["gpus"], "GPUSIM_MEMORY_MB": entry["gpu_mib"]}
        if "context_mib" in entry:
            machine["GPUSIM_CONTEXT_MB"] = entry["context_mib"]
            machine |= {"GPUSIM_CONTEXT_SPREAD_MB": 8, "GPUSIM_CONTEXT_GROWTH_MB": 6}
        if "channels" in entry:
            machine["GPUSIM_NCCL_CHANNELS"] = entry["channels"]
        output = subprocess.PIPE if entry.get("hangs") else 2

        for arguments in entry.get("runs", [[]]):
            port, agents = devenv.free_port(), []
            for node in range(entry.get("nodes", 1)):
                command = [*launcher(entry, folder, node, port), script, *arguments]
                shown = [Path(command[0]).name, *map(str, command[1:])]
                devenv.say(f"$ {shlex.join(shown).replace(f'{devenv.ROOT}/', '')}")
                agents.append(self._start(command, machine, torch=True, node=node, output=output))
            for agent in agents:
                if entry.get("hangs"):
                    wait_until_hung(agent, entry["ranks"])
                elif agent.wait() != 0:
                    devenv.say(f"The job ended with status {agent.returncode}.")

    def report(self) -> int:
        program = devenv.RELEASE / "gpuwatch-report"
        shown = [os.path.relpath(path) for path in (program, self.trace)]
        devenv.say(f"\n$ {shlex.join(shown)}\n")
        return subprocess.call([program, shown[1]])


def launcher(entry: dict[str, Any], folder: Path, node: int, port: int) -> Command:
    programs = devenv.venv_path("torch") / "bin"
    if "ranks" not in entry:
        return [programs / "python", *([folder / entry["through"]] if "through" in entry else [])]
    nodes = [f"--nnodes={entry['nodes']}", f"--node-rank={node}"] if "nodes" in entry else []
    return [programs / "torchrun", *devenv.torchrun_flags(entry["ranks"], port), *nodes]


def wait_until_hung(agent: "subprocess.Popen[str]", ranks: int) -> None:
    assert agent.stdout
    for line in agent.stdout:
        devenv.say(line.rstrip())
        ranks -= line.count("waiting")
        if ranks <= 0:
            # Long enough for the recorder to notice that the ranks stand still.
            time.sleep(3)
            return
    raise devenv.SetupError("the job ended before it reached its barrier")
