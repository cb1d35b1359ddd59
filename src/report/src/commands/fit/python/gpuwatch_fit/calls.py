"""What the job's rewritten code calls, under the name `source.RUNTIME`.

Each takes a key of `source`'s tables. Code that came from another process may have unknown keys.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import values
from .batches import Largest, cycle
from .branches import OPERATORS, Branch, Condition, Side, operand
from .loops import Loop, active

# So few named things, such as models or data sets, are not taken to be alike.
FEW = 64


class LoopSite(NamedTuple):
    place: tuple[str, int]
    collects: bool = False
    looks_up: bool = False
    # Whether it takes items with `next`.
    draws: bool = False


LOOPS: dict[str, LoopSite] = {}
BRANCHES: dict[str, Branch] = {}
CONDITIONS: dict[str, Condition] = {}


def is_traced() -> bool:
    """Replaced by PyTorch's own test: `torch.compile` must see the job's code alone."""
    return False


def loop(key: str) -> Any:
    if is_traced() or not (site := LOOPS.get(key)):
        return contextlib.nullcontext()
    new = Loop(site.place, site)
    new.collects, new.looks_up, new.draws = site[1:]
    return new


def own_loop(key: str | None = None) -> Loop | None:
    """The innermost of the job's own, if it has this key. It has none where it was traced."""
    found = next((it for it in reversed(active.loops) if it.site), None)
    return found if found and (key is None or found.site is LOOPS.get(key)) else None


def again(key: str) -> bool:
    return is_traced() or not (running := own_loop(key)) or running.goes_on()


def source_of(iterable: Any) -> Any:
    """What `enumerate` or a progress bar goes through."""
    while True:
        if type(iterable) in (enumerate, zip):
            parts = iterable.__reduce__()[1]
            if not parts:
                return iterable
            iterable = parts[0]
        elif type(iterable).__module__.startswith("tqdm"):
            iterable = iterable.iterable
        elif getattr(getattr(iterable, "gi_code", None), "co_name", "") == "__iter__":
            frame = iterable.gi_frame
            if not frame or "self" not in frame.f_locals:
                return iterable
            iterable = frame.f_locals["self"]
        else:
            return iterable


def length_of(source: Any) -> int | None:
    for name in ("__len__", "__length_hint__"):
        with contextlib.suppress(AttributeError, TypeError, OverflowError, NotImplementedError):
            return int(getattr(source, name)())
    return None


def is_part_of_model(item: Any) -> bool:
    nn = values.torch and values.torch.nn
    parts = item if type(item) is tuple else (item,)
    return bool(nn and any(isinstance(part, (nn.Module, nn.Parameter)) for part in parts))


def over(key: str, iterable: Any) -> Any:
    if is_traced() or not (running := own_loop(key)):
        return iterable
    source = source_of(iterable)
    running.length = length_of(source)
    is_range = type(source) in (range, type(iter(range(0))))
    is_few = running.length is not None and running.length <= FEW
    if is_few and not is_range and type(source).__module__ == "builtins":
        running.is_cuttable = False
    if not running.is_cuttable:
        return iterable
    running.has_data = not is_range
    return items_of(running, iter(iterable), source if type(source) is range else None)


def items_of(running: Loop, items: Iterator[Any], numbers: range | None) -> Iterator[Any]:
    """It keeps no item that it has given out, as that would keep the item's memory."""
    is_loader, is_numbered = False, False

    def seek_largest() -> int:
        """Returns the passes that the largest items will take."""
        nonlocal items
        if is_loader:
            return 0
        if numbers is not None and is_numbered:
            last = numbers[: running.position - 1 + int(running.skipped or 0)][-1:]
            items = cycle(list(last))
            return len(last)
        found = Largest()
        found.read(items.__next__, running.length is not None, running.place)
        running.counted = found.count if found.is_whole else None
        items = cycle(found.items())
        return len(found.items())

    def checked(item: Any) -> Any:
        nonlocal is_numbered, is_loader
        is_numbered, is_loader = type(item) is int, bool(running.feeds)
        if is_part_of_model(item):
            running.is_cuttable = False
        return item

    running.seek_largest = seek_largest
    try:
        running.goes_on()
        yield checked(next(items))
        while running.goes_on():
            yield next(items)
    except StopIteration:
        return
    finally:
        running.seek_largest = None


def period(key: str, count: Any, length: Any) -> Any:
    """Stands for `count % length`."""
    if not is_traced() and type(count) is int and type(length) is int and key in CONDITIONS:
        CONDITIONS[key].count, CONDITIONS[key].period = count, length
    return count % length


def compare(key: str, operation: str, left: Any, right: Any) -> Any:
    result = OPERATORS[operation](left, right)
    if is_traced() or not (condition := CONDITIONS.get(key)):
        return result
    if type(result) is not bool:
        return test(key, result)
    if active.loops and not condition.is_made_up:
        operands = (condition.count, 0) if condition.period else (operand(left), operand(right))
        if None not in operands:
            active.loops[-1].watch(condition, operands, {result})
    return steer(condition, result)


def test(key: str, value: Any) -> Any:
    if is_traced() or not (condition := CONDITIONS.get(key)):
        return value
    if condition.branch.sides == (Side.IDLES, Side.IDLES) and not condition.is_made_up:
        return value
    is_made_up = values.is_made_up(value)
    return steer(condition, value, is_made_up) if is_made_up or condition.is_made_up else value


def steer(condition: Condition, natural: Any, is_made_up: bool = False) -> Any:
    is_made_up = is_made_up or condition.is_made_up
    if is_made_up and Side.ENDS_LOOP in condition.branch.sides and (running := own_loop()):
        running.hangs_on_value = True
    return condition.steer(natural, is_made_up)


def branch(key: str, value: Any) -> Any:
    """Stands for a whole test."""
    if is_traced() or not (found := BRANCHES.get(key)):
        return value
    side = bool(value)
    found.decided(side)
    return side


def flag(key: str, value: Any) -> Any:
    """Stands for a test whose result is stored, and need not be a `bool`."""
    if not is_traced() and (found := BRANCHES.get(key)):
        found.decided(value is True)
    return value


def left(key: str) -> None:
    """Follows the body of an `if`."""
    if not is_traced() and (found := BRANCHES.get(key)):
        found.left()
