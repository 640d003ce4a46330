"""How a caller's bytes become the slots of a window, and the size hints that go the other way."""

from __future__ import annotations

import bisect
from typing import NamedTuple

import expertd

MAX_EXPERTS = 4096
MAX_TOPK = 32
MAX_TOKENS = 1 << 19
LEAST_SLOT = 32 << 10
MAX_SLOT = 16 << 30
SLOT_ALIGNMENT = 256
WINDOW_ALIGNMENT = 2 << 20
# A window's control words and its rounding take less than this.
SPARE_BYTES = 3 << 20
# A prefill batch beyond its slot goes in rounds of about 10 us each.
MAX_PREFILL_SLOT = 64 << 20
ENOUGH_PREFILL_SLOT = 8 << 20
MAX_PREFILL_HINT = 1 << 30
HINTED_PREFILL_TOKENS = 4096


def round_up(number: int, multiple: int) -> int:
    return number + -number % multiple


class Slots(NamedTuple):
    """The slots of one window."""

    ranks: int
    spans_nodes: bool
    high_throughput_only: bool = False

    def window_for(self, slot: int) -> int:
        return expertd.window_bytes(
            ranks=self.ranks,
            nodes=2 if self.spans_nodes else 1,
            slot_bytes=min(slot, MAX_SLOT),
            high_throughput_only=self.high_throughput_only,
        )

    def within(self, size: int) -> int:
        """The largest slot with which the window takes at most `size`, if any window can."""
        slots = range(LEAST_SLOT, MAX_SLOT + 1, SLOT_ALIGNMENT)
        return slots[max(bisect.bisect(slots, size, key=self.window_for) - 1, 0)]


class DecodeShape(NamedTuple):
    ranks: int
    hidden: int
    experts: int
    topk: int
    max_tokens: int

    def slot(self) -> int:
        """The slot with which its calls go in one round, and so can be split."""
        return expertd.slot_bytes(**self._asdict())

    def deep_ep_bytes(self) -> int:
        """DeepEP needs a little more: four buffers with a BF16 row for each expert and token."""
        return 4 * self.experts * self.max_tokens * 2 * self.hidden

    def hint(self) -> int:
        """It allows for any `topk` and any nodes, which the caller of a hint does not give."""
        widest = self._replace(topk=MAX_TOPK).slot()
        return max(
            Slots(self.ranks, False).window_for(widest),
            Slots(self.ranks, True).window_for(widest),
            self.deep_ep_bytes() + SPARE_BYTES,
        )

    def hinted_by(self, size: int) -> DecodeShape | None:
        """This shape with the most tokens for which the hint is exactly `size`, if any."""
        counts = range(1, self.tokens_within(size) + 1)
        tokens = bisect.bisect(counts, size, key=lambda n: self._replace(max_tokens=n).hint())
        shape = self._replace(max_tokens=tokens)
        return shape if tokens and shape.hint() == size else None

    def tokens_within(self, size: int) -> int:
        """No larger `max_tokens` would fit a buffer of DeepEP's that has `size` bytes."""
        return min(size // self._replace(max_tokens=1).deep_ep_bytes(), MAX_TOKENS)


def prefill_hint(row_bytes: int, ranks: int) -> int:
    routing_and_scales = 1024
    slot = min(HINTED_PREFILL_TOKENS * (row_bytes + routing_and_scales), MAX_PREFILL_SLOT)
    return min(Slots(ranks, False).window_for(slot), MAX_PREFILL_HINT)
