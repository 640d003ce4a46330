"""An EPHandle whose `topk_idx` the caller has written to since the dispatch.

DeepEP's combine reads that tensor, and ours the routing that the dispatch has kept. So such a call
gets a copy of the routing that says what the tensor says. All of this runs on the current stream,
and the host does not wait.
"""

from __future__ import annotations

import torch

from expertd import PackedHandle, _routing
from expertd import _library as c
from expertd._tensors import refusal


def for_dispatch(routing: PackedHandle, ids: torch.Tensor) -> PackedHandle:
    """The rows of a cached dispatch have their places, so any change fails the call."""
    copy, dispatched = _copied(routing, ids)
    _spoil(copy, ids != dispatched)
    return copy


def for_combine(
    routing: PackedHandle, ids: torch.Tensor, sums_parts: bool
) -> tuple[PackedHandle, torch.Tensor | None]:
    """Returns the routing, and any weights, with which a combine leaves out ids that are now -1.

    With `sums_parts` a rank's part counts whole while any id names the rank. Other changes of an
    id fail the call.
    """
    copy, dispatched = _copied(routing, ids)
    named = ids >= 0
    _spoil(copy, named & (ids != dispatched))
    counted, weights = named, None
    if routing.shape.layout == c.EXPANDED_LAYOUT:
        ranks = dispatched // routing.local_experts
        counted = ((ranks[:, :, None] == ranks[:, None, :]) & named[:, None, :]).any(2)
        if not sums_parts:
            weights = named.float()
    _routing.sent(copy).masked_fill_(~counted[:, :, None], -1)
    return copy, weights


def _copied(routing: PackedHandle, ids: torch.Tensor) -> tuple[PackedHandle, torch.Tensor]:
    dispatched = _routing.sent(routing)[:, :, 0]
    if ids.shape != dispatched.shape or ids.device != dispatched.device:
        raise refusal("handle.topk_idx", ids, f"{list(dispatched.shape)} on {dispatched.device}")
    memory = routing.memory.clone()
    return PackedHandle(routing.form, memory, routing.capacity, routing.alignment), dispatched


def _spoil(routing: PackedHandle, wrong: torch.Tensor) -> None:
    """A handle that lacks its first word fails the call on all ranks."""
    routing.memory[:4].masked_fill_(wrong.any(), 0)
