"""Cuts a loop short once its further passes would show nothing new.

A loop that is cheap runs whole. Any other runs until its memory has settled. It then takes the
branches that wait for a later step, then its largest inputs, and ends. If it keeps gaining
memory, it runs as far as can be afforded, and the rest is worked out.

Work is counted in tensors allocated, so that a job is cut at the same place on any machine.
"""

from __future__ import annotations

import math
import threading
from collections import Counter
from enum import IntEnum
from typing import Callable

from . import notes, ranks, tensors
from .batches import NEARLY, Feed
from .branches import Clock, Condition, Side
from .growth import ENDLESS, MOST_BYTES, Debt, Pass, Trend, account, clear_trend, trend
from .notes import seen
from .tensors import ALLOCATIONS, COUNTS, LIVE

# About 1, 4 and 20 seconds of work.
CHEAP, MEDIUM, LONG = 40_000, 200_000, 1_000_000
# The passes of the first run of a loop that trains, and of any other.
FIRST_PASSES, LEAST_PASSES = 8, 3
# Loaders and trainers fetch ahead.
PASSES_AFTER_LARGEST = 2
# Passes that may go by before the optimizer's second step.
MOST_ACCUMULATED = 2048
SMALL_GAIN = 16 << 20


class Wish(IntEnum):
    """In the order in which a loop goes through them."""

    GO_ON = 0
    FORCE = 1
    LARGEST = 2
    LAST = 3
    END = 4


class Active(threading.local):
    def __init__(self) -> None:
        self.loops: list[Loop] = []


active = Active()
_runs: Counter[tuple[str, int]] = Counter()


def steps_made() -> int:
    """A job that updates its weights by hand makes a step with each backward pass."""
    return seen.steps if seen.has_optimizer else seen.backward_passes


def look() -> Pass:
    now = account.look()
    for loop in active.loops:
        loop.peak_of_pass = max(loop.peak_of_pass, now.peak)
    return now


class Loop:
    """One run of a loop. `goes_on` is asked before each pass."""

    def __init__(self, place: tuple[str, int], site: object = None) -> None:
        self.place, self.site = place, site
        self.length: int | None = None
        self.is_cuttable = True
        # What a pass costs beside its tensors.
        self.own_cost = 25
        # Whether what follows it, or a pass of its own, may need the passes that look alike.
        self.collects = self.looks_up = self.draws = False
        # Whether its items are data, whose sizes can be compared.
        self.has_data = False
        # A trainer's own way to evaluate and save now, and a `for`'s to go to its largest items.
        self.force_phases: Callable[[], None] | None = None
        self.seek_largest: Callable[[], int] | None = None
        self.position = self.peak_of_pass = 0
        self.clocks: dict[Condition, Clock] = {}
        self.feeds: set[Feed] = set()
        self.hangs_on_value = False
        self.started_at = self.allocations = COUNTS[ALLOCATIONS]
        self.started_with = COUNTS[LIVE]
        self.before = (steps_made() + account.skipped_steps, seen.steps, seen.backward_passes)
        self.collectives = 0
        # Every pass that used the GPU, and the place from which nothing has disturbed them.
        self.passes: list[Pass] = []
        self.calm_from = self.cost = self.next_look = self.waits_until = 0
        self.stage = Wish.GO_ON
        self.trend, self.trend_passes = Trend(0, 0, False), 0
        self.periodic_gain = self.longest_period = 0.0
        self.forced: list[Clock] = []
        self.live_before_force = self.calm_peak = 0
        # The passes that were left when it was cut, and the items that a `for` found it had left.
        self.skipped: float | None = None
        self.counted: int | None = None

    def __enter__(self) -> Loop:
        active.loops.append(self)
        return self

    def __exit__(self, error: object = None, *_: object) -> None:
        loops = active.loops
        if self not in loops:
            return
        if self.stage >= Wish.LARGEST or (error and len(self.passes) > 3):
            self.settle_up()
        del loops[loops.index(self) :]
        for condition, clock in self.clocks.items():
            if clock.times_forced and not condition.branch.is_lasting:
                condition.branch.forced = None
            if loops and (latest := clock.latest or clock.before):
                loops[-1].watch(condition, latest, clock.outcomes)

    def watch(
        self, condition: Condition, operands: tuple[object, object], outcomes: set[bool]
    ) -> None:
        clock = self.clocks.get(condition) or self.clocks.setdefault(condition, Clock(condition))
        clock.latest = operands
        clock.outcomes |= outcomes

    def goes_on(self) -> bool:
        self.position += 1
        allocations = COUNTS[ALLOCATIONS]
        if self.position == 1 or allocations == self.allocations or not self.is_cuttable:
            self.allocations = allocations
            return True
        COUNTS[ALLOCATIONS] = allocations = allocations + self.own_cost
        self.cost, self.allocations = allocations - self.allocations, allocations
        # A loader's loop that was left early has no `__exit__`.
        if self in active.loops:
            del active.loops[active.loops.index(self) + 1 :]
        live = look().live
        self.passes.append(Pass(live, self.peak_of_pass))
        self.peak_of_pass = 0
        for clock in self.clocks.values():
            clock.end_pass(is_first=len(self.passes) == 1)
        if len(self.passes) == self.calm_from:
            self.weigh_forced()
        if len(self.passes) == 1:
            _runs[self.place] += 1
            self.collectives = ranks.collectives()
            if not notes.ASKED_STEPS:
                return True
        if self.passes[-1].peak > self.passes[len(self.passes) - 2].peak:
            tensors.trim_cache(account.real_peak)
        wish = self.wish()
        if self.talks() and self.collectives >= 0:
            agreed = ranks.least(f"{self.place} {_runs[self.place]} {self.position}", wish)
            self.collectives = -1 if agreed is None else self.collectives
            wish = wish if agreed is None else Wish(agreed)
        return self.act(wish)

    def talks(self) -> bool:
        return ranks.collectives() > self.collectives > 0

    def trains(self) -> bool:
        return (seen.steps, seen.backward_passes) != self.before[1:]

    def ending_clocks(self) -> list[Clock]:
        return [
            clock
            for condition, clock in self.clocks.items()
            if clock.passes_left() is not None
            and clock.leads_to() == Side.ENDS_LOOP
            and condition.branch.loop is self.site
            and not condition.period
        ]

    def remaining(self) -> float | None:
        """The passes still to come, the next one included."""
        ends = [(clock.passes_left() or 0) + 1 for clock in self.ending_clocks()]
        if self.length is not None:
            ends.append(max(self.length - self.position + 1, 0))
        return min(ends, default=None)

    def waiting_clocks(self) -> list[Clock]:
        """Those that the loop would reach if it were not cut."""
        own = self.remaining()
        own = ENDLESS if own is None else own
        outer = active.loops[: active.loops.index(self) if self in active.loops else 0]
        runs = math.prod(loop.length or ENDLESS for loop in outer)
        whole = own + (self.position + own) * (runs - 1)
        return [
            clock
            for clock in self.clocks.values()
            if not clock.times_forced
            and (left := clock.passes_left()) is not None
            and left <= (own if clock.condition.restarts else whole)
            and clock.leads_to() > Side.ENDS_LOOP
        ]

    def is_within(self, budget: int) -> bool:
        """A loop that has been seen before gets less."""
        return self.allocations - self.started_at < budget // (1 if _runs[self.place] == 1 else 10)

    def wish(self) -> Wish:
        remaining = self.remaining()
        if notes.ASKED_STEPS and self.trains():
            return self.wish_by_steps()
        if remaining is None:
            is_cheap = self.is_within(CHEAP)
        else:
            is_cheap = remaining <= 1 or remaining * self.cost <= CHEAP
        is_spared = notes.IS_CAREFUL and remaining is not None and not self.trains()
        if (is_cheap and self.stage < Wish.LARGEST) or is_spared:
            return Wish.GO_ON
        if len(self.passes) < self.waits_until:
            return Wish.GO_ON
        if self.stage < Wish.LARGEST:
            if self.repeats():
                return Wish.FORCE
            if not self.has_settled(remaining):
                return Wish.GO_ON
            waiting = self.waiting_clocks()
            unforced = [it for it in waiting if notes.IS_CAREFUL or it.condition.is_length]
            if unforced and self.is_within(LONG):
                return Wish.GO_ON
            for clock in unforced:
                if clock.leads_to() == Side.WORKS:
                    notes.remark("late", clock.condition.branch.place)
            if unforced:
                return Wish.LARGEST
            if waiting or self.force_phases:
                return Wish.FORCE
            lacks_steps = self.trains() and steps_made() < 2 and len(self.passes) < MOST_ACCUMULATED
            return Wish.GO_ON if lacks_steps and self.is_within(LONG) else Wish.LARGEST
        if any(feed.is_busy() for feed in self.feeds) and self.is_within(2 * LONG):
            self.waits_until = len(self.passes) + 1 + PASSES_AFTER_LARGEST
            return Wish.GO_ON
        has_finale = any(it.condition.branch.works_before_ending for it in self.ending_clocks())
        return Wish.LAST if has_finale and self.stage < Wish.LAST else Wish.END

    def wish_by_steps(self) -> Wish:
        left = notes.ASKED_STEPS - steps_made()
        if left <= 0:
            self.trend = clear_trend(self.passes[1:] or self.passes)
            self.calm_peak = max(it.peak for it in self.passes)
            return Wish.END
        if left <= 3 and self.stage < Wish.FORCE:
            return Wish.FORCE if len(self.passes) > 1 else Wish.GO_ON
        return Wish.LARGEST if left <= 3 and self.stage < Wish.LARGEST else Wish.GO_ON

    def repeats(self) -> list[Clock]:
        """A branch that kept memory may keep more each time. A rank cannot see what others kept."""
        has_gained = self.passes[-1].live > self.live_before_force
        is_worth_it = has_gained or self.talks() or steps_made() == 1
        return [clock for clock in self.forced if clock.times_forced == 1 and is_worth_it]

    def has_settled(self, remaining: float | None) -> bool:
        is_first = self.trains() and _runs[self.place] == 1 and not self.calm_from
        least = 2 if self.cost > CHEAP // 4 else FIRST_PASSES if is_first else LEAST_PASSES
        calm = self.passes[self.calm_from :] if len(self.passes) >= self.next_look else []
        if len(calm) < least:
            return False
        # Going through all the passes is done ever more rarely.
        self.next_look = len(self.passes) + len(calm) // 16
        calm = calm[1:] if len(calm) > 3 else calm
        now, peak = trend(calm), max(it.peak for it in calm)
        can_go_on, self.calm_peak = self.is_within(LONG), peak
        if len(calm) >= self.trend_passes or (can_go_on and now.live > self.trend.live):
            self.trend, self.trend_passes = now, len(calm)
        to_come = max(now.live, now.peak, self.periodic_gain) * (
            ENDLESS if remaining is None else remaining
        )
        is_slight = 0 < to_come < (peak / 100 if self.trains() else min(peak / 100, SMALL_GAIN))
        if (now.is_rising or self.periodic_gain) and not is_slight:
            return not can_go_on and len(calm) >= 3
        is_opaque = self.looks_up or (self.draws and not self.feeds)
        if is_opaque or (self.collects and not self.trains()):
            return not can_go_on
        near_peak = sum(it.peak >= peak * NEARLY for it in calm)
        if near_peak == len(calm) or len(calm) < 3:
            return True
        if self.feeds or self.has_data or near_peak >= 3:
            return not self.is_within(MEDIUM)
        if not can_go_on:
            notes.remark("sizes", self.place, len(self.passes))
        return not can_go_on

    def act(self, wish: Wish) -> bool:
        if wish == Wish.FORCE:
            self.forced = [*self.repeats(), *self.waiting_clocks()]
            for clock in self.forced:
                clock.force()
            if self.force_phases:
                self.force_phases()
                self.force_phases = None
            self.live_before_force = self.passes[-1].live
            self.calm_from = len(self.passes) + 1
        if wish >= Wish.LARGEST > self.stage:
            notes.mark("steered")
            self.skipped = self.remaining()
        if wish == Wish.LARGEST > self.stage:
            for feed in self.feeds:
                feed.want_largest(self.place)
            if self.seek_largest:
                self.waits_until = len(self.passes) + self.seek_largest()
        if wish == Wish.LAST:
            for clock in self.ending_clocks():
                clock.force()
        self.stage = max(self.stage, wish)
        if wish == Wish.LARGEST and not self.talks() and not notes.ASKED_STEPS:
            return self.act(self.wish())
        return wish != Wish.END

    def weigh_forced(self) -> None:
        """What a branch keeps at its second visit, it keeps once in each period."""
        gained = self.passes[-1].live - self.live_before_force - self.trend.live
        for clock in self.forced:
            period, gain = clock.condition.period, min(clock.condition.branch.gain, gained)
            if (
                clock.times_forced == 2
                and period
                and clock.pace
                and gain > 0
                and self.trend_passes < 3 * period
            ):
                self.periodic_gain += gain * clock.pace / period
                self.longest_period = max(self.longest_period, period / clock.pace)

    def settle_up(self) -> None:
        """Books the passes that were skipped, or that an error kept from running."""
        if self.stage < Wish.LARGEST:
            self.trend, self.skipped = trend(self.passes[1:]), self.remaining()
        elif self.skipped is None and self.site:
            counts = [it.found.count for it in self.feeds if it.found and it.found.is_whole]
            self.skipped = max(counts, default=self.counted)
        look()
        ran, left = len(self.passes), ENDLESS if self.skipped is None else self.skipped
        steps = (steps_made() + account.skipped_steps - self.before[0]) / ran
        is_in_trend = self.trend_passes >= 3 * self.longest_period
        rates = (self.trend.live, self.periodic_gain)
        kept = max(rates) if is_in_trend else sum(rates)
        rate, peak = max(kept, self.trend.peak), max(it.peak for it in self.passes)
        if self.stage >= Wish.LARGEST:
            account.expect(self.calm_peak + rate * left)
            account.skipped_steps += steps * (self.skipped or 0)
            if self.collects and not steps:
                # What was gathered is likely to be joined into a copy.
                account.expect(COUNTS[LIVE] + kept * (2 * left + ran))
            if kept:
                halfway = (self.started_with + COUNTS[LIVE]) / 2
                account.debts.append(Debt(halfway, min(int(kept * left), MOST_BYTES)))
        elif kept * ran < peak / 20:
            rate = 0
        if rate and rate * (ran + left) >= (seen.growth or {}).get("bytes", 0):
            seen.growth = {
                "file": self.place[0],
                "line": self.place[1],
                "bytes": min(int(rate * (ran + left)), MOST_BYTES),
                "bytes_a_step": rate / (steps or 1),
                "steps": self.before[0] + steps * ran if steps else ran,
                "trains": steps > 0,
                "has_failed": self.stage < Wish.LARGEST,
                "is_endless": self.skipped is None,
                "hangs_on_value": self.hangs_on_value,
            }
        notes.save()
