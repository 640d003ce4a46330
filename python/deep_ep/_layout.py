"""Prefill routing by plain torch operations, for the cases off the fast path."""

from __future__ import annotations

import torch

import expertd
from expertd._tensors import round_up


def tally(ids: torch.Tensor, experts: int, ranks: int) -> expertd.Tally:
    """What Group.tally gives. Joining a group for it would make a local call wait for peers."""
    if ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise expertd.ArgumentError("`topk_idx` must be int32 or int64 [tokens, topk]")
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


def ranks_as_ids(is_token_in_rank: torch.Tensor, tokens: int, ranks: int) -> torch.Tensor:
    """The ids that route the same way when each rank counts as one expert."""
    if is_token_in_rank.dtype is not torch.bool or is_token_in_rank.shape != (tokens, ranks):
        raise expertd.ArgumentError(f"`is_token_in_rank` must be bool [{tokens}, {ranks}]")
    ids = torch.arange(ranks, dtype=torch.int32, device=is_token_in_rank.device)
    return torch.where(is_token_in_rank, ids, -1).contiguous()


def sum_over_sources(group: expertd.Group, sent: torch.Tensor, sms: int) -> list[int]:
    """Adds up all ranks' counts for this rank's experts, by dispatching them as rows."""
    ranks, device = group.ranks, group.device
    local = len(sent) // ranks
    rows = torch.zeros((ranks, round_up(local, 4)), dtype=torch.int32, device=device)
    rows[:, :local] = sent.view(ranks, local)
    ids = torch.arange(ranks, device=device).view(ranks, 1)
    got = group.dispatch(rows.view(torch.bfloat16), ids, ranks, capacity=ranks, sms=sms).x
    group.synchronize()
    counts: list[int] = got.view(torch.int32)[:, :local].sum(0).tolist()
    return counts
