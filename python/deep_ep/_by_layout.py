"""A prefill dispatch that goes where its layout tensors say, whatever its ids say.

The kernels route by ids. So each token gets ids that name one expert on each of its ranks, and its
own ids and weights follow as further rows.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F

import expertd
from deep_ep._layout import Layout
from deep_ep._sizes import MOST_TOKENS, MOST_TOPK
from deep_ep._wording import MISCOUNTED, TOO_MANY_RANKS
from expertd._tensors import round_up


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
    """Runs on the current stream. With a `capacity`, the host waits for nothing."""
    experts = len(layout.by_expert)
    routes = _routes(layout, ids)
    with torch.no_grad():
        got = group.dispatch(
            rows,
            routes,
            experts,
            # Neither is needed, but the ranks compare both, and so learn who has given what.
            weights=None if weights is None else routes.float(),
            max_tokens=MOST_TOKENS if ids is None else 0,
            scales=scales,
            capacity=capacity or None,
            sms=sms,
        )
        if ids is not None:
            ids, weights = _deliver_choices(group, got, ids, weights, experts, sms)
        counts = None if capacity else _sum_over_sources(group, layout.by_expert, sms)
    return got._replace(ids=ids, weights=weights, counts=counts)


def _routes(layout: Layout, ids: torch.Tensor | None) -> torch.Tensor:
    """At least as wide as `ids`, since a combine returns weights of that width.

    What is wrong with the layout or the ids becomes an id out of range, which fails the dispatch on
    all ranks.
    """
    by_rank, by_expert, in_rank = layout
    ranks, experts = len(by_rank), len(by_expert)
    width = MOST_TOPK if ids is None else max(ids.shape[1], min(ranks, MOST_TOPK))
    firsts = torch.arange(0, experts, experts // ranks, device=in_rank.device)
    routes = torch.where(in_rank, firsts, -1)
    if ranks > width:
        routes = routes.topk(width + 1).values
        routes = routes[:, :width].masked_fill(routes[:, width:] >= 0, TOO_MANY_RANKS)
    routes = F.pad(routes, (0, width - routes.shape[1]), value=-1).contiguous()
    routes[:1].masked_fill_((in_rank.sum(0) != by_rank).any(), MISCOUNTED)
    if ids is not None:
        front = routes[:, : ids.shape[1]]
        front.copy_(torch.where((ids < -1) | (ids >= experts), ids, front))
    return routes


def _deliver_choices(
    group: expertd.Group,
    got: expertd.TokenRows,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    experts: int,
    sms: int,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns the local ids and the weights of the rows that have come."""
    assert got.ids is not None
    (tokens, topk), mine = ids.shape, group.local_experts(experts)
    # Rows are multiples of 16 bytes.
    sent = torch.zeros((tokens, topk, 4), dtype=torch.int32, device=ids.device)
    sent[:, :, 0] = ids
    if weights is not None:
        sent[:, :, 1] = weights.view(torch.int32)
    came = group.redispatch(sent.view(torch.bfloat16).flatten(1), got.handle, sms=sms).x
    came = came.view(len(came), topk, 8).view(torch.int32)
    local = came[:, :, 0] - mine.start
    here = (local >= 0) & (local < len(mine)) & (got.ids >= 0).any(1, keepdim=True)
    if weights is not None:
        weights = torch.where(here, came[:, :, 1], 0).view(torch.float32)
    return torch.where(here, local, -1).to(ids.dtype), weights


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
