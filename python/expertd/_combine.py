"""Combine, in every layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from expertd import _library as c
from expertd._member import Member
from expertd._tensors import address, dense, refusal
from expertd.errors import ArgumentError
from expertd.results import Combined, Handle, Receive

Order = Literal["biases_last", "biases_first", "round_once"]

_ORDERS = {"biases_last": 0, "biases_first": 1, "round_once": 2}
_NO_EXTRAS = bytes(c.EXTRAS.size)


def _hidden_of(x: Tensor) -> int:
    shape = x.shape
    if not shape:
        raise refusal("x", x, "bfloat16 rows, as the dispatch delivered them")
    return shape[-1]


class CombineCalls(Member):
    def combine(
        self,
        x: Tensor,
        handle: Handle,
        *,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
        row_weights: Tensor | None = None,
        out: Tensor | None = None,
        order: Order = "biases_last",
        split: bool = False,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> Combined:
        """Returns the rows of `x`, laid out as the dispatch delivered them, and sums each token's.

        `weights` are the tokens' own, [tokens, topk]. Up to two `biases` are added. In the token
        layout, `row_weights` are [rows, topk] values that travel back too and are summed; in the
        expanded layout they are [rows], and each id gets its row's. `order` is an expertd_sum.
        """
        layout = handle.shape.layout
        if split and layout != c.EXPERT_LAYOUT:
            raise ArgumentError("`split` needs the handle of an expert-layout dispatch")
        if order not in _ORDERS:
            raise ArgumentError(f"`order` is {order!r}; it must be one of {list(_ORDERS)}")
        self._require_here(handle)
        extras, out_weights = _NO_EXTRAS, None
        if biases or row_weights is not None:
            extras, out_weights = self._extras(x, handle, biases, row_weights)
        out, receive, missing = self._combine(
            x, handle, weights, out, split, lane, sms, stream, extras, _ORDERS[order], biases
        )
        return Combined(out, out_weights, receive)._without(missing)

    def _combine(
        self,
        x: Tensor,
        handle: Handle,
        weights: Tensor | None,
        out: Tensor | None,
        split: bool,
        lane: int | None,
        sms: int,
        stream: torch.cuda.Stream | None,
        extras: bytes = _NO_EXTRAS,
        order: int = 0,
        held: object = None,
    ) -> tuple[Tensor, Receive | None, Tensor | None]:
        """Returns the sums, the receive half, which also keeps `held` alive, and `missing`."""
        shape, _, local, tokens, _, device, _, _ = handle.form
        layout, _, _, experts, topk, max_tokens, _ = shape
        hidden, capacity = _hidden_of(x), handle.capacity
        by_expert = layout == c.EXPERT_LAYOUT
        rows = (local, capacity, hidden) if by_expert else (capacity, hidden)
        x_at = address("x", x, torch.bfloat16, rows, device)
        if out is None:
            out = self._empty()((tokens, hidden), (hidden, 1), torch.bfloat16)
            out_at = out.data_ptr()
        else:
            out_at = address("out", out, torch.bfloat16, (tokens, hidden), device)
        missing = self._new_missing() if self._masks else None
        head = c.HEAD.pack(c.COMBINE_BYTES, layout, c.BF16, hidden, experts, topk, max_tokens, 0)
        body = c.COMBINE.pack(
            tokens,
            0 if by_expert else capacity,
            handle.memory.data_ptr(),
            x_at,
            address("weights", weights, torch.float32, (tokens, topk), device),
            extras,
            out_at,
            0 if missing is None else missing.data_ptr(),
            order,
        )
        call, lane = self._library.expertd_combine, self._pick(lane)
        if split:
            buffers = x, handle, weights, held, out, missing
            return out, self._send_half(call, head, body, lane, sms, stream, buffers), missing
        self._submit(call, head, body, lane, c.BOTH, sms, stream)
        return out, None, missing

    def _extras(
        self,
        x: Tensor,
        handle: Handle,
        biases: Sequence[Tensor],
        row_weights: Tensor | None,
    ) -> tuple[bytes, Tensor | None]:
        """Returns a combine's packed EXTRAS, and the tensor for the sums of `row_weights`."""
        if len(biases) > 2:
            raise ArgumentError(f"`biases` has {len(biases)} tensors; the most is 2")
        device, shape, tokens, biases_at = self.device, handle.shape, handle.tokens, [0, 0]
        sums = tokens, _hidden_of(x)
        for index, bias in enumerate(biases):
            biases_at[index] = address("biases", bias, torch.bfloat16, sums, device)
        if row_weights is None:
            return c.EXTRAS.pack(*biases_at, 0, 0), None
        if shape.layout == c.EXPERT_LAYOUT:
            raise ArgumentError("`row_weights` cannot travel in the expert layout")
        each = (handle.capacity, shape.topk)[: 2 if shape.layout == c.TOKEN_LAYOUT else 1]
        start = address("row_weights", row_weights, torch.float32, each, device)
        out = self._empty()(*dense((tokens, shape.topk), torch.float32))
        return c.EXTRAS.pack(*biases_at, start, out.data_ptr()), out
