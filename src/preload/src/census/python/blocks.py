"""The allocator's live blocks, and who has been found to keep each."""

from __future__ import annotations

from typing import Any, Optional

from holders import Holder

MOST_HOLDERS = 200
MOST_ROWS = 4000
# The allocator rounds a request up to this, and leaves in its block a rest too small to split off.
ROUNDING, MOST_PADDING = 512, 1 << 20

# A holder, a role, and the place of a module among the census's.
Claim = tuple[Optional[Holder], Optional[str], Optional[int]]


class Blocks:
    def __init__(self, packed: bytes) -> None:
        """Each block is address, bytes, GPU, site + 1, whether autograd made it, and its birth."""
        words = memoryview(packed).cast("Q").tolist()
        self.sizes = dict(zip(words[::8], words[1::8]))
        self.places = dict(zip(words[::8], zip(words[2::8], words[3::8])))
        self.from_autograd = [address for address, flag in zip(words[::8], words[4::8]) if flag]
        self.births = dict(zip(words[::8], zip(words[5::8], words[6::8], words[7::8])))
        self.claims: dict[int, Claim] = {}
        self.padding: dict[int, int] = {}
        # The blocks whose holders have only small views of them, and those views' bytes.
        self.sliced: dict[int, int] = {}
        self.total = self.unnamed = sum(self.sizes.values())

    def is_free(self, address: int) -> bool:
        return address in self.sizes and address not in self.claims

    def claim(self, address: int, claim: Claim) -> None:
        """The first holder keeps a block, and the first role."""
        if self.is_free(address):
            self.claims[address] = claim
            self.unnamed -= self.sizes[address]
        elif claim[1] and address in self.claims and self.claims[address][1] is None:
            self.claims[address] = (self.claims[address][0], *claim[1:])

    def claim_view(self, address: int, size: int, claim: Claim) -> None:
        """For a tensor of so many bytes. A variable that has a whole block goes before a slice."""
        holder, is_part = claim[0], size < self.sizes[address] // 2 - MOST_PADDING
        if is_part and (self.is_free(address) or address in self.sliced):
            self.sliced[address] = self.sliced.get(address, 0) + size
        elif address in self.sliced and holder and holder.is_plain():
            del self.sliced[address]
            self.claims[address] = holder, *claim[1:]
        self.claim(address, claim)

    def sliced_bytes(self, holder: Holder) -> int:
        """Those of its blocks that it has less than half of."""
        small = (at for at, size in self.sliced.items() if size < self.sizes[at] // 2)
        return sum(self.sizes[at] for at in small if self.claims[at][0] is holder)

    def note_use(self, address: int, size: int) -> None:
        """A block's padding has no role. Any more than that is another view's."""
        rest = (self.sizes[address] - size) // ROUNDING * ROUNDING
        if size > MOST_PADDING and 0 < rest <= MOST_PADDING:
            self.padding[address] = rest

    def activations_at(self, addresses: list[int]) -> int:
        claimed = [address for address in addresses if address in self.claims]
        return sum(self.sizes[each] for each in claimed if self.claims[each][1] == "activations")

    def share_left(self, in_backward: bool) -> float:
        """What is worth looking further for. A running backward pass keeps its own in C++."""
        own = filter(self.is_free, self.from_autograd if in_backward else ())
        return (self.unnamed - sum(self.sizes[address] for address in own)) / (self.total or 1)

    def largest_holders(self) -> dict[Holder, int]:
        totals: dict[Holder, int] = {}
        for address, (holder, _, _) in self.claims.items():
            if holder:
                totals[holder] = totals.get(holder, 0) + self.sizes[address]
        return dict(sorted(totals.items(), key=lambda pair: -pair[1])[:MOST_HOLDERS])

    def rows(self, holders: list[Holder]) -> list[dict[str, Any]]:
        """Blocks that are alike, summed. Past the limit, the smallest rows lose their sites."""
        numbers = {holder: number for number, holder in enumerate(holders)}
        sums: dict[tuple[Any, ...], list[int]] = {}

        def add(key: tuple[Any, ...], size: int, count: int) -> None:
            both = sums.setdefault(key, [0, 0])
            both[0] += size
            both[1] += count

        births: dict[tuple[Any, ...], set[tuple[int, int, int]]] = {}

        def born(*key: object) -> dict[str, int] | None:
            found = sorted(births.get(key, ()))
            if not found or not found[0][1]:
                return None
            names = "steps", "oldest", "newest", "gains", "since_gain"
            return dict(zip(names, (len(found), found[-1][0], *found[0])))

        for address, size in self.sizes.items():
            holder, role, module = self.claims.get(address, (None, None, None))
            number = numbers.get(holder) if holder else None
            padding = self.padding.get(address, 0)
            births.setdefault((*self.places[address], number), set()).add(self.births[address])
            add((*self.places[address], number, role, module), size - padding, 1)
            if padding:
                add((*self.places[address], number, "other", None), padding, 0)
        for key, _ in sorted(sums.items(), key=lambda pair: -pair[1][0])[MOST_ROWS:]:
            add((key[0], 0, *key[2:]), *sums.pop(key))
        names = "gpu", "site", "holder", "role", "module", "bytes", "tensors"
        return [
            dict(zip(names, (gpu, site - 1 if site else None, *rest, *both)), born=born(gpu, site, rest[0]))
            for (gpu, site, *rest), both in sums.items()
        ]
