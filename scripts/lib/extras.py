"""What some tests need beyond Rust, a C compiler and Python. The list is extras.toml.

extras.py NAME...   install these, and print their paths
extras.py --all     install every one but those that are for `scripts/test --thorough`
"""

import os
import shutil
import subprocess
import tomllib
from dataclasses import dataclass, field
from pathlib import Path

import devenv


@dataclass(frozen=True)
class Extra:
    name: str
    why: str
    pip: list[str] = field(default_factory=list)
    conda: list[str] = field(default_factory=list)
    apt: list[str] = field(default_factory=list)
    deb: list[str] = field(default_factory=list)
    path: str = ""
    program: str = ""
    library: str = ""
    thorough: bool = False

    @property
    def folder(self) -> Path:
        return devenv.CACHE / "extras" / self.name

    @property
    def recipe(self) -> str:
        # A folder made from conda-forge's package must not pass for Debian's of that name.
        return " ".join(self.pip + self.conda + [f"{name}.deb" for name in self.deb])

    def find(self) -> Path | None:
        if self.recipe:
            installed = devenv.is_installed(self.folder, self.recipe)
            return self.folder / self.path if installed else None
        if self.program:
            found = shutil.which(self.program)
            return Path(found) if found else None
        if self.library:
            ldconfig = shutil.which("ldconfig") or "/sbin/ldconfig"
            known = subprocess.run([ldconfig, "-p"], capture_output=True, text=True, check=False)
            paths = (Path(line.split(" => ")[-1]) for line in known.stdout.splitlines())
            return next((path for path in paths if path.name == self.library), None)
        return next(Path("/").glob(self.path.lstrip("/")), None)

    def install(self) -> Path:
        if self.recipe:
            devenv.install_once(self.folder, self.recipe, self._fill_folder)
        elif self.find() is None:
            apt_install(self.apt)
        found = self.find()
        if found is None or not found.exists():
            raise devenv.SetupError(f"{self.name} was installed, but is not where its entry says")
        return found

    def _fill_folder(self) -> None:
        devenv.say(f"Installing {self.name} in {self.folder}")
        shutil.rmtree(self.folder, ignore_errors=True)
        if self.pip:
            python = devenv.venv("tools") / "bin/python"
            devenv.pip_install(python, "--no-deps", "--target", self.folder, *self.pip)
        elif self.deb:
            self.folder.mkdir()
            apt_get("update")
            apt_get("download", *self.deb, within=self.folder)
            for package in self.folder.glob("*.deb"):
                devenv.run("dpkg-deb", "--extract", package, self.folder)
                package.unlink()
        else:
            channel = ["--override-channels", "--channel", "conda-forge"]
            devenv.run("micromamba", "create", "-qy", "-p", self.folder, *channel, *self.conda)


def apt_get(*arguments: str, within: Path = devenv.ROOT) -> None:
    sudo = [] if os.geteuid() == 0 or arguments[0] == "download" else ["sudo"]
    env = ["env", f"--chdir={within}", "DEBIAN_FRONTEND=noninteractive"]
    with devenv.locked(devenv.CACHE / "apt"):
        devenv.run(*sudo, *env, "apt-get", "-qq", "-oDpkg::Use-Pty=0", *arguments)


def apt_install(packages: list[str]) -> None:
    devenv.say(f"Installing Debian packages: {' '.join(packages)}")
    apt_get("update")
    apt_get("install", "--yes", "--no-install-recommends", *packages)


def load() -> dict[str, Extra]:
    entries = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {name: Extra(name, **entry) for name, entry in entries.items()}


def main(names: list[str]) -> int:
    known = load()
    if names == ["--all"]:
        names = [name for name, extra in known.items() if not extra.thorough]
    if not names or not known.keys() >= set(names):
        devenv.say(f"{__doc__}\nNames: {' '.join(known)}")
        return 2
    wanted = [known[name] for name in names]
    if packages := [package for extra in wanted if not extra.find() for package in extra.apt]:
        apt_install(packages)
    for extra in wanted:
        print(extra.install())
    return 0


if __name__ == "__main__":
    devenv.run_main(main)
