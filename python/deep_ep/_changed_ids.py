"""An EPHandle whose `topk_idx` the caller may have written to since the dispatch.

DeepEP's combine reads that tensor, and ours the routing that the dispatch has kept. So a row that
the tensor no longer names gets a weight of -0, which leaves it out. All of this runs on the current
stream, and the host does not wait.
"""

from __future__ import annotations

import torch

from deep_ep._arguments import refusal
from expertd import PackedHandle


def for_dispatch(routing: PackedHandle, ids: torch.Tensor) -> PackedHandle:
    """The rows of a cached dispatch have their places, so any change fails the call."""
    return routing.spoiled_if((ids != _dispatched(routing, ids)).any())


def for_combine(
    routing: PackedHandle, ids: torch.Tensor, sums_parts: bool
) -> tuple[PackedHandle, torch.Tensor]:
    """Returns the routing and the weights with which a combine leaves out ids that are now -1.

    With `sums_parts` a rank's part counts whole while any id names the rank. Other changes of an
    id fail the call.
    """
    dispatched = _dispatched(routing, ids)
    named, ranks = ids >= 0, dispatched // routing.local_experts
    counted, rows = named, ranks
    if routing.layout == "expanded":
        rows = dispatched
        if sums_parts:
            counted = _alike(ranks, named).any(2)
    # A row counts once, however many ids lead to it.
    weights = torch.where(counted & ~_alike(rows, counted).tril(-1).any(2), 1.0, -0.0).float()
    return routing.spoiled_if((named & (ids != dispatched)).any()), weights


def _dispatched(routing: PackedHandle, ids: torch.Tensor) -> torch.Tensor:
    dispatched = routing.sent[:, :, 0]
    if ids.shape != dispatched.shape or ids.device != dispatched.device:
        raise refusal("handle.topk_idx", ids, f"{list(dispatched.shape)} on {dispatched.device}")
    return dispatched


def _alike(values: torch.Tensor, among: torch.Tensor) -> torch.Tensor:
    """[token, k, j]: whether the id j is one of `among`, and has the value of the id k."""
    return (values[:, :, None] == values[:, None, :]) & among[:, None, :]
