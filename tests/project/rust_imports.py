"""Which module of a Rust crate uses which, read from its `use` lines and its paths."""

import re
from pathlib import Path

Module = tuple[str, ...]

STRINGS_AND_COMMENTS = re.compile(r"""'(?:\\.|[^\\'])'|"(?:\\.|[^"\\])*"|//[^\n]*""", re.DOTALL)
ITEM = re.compile(r"\b(?:struct|enum|trait|type|const|static)\s+(?=(\w+))")
FUNCTION = re.compile(r"(?m)^pub\S* fn (\w+)")
USE = re.compile(r"\buse\s+([\w{][^;]*);")


def flatten(tree: str) -> list[list[str]]:
    """The paths of a `use` tree such as `a::{b, c::{self, d}}`."""
    tree = re.sub(r"\s+as\s+\w+|\s+", "", tree)
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(group[1] + item for item in group[2].split(",") if item)
        tree = tree[: group.start()] + paths + tree[group.end() :]
    return [[part for part in path.split("::") if part != "self"] for path in tree.split(",")]


class Crate:
    def __init__(self, source: Path) -> None:
        self.code: dict[Module, str] = {}
        for path in source.rglob("*.rs"):
            module = path.relative_to(source).with_suffix("").parts
            if module[0] != "bin":
                text = path.read_text().partition("#[cfg(test)]\nmod tests")[0]
                module = module[:-1] if module[-1] in ("mod", "lib") else module
                self.code[module] = STRINGS_AND_COMMENTS.sub("", text)
        self.items = {module: set(ITEM.findall(code)) for module, code in self.code.items()}
        self.functions = {module: set(FUNCTION.findall(code)) for module, code in self.code.items()}
        self.uses = {
            module: [path for tree in USE.findall(code) for path in flatten(tree)]
            for module, code in self.code.items()
        }

    def split(self, start: Module, path: list[str]) -> tuple[Module, str | None] | None:
        """The last module on a path, and the name after it. None for another crate's."""
        module = start
        for index, part in enumerate(path):
            if part in ("crate", "super"):
                module = module[:-1] if part == "super" else ()
            elif (*module, part) in self.code:
                module = (*module, part)
            else:
                return (module, part) if index else None
        return module, None

    def home(self, module: Module, name: str, seen: tuple[Module, ...] = ()) -> Module | None:
        """Where a name that is visible in a module is defined, past any re-exports."""
        if (*module, name) in self.code:
            return (*module, name)
        if name in self.items[module]:
            return module
        for path in self.uses[module] if module not in seen else []:
            if path[-1] in (name, "*") and (found := self.split(module, path)):
                inner = self.home(found[0], name, (*seen, module)) if found[1] else found[0]
                if inner is not None:
                    return inner
        return module if name in self.functions[module] else None

    def imports(self, module: Module) -> set[Module]:
        code = self.code[module]
        inline = re.findall(r"\b(?:crate|super)(?:::\w+)+", USE.sub("", code))
        found = set()
        for path in self.uses[module] + [path.split("::") for path in inline]:
            if target := self.split(module, path):
                used, name = target
                names = set(re.findall(r"(?<![.\w:])\w+", code)) if name == "*" else {name}
                found |= {used, *(self.home(used, name) for name in names if name)}
        return found - {None}

    def siblings(self) -> dict[Module, set[Module]]:
        """For each module, the modules beside it that it or its submodules use."""
        graph: dict[Module, set[Module]] = {module: set() for module in self.code}
        for module in self.code:
            for used in self.imports(module):
                for depth, (ours, theirs) in enumerate(zip(module, used, strict=False), 1):
                    if ours != theirs:
                        graph[module[:depth]].add(used[:depth])
                        break
        return graph
