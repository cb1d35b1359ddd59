"""What can be told of the job's code without running it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# Calls that are taken to do nothing on a GPU.
IDLE_CALLS = frozenset(
    """abs add add_scalar all any append bool close debug dict dump dumps encode endswith enumerate
    error exit extend float flush format get info int isinstance item items join keys len list log
    lower max min monotonic open perf_counter pop print quit range replace repr round set
    set_description set_postfix setdefault sleep sorted split startswith str strip sum time tuple
    values warn warning write zero_grad zip""".split()  # noqa: SIM905
)


def name_of(node: ast.AST) -> str:
    """The last word of a name, an attribute or a call of one."""
    if isinstance(node, ast.Call):
        node = node.func
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", "")


def within(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """These nodes and all below them, but for the functions and classes that they define."""
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)):
            yield node
            waiting.extend(ast.iter_child_nodes(node))


def does_work(nodes: Sequence[ast.AST]) -> bool:
    return any(
        isinstance(node, ast.MatMult)
        or (isinstance(node, ast.Call) and name_of(node) not in IDLE_CALLS)
        for node in within(nodes)
    )


def collects(loop: ast.For) -> bool:
    """Whether it gathers more than numbers, so that what follows it may need every pass."""
    return any(
        isinstance(node, ast.Call)
        and name_of(node) in ("append", "extend")
        and any(name_of(part) not in ("item", "float", "int") for part in node.args)
        for node in within(loop.body)
    )


def names_in(node: ast.AST) -> set[str]:
    return {it.id for it in ast.walk(node) if isinstance(it, ast.Name)}


def calls_any(node: ast.AST, names: Sequence[str]) -> bool:
    return any(isinstance(it, ast.Call) and name_of(it) in names for it in ast.walk(node))


def looks_up(body: Sequence[ast.AST], names: set[str], functions: Mapping[str, Any]) -> bool:
    """Whether it picks things by these variables, so that any pass may get something larger."""

    def picks(index: ast.AST) -> bool:
        if isinstance(index, ast.BinOp):
            return picks(index.left) or picks(index.right)
        return isinstance(index, ast.Name) and index.id in names

    for node in within(body):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load) and picks(node.slice):
            return True
        if isinstance(node, ast.Call) and (function := functions.get(name_of(node))):
            own = [it.arg for it in function.args.args if it.arg != "self"]
            given = {name for name, value in zip(own, node.args) if picks(value)}
            if given and looks_up(function.body, given, {}):
                return True
    return False
