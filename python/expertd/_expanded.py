"""Dispatch in the expanded layout, and in the token layout where that must tell as much."""

from __future__ import annotations

import operator
from typing import Literal, NamedTuple

import torch

from expertd import _library as c
from expertd._by_token import Outputs, Source, TokenCalls
from expertd._payload import Cast, ScaleLayout, describe_payload
from expertd._routing import PackedHandle, packed_form
from expertd._tensors import address, describe_ids, round_up
from expertd.errors import ArgumentError, Error, OperationError
from expertd.results import Result

Padding = Literal["none", "zero", "zero_all"]

_PADDINGS = {"none": 0, "zero": 1, "zero_all": 2}
# Tensor maps need columns of scales that start at multiples of 16 bytes.
_COLUMN_MULTIPLE = 4


class _ExpandedRows(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None
    weights: torch.Tensor | None
    """[rows]"""
    counts: list[int] | None
    """Each local expert's rows, without padding. None if the call did not wait for the counts."""
    handle: PackedHandle


class ExpandedRows(_ExpandedRows, Result):
    """One row for each token and local expert that it chose: by expert, source rank and token."""


class Packing(NamedTuple):
    """How a dispatch lays out its rows."""

    layout: int
    experts: int
    max_tokens: int = 0
    alignment: int = 1
    padding: Padding = "none"
    aligns_columns: bool = False
    """Leaves room behind each column of scales. The capacity must be one that cannot overflow."""

    def room(self, rows: int) -> int:
        return round_up(rows, _COLUMN_MULTIPLE) if self.aligns_columns else rows


class Launch(NamedTuple):
    lane: int | None = None
    sms: int = 0
    stream: torch.cuda.Stream | None = None
    missing: torch.Tensor | None = None


class ExpandedCalls(TokenCalls):
    def dispatch_expanded(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        experts: int,
        *,
        weights: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        alignment: int = 1,
        padding: Padding = "none",
        capacity: int | None = None,
        max_tokens: int = 0,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> ExpandedRows:
        """Delivers each local expert's rows together, from the next multiple of `alignment` on.

        `padding` says which unused rows are cleared. `capacity` is as in `dispatch`, and includes
        the padding. `max_tokens`, unless it is 0, bounds every rank's batch.
        """
        if torch.is_grad_enabled():
            self._refuse_gradients(x=x, weights=weights, scales=scales)
        payload = describe_payload(x, scales, cast, scale_layout, len(ids), self.device)
        packing = Packing(c.EXPANDED_LAYOUT, experts, max_tokens, alignment, padding)
        if capacity is None and self._masks:
            raise ArgumentError("the policy mask needs `capacity`: a lost rank would change counts")
        launch = Launch(lane, sms, stream, self._new_missing())
        source = Source(x, scales, payload)
        out, handle, counts, _ = self._pack(source, ids, weights, packing, capacity, launch)
        return ExpandedRows(out.x, out.scales, out.weights, counts, handle)._without(launch.missing)

    def redispatch_expanded(
        self,
        x: torch.Tensor,
        handle: PackedHandle,
        *,
        weights: torch.Tensor | None = None,
        scales: torch.Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        padding: Padding = "none",
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> ExpandedRows:
        """Sends other rows the way that `dispatch_expanded` went. The host waits for nothing."""
        if handle.shape.layout != c.EXPANDED_LAYOUT:
            raise ArgumentError("`handle` must be from dispatch_expanded")
        if torch.is_grad_enabled():
            self._refuse_gradients(x=x, weights=weights, scales=scales)
        payload = describe_payload(x, scales, cast, scale_layout, handle.tokens, self.device)
        launch = Launch(lane, sms, stream, self._new_missing())
        out = self._repack(Source(x, scales, payload), handle, weights, padding, launch)
        return ExpandedRows(out.x, out.scales, out.weights, None, handle)._without(launch.missing)

    def _pack(
        self,
        source: Source,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        packing: Packing,
        capacity: int | None,
        launch: Launch,
    ) -> tuple[Outputs, PackedHandle, list[int] | None, int | None]:
        """Without `capacity`, also returns each expert's count and the tokens that have come."""
        tokens, topk, _ = describe_ids(ids, self.device)
        address("weights", weights, torch.float32, (tokens, topk), self.device)
        shape = source.payload.shape(packing.layout, packing.experts, topk, packing.max_tokens)
        counts = came = None
        if capacity is None:
            capacity, came, counts = self._count(shape, ids, packing, launch)
        try:
            capacity, local = operator.index(capacity), len(self.local_experts(packing.experts))
            room = packing.room(capacity)
            form = packed_form(shape, self.ranks, local, tokens, room, self.device)
            handle = PackedHandle(form, self._empty()(*form.memory), capacity, packing.alignment)
            out = self._deliver(source, ids, ids.dtype, weights, packing, handle, launch)
        except Exception as error:
            if counts is not None and not isinstance(error, OperationError):
                head = c.HEAD.pack(c.DISPATCH_BYTES, *shape)
                self._forgo_dispatch(head, self._pick(launch.lane), launch.sms, launch.stream)
            raise
        return out, handle, counts, came

    def _repack(
        self,
        source: Source,
        handle: PackedHandle,
        weights: torch.Tensor | None,
        padding: Padding,
        launch: Launch,
        ids_as: torch.dtype | None = None,
        aligns_columns: bool = False,
    ) -> Outputs:
        """The token layout delivers ids again if `ids_as` gives their type."""
        layout, _, _, experts, topk, max_tokens, _ = handle.shape
        address("weights", weights, torch.float32, (handle.tokens, topk), self.device)
        handle = self._fit(handle)
        packing = Packing(layout, experts, max_tokens, handle.alignment, padding, aligns_columns)
        return self._deliver(source, None, ids_as, weights, packing, handle, launch)

    def _count(
        self, shape: c.Shape, ids: torch.Tensor, packing: Packing, launch: Launch
    ) -> tuple[int, int, list[int]]:
        """Returns the rows that the dispatch needs, the tokens that come, and each expert's."""
        tokens, _, id_type = describe_ids(ids, self.device)
        alignment, _ = _fields(packing)
        head = c.HEAD.pack(c.DISPATCH_BYTES, *shape)
        inputs = c.INPUTS.pack(0, 0, 0, 0, 0, ids.data_ptr(), id_type, False, 0)
        local, lane = len(self.local_experts(packing.experts)), self._pick(launch.lane)
        sms, stream = launch.sms, launch.stream
        with self._lanes[lane].lock:
            landing = self._queue_count(head, tokens, inputs, local, lane, sms, stream)
            came, counts = landing.read(local, self._lanes[lane].order)
            try:
                self._membership.watcher.check(lane)
            except Error:  # On a GPU it may be that of an earlier call, on this rank alone.
                self._forgo_dispatch(head, lane, sms, stream)
                raise
        if self._membership.closed:  # A close() in another thread may have taken the failure.
            self._require_open()
        padded = sum(round_up(count, alignment) for count in counts)
        return came if packing.layout == c.TOKEN_LAYOUT else padded, came, counts

    def _deliver(
        self,
        source: Source,
        ids: torch.Tensor | None,
        ids_as: torch.dtype | None,
        weights: torch.Tensor | None,
        packing: Packing,
        handle: PackedHandle,
        launch: Launch,
    ) -> Outputs:
        """Without `ids`, it reuses the handle."""
        (lane, sms, stream, missing), room = launch, packing.room(handle.capacity)
        out, body = self._prepare(
            source, ids, ids_as, weights, handle, room, missing, None, _fields(packing)
        )
        layout, experts, max_tokens = packing[:3]
        shape = source.payload.shape(layout, experts, handle.shape.topk, max_tokens)
        head = c.HEAD.pack(c.DISPATCH_BYTES, *shape)
        call = self._library.expertd_dispatch
        self._submit(call, head, body, self._pick(lane), c.BOTH, sms, stream)
        if room != handle.capacity:
            for tensor in (output for output in out if output is not None):
                tensor.as_strided_((handle.capacity, *tensor.shape[1:]), tensor.stride())
        return out


def _fields(packing: Packing) -> tuple[int, int]:
    if packing.padding not in _PADDINGS:
        raise ArgumentError(f"`padding` is {packing.padding!r}; it must be in {list(_PADDINGS)}")
    if not 1 <= packing.alignment <= c.MOST_ALIGNMENT:
        raise ArgumentError(
            f"the alignment is {packing.alignment}; it must be from 1 to {c.MOST_ALIGNMENT}"
        )
    return packing.alignment, _PADDINGS[packing.padding]
