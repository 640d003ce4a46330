"""A prefill dispatch's layout tensors: checking their shapes, and making them without a group."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch

import expertd
from deep_ep._arguments import require, require_even


class Layout(NamedTuple):
    """`num_tokens_per_rank`, `num_tokens_per_expert` and `is_token_in_rank`."""

    by_rank: torch.Tensor
    by_expert: torch.Tensor
    in_rank: torch.Tensor

    @staticmethod
    def given(
        by_rank: torch.Tensor | None,
        by_expert: torch.Tensor | None,
        in_rank: torch.Tensor | None,
        rows: torch.Tensor,
        ranks: int,
    ) -> Layout:
        if by_rank is None or by_expert is None or in_rank is None:
            raise expertd.ArgumentError(
                "give `handle`, or `num_tokens_per_rank`, `num_tokens_per_expert` and "
                "`is_token_in_rank`"
            )
        device, experts = rows.device, by_expert.numel()
        require_even(experts, ranks)
        require("num_tokens_per_rank", by_rank, torch.int32, (ranks,), device)
        require("num_tokens_per_expert", by_expert, torch.int32, (experts,), device)
        require("is_token_in_rank", in_rank, torch.bool, (rows.shape[0], ranks), device)
        return Layout(by_rank, by_expert, in_rank)


def tally(ids: torch.Tensor, experts: int, ranks: int) -> expertd.Tally:
    """What Group.tally gives. Joining a group for it would make a local call wait for peers."""
    if ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise expertd.ArgumentError("`topk_idx` must be int32 or int64 [tokens, topk]")
    experts = operator.index(experts)
    # Ids that name no expert go to one past the last, and so to one past the last rank.
    ids = torch.where((ids >= 0) & (ids < experts), ids, experts).long()
    by_expert = ids.new_zeros(experts + 1).scatter_add_(0, ids.flatten(), ids.new_ones(ids.numel()))
    in_rank = ids.new_zeros((len(ids), ranks + 1)).scatter_(1, ids // (experts // ranks), 1)
    in_rank = in_rank[:, :ranks]
    return expertd.Tally(
        in_rank.sum(0, dtype=torch.int32), by_expert[:experts].int(), in_rank.bool().contiguous()
    )


def by_node(token_in_rank: torch.Tensor, node_sizes: tuple[int, ...]) -> torch.Tensor:
    """The tokens that go to any rank of each node."""
    if len(set(node_sizes)) == 1:
        in_node = token_in_rank.view(len(token_in_rank), len(node_sizes), node_sizes[0]).any(2)
    else:
        parts = torch.split(token_in_rank, list(node_sizes), 1)
        in_node = torch.stack([part.any(1) for part in parts], 1)
    return in_node.sum(0, dtype=torch.int32)
