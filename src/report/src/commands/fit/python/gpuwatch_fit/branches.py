"""Steers the job's tests: those that wait for a later step, and those that read a made-up value.

A test is split into conditions at `and`, `or` and `not`. Only a condition that counts steps or
reads such a value is ever overruled, so a feature that is switched off stays off.
"""

from __future__ import annotations

import operator
from enum import IntEnum
from typing import Any, Callable

from . import notes
from .tensors import ALLOCATIONS, COUNTS, LIVE


class Side(IntEnum):
    """What one side of a test does. Given a choice, the greater is taken."""

    FAILS = 0
    ENDS_LOOP = 1
    SKIPS = 2
    IDLES = 3
    WORKS = 4


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
}


class Branch:
    def __init__(
        self, place: tuple[str, int], sides: tuple[Side, Side], outer: Branch | None
    ) -> None:
        self.place = place
        # For a false test, and for a true one.
        self.sides = sides
        # The `if` that this one stands in, and the loop that it can end.
        self.outer = outer
        self.loop: object = None
        self.works_before_ending = False
        self.conditions: list[Condition] = []
        # The side to take because a loop is about to be cut, and whether only once.
        self.forced: bool | None = None
        self.is_lasting = False
        self.is_inside_forced = False
        # The side chosen at this visit, where a made-up value decides, and those of earlier ones.
        self.chosen: bool | None = None
        self.taken: list[bool] = []
        self.visited_at = -1
        # The live bytes as its body began, and what that left behind.
        self.entered_with = self.gain = 0

    def choose(self, natural: bool) -> bool:
        """The costly side, or each in turn where both do work."""
        if self.chosen is None:
            no, yes = self.sides
            is_spinning = self.visited_at == COUNTS[ALLOCATIONS] and Side.ENDS_LOOP in self.sides
            if is_spinning or no == yes != Side.WORKS:
                self.chosen = natural
            else:
                self.chosen = yes > no if no != yes else self.taken[-1:] != [True]
        return self.chosen

    def decided(self, side: bool) -> None:
        if self.chosen is not None:
            self.chosen, self.visited_at = None, COUNTS[ALLOCATIONS]
            self.taken = [*(it for it in self.taken if it != side), side]
            if self.sides == (Side.WORKS, Side.WORKS):
                tell = notes.remark if len(self.taken) == 1 else notes.withdraw
                tell("path", self.place)
        self.is_inside_forced = self.forced is not None
        if not self.is_lasting:
            self.forced = None
        self.entered_with = COUNTS[LIVE]

    def left(self) -> None:
        self.gain, self.is_inside_forced = COUNTS[LIVE] - self.entered_with, False


class Condition:
    def __init__(self, branch: Branch, polarity: bool, operation: str) -> None:
        self.branch = branch
        # The value that leads towards the branch's true side.
        self.polarity = polarity
        self.operation = operation
        # A length cannot be overruled: the code behind it would find too few items.
        self.is_length = False
        self.is_random = False
        # Whether it counts by the variable of its innermost loop, and so starts again with that.
        self.restarts = False
        # For `count % period`: both, as they last were.
        self.period: float | None = None
        self.count = 0.0
        self.is_made_up = False
        self.is_clock = False
        branch.conditions.append(self)

    def steer(self, natural: Any, is_made_up: bool) -> Any:
        branch = self.branch
        side = branch.forced if self.is_clock or self.period else None
        if self.period and side is None and branch.outer and branch.outer.is_inside_forced:
            side = branch.sides[True] >= branch.sides[False]
        if side is None and is_made_up:
            side = branch.choose(bool(natural) == self.polarity)
        return natural if side is None else side == self.polarity


class Clock:
    """A condition as one loop sees it. It is a clock if an operand rises with the passes."""

    def __init__(self, condition: Condition) -> None:
        self.condition = condition
        self.outcomes: set[bool] = set()
        self.before: tuple[Any, Any] | None = None
        self.latest: tuple[Any, Any] | None = None
        # By how much it rises in a pass, and how far it still has to go.
        self.pace = self.distance = 0.0
        self.times_forced = 0

    def end_pass(self, is_first: bool) -> None:
        """What only the first pass did came before the optimizer had its state."""
        if is_first:
            self.outcomes.clear()
        before, latest, self.pace = self.before, self.latest, 0
        self.before, self.latest = latest or before, None
        if not before or not latest:
            return
        for own, other in ((0, 1), (1, 0)):
            count, goal = latest[own], latest[other]
            if goal == before[other] and not isinstance(count, tuple) and count > before[own]:
                if isinstance(goal, tuple):
                    goal = min((it for it in goal if it > count), default=count - 1)
                period = self.condition.period
                self.pace = count - before[own]
                self.distance = period - count % period if period else goal - count

    def passes_left(self) -> float | None:
        """Until its outcome changes."""
        if self.condition.is_random:
            return 0 if len(self.outcomes) == 1 and self.leads_to() > Side.ENDS_LOOP else None
        is_unseen = len(self.outcomes) == 1 or self.keeps_memory()
        is_waiting = self.pace > 0 and self.distance >= 0 and is_unseen
        return self.distance / self.pace if is_waiting else None

    def keeps_memory(self) -> bool:
        return bool(self.condition.period) and self.condition.branch.gain > 0

    def unseen_side(self) -> bool:
        return self.keeps_memory() or (True not in self.outcomes) == self.condition.polarity

    def leads_to(self) -> Side:
        return self.condition.branch.sides[self.unseen_side()]

    def force(self) -> None:
        condition, branch = self.condition, self.condition.branch
        condition.is_clock, branch.forced = True, self.unseen_side()
        self.times_forced += 1
        # A count of steps that has passed its threshold stays past it.
        branch.is_lasting = (
            condition.operation[:2] in ("Lt", "Gt")
            and isinstance(self.pace, int)
            and not condition.is_random
            and not any(it.period for it in branch.conditions)
            and self.leads_to() != Side.ENDS_LOOP
        )
        notes.mark("steered")


def operand(value: Any) -> Any:
    """A number or a tuple of them, or else None."""
    kind = type(value)
    if kind is int or kind is float:
        return value
    is_few = kind in (list, tuple, set, range) and len(value) <= 64
    return tuple(value) if is_few and all(type(it) is int for it in value) else None
