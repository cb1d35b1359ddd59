"""What the built files ask of a machine, and what the library puts into every process."""

import re
from pathlib import Path

from . import project

GLIBC = (2, 17)
MACHINES = {"x86_64": "X86-64", "aarch64": "AArch64"}
C_LIBRARY = re.compile(r"(lib(c|m|dl|rt|util|pthread)|ld-linux-[\w-]+)\.so\.\d")


def _read(path: Path, option: str) -> str:
    return project.output("env", "LC_ALL=C", "readelf", "--wide", option, path)


def highest_glibc(path: Path) -> tuple[int, ...]:
    """A version that is not a number, such as GLIBC_ABI_DT_RELR, counts as newer than any."""
    names = re.findall(r"Name: GLIBC_(\S+)", _read(path, "--version-info"))
    if not all(name[0].isdigit() for name in names):
        return (99,)
    return max(tuple(map(int, name.split("."))) for name in names)


def _symbols(path: Path) -> list[tuple[str, str, str]]:
    """Each dynamic symbol's binding, section and name."""
    row = r"(?m)^ *\d+: .* (GLOBAL|WEAK|UNIQUE) +\w+ +(?:\[.*\] +)?(\w+) (\S+)"
    return re.findall(row, _read(path, "--dyn-syms"))


def exports(path: Path) -> set[str]:
    return {name for _, section, name in _symbols(path) if section != "UND"}


def hooks() -> set[str]:
    """The names that the recorder's sources declare as hooks."""
    folder = project.ROOT / "src/preload/src/hooks"
    patterns = {
        "table.rs": r"(?m)^    (cu\w+)\(",
        "process.rs": r'\b[A-Z][A-Z_0-9]* = c"(\w+)"',
        "torch.rs": r"\b_ZN3c10\w+",
        "shapes.rs": r"\b_ZN2at\w+",
    }
    found = (re.findall(pattern, (folder / name).read_text()) for name, pattern in patterns.items())
    return {"dlsym"}.union(*found)


def portability_problems(path: Path, architecture: str) -> list[str]:
    found = []
    if not re.search(f"Machine:.*{MACHINES[architecture]}", _read(path, "--file-header")):
        found.append(f"is not built for {architecture}")
    if (glibc := highest_glibc(path)) > GLIBC:
        found.append(f"needs glibc {'.'.join(map(str, glibc))}")
    # A library may be linked with symbols left undefined, so a newer glibc's get no version.
    for binding, section, name in _symbols(path):
        if (binding, section) == ("GLOBAL", "UND") and "@" not in name:
            found.append(f"needs {name}, which its glibc lacks")
    dynamic = _read(path, "--dynamic")
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    found += [f"needs {name}" for name in needed if not C_LIBRARY.fullmatch(name)]
    if re.search(r"\(R(UN)?PATH\)", dynamic):
        found.append("has a library search path of its own")
    if re.search(r"GNU_STACK.*RWE", _read(path, "--program-headers")):
        found.append("asks for an executable stack")
    return [f"{path.name} {problem}" for problem in found]


def library_problems(path: Path) -> list[str]:
    exported, expected, dynamic = exports(path), hooks(), _read(path, "--dynamic")
    found = [f"exports {name}, which is no hook" for name in sorted(exported - expected)]
    found += [f"does not export {name}" for name in sorted(expected - exported)]
    if f"soname: [{project.LIBRARY}]" not in dynamic:
        found.append(f"lacks the soname {project.LIBRARY}")
    if "NODELETE" not in dynamic:
        found.append("can be unloaded")
    return [f"{path.name} {problem}" for problem in found]


def problems(built: Path, architecture: str) -> list[str]:
    found = library_problems(built / project.LIBRARY)
    for name in (project.LIBRARY, *project.PROGRAMS):
        found += portability_problems(built / name, architecture)
    for name in project.SIMULATOR:
        # The simulated libraries call each other.
        own = portability_problems(built / name, architecture)
        found += [problem for problem in own if not re.search(" needs (cuda|cublas)", problem)]
    return found
