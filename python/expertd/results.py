"""What operations return."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from expertd._library import EXPERT_LAYOUT, Shape, handle_bytes
from expertd._tensors import Spec

_Result = TypeVar("_Result", bound="Result")


class HandleForm(NamedTuple):
    """All that handles of the same shape and size have in common."""

    shape: Shape
    ranks: int
    local_experts: int
    tokens: int
    room: int
    """The most rows that the memory has room for."""
    device: torch.device
    ends: tuple[int, int, int, int]
    """Of the library's part, `source_tokens`, `source_counts` and the counts by expert."""
    memory: Spec


@functools.lru_cache(maxsize=1024)
def handle_form(
    shape: Shape, ranks: int, local_experts: int, tokens: int, capacity: int, device: torch.device
) -> HandleForm:
    lists = local_experts if shape.layout == EXPERT_LAYOUT else 1
    routing = handle_bytes(shape, ranks, tokens, capacity)
    source_tokens = routing + 4 * lists * int(capacity)
    source_counts = source_tokens + 4 * lists * ranks
    ends = routing, source_tokens, source_counts, source_counts + 4 * local_experts
    memory = ends[-1:], (1,), torch.uint8
    return HandleForm(shape, ranks, local_experts, tokens, capacity, device, ends, memory)


class Handle:
    """A dispatch's routing, for its combine. It is ordinary memory: keep any number of them.

    `memory` has the library's part, then the three tables that the properties view.
    """

    __slots__ = ("capacity", "form", "memory")

    def __init__(
        self,
        shape: Shape,
        ranks: int,
        local_experts: int,
        tokens: int,
        capacity: int,
        device: torch.device,
    ) -> None:
        self.form = handle_form(shape, ranks, local_experts, tokens, capacity, device)
        self.capacity = capacity
        self.memory = torch.empty(self.form.ends[-1], dtype=torch.uint8, device=device)

    @classmethod
    def over(cls, form: HandleForm, memory: torch.Tensor, capacity: int) -> Handle:
        handle = object.__new__(cls)
        handle.form, handle.memory, handle.capacity = form, memory, capacity
        return handle

    def addresses(self) -> tuple[int, int, int, int]:
        """Of the library's part, `source_tokens`, `source_counts` and the counts by expert."""
        start, ends = self.memory.data_ptr(), self.form.ends
        return start, start + ends[0], start + ends[1], start + ends[2]

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def tokens(self) -> int:
        return self.form.tokens

    @property
    def local_experts(self) -> int:
        return self.form.local_experts

    @property
    def source_tokens(self) -> torch.Tensor:
        """For each delivered row, its index among its source's tokens."""
        return self._table(0, self.capacity)

    @property
    def source_counts(self) -> torch.Tensor:
        """Rows from each rank: [ranks], or [local experts, ranks] in the expert layout."""
        return self._table(1, self.form.ranks)

    @property
    def expert_counts(self) -> torch.Tensor:
        """Token layout: how often each local expert is in the delivered ids."""
        if self.shape.layout == EXPERT_LAYOUT:
            return self.source_counts.sum(1, dtype=torch.int32)
        return self._table(2, self.local_experts)

    def _table(self, index: int, width: int) -> torch.Tensor:
        ends = self.form.ends
        table = self.memory[ends[index] : ends[index + 1]].view(torch.int32)
        if self.shape.layout == EXPERT_LAYOUT:
            return table.view(self.local_experts, width)
        return table[:width]


class FullHandle(Handle):
    """Of a dispatch whose outputs have no unused row."""

    __slots__ = ()


Receive = Callable[..., None]
"""The second half of a split call. It takes an optional stream, and must be called once."""


class Result:
    """What a result has beside the fields that it unpacks to."""

    missing: torch.Tensor | None = None
    """Under the policy mask, int32 [ranks]: 1 for each rank that the result goes without."""

    def _without(self: _Result, missing: torch.Tensor | None) -> _Result:
        if missing is not None:
            self.missing = missing
        return self


class _TokenRows(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor | None
    """[rows, topk] local experts; -1 for other ranks' experts and in unused rows."""
    weights: torch.Tensor | None
    counts: list[int] | None
    """How often each local expert is in `ids`. None if the call did not wait for the counts."""
    handle: Handle


class TokenRows(_TokenRows, Result):
    """One row for each token that chose any of this rank's experts, by source rank and token."""


class _ExpertRows(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None
    counts: torch.Tensor
    handle: Handle
    receive: Receive | None


class ExpertRows(_ExpertRows, Result):
    """[local experts, ranks * max_tokens, hidden], of which expert e uses counts[e] rows."""


class _Combined(NamedTuple):
    x: torch.Tensor
    weights: torch.Tensor | None
    """The sums of `row_weights`, if those were given."""
    receive: Receive | None


class Combined(_Combined, Result):
    """Each token's sum."""


class Tally(NamedTuple):
    """Where a rank's own tokens go."""

    rank_counts: torch.Tensor
    expert_counts: torch.Tensor
    token_in_rank: torch.Tensor
