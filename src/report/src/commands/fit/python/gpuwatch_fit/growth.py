"""What a loop gains with each pass, and what the passes that are skipped would have added."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from . import notes, tensors

# Stands for the passes of a loop with no known end.
ENDLESS = 1 << 40
MOST_BYTES = 1 << 62


class Pass(NamedTuple):
    """The tensors' bytes at its end and at its peak, with those that skipped passes would keep."""

    live: int
    peak: int


class Trend(NamedTuple):
    # Bytes a pass, if they rose throughout.
    live: float
    peak: float
    # Whether the last third of the passes still brought something new.
    is_rising: bool


def trend(passes: Sequence[Pass]) -> Trend:
    """Lows and highs of whole thirds are compared, so that batches of any size make no trend."""
    size = len(passes) // 3
    if size == 0:
        last = passes[-1]
        return Trend(0, 0, last.live > passes[0].live or last.peak > passes[0].peak)
    thirds = [passes[len(passes) - size * n :][:size] for n in (3, 2, 1)]
    lows = [min(it.live for it in third) for third in thirds]
    highs = [max(it.peak for it in third) for third in thirds]
    floors = [min(it.peak for it in third) for third in thirds]

    def rate(values: list[int]) -> float:
        return (values[2] - values[1]) / size if values[0] < values[1] < values[2] else 0

    is_rising = lows[2] > lows[1] or highs[2] > max(highs[:2])
    return Trend(rate(lows), rate(highs) if rate(floors) else 0, is_rising)


def clear_trend(passes: Sequence[Pass]) -> Trend:
    """For a loop that cannot be run until chance is ruled out: the rise must exceed the scatter."""
    found, size = trend(passes), max(len(passes) // 3, 1)

    def is_clear(values: list[int], rate: float) -> bool:
        rest = [value - rate * place for place, value in enumerate(values[-3 * size :])]
        return max(rest) - min(rest) <= rate * (size - 0.9)

    live = found.live * is_clear([it.live for it in passes], found.live)
    peak = found.peak * is_clear([it.peak for it in passes], found.peak)
    return Trend(live, peak, found.is_rising)


class Debt(NamedTuple):
    """What skipped passes would keep, for as long as the passes that ran keep their own."""

    repaid_below: float
    bytes: int


class Account:
    def __init__(self) -> None:
        self.debts: list[Debt] = []
        self.real_peak = self.whole_peak = 0
        self.skipped_steps = 0.0

    def look(self) -> Pass:
        """The peak is that since the last look."""
        live, peak = tensors.COUNTS[tensors.LIVE], tensors.take_highest()
        self.debts = [debt for debt in self.debts if live >= debt.repaid_below]
        owed = sum(debt.bytes for debt in self.debts)
        self.real_peak = max(self.real_peak, peak)
        self.expect(peak + owed)
        return Pass(live + owed, peak + owed)

    def expect(self, peak: float) -> None:
        self.whole_peak = max(self.whole_peak, min(int(peak), MOST_BYTES))
        notes.seen.unseen_bytes = self.whole_peak - self.real_peak


account = Account()
