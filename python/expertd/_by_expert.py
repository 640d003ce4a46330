"""Dispatch in the expert layout."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from expertd import _library as c
from expertd._forms import Form, Forms
from expertd._member import Member
from expertd._payload import Cast, ScaleLayout
from expertd._tensors import Empty
from expertd.results import ExpertRows, Handle, Receive


class ExpertCalls(Member):
    def dispatch_by_expert(
        self,
        x: Tensor,
        ids: Tensor,
        experts: int,
        max_tokens: int,
        *,
        scales: Tensor | None = None,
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
        if torch.is_grad_enabled():
            self._refuse_gradients(x=x, scales=scales)
        form = self._expert_forms.of(x, ids, scales, experts, max_tokens, cast, scale_layout)
        got = self._dispatch_by_expert(form, x, scales, ids, split, lane, sms, stream, None)
        return ExpertRows(*got[:5])._without(got[5])

    @functools.cached_property
    def _expert_forms(self) -> Forms:
        return Forms(c.EXPERT_LAYOUT, self.rank, self.ranks, self.device)

    def _dispatch_by_expert(
        self,
        form: Form,
        x: Tensor,
        scales: Tensor | None,
        ids: Tensor,
        split: bool,
        lane: int | None,
        sms: int,
        stream: torch.cuda.Stream | None,
        empty: Empty | None,
    ) -> tuple[Tensor, Tensor | None, Tensor, Handle, Receive | None, Tensor | None]:
        """Returns the fields of ExpertRows, and `missing`. `empty` may provide their memory."""
        head, payload, id_type, sized, (rows_spec, scales_spec, counts_spec) = form
        _, ranks, _, tokens, capacity, _, ends, memory_spec = sized
        empty = empty or self._empty()
        out, counts, memory = empty(*rows_spec), empty(*counts_spec), empty(*memory_spec)
        out_scales = None if scales_spec is None else empty(*scales_spec)
        missing = empty((ranks,), (1,), torch.int32) if self._masks else None
        routing = memory.data_ptr()
        body = c.DISPATCH.pack(
            tokens,
            0,
            payload.inputs(x, scales, ids, id_type, 0),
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
            payload.tag,
            False,
            False,
        )
        call, lane, receive = self._library.expertd_dispatch, self._pick(lane), None
        if split:
            buffers = x, scales, ids, out, out_scales, counts, memory, missing
            receive = self._send_half(call, head, body, lane, sms, stream, buffers, self._starts)
        else:
            self._submit(call, head, body, lane, c.BOTH, sms, stream)
        return out, out_scales, counts, Handle.over(sized, memory, capacity), receive, missing
