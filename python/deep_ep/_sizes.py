"""How a caller's bytes become the slots of a window, and the size hints that go the other way.

The sizes of slots and inboxes mirror WindowLayout in kernels/protocol/window.h.
"""

from __future__ import annotations

import bisect
from typing import NamedTuple

import expertd
from expertd._tensors import round_up

SLOTS_PER_RANK = 4
MOST_TOPK = 32
MOST_TOKENS = 1 << 19
LEAST_SLOT = 32 << 10
SLOT_ALIGNMENT = 256
WINDOW_ALIGNMENT = 2 << 20
# What a window needs beside its slots and inboxes, with room to spare.
CONTROL_BYTES = 1 << 20
# An inbox has packets, which carry routing, and marked rows. The limits are for up to 8 ranks.
PACKET_BYTES = 16
LEAST_PACKET_BYTES = 32 << 10
MOST_PACKET_BYTES = 1 << 20
SLOT_BYTES_A_PACKET_BYTE = 16
MOST_MARKED_BYTES = 2 << 20
# A prefill batch beyond its slot goes in rounds of about 10 us each.
MOST_PREFILL_SLOT = 64 << 20
ENOUGH_PREFILL_SLOT = 8 << 20
MOST_PREFILL_HINT = 1 << 30
HINTED_PREFILL_TOKENS = 4096
# A size hint is not told of nodes. It takes more ranks than this to be on several.
USUAL_NODE_RANKS = 8
# DeepEP's low-latency kernels take no more.
USUAL_TOPK = 11


class Slots(NamedTuple):
    """The slots of one window, and on one node the inbox beside each."""

    ranks: int
    spans_nodes: bool
    high_throughput_only: bool = False

    @property
    def number(self) -> int:
        """Across nodes each slot has a twin, from which the network sends, and there is scratch."""
        return SLOTS_PER_RANK * (2 * self.ranks + 1 if self.spans_nodes else self.ranks)

    def inbox(self, slot: int) -> int:
        """It grows with the slot up to a limit, which halves as the ranks double beyond 8."""
        if self.spans_nodes or self.high_throughput_only:
            return 0
        halvings = ((self.ranks - 1) // 8).bit_length()
        packets = min(slot // SLOT_BYTES_A_PACKET_BYTE, MOST_PACKET_BYTES >> halvings)
        marked = min(slot - SLOT_ALIGNMENT, MOST_MARKED_BYTES >> halvings)
        return round_up(LEAST_PACKET_BYTES + packets, SLOT_ALIGNMENT) + marked

    def bytes_for(self, slot: int) -> int:
        """Of all slots and inboxes."""
        return self.number * (slot + self.inbox(slot))

    def within(self, size: int) -> int:
        """The largest slot with which the window takes at most `size`, if any window can."""
        room = size // WINDOW_ALIGNMENT * WINDOW_ALIGNMENT - CONTROL_BYTES
        slots = range(LEAST_SLOT, max(room // self.number, LEAST_SLOT) + 1, SLOT_ALIGNMENT)
        return slots[max(bisect.bisect(slots, room, key=self.bytes_for) - 1, 0)]

    def window_for(self, slot: int) -> int:
        taken = self.bytes_for(round_up(slot, SLOT_ALIGNMENT))
        return round_up(taken + CONTROL_BYTES, WINDOW_ALIGNMENT)


def slot_for_packets(packets: int) -> int:
    """The slot whose inbox has room for so many packets, unless they pass its limit."""
    beyond = min(packets * PACKET_BYTES - LEAST_PACKET_BYTES, MOST_PACKET_BYTES)
    return max(beyond * SLOT_BYTES_A_PACKET_BYTE, 0)


class DecodeShape(NamedTuple):
    ranks: int
    hidden: int
    experts: int
    topk: int
    max_tokens: int

    def slot(self) -> int:
        """The slot with which its calls go in one round, and so can be split."""
        return expertd.slot_bytes(**self._asdict())

    def staging(self) -> int:
        return expertd.staging_bytes(by_expert=True, **self._asdict())

    def deep_ep_bytes(self) -> int:
        """DeepEP needs a little more: four buffers with a BF16 row for each expert and token."""
        return 4 * self.experts * self.max_tokens * 2 * self.hidden

    def hint(self) -> int:
        """It does not depend on `topk`, which the caller of a hint does not give."""
        widest = self._replace(topk=MOST_TOPK).slot()
        spanning = widest
        if self.ranks <= USUAL_NODE_RANKS:
            spanning = self._replace(topk=USUAL_TOPK).slot()
        slots = max(
            Slots(self.ranks, False).bytes_for(widest), Slots(self.ranks, True).bytes_for(spanning)
        )
        return max(slots, self.deep_ep_bytes()) + CONTROL_BYTES + WINDOW_ALIGNMENT

    def hinted_by(self, size: int) -> DecodeShape | None:
        """This shape with the most tokens for which the hint is exactly `size`, if any."""
        counts = range(1, self.tokens_within(size) + 1)
        tokens = bisect.bisect(counts, size, key=lambda n: self._replace(max_tokens=n).hint())
        shape = self._replace(max_tokens=tokens)
        return shape if tokens and shape.hint() == size else None

    def tokens_within(self, size: int) -> int:
        """No larger `max_tokens` would fit a buffer of DeepEP's that has `size` bytes."""
        return min(size // self._replace(max_tokens=1).deep_ep_bytes(), MOST_TOKENS)


def prefill_hint(row_bytes: int, ranks: int) -> int:
    routing_and_scales = 1024
    slot = min(HINTED_PREFILL_TOKENS * (row_bytes + routing_and_scales), MOST_PREFILL_SLOT)
    return min(Slots(ranks, False).window_for(slot), MOST_PREFILL_HINT)
