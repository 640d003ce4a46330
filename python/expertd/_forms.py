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


class Form(NamedTuple):
    head: bytes
    payload: Payload
    id_type: int
    handle: HandleForm
    """In the token layout it has room for what is likely to come, in sizes that recur."""
    outputs: tuple[Spec, Spec | None, Spec]
    """In the expert layout, of the rows, the scales and the counts. Otherwise they have no rows."""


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
        ranks, local = self._ranks, len(c.local_experts(experts, self._rank, self._ranks))
        rows: tuple[int, ...] = local, ranks * int(max_tokens)
        room = rows[1]
        if self._layout == c.TOKEN_LAYOUT:
            rows, room = (0,), 1 << (min(ranks, topk) * tokens).bit_length()
        outputs = (
            dense((*rows, payload.width), payload.dtype),
            payload.scales_spec(rows),
            dense((local,), torch.int32),
        )
        handle = handle_form(shape, ranks, local, tokens, room, self._device)
        if len(self) >= MOST_FORMS:
            self.clear()
        head = c.HEAD.pack(c.DISPATCH_BYTES, *shape)
        form = self[key] = Form(head, payload, id_type, handle, outputs)
        return form
