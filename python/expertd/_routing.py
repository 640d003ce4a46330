"""The handle of a dispatch that packs its experts, and the routing that the library keeps in it.

The offsets mirror HandleLayout in kernels/protocol/formats.h. They are no part of the C interface,
which is why this module ships with its library.
"""

from __future__ import annotations

import functools

import torch

from expertd import _library as c
from expertd._tensors import round_up
from expertd.results import Handle, HandleForm, handle_form


def _sent_at(ranks: int) -> int:
    return round_up(c.HANDLE_HEADER_BYTES + 4 * (ranks + 1), 16)


def memory_bytes(shape: c.Shape, ranks: int, local_experts: int, tokens: int, rows: int) -> int:
    """The size of a PackedHandle's memory, for a tracer: `tokens` and `rows` may be symbols."""
    expanded, entries = shape.layout == c.EXPANDED_LAYOUT, rows
    if expanded and shape.max_tokens:
        entries = torch.sym_min(rows, ranks * shape.max_tokens)  # type: ignore[no-untyped-call]
    received = entries * (8 * shape.topk if expanded else 4)
    routing = round_up(_sent_at(ranks) + 8 * tokens * shape.topk + received, 16)
    return routing + 4 * (rows + ranks + 3 * local_experts)


@functools.lru_cache(maxsize=1024)
def packed_form(
    shape: c.Shape, ranks: int, local: int, tokens: int, room: int, device: torch.device
) -> HandleForm:
    """With `expert_ends` behind the tables."""
    form = handle_form(shape, ranks, local, tokens, room, device)
    memory = (form.ends[-1] + 8 * local,), (1,), torch.uint8
    return form._replace(memory=memory)


class PackedHandle(Handle):
    """A Handle that also tells where each local expert's rows are."""

    __slots__ = ("alignment",)

    def __init__(
        self, form: HandleForm, memory: torch.Tensor, capacity: int, alignment: int
    ) -> None:
        self.form, self.memory, self.capacity, self.alignment = form, memory, capacity, alignment

    @property
    def row_ends(self) -> torch.Tensor:
        """[local experts]: where each expert's rows end."""
        return self._words(self.form.ends[-1], self.local_experts)

    @property
    def padding_ends(self) -> torch.Tensor:
        """[local experts]: where each expert's padding ends, and the next expert's rows begin."""
        return self._words(self.form.ends[-1] + 4 * self.local_experts, self.local_experts)

    def _words(self, offset: int, count: int) -> torch.Tensor:
        return self.memory[offset : offset + 4 * count].view(torch.int32)


def source_ends(handle: PackedHandle) -> torch.Tensor:
    """[ranks]: the running sum of `source_counts`."""
    return handle._words(c.HANDLE_HEADER_BYTES + 4, handle.form.ranks)


def sent(handle: PackedHandle) -> torch.Tensor:
    """[tokens, topk, 2]: each id, and its token's number among those sent to that id's rank."""
    ids = handle.tokens * handle.shape.topk
    return handle._words(_sent_at(handle.form.ranks), 2 * ids).view(-1, handle.shape.topk, 2)


def received(handle: PackedHandle, count: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """For the first `count` tokens that came: each one's index at its source, and in the expanded
    layout the row of each of its ids, or -1. Those beyond the last that came are undefined."""
    topk = handle.shape.topk
    start = _sent_at(handle.form.ranks) + 8 * handle.tokens * topk
    if handle.shape.layout == c.TOKEN_LAYOUT:
        return handle._words(start, count), None
    pairs = handle._words(start, 2 * count * topk).view(count, topk, 2)
    return pairs[:, 0, 0], pairs[:, :, 1]
