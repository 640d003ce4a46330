"""Combine, in every layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from expertd import _cuda, _given_ids
from expertd import _library as c
from expertd._member import Member, ReceiveHalf
from expertd._tensors import address, dense, describe_ids, refusal
from expertd.errors import ArgumentError, OperationError
from expertd.results import Combined, FullHandle, Handle

Order = Literal["biases_last", "biases_first", "round_once"]

_ORDERS = {"biases_last": 0, "biases_first": 1, "round_once": 2}
_NO_EXTRAS = bytes(c.EXTRAS.size)


def _hidden_of(x: Tensor) -> int:
    shape = x.shape
    if not shape:
        raise refusal("x", x, "bfloat16 rows, as the dispatch delivered them")
    return shape[-1]


def _rows_of(tensor: Tensor, handle: Handle) -> int:
    """A caller may cut off the unused rows of the token and expanded layouts."""
    shape = tensor.shape
    if not shape or isinstance(handle, FullHandle):
        return handle.capacity
    return min(shape[0], handle.capacity)


class CombineCalls(Member):
    def combine(
        self,
        x: Tensor,
        handle: Handle,
        *,
        ids: Tensor | None = None,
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

        In the expert layout, `ids` name the experts that `weights` belong to: any of those that
        the token was dispatched to, in any order, or -1. The result has a row for each of theirs.
        """
        layout = handle.shape.layout
        if split and layout != c.EXPERT_LAYOUT:
            raise ArgumentError("`split` needs the handle of an expert-layout dispatch")
        if order not in _ORDERS:
            raise ArgumentError(f"`order` is {order!r}; it must be one of {list(_ORDERS)}")
        if ids is not None and layout != c.EXPERT_LAYOUT:
            raise ArgumentError("`ids` needs the handle of an expert-layout dispatch")
        if torch.is_grad_enabled():
            self._refuse_gradients(x=x, weights=weights, row_weights=row_weights, out=out)
            for bias in biases:
                self._refuse_gradients(biases=bias)
        handle = self._fit(handle)
        extras, out_weights = _NO_EXTRAS, None
        if biases or row_weights is not None:
            extras, out_weights = self._extras(x, handle, biases, row_weights)
        out, receive, missing = self._combine(
            x, handle, weights, out, split, lane, sms, stream, extras, _ORDERS[order], biases, ids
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
        ids: Tensor | None = None,
    ) -> tuple[Tensor, ReceiveHalf | None, Tensor | None]:
        """Returns the sums, the receive half, which also keeps `held` alive, and `missing`."""
        shape, _, local, tokens, _, device, _, _ = handle.form
        layout, _, _, experts, topk, max_tokens, _ = shape
        ids_at = id_type = 0
        if ids is not None:
            given_tokens, given_topk, id_type = describe_ids(ids, device)
            if given_tokens != tokens or given_topk != topk:
                launch = split, lane, sms, stream, extras, order, held
                return self._combine_reshaped(x, handle, ids, weights, out, launch)
            ids_at = ids.data_ptr()
        hidden, by_expert = _hidden_of(x), layout == c.EXPERT_LAYOUT
        capacity = handle.capacity if by_expert else _rows_of(x, handle)
        rows = (local, capacity, hidden) if by_expert else (capacity, hidden)
        x_at = address("x", x, torch.bfloat16, rows, device)
        starts = self._starts and out is None and extras is _NO_EXTRAS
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
            ids_at,
            id_type,
            self._whole_weights,
        )
        call, lane = self._library.expertd_combine, self._pick(lane)
        if split:
            buffers = x, handle, ids, weights, held, out, missing
            receive = self._send_half(call, head, body, lane, sms, stream, buffers, starts)
            return out, receive, missing
        self._submit(call, head, body, lane, c.BOTH, sms, stream)
        return out, None, missing

    def _combine_reshaped(
        self,
        x: Tensor,
        handle: Handle,
        ids: Tensor,
        weights: Tensor | None,
        out: Tensor | None,
        launch: tuple[bool, int | None, int, torch.cuda.Stream | None, bytes, int, object],
    ) -> tuple[Tensor, ReceiveHalf | None, Tensor | None]:
        """As `_combine`, for ids of another shape than the dispatch's, which the library needs."""
        _, lane, sms, stream, _, order, _ = launch
        tokens, topk, shape = handle.tokens, handle.shape.topk, (len(ids), _hidden_of(x))
        address("weights", weights, torch.float32, tuple(ids.shape), self.device)
        address("out", out, torch.bfloat16, shape, self.device)
        with _cuda.on(stream):
            fitted = _given_ids.fit(ids, weights, tokens, topk)
        if isinstance(fitted, str):
            # The peers need this rank's rows all the same.
            lane = self._pick(lane)
            self._combine(x, handle, None, None, False, lane, sms, stream, order=order)
            self.synchronize(stream, lane)
            message = f'combine on lane {lane} of group "{self.name}" failed: {fitted}'
            raise OperationError(message, "INVALID_ARGUMENT", "combine", lane, -1, self.rank)
        result = self._empty()(*dense(shape, torch.bfloat16)) if out is None else out
        with _cuda.on(stream):
            sums = result[:tokens] if len(ids) >= tokens else x.new_empty(tokens, shape[1])
        _, receive, missing = self._combine(x, handle, fitted[1], sums, *launch, fitted[0])

        def finish(on: torch.cuda.Stream | None) -> None:
            with _cuda.on(on), torch.inference_mode():
                if len(result) < tokens:
                    result.copy_(sums[: len(result)])
                else:
                    result[tokens:].zero_()

        if receive is None:
            finish(stream)
        else:
            receive.follow_with(finish)
        return result, receive, missing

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
        rows = max(_rows_of(row_weights, handle), _rows_of(x, handle))
        each = (rows, shape.topk)[: 2 if shape.layout == c.TOKEN_LAYOUT else 1]
        start = address("row_weights", row_weights, torch.float32, each, device)
        out = self._empty()(*dense((tokens, shape.topk), torch.float32))
        return c.EXTRAS.pack(*biases_at, start, out.data_ptr()), out
