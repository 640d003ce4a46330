"""Handles. They index like DeepEP's tuples, and compute an entry only when it is read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import expertd

Shape = tuple[torch.device, int, int, int, int]
"""Of a low-latency call: the device, hidden size, experts, top-k and most tokens."""


class _Entries(Sequence[Any]):
    __slots__ = ()
    _ENTRIES: tuple[str | None, ...] = ()

    def __len__(self) -> int:
        return len(self._ENTRIES)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return tuple(self[i] for i in range(len(self))[index])
        name = self._ENTRIES[index]
        return name and getattr(self, name)


class PrefillHandle(_Entries):
    """The entries that are None describe DeepEP's channels, which expertd does not have."""

    __slots__ = ("group", "is_token_in_rank", "processes", "routing")
    _ENTRIES = ("rank_prefix_matrix", None, None, "source_tokens", "is_token_in_rank", None)

    def __init__(
        self,
        group: expertd.Group,
        processes: tuple[str, ...],
        routing: expertd.Handle,
        is_token_in_rank: torch.Tensor,
    ) -> None:
        self.group, self.processes, self.routing = group, processes, routing
        self.is_token_in_rank = is_token_in_rank

    @property
    def source_tokens(self) -> torch.Tensor:
        return self.routing.source_tokens

    @property
    def rank_prefix_matrix(self) -> torch.Tensor:
        """[source, this rank] is where the source's rows end. The other columns are 0."""
        counts = self.routing.source_counts
        matrix = counts.new_zeros((self.group.ranks, self.group.ranks))
        matrix[:, self.group.rank] = counts.cumsum(0)
        return matrix


class DecodeHandle(expertd.Handle, _Entries):
    __slots__ = ("combine_buffer", "processes")
    _ENTRIES = ("source_tokens", "layout_range", "max_tokens", "hidden", "experts")

    processes: tuple[str, ...]
    combine_buffer: torch.Tensor | None

    @property
    def layout_range(self) -> torch.Tensor:
        """[local expert, source]: the first row in the high 32 bits, the count in the low."""
        counts = self.source_counts.long()
        return (counts.cumsum(1) - counts) << 32 | counts
