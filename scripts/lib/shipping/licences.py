"""The licences of other people's code in gpuwatch: the check, and the notices that ship."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from . import project

# Each asks for no more than its notice, so gpuwatch as a whole stays MIT or Apache-2.0.
ALLOWED = {
    "0BSD", "Apache-2.0", "Apache-2.0 WITH LLVM-exception", "BSD-2-Clause", "BSD-3-Clause",
    "BSL-1.0", "CC0-1.0", "ISC", "MIT", "MIT-0", "Unicode-3.0", "Unlicense", "Zlib",
}  # fmt: skip

# Vendored code has no manifest, so its licence is known by its grant.
GRANTS = {
    "MIT": "Permission is hereby granted, free of charge, to any person obtaining a copy",
    "ISC": "Permission to use, copy, modify, and/or distribute this software for any purpose",
    "Apache-2.0": "Apache License Version 2.0, January 2004",
}

PREAMBLE = """\
Third-party notices

gpuwatch's library and programs hold the code listed below. They also hold:

- Rust's standard library and the crates that it is built from, copyright The Rust Project
  Contributors and others, under MIT or Apache-2.0, whose texts are beside this file;
- an unwinder and compiler support code: LLVM's (Apache-2.0 WITH LLVM-exception) and Zig's (MIT,
  copyright Zig contributors) in portable packages, and the compiler's own (for GCC, GPL-3.0 WITH
  GCC-exception-3.1) in others.
"""


@dataclass(frozen=True)
class Component:
    name: str
    licence: str | None
    folder: Path

    def texts(self) -> list[str]:
        is_notice = re.compile("licen[cs]e|copying|copyright|notice", re.IGNORECASE).search
        paths = sorted(path for path in self.folder.iterdir() if is_notice(path.name))
        return [path.read_text("utf-8", "replace").strip() for path in paths if path.is_file()]


def is_allowed(expression: str) -> bool:
    """Whether an SPDX expression can be met with `ALLOWED` licences alone."""
    words = re.findall(r"[()]|[^\s()]+(?: WITH [^\s()]+)?", expression.replace("/", " OR "))

    def take(word: str) -> bool:
        return words[:1] == [word] and bool(words.pop(0))

    def one() -> bool:
        if take("("):
            inner = any_of()
            return take(")") and inner
        return bool(words) and words.pop(0) in ALLOWED

    def all_of() -> bool:
        met = one()
        while take("AND"):
            met &= one()
        return met

    def any_of() -> bool:
        met = all_of()
        while take("OR"):
            met |= all_of()
        return met

    return any_of() and not words


def crates() -> list[Component]:
    """Every crate from outside the workspace, shipped or not."""
    metadata = project.metadata()
    return [
        Component(
            f"{crate['name']} v{crate['version']}",
            crate["license"],
            Path(crate["manifest_path"]).parent,
        )
        for crate in metadata["packages"]
        if crate["id"] not in metadata["workspace_members"]
    ]


def vendored(sources: Path = project.ROOT / "src") -> list[Component]:
    """Each `vendor/NAME` folder. A file that lies loose in `vendor` has no licence."""
    found = []
    for path in sorted(sources.glob("**/vendor/*")):
        texts = Component(path.name, None, path).texts() if path.is_dir() else []
        text = " ".join(" ".join(texts).split())
        licence = " AND ".join(name for name, grant in GRANTS.items() if grant in text)
        found.append(Component(path.name, licence or None, path))
    return found


def shipped() -> list[Component]:
    targets = [f"--target={project.triple(name)}" for name in project.ARCHITECTURES]
    options = ["--locked", "--edges=normal,no-proc-macro", "--prefix=none"]
    tree = project.output("cargo", "tree", *options, *targets, *project.PACKAGES)
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    ours = [crate for crate in crates() if crate.name in linked]
    return sorted(ours, key=lambda crate: crate.name) + vendored()


def problems(components: list[Component]) -> list[str]:
    return [
        f"{each.name} has the licence {each.licence}, which is not on the allowed list"
        if each.licence
        else f"{each.name} has no licence that is known"
        for each in components
        if not (each.licence and is_allowed(each.licence))
    ]


def notices() -> str:
    """Each distinct text once, under the names of all that it covers."""
    components = shipped()
    if found := problems(components):
        raise project.PackagingError("\n".join(found))
    covered: dict[str, list[str]] = {}
    for each in components:
        for text in each.texts():
            covered.setdefault(text, []).append(each.name)
    listing = "".join(f"{each.name}: {each.licence}\n" for each in components)
    rule = "=" * 100
    texts = (f"{rule}\n{', '.join(names)}\n{rule}\n{text}\n" for text, names in covered.items())
    return "\n".join([PREAMBLE, listing, *texts])
