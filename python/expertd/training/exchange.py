"""The dispatch and combine of a mixture-of-experts layer that is being trained."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

from expertd.errors import ArgumentError
from expertd.group import Group
from expertd.handle import Offsets
from expertd.training import _ops
from expertd.training._terms import Terms, key_of
from expertd.training.routing import ids_to_map, map_to_ids, to_dense, to_sparse

_LAYOUTS = ("expanded", "token")


class Delivery(NamedTuple):
    """What has come to this rank. Rows that no token takes are zero, as are their gradients."""

    x: torch.Tensor
    """[rows, hidden]"""
    probs: torch.Tensor | None
    """float32. Expanded layout: [rows]. Token layout: as `routing`, with 0 for other experts."""
    routing: torch.Tensor | None
    """Token layout: local ids [rows, topk] with -1, or if dense bool [rows, local experts]."""
    counts: torch.Tensor
    """int32 [local experts]: the tokens that chose each."""
    ends: torch.Tensor
    """int32 [local experts]: the running sum of the aligned counts, as grouped products take it."""
    handle: tuple[torch.Tensor, int, torch.Tensor | None]
    """For `combine`."""


class Exchange:
    """Dispatch and combine on `group`, with gradients. Any number of layers can share one.

    Both calls and both of their backward passes are collective, so all ranks must agree on which
    inputs need gradients. Without `capacity`, a dispatch waits for its counts and its rows fit
    exactly. `alignment`, `max_tokens` and `sms` are as in `Group.dispatch_expanded`.
    """

    def __init__(
        self,
        group: Group,
        experts: int,
        topk: int,
        *,
        layout: Literal["expanded", "token"] = "expanded",
        alignment: int = 1,
        capacity: int | None = None,
        max_tokens: int = 0,
        sms: int = 0,
    ) -> None:
        if layout not in _LAYOUTS:
            raise ArgumentError(f"`layout` is {layout!r}; it must be one of {list(_LAYOUTS)}")
        self.group, self.experts, self.topk, self.layout = group, experts, topk, layout
        self.local_experts = len(group.local_experts(experts))
        sizes = {"topk": topk, "alignment": alignment, "max_tokens": max_tokens, "sms": sms}
        for name, size in (sizes | {"capacity": 0 if capacity is None else capacity}).items():
            if not isinstance(size, int) or not 0 <= size < 1 << 31:
                raise ArgumentError(f"`{name}` is {size!r}; it must be an int from 0 to 2^31 - 1")
        terms = Terms(
            *(key_of(group), group.ranks, self.local_experts, layout, experts, topk),
            *(max_tokens, alignment, capacity, sms),
        )
        # This refuses bad sizes now.
        Offsets.of(terms.form(0, capacity or 0))
        self._terms, self._capacity = str(terms), capacity

    def dispatch(
        self,
        x: torch.Tensor,
        routing: torch.Tensor,
        probs: torch.Tensor | None = None,
        *,
        dense: bool = False,
    ) -> Delivery:
        """Sends bfloat16 [tokens, hidden] rows. Gradients flow back to `x` and to `probs`.

        `routing` is [tokens, topk] ids, or a bool [tokens, experts] map with up to `topk` experts
        a token. `probs` has either shape; sparse ones go with a map's experts in rising order.
        With `dense`, the token layout delivers routing and probabilities by local expert.
        """
        is_map = routing.dtype is torch.bool
        sparse_shape, dense_shape = (x.shape[0], self.topk), (x.shape[0], self.experts)
        if x.dim() != 2 or routing.shape != (dense_shape if is_map else sparse_shape):
            raise ArgumentError(
                f"`x` is {list(x.shape)} and `routing` is {list(routing.shape)}; they must be "
                f"[tokens, hidden], and ids [tokens, {self.topk}] or a map [tokens, {self.experts}]"
            )
        if dense and self.layout != "token":
            raise ArgumentError("`dense` needs the token layout: an expanded row has one expert")
        ids = map_to_ids(routing, self.topk) if is_map else routing
        if probs is not None:
            if probs.shape != sparse_shape and probs.shape != dense_shape:
                raise ArgumentError(
                    f"`probs` is {list(probs.shape)}; it must be {list(sparse_shape)} or "
                    f"{list(dense_shape)}"
                )
            # Where topk equals experts, the probabilities have the form of the routing.
            if probs.shape == dense_shape if is_map else probs.shape != sparse_shape:
                probs = to_sparse(probs, ids)
            probs = probs.float()
        size = self._capacity
        if size is None:
            size = _ops.count(ids, self._terms).item()
        rows, row_probs, row_ids, tables, memory = _ops.dispatch(x, ids, probs, size, self._terms)
        if dense:
            row_probs = None if probs is None else to_dense(row_probs, row_ids, self.local_experts)
            row_ids = ids_to_map(row_ids, self.local_experts)
        return Delivery(
            rows,
            None if probs is None else row_probs,
            row_ids if self.layout == "token" else None,
            tables[0],
            tables[1],
            (memory, x.shape[0], None if probs is None else probs.detach()),
        )

    def combine(self, x: torch.Tensor, of: Delivery, *, weighted: bool = False) -> torch.Tensor:
        """Returns the rows of `x`, which lie as those of `of.x`, and adds up each token's.

        In the expanded layout, `weighted` counts each row by its probability in the same kernel.
        """
        memory, tokens, probs = of.handle
        if not weighted:
            return _ops.combine(x, memory, tokens, self._terms, None, None)  # type: ignore[no-any-return]
        if probs is None or self.layout != "expanded":
            raise ArgumentError("`weighted` needs the expanded layout, and `probs` in the dispatch")
        return _ops.combine(x, memory, tokens, self._terms, probs, of.probs)  # type: ignore[no-any-return]
