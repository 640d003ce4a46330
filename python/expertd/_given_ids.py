"""Brings the ids and weights of a combine to the shape that their dispatch had."""

from __future__ import annotations

import torch
from torch import Tensor

from expertd import _cuda
from expertd.errors import ArgumentError


def fit(ids: Tensor, weights: Tensor | None, tokens: int, topk: int) -> tuple[Tensor, Tensor] | str:
    """Returns [tokens, topk] ids and weights with the same sums, or why there can be none.

    Smaller ones are padded. Of larger ones the host must see that the surplus names nothing new.
    """
    if weights is None:
        weights = torch.ones_like(ids, dtype=torch.float32)
    if len(ids) > tokens or ids.shape[1] > topk:
        if ids.is_cuda and _cuda.is_capturing(None):
            raise ArgumentError(
                f"`ids` is {list(ids.shape)}; in a graph it cannot be larger than the "
                f"{[tokens, topk]} that were dispatched"
            )
        ids, weights = _merge_repeats(ids, weights)
        surplus = ids >= 0
        surplus[:tokens, :topk] = False
        if surplus.any():
            token = int(surplus.any(1).nonzero()[0])
            return f"token {token} has expert ids to which it was not dispatched"
    # A negative padding cuts.
    padding = 0, topk - ids.shape[1], 0, tokens - len(ids)
    pad = torch.nn.functional.pad
    return pad(ids, padding, value=-1).contiguous(), pad(weights, padding).contiguous()


def _merge_repeats(ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Names each of a token's experts once, with the sum of its weights, and puts -1 last."""
    alike = ids[:, :, None] == ids[:, None, :]
    spare = (ids < 0) | alike.tril(-1).any(2)
    order = spare.byte().argsort(dim=1, stable=True)
    sums = torch.where(alike, weights[:, None, :], 0).sum(2)
    return ids.masked_fill(spare, -1).gather(1, order), sums.gather(1, order)
