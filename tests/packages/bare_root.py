"""Bare Debian roots, and a Dockerfile's steps run in them without a container engine."""

import os
import re
import shlex
import shutil
import ssl
import subprocess
from pathlib import Path
from string import Template

import devenv

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TRUSTED = "/etc/trusted.pem"


def bootstrap(folder: Path) -> Path:
    def install():
        shutil.rmtree(folder, ignore_errors=True)
        devenv.run("debootstrap", "--variant=minbase", "bookworm", folder)
        # As in Debian's own images: syncing each unpacked file takes minutes.
        (folder / "etc/dpkg/dpkg.cfg.d/unsafe-io").write_text("force-unsafe-io\n")

    return devenv.install_once(folder, "bookworm minbase", install)


class Root:
    """Its mounts are private to each command, so none is left behind."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.read_only: dict[Path, str] = {}
        self.env = {"PATH": SYSTEM_PATH, "HOME": "/root", "DEBIAN_FRONTEND": "noninteractive"}
        self.env |= dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT", "CARGO_HTTP_CAINFO"], TRUSTED)
        devenv.run("cp", "--archive", bootstrap(devenv.CACHE / "debian"), folder)
        # It reaches the package registries as this machine does.
        for name in ("/etc/hosts", "/etc/resolv.conf"):
            shutil.copyfile(name, self.path(name))
        shutil.copyfile(ssl.get_default_verify_paths().cafile, self.path(TRUSTED))

    def path(self, inside: str) -> Path:
        return self.folder / inside.lstrip("/")

    def run(self, script: str, **env: str) -> str:
        steps = [["mount", "-t", "proc", "proc", self.path("/proc")]]
        steps += [["mount", "-t", "tmpfs", "tmpfs", self.path("/dev/shm")]]
        steps += [["mount", "-t", "devpts", "-o", "newinstance", "devpts", self.path("/dev/pts")]]
        for source, place in self.read_only.items():
            self.path(place).mkdir(parents=True, exist_ok=True)
            steps += [["mount", "--bind", "--read-only", source, self.path(place)]]
        variables = [f"{name}={value}" for name, value in (self.env | env).items()]
        steps += [["exec", "chroot", self.folder, "env", "-i", *variables, "sh", "-c", script]]
        outer = " && ".join(shlex.join(map(str, step)) for step in steps)
        return subprocess.check_output(["unshare", "--mount", "sh", "-c", outer], text=True)

    def install(self, *packages: str) -> None:
        options = "--yes --no-install-recommends"
        self.run(f"apt-get -qq update && apt-get -qq install {options} {' '.join(packages)}")


def build(dockerfile: Path, context: Path, arguments: dict[str, str], stand_in) -> Root:
    """Runs each step, and returns the last stage. `stand_in(image)` makes a stage's root."""
    stages: dict[str, Root] = {}
    root, known = None, {}
    for line in dockerfile.read_text().splitlines():
        if not line or line.startswith("#"):
            continue
        match line.split():
            case ["ARG", declared]:
                name, _, default = declared.partition("=")
                known[name] = arguments.get(name, default)
            case ["FROM", image, *naming]:
                root = stand_in(Template(image).substitute(known))
                stages[naming[-1] if naming else ""] = root
            case ["RUN", *_]:
                root.run(line.removeprefix("RUN "), **known)
            case ["ENV", setting]:
                name, _, value = setting.partition("=")
                root.env[name] = Template(value).substitute(root.env)
            case ["COPY", option, source, place] if re.fullmatch(r"--from=\w+", option):
                stage = stages[option.removeprefix("--from=")]
                shutil.copytree(stage.path(source), root.path(place))
            case ["COPY", source, place]:
                shutil.copytree(context / source, root.path(place))
            case _:
                raise AssertionError(f"this step is not understood: {line}")
    return root


def is_possible() -> bool:
    return os.geteuid() == 0 and shutil.which("debootstrap") is not None
