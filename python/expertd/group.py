"""Dispatch and combine."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

import torch

from expertd import _library as c
from expertd._expanded import ExpandedCalls
from expertd._forms import Forms
from expertd._payload import Cast, ScaleLayout
from expertd._pipes import PipeCalls
from expertd._recovery import RecoveryCalls
from expertd._tensors import Empty, address, describe_ids, refusal
from expertd.errors import ArgumentError
from expertd.results import Combined, ExpertRows, Handle, Tally

Order = Literal["biases_last", "biases_first", "round_once"]

_ORDERS = {"biases_last": 0, "biases_first": 1, "round_once": 2}


class Group(ExpandedCalls, PipeCalls, RecoveryCalls):
    """One rank of a group. Every rank makes the same operations in the same order on each lane.

    On a GPU an operation is one kernel on `stream`, or on the current stream, and its outputs are
    allocated on the current stream. On the CPU it has ended when the call returns. `lane` defaults
    to the lowest that awaits no receive half, and `sms` to the group's.
    """

    def dispatch_by_expert(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        experts: int,
        max_tokens: int,
        *,
        scales: torch.Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        split: bool = False,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
        empty: Empty | None = None,
    ) -> ExpertRows:
        """Delivers each local expert's rows together. No rank sends more than `max_tokens`.

        With `split` the call only sends, and the result's `receive` fills the outputs.
        `empty(shape, strides, dtype)` provides the outputs and the handle's memory.
        """
        form = self._expert_forms.of(x, ids, scales, experts, max_tokens, cast, scale_layout)
        head, _, payload, tokens, id_type, _, by_expert = form
        assert by_expert is not None
        handle_form, rows_spec, scales_spec, counts_spec = by_expert
        empty = empty or self._empty()
        out, counts, memory = empty(*rows_spec), empty(*counts_spec), empty(*handle_form.memory)
        out_scales = None if scales_spec is None else empty(*scales_spec)
        missing = empty((self.ranks,), (1,), torch.int32) if self._masks else None
        routing, ends = memory.data_ptr(), handle_form.ends
        body = c.DISPATCH.pack(
            tokens,
            0,
            *payload.inputs(x, scales, ids, id_type, 0),
            routing,
            out.data_ptr(),
            0 if out_scales is None else out_scales.data_ptr(),
            payload.scale_layout,
            0,
            0,
            routing + ends[0],
            counts.data_ptr(),
            routing + ends[1],
            0 if missing is None else missing.data_ptr(),
            0,
            0,
            0,
        )
        call, lane, receive = self._library.expertd_dispatch, self._pick(lane), None
        if split:
            buffers = x, scales, ids, out, out_scales, counts, memory, missing
            receive = self._send_half(call, head, body, lane, sms, stream, buffers)
        else:
            self._submit(call, head, body, lane, c.BOTH, sms, stream)
        got = ExpertRows(out, out_scales, counts, Handle.over(handle_form, memory), receive)
        return got if missing is None else got._without(missing)

    def combine(
        self,
        x: torch.Tensor,
        handle: Handle,
        *,
        weights: torch.Tensor | None = None,
        biases: Sequence[torch.Tensor] = (),
        row_weights: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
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
        device, empty = self.device, self._empty()
        shape, _, local, tokens, capacity, handle_device, _, _ = handle.form
        layout, _, _, experts, topk, max_tokens, _ = shape
        if handle_device != device:
            self._require_here(handle)
        by_expert, found = layout == c.EXPERT_LAYOUT, x.shape
        if not found:
            raise refusal("x", x, "bfloat16 rows, as the dispatch delivered them")
        if split and not by_expert:
            raise ArgumentError("`split` needs the handle of an expert-layout dispatch")
        if order not in _ORDERS:
            raise ArgumentError(f"`order` is {order!r}; it must be one of {list(_ORDERS)}")
        hidden = found[-1]
        rows = (local, capacity, hidden) if by_expert else (capacity, hidden)
        x_at = address("x", x, torch.bfloat16, rows, device)
        biases_at = [0, 0]
        if biases:
            if len(biases) > 2:
                raise ArgumentError(f"`biases` has {len(biases)} tensors; the most is 2")
            for index, bias in enumerate(biases):
                biases_at[index] = address("biases", bias, torch.bfloat16, (tokens, hidden), device)
        out_weights, carried_at = None, (0, 0)
        if row_weights is not None:
            if by_expert:
                raise ArgumentError("`row_weights` cannot travel in the expert layout")
            each = (capacity, topk) if layout == c.TOKEN_LAYOUT else (capacity,)
            start = address("row_weights", row_weights, torch.float32, each, device)
            out_weights = empty((tokens, topk), (topk, 1), torch.float32)
            carried_at = start, out_weights.data_ptr()
        if out is None:
            out = empty((tokens, hidden), (hidden, 1), torch.bfloat16)
        else:
            address("out", out, torch.bfloat16, (tokens, hidden), device)
        missing = self._new_missing() if self._masks else None
        head = c.HEAD.pack(c.COMBINE_BYTES, layout, c.BF16, hidden, experts, topk, max_tokens, 0)
        body = c.COMBINE.pack(
            tokens,
            0 if by_expert else capacity,
            handle.memory.data_ptr(),
            x_at,
            address("weights", weights, torch.float32, (tokens, topk), device),
            *biases_at,
            *carried_at,
            out.data_ptr(),
            0 if missing is None else missing.data_ptr(),
            _ORDERS[order],
        )
        call, lane, receive = self._library.expertd_combine, self._pick(lane), None
        if split:
            buffers = x, handle, weights, biases, out, missing
            receive = self._send_half(call, head, body, lane, sms, stream, buffers)
        else:
            self._submit(call, head, body, lane, c.BOTH, sms, stream)
        sums = Combined(out, out_weights, receive)
        return sums if missing is None else sums._without(missing)

    def tally(
        self, ids: torch.Tensor, experts: int, *, stream: torch.cuda.Stream | None = None
    ) -> Tally:
        """Counts this rank's own ids. It involves no peer."""
        self._require_open()
        tokens, topk, id_type = describe_ids(ids, self.device)
        if not 0 < experts <= c.MOST_EXPERTS:
            raise ArgumentError(f"`experts` is {experts}; it must be from 1 to {c.MOST_EXPERTS}")
        empty, ranks = self._empty(), self.ranks
        by_rank = empty((ranks,), (1,), torch.int32)
        by_expert = empty((int(experts),), (1,), torch.int32)
        in_rank = empty((tokens, ranks), (ranks, 1), torch.bool)
        arguments = c.TALLY.pack(
            c.TALLY.size,
            self._raw_stream(stream),
            tokens,
            topk,
            experts,
            id_type,
            ids.data_ptr(),
            by_rank.data_ptr(),
            by_expert.data_ptr(),
            in_rank.data_ptr(),
        )
        if self._library.expertd_tally(self._membership.group, arguments):
            raise c.last_error()
        return Tally(by_rank, by_expert, in_rank)

    @functools.cached_property
    def _expert_forms(self) -> Forms:
        return Forms(c.EXPERT_LAYOUT, self.rank, self.ranks, self.device)
