"""A prefill dispatch that goes where its layout tensors say, whatever its ids say.

The kernels route by ids. So a token loses the ids of ranks that it must not go to, and in further
columns gets one for each rank that it must go to besides. The receiver cuts those columns off.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

import expertd
from deep_ep._layout import Layout
from deep_ep._sizes import MAX_TOPK, round_up
from deep_ep._wording import MISCOUNTED, TOO_MANY_RANKS, topk_as_max_tokens


def dispatch(
    group: expertd.Group,
    rows: torch.Tensor,
    scales: torch.Tensor | None,
    ids: torch.Tensor | None,
    weights: torch.Tensor | None,
    layout: Layout,
    capacity: int,
    sms: int,
) -> expertd.TokenRows:
    """Runs on the current stream. With a `capacity` it is one operation, with no wait."""
    topk = 0 if ids is None else ids.shape[1]
    got = group.dispatch(
        rows,
        _routes(layout, ids),
        len(layout.by_expert),
        weights=None
        if weights is None
        else F.pad(weights.detach(), (0, MAX_TOPK - topk)).contiguous(),
        max_tokens=topk_as_max_tokens(topk),
        scales=scales,
        capacity=capacity or None,
        sms=sms,
    )
    ids, weights = (None if t is None or not topk else t[:, :topk].contiguous() for t in got[2:4])
    counts = None if capacity else _sum_over_sources(group, layout.by_expert, sms)
    return got._replace(ids=ids, weights=weights, counts=counts)


def _routes(layout: Layout, ids: torch.Tensor | None) -> torch.Tensor:
    """The ids, [tokens, MAX_TOPK], with which tokens go where `layout` says.

    What is wrong with the layout becomes an id out of range, which fails the dispatch on all ranks.
    """
    by_rank, by_expert, in_rank = layout
    ranks, experts = len(by_rank), len(by_expert)
    if ids is None:
        ids = in_rank.new_empty((len(in_rank), 0), dtype=torch.int32)
    # Ids that name no expert belong to one past the last rank, and stay as they are.
    owners = torch.where((ids >= 0) & (ids < experts), ids // (experts // ranks), ranks).long()
    goes = F.pad(in_rank, (0, 1), value=True)
    kept = torch.where(goes.gather(1, owners), ids, -1)
    unnamed = goes.scatter(1, owners, False)[:, :ranks]
    firsts = torch.arange(0, experts, experts // ranks, dtype=ids.dtype, device=ids.device)
    further, spare = torch.where(unnamed, firsts, -1), MAX_TOPK - ids.shape[1]
    if ranks > spare:
        further = further.topk(spare + 1).values
        routes = torch.cat([kept, further[:, :spare]], 1)
        routes.masked_fill_(further[:, spare:] >= 0, TOO_MANY_RANKS)
    else:
        routes = F.pad(torch.cat([kept, further], 1), (0, spare - ranks), value=-1)
    routes[:1].masked_fill_((in_rank.sum(0) != by_rank).any(), MISCOUNTED)
    return routes.contiguous()


def _sum_over_sources(group: expertd.Group, sent: torch.Tensor, sms: int) -> list[int]:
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
