"""Set-up that the scripts and the tests share: builds, the simulator's folder, Python environments.

    devenv.py build [PACKAGE...]   build those packages, or all, and stage the simulator
    devenv.py simulator            build and stage only the simulator
    devenv.py venv NAME            install requirements/NAME.txt, and print the environment's path

Every step is skipped when it is up to date, and is safe to run twice at once.
"""

import fcntl
import filecmp
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / (os.environ.get("CARGO_TARGET_DIR") or "target")
RELEASE = TARGET / "release"
SIM = TARGET / "sim"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpuwatch"

SIM_PACKAGES = [f"sim-{path.parent.name}" for path in ROOT.glob("cuda-stubs/*/Cargo.toml")]

# The client goes in a `site-packages` folder, so that reports treat it as they treat a framework.
STAGED = {
    "driver/libcuda.so.1": RELEASE / "libsim_driver.so",
    "nvml/libnvidia-ml.so.1": RELEASE / "libsim_nvml.so",
    "runtime/libcudart.so.13": RELEASE / "libsim_runtime.so",
    "runtime/libcublas.so.13": RELEASE / "libsim_cublas.so",
    "runtime/libcublasLt.so.13": RELEASE / "libsim_cublaslt.so",
    "runtime/libcudnn.so.9": RELEASE / "libsim_cudnn.so",
    "runtime/libnccl.so.2": RELEASE / "libsim_nccl.so",
    "bin/gpusim-books": RELEASE / "gpusim-books",
    "site-packages/minicuda.py": ROOT / "cuda-stubs/python/minicuda.py",
    "startup/sitecustomize.py": ROOT / "cuda-stubs/python/sitecustomize.py",
}

COMPILE_BY_IMPORT = """
import sys
sys.dont_write_bytecode = False
import lightning, torch._dynamo, torch.distributed.run, torchvision, transformers.trainer
"""

HOSTNAME_SOURCE = ROOT / "cuda-stubs/hostname.c"

# All that a simulated job inherits: a developer's SLURM_* or CUDA_* would change what it shows.
INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "XDG_CACHE_HOME", "RUST_BACKTRACE")

# Far more than one job asks for.
MOST_PORTS_HELD = 32
_port_holders: deque[socket.socket] = deque()

DOWNLOAD_TRIES = 3


class SetupError(Exception):
    """A step failed, for a reason that the user can act on."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(*command: str | Path) -> None:
    """Runs a set-up command with its output on stderr, which leaves stdout for results."""
    try:
        status = subprocess.run(command, cwd=ROOT, stdout=2, check=False).returncode
    except FileNotFoundError:
        raise SetupError(f"{command[0]} is not installed") from None
    if status != 0:
        raise SetupError(f"`{' '.join(map(str, command))}` failed with status {status}")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def is_installed(folder: Path, recipe: str) -> bool:
    stamp = folder / ".recipe"
    return stamp.exists() and stamp.read_text() == recipe


def install_once(folder: Path, recipe: str, install: Callable[[], None]) -> Path:
    """Calls `install` unless `folder` was already made, to the end, from the same recipe."""
    with locked(folder):
        if not is_installed(folder, recipe):
            install()
            (folder / ".recipe").write_text(recipe)
    return folder


def requirements(name: str) -> Path:
    return ROOT / "scripts/lib/requirements" / f"{name}.txt"


def venv_path(name: str) -> Path:
    """An environment that pins a package of its own name, as `torch` does, has its version."""
    for line in requirements(name).read_text().splitlines():
        if line.startswith(f"{name}=="):
            return CACHE / line.replace("==", "-")
    return CACHE / name


def has_venv(name: str) -> bool:
    return is_installed(venv_path(name), requirements(name).read_text())


def pip_install(python: Path, *arguments: str | Path) -> None:
    # Most modules are never imported, and compiling them all takes minutes.
    options = ["--quiet", "--disable-pip-version-check", "--no-cache-dir", "--no-compile"]
    command = (python, "-m", "pip", "install", *options, *arguments)
    # pip gives up on a download that breaks in the middle.
    for _ in range(DOWNLOAD_TRIES - 1):
        with suppress(SetupError):
            return run(*command)
        say("pip failed; trying again.")
    return run(*command)


def venv(name: str) -> Path:
    folder = venv_path(name)

    def install() -> None:
        if name == "torch":
            say("PyTorch for CUDA is about 3.3 GB to download and 6 GB on disk, once.")
        say(f"Installing {requirements(name).relative_to(ROOT)} in {folder}")
        if not (folder / "bin/pip").exists():
            run(sys.executable, "-m", "venv", folder)
        pip_install(folder / "bin/python", "--requirement", requirements(name))
        # A job in the sandbox of `gpuwatch fit` could not keep what it compiles.
        if name == "torch":
            run(folder / "bin/python", "-c", COMPILE_BY_IMPORT)

    return install_once(folder, requirements(name).read_text(), install)


def stage() -> None:
    """Copies the simulator to `target/sim` under the real names, never into a file in use."""
    with locked(SIM):
        for name, source in STAGED.items():
            staged = SIM / name
            if source.exists() and not (staged.exists() and filecmp.cmp(source, staged)):
                staged.parent.mkdir(parents=True, exist_ok=True)
                os.replace(shutil.copy2(source, f"{staged}.new"), staged)
        for_linker = SIM / "driver/libcuda.so"
        if for_linker.parent.exists() and not for_linker.is_symlink():
            for_linker.symlink_to("libcuda.so.1")


def build(packages: Sequence[str] = ()) -> None:
    which = [f"--package={package}" for package in packages] or ["--workspace"]
    run("cargo", "build", "--release", *which)
    stage()


def simulator_env(base: dict[str, str], *, runtime: bool, nvml: bool = True) -> dict[str, str]:
    """`base`, changed so that a process finds the simulated libraries."""
    env = dict(base)

    def extend(name: str, *paths: Path, first: bool = True) -> None:
        ours, theirs = [str(path) for path in paths], [env[name]] if env.get(name) else []
        env[name] = ":".join(ours + theirs if first else theirs + ours)

    extend("LD_LIBRARY_PATH", SIM / "driver", *([SIM / "nvml"] if nvml else []))
    extend("PYTHONPATH", SIM / "site-packages")
    if runtime:
        # PyTorch finds its own copies by RPATH, which only a preload overrides.
        doubles = [SIM / name for name in STAGED if name.startswith("runtime/")]
        extend("LD_PRELOAD", *doubles, first=False)
        extend("PYTHONPATH", SIM / "startup")
        env.setdefault("GLOO_SOCKET_IFNAME", "lo")
        env.setdefault("OMP_NUM_THREADS", "1")
    return env


def free_port() -> int:
    """A loopback port that stays the caller's while its launcher takes seconds to start.

    The kernel gives a bound port to no other socket that asks for any. As this one does not
    listen, a server that names the port and sets SO_REUSEADDR, as PyTorch's does, can have it.
    """
    holder = socket.socket()
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _port_holders.append(holder)
    if len(_port_holders) > MOST_PORTS_HELD:
        _port_holders.popleft().close()
    return int(holder.getsockname()[1])


def torchrun_flags(nproc: int, port: int) -> list[str]:
    """These keep a job on the loopback interface, whatever the host's name resolves to."""
    addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return [f"--nproc-per-node={nproc}", *addresses]


def kill_processes_of(state: Path) -> None:
    """Ends what still runs on the simulated machine kept in `state`.

    Orphans and torchrun's workers leave their process group, but keep the variable.
    """
    mark = f"GPUSIM_DIR={state}".encode()
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if mark in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
                os.kill(int(pid), signal.SIGKILL)


def run_main(main: Callable[[list[str]], int]) -> None:
    """Runs a script's `main`, and turns a failed step into one line."""
    try:
        if sys.version_info < (3, 11):  # noqa: UP036
            raise SetupError("Python 3.11 or later is needed")
        sys.exit(main(sys.argv[1:]))
    except SetupError as error:
        sys.exit(f"{Path(sys.argv[0]).name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["build"]:
        build(arguments[1:])
    elif arguments == ["simulator"]:
        build(SIM_PACKAGES)
    elif len(arguments) == 2 and arguments[0] == "venv" and requirements(arguments[1]).exists():
        print(venv(arguments[1]))
    else:
        say(str(__doc__))
        return 2
    return 0


if __name__ == "__main__":
    run_main(main)
