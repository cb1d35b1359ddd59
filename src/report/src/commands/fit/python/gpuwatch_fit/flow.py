"""Follows a made-up value through the source, from the line that read it from the GPU.

It goes by names: within a function, through attributes, into the file's other functions, and out
to the callers. A test that it reaches is steered, and a size that it reaches leaves no answer.
"""

from __future__ import annotations

import ast
import functools
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any

from . import notes
from .branches import Condition
from .syntax import name_of, within

# The sources that `source` has rewritten, and their conditions by `span`.
TEXTS: dict[str, bytes | str] = {}
CONDITIONS: dict[tuple[Any, ...], Condition] = {}

READS = ("item", "tolist", "numpy", "cpu", "to", "float", "int", "bool")
# What these say of a made-up value is true of the real one too, or is taken to be.
SHIELDS = ("len", "shape", "size", "numel", "isinstance", "isnan", "isinf", "isfinite")
# For each: how many of its first arguments can be sizes.
SIZED = {
    **dict.fromkeys("arange empty expand eye ones rand randn randperm range zeros".split(), 9),  # noqa: SIM905
    **dict.fromkeys("narrow new_empty new_ones new_zeros repeat reshape tile view".split(), 9),  # noqa: SIM905
    **dict.fromkeys("interpolate multinomial pad randint repeat_interleave topk".split(), 9),  # noqa: SIM905
    **dict.fromkeys(("full", "new_full"), 1),
}
SIZE_KEYWORDS = ("size", "batch_size", "max_length", "max_new_tokens", "num_samples")
# Their reads are of sizes that they sent themselves, or are dealt with in `frameworks`.
TRUSTED = tuple(f"{os.sep}{it}{os.sep}" for it in ("torch", "generation", "gpuwatch_fit"))
WRAPPERS = ("/gpuwatch_fit/", "/torch/_tensor.py", "/torch/utils/_device.py")

Scope = Any
_followed: set[tuple[Any, ...]] = set()


def span(path: str, node: Any) -> tuple[Any, ...]:
    return (path, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)


class File:
    def __init__(self, path: str, text: bytes | str) -> None:
        self.path, self.tree = path, ast.parse(text)
        self.functions = [it for it in ast.walk(self.tree) if isinstance(it, ast.FunctionDef)]
        self.sources: set[ast.AST] = set()
        # A name with its scope, or an attribute or a function with none.
        self.names: set[tuple[Scope, str]] = set()

    def scope_of(self, line: int) -> Scope:
        around = [it for it in self.functions if it.lineno <= line <= (it.end_lineno or 0)]
        return max(around, key=lambda it: it.lineno, default=self.tree)

    def reaches(self, node: ast.AST | None, scope: Scope) -> bool:
        if node is None or name_of(node) in SHIELDS:
            return False
        if node in self.sources:
            return True
        if isinstance(node, ast.Name):
            return (scope, node.id) in self.names
        if isinstance(node, ast.Attribute) and (None, node.attr) in self.names:
            return True
        return any(self.reaches(part, scope) for part in ast.iter_child_nodes(node))

    def take(self, target: ast.AST, scope: Scope) -> None:
        if isinstance(target, ast.Name):
            self.names.add((scope, target.id))
        elif isinstance(target, ast.Attribute):
            self.names.add((None, target.attr))
        elif isinstance(target, (ast.Subscript, ast.Starred)):
            self.take(target.value, scope)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for part in target.elts:
                self.take(part, scope)

    def pass_on(self, node: Any, scope: Scope) -> None:
        if isinstance(node, ast.Assign):
            pairs = [(it, node.value) for it in node.targets]
            if all(isinstance(it, ast.Tuple) for it in pairs[0]):
                pairs = list(zip(node.targets[0].elts, node.value.elts))  # type: ignore[attr-defined]
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            pairs = [(node.target, node.value)]
        elif isinstance(node, (ast.For, ast.comprehension)):
            pairs = [(node.target, node.iter)]
        elif isinstance(node, ast.If):
            # A number that is chosen by a made-up value is made up.
            chosen = [it for it in node.body + node.orelse if isinstance(it, ast.Assign)]
            numbers = [it for it in chosen if type(getattr(it.value, "value", None)) is int]
            pairs = [(it.targets[0], node.test) for it in numbers]
        elif isinstance(node, ast.Call) and name_of(node) in ("append", "extend") and node.args:
            pairs = [(getattr(node.func, "value", node), node.args[0])]
        elif isinstance(node, ast.Call):
            return self.pass_in(node, scope)
        else:
            return
        for target, value in pairs:
            if self.reaches(value, scope):
                self.take(target, scope)

    def pass_in(self, call: ast.Call, scope: Scope) -> None:
        for function in self.functions:
            if function.name == name_of(call):
                names = [it.arg for it in function.args.args if it.arg not in ("self", "cls")]
                given = [*zip(names, call.args), *((it.arg, it.value) for it in call.keywords)]
                self.names |= {(function, it) for it, to in given if it and self.reaches(to, scope)}

    def sizes_in(self, node: ast.AST, scope: Scope) -> Iterator[ast.AST]:
        if isinstance(node, ast.Call) and not self.reaches(node.func, scope):
            is_numpy = name_of(getattr(node.func, "value", node)) in ("np", "numpy", "random")
            yield from node.args[: 0 if is_numpy else SIZED.get(name_of(node), 0)]
            yield from (it.value for it in node.keywords if it.arg in SIZE_KEYWORDS)
        elif isinstance(node, ast.Subscript) and not self.reaches(node.value, scope):
            yield from (it for it in ast.walk(node.slice) if isinstance(it, ast.Slice))

    def follow(self, line: int, is_call: bool, is_integer: bool) -> bool:
        """From a line's reads, or its calls. Returns whether its function returns the value."""
        own = self.scope_of(line)
        on_line = [
            it
            for it in within(own.body)
            if isinstance(it, ast.expr) and it.lineno <= line <= (it.end_lineno or 0)
        ]
        calls = [it for it in on_line if isinstance(it, ast.Call)]
        found = [it for it in calls if is_call or name_of(it) in READS]
        # With no call that reads, a tensor itself stands where a number is wanted.
        sizes = (size for it in on_line for size in self.sizes_in(it, own))
        if is_integer and not found and any(map(names_anything, sizes)):
            notes.remark("size", (self.path, line))
        self.sources.update(found)
        known = -1
        while known < len(self.names):
            known = len(self.names)
            for node, scope in self.reached(own):
                self.pass_on(node, scope)
        for node, scope in self.reached(own):
            if any(self.reaches(size, scope) for size in self.sizes_in(node, scope)):
                notes.remark("size", (self.path, node.lineno))
            condition = isinstance(node, ast.expr) and CONDITIONS.get(span(self.path, node))
            if condition and self.reaches(node, scope):
                condition.is_made_up = True
        returns = (it.value for it in within(own.body) if isinstance(it, ast.Return))
        return any(self.reaches(value, own) for value in returns)

    def reached(self, own: Scope) -> list[tuple[Any, Scope]]:
        scopes = {own, *(scope for scope, _ in self.names)}
        if None in scopes:
            scopes = {self.tree, *self.functions} if self.path in TEXTS else scopes - {None}
        return [(node, scope) for scope in scopes for node in within(scope.body)]


def names_anything(node: ast.AST) -> bool:
    return any(isinstance(it, ast.Name) for it in ast.walk(node))


@functools.lru_cache(maxsize=None)  # noqa: UP033
def file_at(path: str) -> File | None:
    try:
        if path not in TEXTS:
            with open(path, "rb") as source:
                return File(path, source.read())
        return File(path, TEXTS[path])
    except (OSError, SyntaxError, ValueError):
        return None


def caller(frame: FrameType) -> FrameType:
    """The first frame that is neither of this package nor a method of tensors."""
    while frame.f_back and any(it in frame.f_code.co_filename for it in WRAPPERS):
        frame = frame.f_back
    return frame


def read_at(start: FrameType, is_integer: bool) -> None:
    """A made-up value has been read. In a library only integers count, as they may be sizes."""
    frame: FrameType | None = caller(start)
    is_call = False
    while frame:
        path, line = frame.f_code.co_filename, frame.f_lineno
        if path not in TEXTS and (not is_integer or any(it in path for it in TRUSTED)):
            return
        outer = frame.f_back
        key = (path, line, is_call, is_integer, outer and (outer.f_code, outer.f_lineno))
        if key in _followed:
            return
        _followed.add(key)
        file = file_at(path)
        if not (file and file.follow(line, is_call, is_integer)):
            return
        frame, is_call = outer, True


def place_of(frame: FrameType | None) -> tuple[str, int]:
    """The innermost line of the job's own, or else the innermost outside PyTorch."""
    places = []
    while frame:
        places.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    outside = (it for it in places if not any(part in it[0] for part in TRUSTED))
    return next((it for it in places if it[0] in TEXTS), None) or next(outside, places[-1])
