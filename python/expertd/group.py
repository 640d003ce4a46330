"""Dispatch and combine."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from expertd import _cuda
from expertd import _library as c
from expertd._member import Member
from expertd._tensors import (
    Cast,
    ScaleLayout,
    address,
    describe_ids,
    describe_payload,
    refusal,
)
from expertd.errors import ArgumentError
from expertd.results import Combined, ExpertRows, Handle, Tally, TokenRows

# Outputs that are allocated before their size is known, over the expected and the true size.
_HEADROOM = 1.04
_MOST_WASTE = 1.15


class _TokenOutputs(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor | None


def _pointer(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class Group(Member):
    """One rank of a group. Every rank makes the same operations in the same order on each lane.

    On a GPU an operation is one kernel on `stream`, or on the current stream, and its outputs are
    allocated on the current stream. On the CPU it has ended when the call returns. `lane` defaults
    to the lowest that awaits no receive half, and `sms` to the group's.
    """

    _rows_per_token = 0.0

    def dispatch(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        experts: int,
        *,
        weights: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        capacity: int | None = None,
        out: torch.Tensor | None = None,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> TokenRows:
        """Sends each token once to each rank that holds any of its experts.

        With `capacity` or `out` the outputs have that many rows. Otherwise the ranks first trade
        counts, the host waits for them, and the outputs fit exactly. All ranks do the same.
        """
        device = self.device
        tokens, topk, id_type = describe_ids(ids, device)
        payload = describe_payload(x, scales, cast, scale_layout, tokens, device)
        weights_at = address("weights", weights, torch.float32, (tokens, topk), device)
        hidden, words = payload.hidden, payload.scale_words
        shape = c.Shape(c.TOKEN_LAYOUT, payload.format, hidden, experts, topk, 0, words)
        head, lane = c.HEAD.pack(c.DISPATCH_BYTES, *shape), self._pick(lane)
        inputs = (*payload.fields, ids.data_ptr(), id_type, False, weights_at)
        local, counts = len(self.local_experts(experts)), None
        if capacity is None and out is not None:
            capacity = len(out)

        def allocate(rows: int) -> _TokenOutputs:
            return _TokenOutputs(
                torch.empty((rows, hidden), dtype=payload.dtype, device=device)
                if out is None
                else out,
                payload.new_scales((rows,), device),
                torch.empty((rows, topk), dtype=ids.dtype, device=device),
                None
                if weights is None
                else torch.empty((rows, topk), dtype=torch.float32, device=device),
            )

        if capacity is not None:
            address("out", out, payload.dtype, (capacity, hidden), device)
            outputs = allocate(capacity)
        else:
            landing = self._start_count(head, tokens, inputs, lane, sms, stream)
            # The GPU idles from the count to the dispatch, so the outputs are allocated meanwhile,
            # a little larger than the last batch suggests.
            guess = int(tokens * self._rows_per_token * _HEADROOM)
            outputs = allocate(guess)
            capacity, counts = self._await_count(landing, local, stream)
            self._rows_per_token = min(capacity / max(tokens, 1), self.ranks)
            if not guess / _MOST_WASTE <= capacity <= guess or payload.scale_layout != c.BY_ROW:
                del outputs
                outputs = allocate(capacity)

        handle = Handle(shape, self.ranks, local, tokens, capacity, device)
        routing, source_tokens, source_counts, expert_counts = handle.addresses()
        body = c.DISPATCH.pack(
            *(tokens, capacity, *inputs, routing, outputs.x.data_ptr(), _pointer(outputs.scales)),
            *(payload.scale_layout, outputs.ids.data_ptr(), _pointer(outputs.weights)),
            *(source_tokens, expert_counts, source_counts),
        )
        self._submit(self._library.expertd_dispatch, head, body, lane, c.BOTH, sms, stream)
        for tensor in outputs:
            if tensor is not None and len(tensor) != capacity:
                tensor.resize_(capacity, tensor.shape[1])  # Shrinking moves nothing.
        return TokenRows(*outputs, counts, handle)

    def redispatch(
        self,
        x: torch.Tensor,
        handle: Handle,
        *,
        scales: torch.Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> TokenRows:
        """Sends other rows the way that an earlier `dispatch` went. The host waits for nothing."""
        device, routed, capacity = self.device, handle.shape, handle.capacity
        if routed.layout != c.TOKEN_LAYOUT:
            raise ArgumentError("`handle` is from dispatch_by_expert; it must be from dispatch")
        payload = describe_payload(x, scales, cast, scale_layout, handle.tokens, device)
        head = c.HEAD.pack(
            *(c.DISPATCH_BYTES, c.TOKEN_LAYOUT, payload.format, payload.hidden),
            *(routed.experts, routed.topk, 0, payload.scale_words),
        )
        out = torch.empty((capacity, payload.hidden), dtype=payload.dtype, device=device)
        out_scales = payload.new_scales((capacity,), device)
        body = c.DISPATCH.pack(
            *(handle.tokens, capacity, *payload.fields, 0, 0, True, 0, self._routing(handle)),
            *(out.data_ptr(), _pointer(out_scales), payload.scale_layout, 0, 0, 0, 0, 0),
        )
        call = self._library.expertd_dispatch
        self._submit(call, head, body, self._pick(lane), c.BOTH, sms, stream)
        return TokenRows(out, out_scales, None, None, None, handle)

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
    ) -> ExpertRows:
        """Delivers each local expert's rows together. No rank sends more than `max_tokens`.

        With `split` the call only sends, and the result's `receive` fills the outputs.
        """
        device = self.device
        tokens, topk, id_type = describe_ids(ids, device)
        payload = describe_payload(x, scales, cast, scale_layout, tokens, device)
        hidden, words = payload.hidden, payload.scale_words
        shape = c.Shape(c.EXPERT_LAYOUT, payload.format, hidden, experts, topk, max_tokens, words)
        local, capacity = len(self.local_experts(experts)), self.ranks * max_tokens
        handle = Handle(shape, self.ranks, local, tokens, capacity, device)
        out = torch.empty((local, capacity, hidden), dtype=payload.dtype, device=device)
        out_scales = payload.new_scales((local, capacity), device)
        counts = torch.empty(local, dtype=torch.int32, device=device)
        routing, source_tokens, source_counts, _ = handle.addresses()
        body = c.DISPATCH.pack(
            *(tokens, 0, *payload.fields, ids.data_ptr(), id_type, False, 0, routing),
            *(out.data_ptr(), _pointer(out_scales), payload.scale_layout, 0, 0),
            *(source_tokens, counts.data_ptr(), source_counts),
        )
        call, head = self._library.expertd_dispatch, c.HEAD.pack(c.DISPATCH_BYTES, *shape)
        buffers = (x, scales, ids, out, out_scales, counts, handle)
        receive = self._run(call, head, body, lane, sms, stream, split, buffers)
        return ExpertRows(out, out_scales, counts, handle, receive)

    def combine(
        self,
        x: torch.Tensor,
        handle: Handle,
        *,
        weights: torch.Tensor | None = None,
        biases: Sequence[torch.Tensor] = (),
        row_weights: torch.Tensor | None = None,
        out: torch.Tensor | None = None,
        split: bool = False,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> Combined:
        """Returns the rows of `x`, laid out as the dispatch delivered them, and sums each token's.

        `weights` are the tokens' own, [tokens, topk]. Up to two `biases` are added. In the token
        layout, `row_weights` are [rows, topk] values that travel back too and are summed.
        """
        device, tokens = self.device, handle.tokens
        layout, _, _, experts, topk, max_tokens, _ = handle.shape
        by_expert = layout == c.EXPERT_LAYOUT
        rows = (handle.local_experts, handle.capacity) if by_expert else (handle.capacity,)
        if x.dim() == 0:
            raise refusal("x", x, f"bfloat16 {[*rows, 'hidden']}")
        if len(biases) > 2:
            raise ArgumentError(f"`biases` has {len(biases)} tensors; the most is 2")
        if by_expert and row_weights is not None:
            raise ArgumentError("`row_weights` need the handle of a token-layout dispatch")
        if split and not by_expert:
            raise ArgumentError("`split` needs the handle of an expert-layout dispatch")
        hidden = x.shape[-1]
        biases_at = [0, 0]
        for index, bias in enumerate(biases):
            biases_at[index] = address("biases", bias, torch.bfloat16, (tokens, hidden), device)
        if out is None:
            out = torch.empty((tokens, hidden), dtype=torch.bfloat16, device=device)
        else:
            address("out", out, torch.bfloat16, (tokens, hidden), device)
        out_weights = None
        if row_weights is not None:
            out_weights = torch.empty((tokens, topk), dtype=torch.float32, device=device)
        head = c.HEAD.pack(c.COMBINE_BYTES, layout, c.BF16, hidden, experts, topk, max_tokens, 0)
        body = c.COMBINE.pack(
            tokens,
            0 if by_expert else handle.capacity,
            self._routing(handle),
            address("x", x, torch.bfloat16, (*rows, hidden), device),
            address("weights", weights, torch.float32, (tokens, topk), device),
            *biases_at,
            address("row_weights", row_weights, torch.float32, (handle.capacity, topk), device),
            _pointer(out_weights),
            out.data_ptr(),
        )
        call, buffers = self._library.expertd_combine, (x, handle, weights, biases, out)
        receive = self._run(call, head, body, lane, sms, stream, split, buffers)
        return Combined(out, out_weights, receive)

    def tally(
        self, ids: torch.Tensor, experts: int, *, stream: torch.cuda.Stream | None = None
    ) -> Tally:
        """Counts this rank's own ids. It involves no peer."""
        self._require_open()
        device = self.device
        tokens, topk, id_type = describe_ids(ids, device)
        if not 0 < experts <= c.MOST_EXPERTS:
            raise ArgumentError(f"`experts` is {experts}; it must be from 1 to {c.MOST_EXPERTS}")
        by_rank = torch.empty(self.ranks, dtype=torch.int32, device=device)
        by_expert = torch.empty(experts, dtype=torch.int32, device=device)
        in_rank = torch.empty((tokens, self.ranks), dtype=torch.bool, device=device)
        arguments = c.TALLY.pack(
            *(c.TALLY.size, self._raw_stream(stream), tokens, topk, experts, id_type),
            *(ids.data_ptr(), by_rank.data_ptr(), by_expert.data_ptr(), in_rank.data_ptr()),
        )
        c.succeed(self._library.expertd_tally(self._membership.group, arguments))
        return Tally(by_rank, by_expert, in_rank)

    def _routing(self, handle: Handle) -> int:
        if handle.memory.device != self.device:
            raise ArgumentError(f"`handle` is on {handle.memory.device}, not on {self.device}")
        return handle.memory.data_ptr()

    @functools.cached_property
    def _landing(self) -> torch.Tensor:
        """For each lane, host memory that a count's kernel writes: by source, then by expert."""
        size = (c.LANES, self.ranks + c.MOST_EXPERTS)
        return torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu)

    def _start_count(
        self,
        head: bytes,
        tokens: int,
        inputs: tuple[int, ...],
        lane: int,
        sms: int,
        stream: torch.cuda.Stream | None,
    ) -> int:
        """Returns the address at which the counts will land."""
        if self._on_gpu and _cuda.is_capturing(stream):
            raise ArgumentError(
                "a graph cannot capture a dispatch that waits for its counts; state the most rows "
                "in `capacity` (with deep_ep, in `num_worst_tokens`)"
            )
        landing, ranks = self._landing, self.ranks
        start = landing.data_ptr() + 4 * lane * landing.stride(0)
        body = c.DISPATCH.pack(tokens, 0, *inputs, 0, 0, 0, 0, 0, 0, 0, start + 4 * ranks, start)
        self._submit(self._library.expertd_count, head, body, lane, c.BOTH, sms, stream)
        return start

    def _await_count(
        self, start: int, local_experts: int, stream: torch.cuda.Stream | None
    ) -> tuple[int, list[int]]:
        """Returns the rows that the dispatch will deliver, and the count of each local expert."""
        ranks = self.ranks
        self.synchronize(stream)
        counts = ctypes.cast(start, ctypes.POINTER(ctypes.c_int32))[: ranks + local_experts]
        return sum(counts[:ranks]), counts[ranks:]
