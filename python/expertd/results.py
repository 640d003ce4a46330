"""What operations return."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from expertd.handle import Handle, PackedHandle

Receive = Callable[..., None]
"""The second half of a split call. It takes an optional stream, and must be called once."""


class Result:
    """What a result has beside the fields that it unpacks to."""

    missing: torch.Tensor | None = None
    """Under the policy mask, int32 [ranks]: 1 for each rank that the result goes without."""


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


class _ExpandedRows(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None
    weights: torch.Tensor | None
    """[rows]"""
    counts: list[int] | None
    """Each local expert's rows, without padding. None if the call did not wait for the counts."""
    handle: PackedHandle


class ExpandedRows(_ExpandedRows, Result):
    """One row for each token and local expert that it chose: by expert, source rank and token."""


class _Combined(NamedTuple):
    x: torch.Tensor
    weights: torch.Tensor | None
    """The sums of `row_weights`, if those were given."""
    receive: Receive | None


class Combined(_Combined, Result):
    """Each token's sum."""


class Counts(NamedTuple):
    """What a dispatch would deliver."""

    rows: int
    """The `capacity` that fits exactly."""
    expert_counts: list[int]


class Tally(NamedTuple):
    """Where a rank's own tokens go."""

    rank_counts: torch.Tensor
    expert_counts: torch.Tensor
    token_in_rank: torch.Tensor
