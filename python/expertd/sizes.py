"""The sizes that a caller may want to know before it joins."""

from __future__ import annotations

from typing import Literal

from expertd._library import native

Layout = Literal["token", "expert", "expanded"]
Order = Literal["biases_last", "biases_first", "round_once"]


def slot_bytes(
    *,
    ranks: int,
    hidden: int,
    experts: int,
    topk: int,
    max_tokens: int,
    layout: Layout = "expert",
    order: Order = "biases_last",
) -> int:
    """The `slot_bytes` with which calls of this shape go in one round, and so can be split."""
    return native.slot_bytes(layout, ranks, hidden, experts, topk, max_tokens, order)


def staging_bytes(
    *, ranks: int, hidden: int, experts: int, topk: int, max_tokens: int, by_expert: bool
) -> int:
    """The `staging_bytes` with which calls of this shape never make the room for copies grow."""
    layout = "expert" if by_expert else "token"
    return native.staging_bytes(layout, ranks, hidden, experts, topk, max_tokens)


def window_bytes(
    *,
    ranks: int,
    nodes: int = 1,
    slot_bytes: int = 0,
    heap_bytes: int = 0,
    pipe_bytes: int = 0,
    pipe_depth: int = 0,
    high_throughput_only: bool = False,
) -> int:
    """The `window_bytes` of a Group that joins with these options."""
    return native.window_bytes(locals(), nodes)
