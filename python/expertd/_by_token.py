"""Dispatch in the token layout."""

from __future__ import annotations

import contextlib
import functools
import operator
from typing import NamedTuple

import torch

from expertd import _cuda
from expertd import _library as c
from expertd._counting import CountCalls
from expertd._forms import Form, Forms
from expertd._member import Launch
from expertd._payload import Cast, Payload, ScaleLayout, describe_payload
from expertd._tensors import address
from expertd.errors import ArgumentError, Error
from expertd.results import Handle, TokenRows, handle_form

# A smaller batch is published too quickly to hide a further launch.
LEAST_EARLY_BYTES = 2 << 20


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
        form = self._token_forms.of(x, ids, scales, experts, max_tokens, cast, scale_layout)
        head, shape, payload, tokens, id_type, local, _ = form
        weights_at = address("weights", weights, torch.float32, (tokens, shape.topk), self.device)
        inputs = payload.inputs(x, scales, ids, id_type, weights_at)
        launch = self._launch(lane, sms, stream)
        if capacity is None and out is not None:
            capacity = len(out)
        if capacity is None and self._masks:
            if max_tokens <= 0:
                raise ArgumentError(f"`max_tokens` is {max_tokens}; the policy mask needs it")
            capacity = self.ranks * max_tokens
        if capacity is None:
            early = (
                x.nbytes >= LEAST_EARLY_BYTES
                and self.nodes == 1
                and self.placement == "inline"
                # Peers read rows in the window in place, and only from a fused call.
                and not self._membership.holds(inputs[0])
            )
            return self._dispatch_counted(
                form, inputs, ids.dtype, weights is not None, launch, early
            )
        capacity = operator.index(capacity)
        address("out", out, payload.dtype, (capacity, payload.width), self.device)
        sized = handle_form(shape, self.ranks, local, tokens, capacity, self.device)
        handle = Handle.over(sized, self._empty()(*sized.memory))
        outputs, body = self._prepare(
            payload, inputs, handle, capacity, ids.dtype, weights is not None, launch.missing, out
        )
        self._submit(self._library.expertd_dispatch, head, body, launch.lane, c.BOTH, sms, stream)
        return TokenRows(*outputs, None, handle)._without(launch.missing)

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
        payload = describe_payload(x, scales, cast, scale_layout, handle.tokens, self.device)
        head = c.HEAD.pack(c.DISPATCH_BYTES, *payload.shape(layout, experts, topk, max_tokens))
        inputs, missing = payload.inputs(x, scales, None, 0, 0), self._new_missing()
        self._require_here(handle)
        outputs, body = self._prepare(
            payload, inputs, handle, handle.capacity, None, False, missing
        )
        call = self._library.expertd_dispatch
        self._submit(call, head, body, self._pick(lane), c.BOTH, sms, stream)
        return TokenRows(*outputs, None, handle)._without(missing)

    @functools.cached_property
    def _token_forms(self) -> Forms:
        return Forms(c.TOKEN_LAYOUT, self.rank, self.ranks, self.device)

    def _dispatch_counted(
        self,
        form: Form,
        inputs: c.Inputs,
        ids_as: torch.dtype,
        weighted: bool,
        launch: Launch,
        early: bool,
    ) -> TokenRows:
        """With `early`, the rows are published while the host reads the counts."""
        head, shape, payload, tokens, _, local, _ = form
        lane, sms, stream, _ = launch
        landing = self._queue_count(head, tokens, inputs, local, launch)
        dispatch, phase, ranks = self._library.expertd_dispatch, c.BOTH, self.ranks
        # The handle has room for what is likely to come, in sizes that recur.
        likely = max(min(ranks, shape.topk) * tokens, landing.last_tokens)
        roomy = handle_form(shape, ranks, local, tokens, 1 << likely.bit_length(), self.device)
        memory = self._empty()(*roomy.memory)
        if early:
            sending = c.bare_dispatch(tokens, inputs, memory.data_ptr(), 0, 0)
            # A batch beyond its slot is refused, and goes in rounds below.
            try:
                self._submit(dispatch, head, sending, lane, c.SEND, sms, stream)
                phase = c.RECEIVE
            except Error:
                pass

        rows, counts = landing.read(self._stream_of(lane))
        if rows > roomy.capacity:
            roomy = handle_form(shape, ranks, local, tokens, rows, self.device)
            sent, memory = memory, self._empty()(*roomy.memory)
            if phase == c.RECEIVE:
                _cuda.copy_on(stream, memory[: len(sent)], sent)
        handle = Handle.over(roomy.holding(rows), memory)
        outputs, body = self._prepare(payload, inputs, handle, rows, ids_as, weighted, None)
        # Also after a failed count, since some ranks have sent by then.
        self._submit(dispatch, head, body, lane, phase, sms, stream, False)
        self._check_count(stream)
        return TokenRows(*outputs, counts, handle)

    def _prepare(
        self,
        payload: Payload,
        inputs: c.Inputs,
        handle: Handle,
        rows: int,
        ids_as: torch.dtype | None,
        weighted: bool,
        missing: torch.Tensor | None,
        x: torch.Tensor | None = None,
        packing: tuple[int, int] | None = None,
    ) -> tuple[Outputs, bytes]:
        """Allocates the outputs, but for a given `x`, and returns them with the command's body.

        `packing` is the alignment and the padding, for a PackedHandle.
        """
        empty, form, width = self._empty(), handle.form, payload.width
        by_token, topk = form.shape.layout == c.TOKEN_LAYOUT, form.shape.topk
        if x is None:
            x = empty((rows, width), (width, 1), payload.dtype)
        scales = ids = weights = None
        if spec := payload.scales_spec((rows,)):
            scales = empty(*spec)
        if by_token and ids_as:
            ids = empty((rows, topk), (topk, 1), ids_as)
        if weighted and by_token:
            weights = empty((rows, topk), (topk, 1), torch.float32)
        elif weighted:
            weights = empty((rows,), (1,), torch.float32)
        routing, reuses = handle.memory.data_ptr(), inputs[7]
        source_tokens, source_counts, expert_counts, expert_ends = form.ends
        alignment, padding = packing or (0, 0)
        body = c.DISPATCH.pack(
            form.tokens,
            rows,
            *inputs,
            routing,
            x.data_ptr(),
            0 if scales is None else scales.data_ptr(),
            payload.scale_layout,
            0 if ids is None else ids.data_ptr(),
            0 if weights is None else weights.data_ptr(),
            0 if reuses else routing + source_tokens,
            0 if reuses else routing + expert_counts,
            0 if reuses else routing + source_counts,
            0 if missing is None else missing.data_ptr(),
            0 if reuses or not packing else routing + expert_ends,
            alignment,
            padding,
        )
        return Outputs(x, scales, ids, weights), body

    def _check_count(self, stream: torch.cuda.Stream | None) -> None:
        """What fails a count also fails its dispatch, which must not be reported again."""
        try:
            self.check()
        except Error:
            with contextlib.suppress(Error):
                self.synchronize(stream)
            raise

    def _require_here(self, handle: Handle) -> None:
        if handle.form.device != self.device:
            raise ArgumentError(f"`handle` is on {handle.form.device}, not on {self.device}")
