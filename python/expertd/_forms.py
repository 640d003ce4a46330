"""What follows from the shapes of a dispatch, worked out once for each set of shapes.

A small batch takes the kernels less time than Python takes to check its arguments. So a call reads
only what can differ between calls, and looks the rest up.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from expertd import _library as c
from expertd._payload import Cast, Payload, ScaleLayout, describe_payload
from expertd._tensors import Spec, dense, describe_ids
from expertd.results import HandleForm, handle_form

MOST_FORMS = 4096


class ExpertOutputs(NamedTuple):
    """In the expert layout, the shapes decide the sizes of all outputs."""

    handle: HandleForm
    rows: Spec
    scales: Spec | None
    counts: Spec


class Form(NamedTuple):
    head: bytes
    shape: c.Shape
    payload: Payload
    tokens: int
    id_type: int
    local_experts: int
    by_expert: ExpertOutputs | None


class Forms(dict[object, Form]):
    """Of one layout."""

    def __init__(self, layout: int, rank: int, ranks: int, device: torch.device) -> None:
        self._layout, self._rank, self._ranks, self._device = layout, rank, ranks, device

    def of(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        scales: torch.Tensor | None,
        experts: int,
        max_tokens: int,
        cast: Cast | None,
        scale_layout: ScaleLayout,
    ) -> Form:
        """The key has all that the checks read, so a form that is found has passed them."""
        key = (
            x.shape,
            x.stride(),
            x.dtype,
            x.device,
            ids.shape,
            ids.is_contiguous(),
            ids.dtype,
            ids.device,
            scales is None or (scales.shape, scales.stride(), scales.dtype, scales.device),
            experts,
            max_tokens,
            cast,
            scale_layout,
        )
        if form := self.get(key):
            return form
        tokens, topk, id_type = describe_ids(ids, self._device)
        payload = describe_payload(x, scales, cast, scale_layout, tokens, self._device)
        shape = payload.shape(self._layout, experts, topk, max_tokens)
        head = c.HEAD.pack(c.DISPATCH_BYTES, *shape)
        local, by_expert = len(c.local_experts(experts, self._rank, self._ranks)), None
        if self._layout == c.EXPERT_LAYOUT:
            rows = local, self._ranks * int(max_tokens)
            by_expert = ExpertOutputs(
                handle_form(shape, self._ranks, local, tokens, rows[1], self._device),
                dense((*rows, payload.width), payload.dtype),
                payload.scales_spec(rows),
                dense((local,), torch.int32),
            )
        if len(self) >= MOST_FORMS:
            self.clear()
        form = self[key] = Form(head, shape, payload, tokens, id_type, local, by_expert)
        return form
