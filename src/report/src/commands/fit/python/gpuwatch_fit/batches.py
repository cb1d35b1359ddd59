"""Reads through the inputs that a loop will skip, to find the largest."""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator, Mapping
from typing import Any, Callable

from . import notes

DEEPEST, MOST_FIELDS, MOST_KEPT = 4, 16, 6
# An iterator with no length may have no end.
MOST_UNCOUNTED = 20_000
NEARLY = 0.98
Sizes = dict[tuple[Any, ...], int]


def measure(item: Any, path: tuple[Any, ...], sizes: Sizes, arrays: list[Any]) -> int:
    """Enters every extent of `item` in `sizes`, and returns the count of its elements."""
    if type(item) is int:
        sizes[(*path, "value")] = item
        return 0
    if isinstance(item, (str, bytes)):
        return len(item)
    if isinstance(shape := getattr(type(item), "shape", None) and item.shape, tuple):
        arrays.append(item)
        total = 1
        for axis, extent in enumerate(shape):
            sizes[(*path, axis)] = extent
            total *= extent
        return total
    if len(path) == DEEPEST:
        return 1
    if isinstance(item, (list, tuple)):
        if item and type(item[0]) in (int, float) and len(item) > 3:
            return len(item)
        if len(item) > 3:
            each = [measure(part, (*path, "each"), {}, arrays) for part in item]
            sizes[(*path, "longest")], sizes[(*path, "all")] = max(each), sum(each)
            return sum(each)
        fields = list(enumerate(item))
    else:
        fields = list(
            (item if isinstance(item, Mapping) else getattr(item, "__dict__", {})).items()
        )
    return sum(measure(part, (*path, key), sizes, arrays) for key, part in fields[:MOST_FIELDS])


def duplicate(item: Any) -> Any:
    """A job may take its batch apart. The copy has containers of its own, and the same arrays."""
    arrays: list[Any] = []
    measure(item, (), {}, arrays)
    try:
        return copy.deepcopy(item, {id(array): array for array in arrays})
    except (TypeError, RuntimeError, copy.Error):
        return item


class Largest:
    """For each extent, the item that has the most of it."""

    def __init__(self) -> None:
        self.records: dict[tuple[Any, ...], tuple[int, int, Any]] = {}
        self.ordinary: Any = None
        self.count = 0
        self.is_whole = False
        self.most = self.nearly_most = 0

    def offer(self, item: Any) -> None:
        sizes: Sizes = {}
        total = sizes[()] = measure(item, (), sizes, [])
        for path, extent in sizes.items():
            if (extent, total) > self.records.get(path, (-1, -1))[:2]:
                self.records[path] = (extent, total, item)
        if total * NEARLY > self.most:
            self.nearly_most = 0
        self.most = max(self.most, total)
        self.nearly_most += total >= self.most * NEARLY
        if self.count == 0:
            self.ordinary = item
        self.count += 1

    def read(self, fetch: Callable[[], Any], is_counted: bool, place: tuple[str, int]) -> None:
        """Inputs that are all alike get less time, and are taken to stay alike."""
        start = time.monotonic()
        while True:
            try:
                self.offer(fetch())
            except StopIteration:
                self.is_whole = True
                return
            are_alike = self.nearly_most == self.count
            patience = notes.TIME_LIMIT / (60 if are_alike else 10)
            is_endless = not is_counted and self.count >= MOST_UNCOUNTED
            if is_endless or time.monotonic() - start > patience:
                break
        if self.most:
            has_ceiling = self.nearly_most >= 3
            notes.remark("sampled" if has_ceiling else "batches", place, self.count)

    def items(self) -> list[Any]:
        kept = {id(item): (total, item) for _, total, item in self.records.values()}
        ranked = sorted(kept.values(), key=lambda it: it[0], reverse=True)
        return [item for _, item in ranked[:MOST_KEPT]]


class Feed:
    """One run through a `DataLoader`, whose largest batches can be brought forward.

    It gives as many batches as the loader would, as the job may count on that.
    """

    def __init__(self, known: dict[str, Largest], is_uniform: bool, is_counted: bool) -> None:
        # Shared by all runs through the same loader.
        self.known = known
        self.is_searched = is_uniform
        self.is_counted = is_counted
        self.wanted_at: tuple[str, int] | None = None
        self.waiting: list[Any] = []
        # The batches that the search took from the loader.
        self.taken = 0
        self.found: Largest | None = None

    def want_largest(self, place: tuple[str, int]) -> None:
        if not self.is_searched:
            self.is_searched, self.wanted_at = True, place

    def close(self) -> None:
        self.is_searched, self.wanted_at, self.waiting = True, None, []

    def is_busy(self) -> bool:
        return bool(self.wanted_at or self.waiting)

    def next(self, fetch: Callable[[], Any]) -> Any:
        place, self.wanted_at = self.wanted_at, None
        if place:
            if "largest" not in self.known:
                self.found = self.known["largest"] = Largest()
                self.found.read(fetch, self.is_counted, place)
                self.taken = self.found.count
            self.waiting = self.known["largest"].items()
        if self.found and self.taken:
            self.taken -= 1
            return duplicate(self.waiting.pop(0) if self.waiting else self.found.ordinary)
        try:
            batch = fetch()
        except StopIteration:
            self.close()
            raise
        return duplicate(self.waiting.pop(0)) if self.waiting else batch


def cycle(items: list[Any]) -> Iterator[Any]:
    while items:
        yield from map(duplicate, items)
