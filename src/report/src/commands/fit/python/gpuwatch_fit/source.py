"""Rewrites the job's own Python as it is loaded, so that its loops and tests go through `calls`.

    for x in xs: ...    with loop(KEY):                  if step % n == 0: ...
                            for x in over(KEY, xs): ...  if branch(KEY, compare(KEY, ...)): ...

Files and line numbers stay as they are, and nothing is cached on disk.
"""

from __future__ import annotations

import ast
import atexit
import contextlib
import functools
import gc
import io
import os
import sys
import threading
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from . import calls, flow, notes
from .branches import OPERATORS, Branch, Condition, Side
from .syntax import calls_any, collects, does_work, looks_up, name_of, names_in, within

RUNTIME = "__gpuwatch_fit__"
# Functions with these words in a decorator are compiled from their bytecode or their source.
COMPILERS = ("jit", "script", "vectorize", "kernel", "autotune")
# Their `for` loops build or run a model, and so are never cut.
MODEL_METHODS = ("forward", "__init__")
RANDOM = ("random", "rand", "randint", "randrange", "uniform")
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def call(function: str, at: ast.AST, *arguments: ast.expr | str) -> ast.expr:
    parts = [ast.Constant(it) if isinstance(it, str) else it for it in arguments]
    target = ast.Attribute(ast.Name(RUNTIME, ast.Load()), function, ast.Load())
    return ast.copy_location(ast.Call(target, parts, []), at)


def is_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def side_of(block: list[ast.stmt], is_in_loop: bool) -> Side:
    last, works = block[-1] if block else None, does_work(block)
    is_exit = isinstance(last, ast.Expr) and name_of(last.value) in ("exit", "_exit", "quit")
    if isinstance(last, ast.Raise):
        return Side.FAILS
    if isinstance(last, ast.Break) or is_exit or (isinstance(last, ast.Return) and is_in_loop):
        return Side.ENDS_LOOP
    if isinstance(last, (ast.Continue, ast.Return)) and not works:
        return Side.SKIPS
    return Side.WORKS if works else Side.IDLES


class Rewriter(ast.NodeTransformer):
    def __init__(self, path: str, functions: dict[str, ast.FunctionDef]) -> None:
        self.path, self.functions = path, functions
        # The variables of each `for` around the present place.
        self.targets: list[set[str]] = []
        self.may_cut_for = self.may_cut = True
        self.loop: calls.LoopSite | None = None
        self.outer: Branch | None = None

    def key(self, node: Any) -> str:
        return f"{self.path}:{node.lineno}:{node.col_offset}:{node.end_col_offset}"

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        names = " ".join(ast.unparse(it) for it in node.decorator_list)
        if any(word in names for word in COMPILERS):
            return node
        inner = Rewriter(self.path, self.functions)
        # Whoever takes a generator's items decides how many.
        inner.may_cut = not any(
            isinstance(it, (ast.Yield, ast.YieldFrom)) for it in within(node.body)
        )
        inner.may_cut_for = node.name not in MODEL_METHODS
        return inner.generic_visit(node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        inner = Rewriter(self.path, self.functions)
        inner.may_cut = not any(isinstance(it, (ast.Await, ast.Yield)) for it in within(node.body))
        return inner.generic_visit(node)

    def visit_For(self, node: ast.For) -> ast.AST:
        if not (self.may_cut and self.may_cut_for and does_work(node.body)):
            return self.in_loop(node, None)
        self.targets.append(names_in(node.target))
        picks = looks_up(node.body, self.targets[-1], self.functions)
        site = self.site(node, collects(node), picks)
        self.in_loop(node, site)
        self.targets.pop()
        node.iter = call("over", node.iter, self.key(node), node.iter)
        return self.enclose(node, site)

    def visit_While(self, node: ast.While) -> ast.AST:
        if not (self.may_cut and does_work(node.body)):
            return self.in_loop(node, None)
        site, test = self.site(node, False, False), node.test
        self.in_loop(node, site)
        _, test = self.steer(test, (Side.ENDS_LOOP, Side.WORKS), site)
        node.test = ast.copy_location(
            ast.BoolOp(ast.And(), [call("again", test, self.key(node)), test]), test
        )
        return self.enclose(node, site)

    def site(self, node: ast.For | ast.While, gathers: bool, picks: bool) -> calls.LoopSite:
        draws = any(calls_any(it, ["next"]) for it in node.body)
        return calls.LoopSite((self.path, node.lineno), gathers, picks, draws)

    def in_loop(self, node: ast.AST, site: calls.LoopSite | None) -> ast.AST:
        before, self.loop = self.loop, site or calls.LoopSite(("", 0))
        self.generic_visit(node)
        self.loop = before
        return node

    def enclose(self, node: ast.stmt, site: calls.LoopSite) -> ast.AST:
        calls.LOOPS[self.key(node)] = site
        line = ast.Pass(lineno=node.lineno, col_offset=node.col_offset, end_lineno=node.lineno)
        entry = ast.withitem(call("loop", line, self.key(node)), None)
        return ast.copy_location(ast.With([entry], [node]), node)

    def visit_If(self, node: ast.If) -> ast.AST:
        yes, no = (side_of(it, self.loop is not None) for it in (node.body, node.orelse))
        # What follows a body that leaves is the other side's work.
        if not node.orelse and isinstance(node.body[-1], (ast.Continue, ast.Return)):
            no = Side.WORKS
        key, test, works = self.key(node.test), node.test, does_work(node.body)
        branch, test = self.steer(test, (no, yes), self.loop)
        branch.works_before_ending = works
        before, self.outer = self.outer, branch
        node.test = ast.Constant(True)
        self.generic_visit(node)
        node.test, self.outer = test, before
        if yes > Side.SKIPS:
            node.body.append(ast.copy_location(ast.Expr(call("left", test, key)), test))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        no, yes = (Side.WORKS if does_work([it]) else Side.IDLES for it in (node.orelse, node.body))
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        _, node.test = self.steer(node.test, (no, yes), None)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        _, node.test = self.steer(node.test, (Side.FAILS, Side.IDLES), None)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        """`evaluates = step % n == 0` is a test too."""
        is_test = isinstance(node.value, (ast.Compare, ast.BoolOp))
        if not (is_test and any(map(is_remainder, ast.walk(node.value)))):
            return self.generic_visit(node)
        _, node.value = self.steer(node.value, (Side.IDLES, Side.IDLES), None, "flag")
        return node

    def steer(
        self, test: ast.expr, sides: tuple[Side, Side], loop: object, function: str = "branch"
    ) -> tuple[Branch, ast.expr]:
        key = self.key(test)
        branch = calls.BRANCHES[key] = Branch((self.path, test.lineno), sides, self.outer)
        branch.loop = loop
        return branch, call(function, test, key, self.split(test, branch, polarity=True))

    def split(self, node: ast.expr, branch: Branch, polarity: bool) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            node.values = [self.split(it, branch, polarity) for it in node.values]
            return node
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self.split(node.operand, branch, not polarity)
            return node
        key, operation = self.key(node), ""
        right: ast.expr
        if is_remainder(node):
            operation, left, right = "NotEq", node, ast.copy_location(ast.Constant(0), node)
        elif isinstance(node, ast.Compare) and len(node.ops) == 1:
            operation, left, right = type(node.ops[0]).__name__, node.left, node.comparators[0]
        if isinstance(node, ast.Constant) or operation in ("Is", "IsNot"):
            return node
        condition = Condition(branch, polarity, operation)
        condition.is_length = calls_any(node, ["len"]) and not any(
            map(is_remainder, ast.walk(node))
        )
        condition.is_random = calls_any(node, RANDOM)
        uses = [bool(names & names_in(node)) for names in self.targets]
        condition.restarts = uses[-1:] == [True] and uses.count(True) == 1
        calls.CONDITIONS[key] = flow.CONDITIONS[flow.span(self.path, node)] = condition
        if operation not in OPERATORS:
            return call("test", node, key, node)
        if isinstance(left, ast.BinOp) and is_remainder(left):
            left = call("period", left, key, left.left, left.right)
        return call("compare", node, key, operation, left, right)


def compile_steered(text: bytes | str, path: str) -> CodeType:
    flow.TEXTS[path] = text
    tree = ast.parse(text, path)
    functions = {it.name: it for it in ast.walk(tree) if isinstance(it, ast.FunctionDef)}
    Rewriter(path, functions).visit(tree)
    # A global, as `torch.compile` accepts no builtin but Python's own.
    start = int(ast.get_docstring(tree) is not None)
    start += sum(getattr(it, "module", "") == "__future__" for it in tree.body)
    tree.body.insert(start, ast.Import([ast.alias(calls.__name__, RUNTIME)]))
    ast.fix_missing_locations(tree)
    try:
        return compile(tree, path, "exec", dont_inherit=True)
    except SyntaxError:  # Its blocks are now nested deeper than Python allows, or it was wrong.
        return compile(text, path, "exec", dont_inherit=True)


def compile_file(path: str) -> CodeType:
    with open(path, "rb") as file:
        return compile_steered(file.read(), path)


@functools.cache
def installed_in(folder: str) -> frozenset[str]:
    """The names that `pip --target` put there."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            if name.endswith(".dist-info"):
                with open(os.path.join(folder, name, "RECORD"), errors="replace") as record:
                    names.update(line.split(",")[0].split("/")[0] for line in record)
    return frozenset(names)


def is_the_jobs_own(path: str) -> bool:
    is_installed = "-packages" + os.sep in path or path.startswith(STANDARD_LIBRARY)
    is_installed = is_installed or any(
        path[len(folder) + 1 :].split(os.sep)[0] in installed_in(folder)
        for folder in map(os.path.abspath, sys.path)
        if path.startswith(folder + os.sep)
    )
    return path.endswith(".py") and (not is_installed or path in notes.LIBRARY_LOOPS)


def run_main(event: str, arguments: tuple[Any, ...]) -> None:
    """Python compiles its main program with no hook, but says so first. This runs it instead."""
    if event == "cpython.run_file" and is_the_jobs_own(path := os.fsdecode(arguments[0])):
        main = vars(sys.modules["__main__"])
        main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile_file(path), main)
    elif event == "cpython.run_command":
        exec(compile_steered(arguments[0], "<string>"), vars(sys.modules["__main__"]))
    else:
        return
    if "torch" in sys.modules:
        leave_quickly()
    raise SystemExit


def leave_quickly() -> None:
    """Does what Python does at its end, but for the second that it takes to dismantle PyTorch."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    for it in gc.get_objects():
        if type(it) is io.TextIOWrapper or type(it) is io.BufferedWriter:
            with contextlib.suppress(OSError, ValueError):
                it.flush()
    os._exit(0)


def steer_run_path(runpy: Any) -> None:
    """A spawned process loads its parent's main program through this."""
    read = runpy._get_code_from_file

    def read_steered(*arguments: Any) -> Any:
        found, path = read(*arguments), os.fsdecode(arguments[-1])
        if not is_the_jobs_own(path):
            return found
        return (compile_file(path), *found[1:]) if isinstance(found, tuple) else compile_file(path)

    runpy._get_code_from_file = read_steered


def start() -> None:
    get_code = SourceFileLoader.get_code

    @functools.wraps(get_code)
    def get_steered(loader: SourceFileLoader, name: str) -> CodeType | None:
        path = loader.get_filename(name)
        return compile_file(path) if is_the_jobs_own(path) else get_code(loader, name)

    SourceFileLoader.get_code = get_steered  # type: ignore[method-assign, assignment]
    # Debuggers and profilers are otherwise off inside a hook.
    run_main.__cantrace__ = True  # type: ignore[attr-defined]
    sys.addaudithook(run_main)
