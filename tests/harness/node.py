"""One simulated machine in a temporary folder, and the commands that run on it."""

import functools
import itertools
import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import devenv

from .books import Books
from .process import PATIENCE, Process
from .report import Json, Report

LIBRARY = devenv.RELEASE / "libgpuwatch.so"
REPORT = devenv.RELEASE / "gpuwatch-report"
GPUWATCH = devenv.RELEASE / "gpuwatch"
STARTUP = devenv.ROOT / "tests/programs/startup"

# Each is the variable GPUSIM_<NAME> of cuda-stubs/core/src/config.rs.
SETTINGS = {
    "gpus", "memory_mb", "seed", "mig", "cap_mb", "graphics_mb", "driver_version", "log",
    "context_mb", "context_spread_mb", "context_growth_mb", "private_primary",
    "nvml", "nvml_pid_shift", "nvml_v3_bytes", "nvml_lists", "container", "hostname",
    "integrated", "mps", "overcommit",
    "reserved_mb", "total_has_reserved", "module_mb", "refuse",
    "multicast", "import_names", "multicast_names", "nccl_channels", "nccl_set_up_thread",
}  # fmt: skip

Word = str | int | Path
Env = Mapping[str, Word | None]


@functools.cache
def torch_python() -> Path:
    return devenv.venv("torch") / "bin/python"


class Node:
    """Four GPUs of 16 GiB unless configured. Commands run in `dir` and record to `trace_dir`."""

    def __init__(self, folder: Path, *, torch: bool = False) -> None:
        self.dir = folder
        self.trace_dir = folder / "trace"
        self.torch = torch
        self._settings: dict[str, Any] = {}
        self._renamer: Path | None = None
        self._processes: list[Process] = []
        self._peers: list[Node] = []
        self._numbers = itertools.count(1)
        self._state = folder / ".gpusim"
        self._state.mkdir(parents=True)
        # This makes the machine's file now, which a job under a file-size limit could not.
        self.books()

    def configure(self, **settings: Any) -> "Node":
        """Shapes the machine, as in `configure(gpus=2, memory_mb=[1024, 4096], nvml="absent")`."""
        assert settings.keys() <= SETTINGS, f"the settings are {sorted(SETTINGS)}"
        self._settings.update(settings)
        if "hostname" in settings and not self._renamer:
            self._renamer = self.compile(devenv.HOSTNAME_SOURCE, "-shared", cuda=False)
        return self

    def peer(self, **settings: Any) -> "Node":
        """Another machine like this one, with its own GPUs and name, and the same trace folder."""
        number = len(self._peers) + 1
        peer = Node(self.dir / f"node{number}", torch=self.torch)
        peer.trace_dir = self.trace_dir
        self._peers.append(peer)
        own = {"seed": number, "hostname": peer.dir.name}
        return peer.configure(**{**self._settings, **own, **settings})

    def env(self, env: Env | None = None, *, record: bool = True) -> dict[str, str]:
        """A command's whole environment. `env` has the last word, and None in it unsets."""
        full = {name: os.environ[name] for name in devenv.INHERITED if name in os.environ}
        full |= {"LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
        full |= {"GPUSIM_DIR": str(self._state), "GPUWATCH_DIR": str(self.trace_dir)}
        for name, value in self._settings.items():
            values = value if isinstance(value, list) else [value]
            words = (str(int(v) if isinstance(v, bool) else v) for v in values)
            full[f"GPUSIM_{name.upper()}"] = ",".join(words)
        preloads = [LIBRARY if record else None, self._renamer]
        if any(preloads):
            full["LD_PRELOAD"] = ":".join(str(path) for path in preloads if path)
        if record:
            assert LIBRARY.exists(), f"{LIBRARY} is not built; scripts/test builds it"
        nvml = self._settings.get("nvml") != "absent"
        full = devenv.simulator_env(full, runtime=self.torch, nvml=nvml)
        if self.torch:
            full["PYTHONPATH"] = f"{STARTUP}:{full['PYTHONPATH']}"
        return {k: str(v) for k, v in {**full, **(env or {})}.items() if v is not None}

    def write(self, name: str, text: str) -> Path:
        """Writes a file, without the indentation and first newline of a triple-quoted string."""
        path = self.dir / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).removeprefix("\n"), encoding="utf-8")
        return path

    def script(self, source: str | Path, suffix: str = ".py") -> Path:
        """A path is returned as it is; source text is written to a new file."""
        if isinstance(source, Path):
            return source
        # Commands that differ only in their numbers, started together, count as one job's ranks.
        letters = "".join(chr(ord("a") + int(digit)) for digit in str(next(self._numbers)))
        return self.write(f"program_{letters}{suffix}", source)

    def compile(self, source: str | Path, *flags: Word, cuda: bool = True) -> Path:
        """Builds C, linked to the driver if `cuda`. The flag `-shared` makes a library."""
        path = self.script(source, ".c")
        output = self.dir / (f"lib{path.stem}.so" if "-shared" in flags else path.stem)
        command = ["cc", "-O1", "-g", "-Wall", "-fPIC", "-pthread", "-o", output, path, *flags]
        command += [f"-I{devenv.ROOT}/tests/programs", "-ldl"]
        command += [f"-L{devenv.SIM}/driver", "-lcuda"] if cuda else []
        self.run(*command, record=False, env={"LD_PRELOAD": None})
        return output

    def start(
        self, *command: Word, record: bool = True, env: Env | None = None, cwd: Path | None = None
    ) -> Process:
        """Starts a command. Whatever is left of it is killed when the test ends."""
        log = self._state / f"command{next(self._numbers)}"
        words = [str(word) for word in command]
        self._processes.append(Process(words, self.env(env, record=record), cwd or self.dir, log))
        return self._processes[-1]

    def run(
        self, *command: Word, status: int | None = 0, timeout: float = PATIENCE, **options: Any
    ) -> Process:
        """Runs a command to its end, which must have this `status` unless that is None."""
        return self.start(*command, **options).wait(status, timeout)

    @property
    def interpreter(self) -> Path:
        """PyTorch's Python in a test marked `torch`, else the one that runs the tests."""
        return torch_python() if self.torch else Path(sys.executable)

    def python(self, source: str | Path, *arguments: Word, **options: Any) -> Process:
        return self.run(self.interpreter, self.script(source), *arguments, **options)

    def start_python(self, source: str | Path, *arguments: Word, **options: Any) -> Process:
        return self.start(self.interpreter, self.script(source), *arguments, **options)

    def torchrun_command(self, nproc: int, *flags: Word, port: int | None = None) -> list[Word]:
        """The words before the script. Agents of one job share a `port`."""
        assert self.torch, "mark the test with @pytest.mark.torch"
        usual = devenv.torchrun_flags(nproc, port or devenv.free_port())
        return [torch_python().with_name("torchrun"), *usual, *flags]

    def torchrun(
        self, source: str | Path, *arguments: Word, nproc: int = 4, **options: Any
    ) -> Process:
        return self.run(*self.torchrun_command(nproc), self.script(source), *arguments, **options)

    def start_ranks(
        self, source: str | Path, *arguments: Word, nproc: int = 4, **options: Any
    ) -> list[Process]:
        """Starts a script once for each rank with torchrun's variables, but without PyTorch."""
        script, extra = self.script(source), options.pop("env", {})
        job = {"WORLD_SIZE": nproc, "LOCAL_WORLD_SIZE": nproc, "GROUP_RANK": 0}
        job_env = {**job, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": devenv.free_port(), **extra}
        envs = [{"RANK": rank, "LOCAL_RANK": rank, **job_env} for rank in range(nproc)]
        return [self.start_python(script, *arguments, env=env, **options) for env in envs]

    def ranks(
        self, source: str | Path, *arguments: Word, status: int | None = 0, **options: Any
    ) -> list[Process]:
        return [rank.wait(status) for rank in self.start_ranks(source, *arguments, **options)]

    def books(self) -> Books:
        program = devenv.SIM / "bin/gpusim-books"
        env = self.env({"LD_PRELOAD": None}, record=False)
        return Books(json.loads(subprocess.check_output([program], env=env)))

    def uuid(self, gpu: int) -> str:
        return self.books().gpus[gpu].uuid

    def trace_files(self) -> list[Path]:
        return sorted(self.trace_dir.rglob("*.jsonl"))

    def traces(self) -> list[list[Json]]:
        """The lines of each trace file, but for one still being written."""
        texts = (path.read_bytes() for path in self.trace_files())
        return [[json.loads(line) for line in text.split(b"\n")[:-1]] for text in texts]

    def trace(self) -> list[Json]:
        """The lines of the only trace file."""
        traces = self.traces()
        assert len(traces) == 1, f"expected one trace: {self.trace_files()}"
        return traces[0]

    def run_report(self, *arguments: Word, status: int | None = 0) -> Process:
        """Runs gpuwatch-report with exactly these arguments."""
        return self.run(REPORT, *arguments, status=status, record=False, env={"LD_PRELOAD": None})

    def report_text(self, *arguments: Word, status: int | None = 0) -> str:
        return self.run_report(self.trace_dir, *arguments, status=status).stdout

    def report(self, *arguments: Word, status: int | None = 0) -> Report:
        """The JSON report. For any run that is over, it checks that `--redact` says the same."""

        def made(*more: Word) -> Report:
            text = self.report_text("--format", "json", *arguments, *more, status=status)
            return Report(json.loads(text))

        report = made()
        is_over = all(process["end"] in ("exited", "killed") for process in report["processes"])
        is_over &= all(process.returncode is not None for process in self._processes)
        if is_over and report.get("redacted") is False:
            assert made("--redact").diagnosis == report.diagnosis, "--redact changes a finding"
        return report

    def close(self) -> None:
        for peer in self._peers:
            peer.close()
        for process in self._processes:
            process.close()
        devenv.kill_processes_of(self._state)
