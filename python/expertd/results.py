"""What operations return."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from expertd._library import EXPERT_LAYOUT, Shape, handle_bytes


class Handle:
    """A dispatch's routing, for its combine. It is ordinary memory: keep any number of them.

    `memory` has the library's part, then the three tables that the properties view.
    """

    __slots__ = ("_ends", "_ranks", "capacity", "local_experts", "memory", "shape", "tokens")

    def __init__(
        self,
        shape: Shape,
        ranks: int,
        local_experts: int,
        tokens: int,
        capacity: int,
        device: torch.device,
    ) -> None:
        self.shape = shape
        self.tokens = tokens
        self.capacity = capacity
        self.local_experts = local_experts
        self._ranks = ranks
        lists = local_experts if shape.layout == EXPERT_LAYOUT else 1
        routing = handle_bytes(shape, ranks, tokens, capacity)
        source_tokens = routing + 4 * lists * capacity
        source_counts = source_tokens + 4 * lists * ranks
        self._ends = routing, source_tokens, source_counts
        size = source_counts + 4 * local_experts
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)

    def addresses(self) -> tuple[int, int, int, int]:
        """Of the library's part, `source_tokens`, `source_counts` and the counts by expert."""
        start, ends = self.memory.data_ptr(), self._ends
        return start, start + ends[0], start + ends[1], start + ends[2]

    @property
    def source_tokens(self) -> torch.Tensor:
        """For each delivered row, its index among its source's tokens."""
        return self._table(0, self.capacity)

    @property
    def source_counts(self) -> torch.Tensor:
        """Rows from each rank: [ranks], or [local experts, ranks] in the expert layout."""
        return self._table(1, self._ranks)

    @property
    def expert_counts(self) -> torch.Tensor:
        """Token layout: how often each local expert is in the delivered ids."""
        if self.shape.layout == EXPERT_LAYOUT:
            return self.source_counts.sum(1, dtype=torch.int32)
        return self.memory[self._ends[2] :].view(torch.int32)

    def _table(self, index: int, width: int) -> torch.Tensor:
        table = self.memory[self._ends[index] : self._ends[index + 1]].view(torch.int32)
        if self.shape.layout == EXPERT_LAYOUT:
            return table.view(self.local_experts, width)
        return table


Receive = Callable[..., None]
"""The second half of a split call. It takes an optional stream, and must be called once."""


class TokenRows(NamedTuple):
    """One row for each token that chose any of this rank's experts, by source rank and token."""

    x: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor | None
    """[rows, topk] local experts; -1 for other ranks' experts and in unused rows."""
    weights: torch.Tensor | None
    counts: list[int] | None
    """How often each local expert is in `ids`. None if the call did not wait for the counts."""
    handle: Handle


class ExpertRows(NamedTuple):
    """[local experts, ranks * max_tokens, hidden], of which expert e uses counts[e] rows."""

    x: torch.Tensor
    scales: torch.Tensor | None
    counts: torch.Tensor
    handle: Handle
    receive: Receive | None


class Combined(NamedTuple):
    x: torch.Tensor
    weights: torch.Tensor | None
    """The sums of `row_weights`, if those were given."""
    receive: Receive | None


class Tally(NamedTuple):
    """Where a rank's own tokens go."""

    rank_counts: torch.Tensor
    expert_counts: torch.Tensor
    token_in_rank: torch.Tensor
