"""Dispatch in the token layout."""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import NamedTuple

import torch

from expertd import _cuda
from expertd import _library as c
from expertd._counting import CountCalls, Landing
from expertd._forms import Form, Forms
from expertd._payload import Cast, Payload, ScaleLayout, describe_payload
from expertd._tensors import address, dense, pointer
from expertd.errors import ArgumentError, Error
from expertd.results import FullHandle, Handle, TokenRows, handle_form

# A smaller batch is published too quickly to hide a further launch.
LEAST_EARLY_BYTES = 2 << 20


Counted = tuple[
    torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor | None, list[int], Handle
]
"""The fields of TokenRows."""


class Source(NamedTuple):
    """A dispatch's rows, with their description."""

    x: torch.Tensor
    scales: torch.Tensor | None
    payload: Payload


class Outputs(NamedTuple):
    """Of the token layout or the expanded one."""

    x: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor | None
    weights: torch.Tensor | None


class TokenCalls(CountCalls):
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
        max_tokens: int = 0,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> TokenRows:
        """Sends each token once to each rank that holds any of its experts.

        With `capacity` or `out` the outputs have that many rows. Otherwise the ranks first trade
        counts, the host waits for them, and the outputs fit exactly. All ranks do the same.

        `max_tokens`, unless it is 0, bounds every rank's batch. The policy mask needs it, and has a
        default `capacity` of ranks * max_tokens: counts would not outlast the loss of a rank.
        """
        if torch.is_grad_enabled():
            self._refuse_gradients(x=x, weights=weights, scales=scales, out=out)
        form = self._token_forms.of(x, ids, scales, experts, max_tokens, cast, scale_layout)
        if capacity is None and out is not None:
            capacity = len(out)
        if capacity is None and self._masks:
            if max_tokens <= 0:
                raise ArgumentError(f"`max_tokens` is {max_tokens}; the policy mask needs it")
            capacity = self.ranks * max_tokens
        lane = self._pick(lane)
        if capacity is None:
            got = self._dispatch_counted(form, x, scales, ids, weights, lane, sms, stream)
            return TokenRows(*got)
        head, payload, _, (shape, ranks, local, tokens, *_), _ = form
        capacity, missing = operator.index(capacity), self._new_missing()
        address("weights", weights, torch.float32, (tokens, shape.topk), self.device)
        address("out", out, payload.dtype, (capacity, payload.width), self.device)
        sized = handle_form(shape, ranks, local, tokens, capacity, self.device)
        handle = Handle.over(sized, self._empty()(*sized.memory), capacity)
        source = Source(x, scales, payload)
        outputs, body = self._prepare(
            source, ids, ids.dtype, weights, handle, capacity, missing, out
        )
        self._submit(self._library.expertd_dispatch, head, body, lane, c.BOTH, sms, stream)
        return TokenRows(*outputs, None, handle)._without(missing)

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
        layout, _, _, experts, topk, max_tokens, _ = handle.shape
        if layout != c.TOKEN_LAYOUT:
            raise ArgumentError("`handle` is of another layout; it must be from dispatch")
        if torch.is_grad_enabled():
            self._refuse_gradients(x=x, scales=scales)
        payload = describe_payload(x, scales, cast, scale_layout, handle.tokens, self.device)
        head = c.HEAD.pack(c.DISPATCH_BYTES, *payload.shape(layout, experts, topk, max_tokens))
        source, missing = Source(x, scales, payload), self._new_missing()
        fitted = self._fit(handle)
        outputs, body = self._prepare(source, None, None, None, fitted, handle.capacity, missing)
        call = self._library.expertd_dispatch
        self._submit(call, head, body, self._pick(lane), c.BOTH, sms, stream)
        return TokenRows(*outputs, None, handle)._without(missing)

    @functools.cached_property
    def _token_forms(self) -> Forms:
        return Forms(c.TOKEN_LAYOUT, self.rank, self.ranks, self.device)

    def _dispatch_counted(
        self,
        form: Form,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        lane: int,
        sms: int,
        stream: torch.cuda.Stream | None,
    ) -> Counted:
        head, payload, id_type, (shape, _, local, tokens, _, device, _, _), _ = form
        weights_at = address("weights", weights, torch.float32, (tokens, shape.topk), device)
        inputs = payload.inputs(x, scales, ids, id_type, weights_at)
        with self._lanes[lane].lock:
            landing = self._queue_count(head, tokens, inputs, local, lane, sms, stream)
            try:
                got = self._follow_count(form, x, ids, weights, inputs, landing, lane, sms, stream)
            except Exception:
                self._abandon_counted(form, inputs, lane, sms, stream)
                raise
            except BaseException:  # Ctrl-C must not wait for the peers to be in step.
                self._membership.abandon()
                raise
            try:
                self._membership.watcher.check(lane)
            except Error:
                self._forget_failures(lane, stream)
                raise
        if self._membership.closed:  # A close() in another thread may have taken the failure.
            self._require_open()
        return got

    def _follow_count(
        self,
        form: Form,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        inputs: bytes,
        landing: Landing,
        lane: int,
        sms: int,
        stream: torch.cuda.Stream | None,
    ) -> Counted:
        """All ranks wait for this host's path from the counts to the launch, so it is kept flat."""
        head, payload, _, sized, (_, scales_spec, _) = form
        shape, ranks, local, tokens, room, device, ends, memory_spec = sized
        topk, width = shape.topk, payload.width
        empty, dispatch, phase = self._empty(), self._library.expertd_dispatch, c.BOTH
        if landing.last_tokens > room:
            room = 1 << landing.last_tokens.bit_length()
            sized = handle_form(shape, ranks, local, tokens, room, device)
            ends, memory_spec = sized.ends, sized.memory
        memory = empty(*memory_spec)
        routing = memory.data_ptr()
        if x.nbytes >= LEAST_EARLY_BYTES:
            half = c.BARE_DISPATCH.pack(tokens, inputs, routing, 0, 0, payload.tag, True)
            if self._sends_early(head, half, x, lane, sms, stream):
                phase = c.RECEIVE
        handle = FullHandle.over(sized, memory, 0)

        rows, counts = landing.read(local, self._lanes[lane].order)
        handle.capacity = rows
        if rows > room:
            sized = handle.form = handle_form(shape, ranks, local, tokens, rows, device)
            handle.memory = empty(*sized.memory)
            routing, ends = handle.memory.data_ptr(), sized.ends
            if phase == c.RECEIVE:
                _cuda.copy_on(stream, handle.memory[: len(memory)], memory)
        each, strides = (rows, topk), (topk, 1)
        out = empty((rows, width), (width, 1), payload.dtype)
        out_ids = empty(each, strides, ids.dtype)
        out_weights = None if weights is None else empty(each, strides, torch.float32)
        out_scales = None
        if scales_spec and payload.scale_layout == c.BY_ROW:
            out_scales = empty((rows, scales_spec[0][1]), scales_spec[1], scales_spec[2])
        elif scales_spec := payload.scales_spec((rows,)):
            out_scales = empty(*scales_spec)
        body = c.DISPATCH.pack(
            tokens,
            rows,
            inputs,
            routing,
            out.data_ptr(),
            0 if out_scales is None else out_scales.data_ptr(),
            payload.scale_layout,
            out_ids.data_ptr(),
            0 if out_weights is None else out_weights.data_ptr(),
            routing + ends[0],
            routing + ends[2],
            routing + ends[1],
            0,
            0,
            0,
            0,
            payload.tag,
            self._whole_weights,
            True,
        )
        # The host cannot tell a failed count from an earlier failure, so the kernel does.
        self._submit(dispatch, head, body, lane, phase, sms, stream, False)
        return out, out_scales, out_ids, out_weights, counts, handle

    def _abandon_counted(
        self, form: Form, inputs: bytes, lane: int, sms: int, stream: torch.cuda.Stream | None
    ) -> None:
        """Keeps the lane in step with its peers' when a call raises after its count."""
        if not self._lanes[lane].awaits_receive:
            self._forgo_dispatch(form.head, lane, sms, stream)
            return
        # The peers have this rank's rows by now, and it takes none of theirs.
        memory, tokens, tag = (
            self._empty()(*form.handle.memory),
            form.handle.tokens,
            form.payload.tag,
        )
        body = c.BARE_DISPATCH.pack(tokens, inputs, memory.data_ptr(), 0, 0, tag, True)
        with contextlib.suppress(Error):
            call = self._library.expertd_dispatch
            self._submit(call, form.head, body, lane, c.RECEIVE, sms, stream, False)
        self._forget_failures(lane, stream)

    def _sends_early(
        self,
        head: bytes,
        body: bytes,
        x: torch.Tensor,
        lane: int,
        sms: int,
        stream: torch.cuda.Stream | None,
    ) -> bool:
        """Publishes the rows while the host reads the counts, where that is possible and pays."""
        # Peers read rows in the window in place, and only from a fused call.
        if self.nodes != 1 or self.placement != "inline" or self._membership.holds(x.data_ptr()):
            return False
        try:
            self._submit(self._library.expertd_dispatch, head, body, lane, c.SEND, sms, stream)
        except Error:
            return False  # A batch beyond its slot is refused, and goes in rounds.
        return True

    def _prepare(
        self,
        source: Source,
        ids: torch.Tensor | None,
        ids_as: torch.dtype | None,
        weights: torch.Tensor | None,
        handle: Handle,
        rows: int,
        missing: torch.Tensor | None,
        x: torch.Tensor | None = None,
        packing: tuple[int, int] | None = None,
    ) -> tuple[Outputs, bytes]:
        """Allocates the outputs, but for a given `x`, and returns them with the command's body.

        Without `ids` it reuses the handle. `packing` is a PackedHandle's alignment and padding.
        """
        payload, reuses = source.payload, ids is None
        inputs = payload.inputs(*source[:2], ids, ids_as is torch.int64, pointer(weights))
        empty, form, width = self._empty(), handle.form, payload.width
        by_token, topk = form.shape.layout == c.TOKEN_LAYOUT, form.shape.topk
        if x is None:
            x = empty((rows, width), (width, 1), payload.dtype)
        scales = out_ids = out_weights = None
        if spec := payload.scales_spec((rows,)):
            scales = empty(*spec)
        if by_token and ids_as:
            out_ids = empty(*dense((rows, topk), ids_as))
        if weights is not None:
            out_weights = empty(*dense((rows, topk) if by_token else (rows,), torch.float32))
        routing = handle.memory.data_ptr()
        tables = (0, 0, 0, 0) if reuses else [routing + end for end in form.ends]
        body = c.DISPATCH.pack(
            *(form.tokens, rows, inputs, routing, x.data_ptr(), pointer(scales)),
            *(payload.scale_layout, pointer(out_ids), pointer(out_weights)),
            *(tables[0], tables[2], tables[1], pointer(missing)),
            *((tables[3], *packing) if packing else (0, 0, 0)),
            *(payload.tag, self._whole_weights and by_token, False),
        )
        return Outputs(x, scales, out_ids, out_weights), body
