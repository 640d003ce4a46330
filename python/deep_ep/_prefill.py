"""A Buffer's high-throughput calls, which use the token layout."""

from __future__ import annotations

import operator

import torch
import torch.nn.functional as F

import expertd
from deep_ep import _by_layout, _layout, _wording
from deep_ep._arguments import (
    Bias,
    Rows,
    as_type,
    list_biases,
    naming_wrong_types,
    refusal,
    refuse_wrong_types,
    require,
    require_even,
)
from deep_ep._base import BufferBase
from deep_ep._handles import PrefillHandle
from deep_ep._layout import Layout
from deep_ep._sizes import MAX_TOPK
from deep_ep._streams import Gpu, handle_of
from deep_ep._windows import Route
from deep_ep.config import Config
from deep_ep.events import EventHandle, EventOverlap

LayoutTensors = tuple[torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]
LaidOut = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, EventOverlap]
Dispatched = tuple[
    Rows,
    torch.Tensor | None,
    torch.Tensor | None,
    list[int] | None,
    PrefillHandle | None,
    EventOverlap,
]


class PrefillCalls(BufferBase):
    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> LaidOut:
        """Returns tokens for each rank, node and expert, is_token_in_rank, and the event.

        On one node the second is None.
        """
        try:
            require_even(num_experts, self.group_size)
            route = self._routes.get(topk_idx.device)
            if route is None or route.gpu is None or len(self._node_sizes) > 1:
                return self._layout_by_torch(topk_idx, num_experts, previous_event, async_finish)
            group, order = route.group, route.gpu.order
            if previous_event is None and not async_finish:
                # This is vLLM's call. A turn would be a tenth of its time.
                order.follow()
                by_rank, by_expert, in_rank = group.tally(topk_idx, num_experts)
                return by_rank, None, by_expert, in_rank, EventOverlap()
            previous = handle_of(previous_event)
            with expertd.turn(order, previous, async_finish, allocate_on_comm_stream) as turn:
                by_rank, by_expert, in_rank = group.tally(topk_idx, num_experts, stream=turn.stream)
                # The three have one storage.
                event = turn.finish((topk_idx,), (by_rank,))
        except (AttributeError, TypeError):
            refuse_wrong_types(locals())
            raise
        return by_rank, None, by_expert, in_rank, EventOverlap(event)

    def dispatch(
        self,
        x: Rows,
        handle: PrefillHandle | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """Returns rows, local ids, weights, the count of each local expert, handle and event.

        The layout tensors decide where tokens go, and the counts. With `handle` only rows and event
        are set. With `num_worst_tokens` the outputs have that many rows, the list is empty, and the
        host does not wait.
        """
        # As naming_wrong_types, whose passing on of the keywords would take microseconds.
        try:
            rows, scales = x if isinstance(x, tuple) else (x, None)
            dtype, ids, weights = rows.dtype, topk_idx, topk_weights
            if rows.dim() != 2:
                raise refusal("x", rows, "[tokens, hidden]")
            if scales is None and dtype is not torch.bfloat16:
                rows = as_type(rows, torch.bfloat16)  # A dispatch only copies.
            if ids is None and (weights is not None or (num_worst_tokens > 0 and handle is None)):
                raise expertd.ArgumentError("`topk_weights` and `num_worst_tokens` need `topk_idx`")
            if operator.index(expert_alignment) < 1:
                raise expertd.ArgumentError(
                    f"`expert_alignment` is {expert_alignment}; the least is 1"
                )
            started = handle_of(previous_event), async_finish, allocate_on_comm_stream
            if handle is not None:
                if ids is not None:
                    raise expertd.ArgumentError("give `handle` or `topk_idx`, not both")
                out, out_scales, end = self._redispatch(rows, scales, handle, config, *started)
                return _received(out, out_scales, dtype), None, None, None, None, EventOverlap(end)
            tensors = num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank
            group, got, end = self._dispatch_anew(
                rows, scales, ids, weights, tensors, max(num_worst_tokens, 0), config, started
            )
        except (AttributeError, TypeError):
            refuse_wrong_types(locals())
            raise
        assert is_token_in_rank is not None
        out, out_scales, out_ids, out_weights, counts, routed = got
        if counts is None:
            counts = []
        elif expert_alignment != 1:
            counts = [count + -count % expert_alignment for count in counts]
        handle = PrefillHandle(group, self._processes, routed, is_token_in_rank)
        received = _received(out, out_scales, dtype)
        return received, out_ids, out_weights, counts, handle, EventOverlap(end)

    @naming_wrong_types
    def combine(
        self,
        x: torch.Tensor,
        handle: PrefillHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each token's unweighted sum plus biases, the sums of `topk_weights`, event."""
        biases = list_biases(bias)
        with self._lock:
            order, sms, group, routing = self._resume(handle, config)
            previous = handle_of(previous_event)
            with expertd.turn(order, previous, async_finish, allocate_on_comm_stream) as turn:
                row_weights, width = topk_weights, routing.topk
                if topk_weights is not None and topk_weights.shape[1:] != (width,):
                    if topk_weights.dim() != 2 or topk_weights.shape[1] > width:
                        raise refusal("topk_weights", topk_weights, f"[{len(x)}, at most {width}]")
                    turn.switch()
                    width = topk_weights.shape[1]
                    row_weights = F.pad(topk_weights.detach(), (0, routing.topk - width))
                out, weights, _ = group.combine(
                    x,
                    routing,
                    biases=biases,
                    row_weights=row_weights,
                    order=self._order,
                    sms=sms,
                    stream=turn.stream,
                )
                if weights is not None and row_weights is not topk_weights:
                    weights = weights[:, :width].contiguous()
                event = turn.finish((x, topk_weights, *biases, routing.memory), (out, weights))
        return out, weights, EventOverlap(event)

    def internode_dispatch(
        self,
        x: Rows,
        handle: PrefillHandle | None = None,
        num_tokens_per_rank: torch.Tensor | None = None,
        num_tokens_per_rdma_rank: torch.Tensor | None = None,
        is_token_in_rank: torch.Tensor | None = None,
        num_tokens_per_expert: torch.Tensor | None = None,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """`dispatch` without `num_worst_tokens`."""
        return self.dispatch(
            x,
            handle,
            num_tokens_per_rank,
            num_tokens_per_rdma_rank,
            is_token_in_rank,
            num_tokens_per_expert,
            topk_idx,
            topk_weights,
            expert_alignment,
            0,
            config,
            previous_event,
            async_finish,
            allocate_on_comm_stream,
        )

    internode_combine = combine

    def _layout_by_torch(
        self, ids: torch.Tensor, experts: int, previous: EventOverlap | None, async_finish: bool
    ) -> LaidOut:
        """Before the Buffer has a group, and across nodes, a layout takes torch operations."""
        with self._lock:
            device, by_node = ids.device, None
            group, gpu, _ = self._routes.get(device) or (None, self._windows.gpus[device], None)
            order = gpu.order if gpu else None
            with expertd.turn(order, handle_of(previous), async_finish, True) as turn:
                if group is None:
                    tally = _layout.tally(ids, experts, self.group_size)
                else:
                    tally = group.tally(ids, experts, stream=turn.stream)
                by_rank, by_expert, in_rank = tally
                if len(self._node_sizes) > 1:
                    by_node = _layout.by_node(in_rank, self._node_sizes)
                event = turn.finish((ids,), (by_node, *tally))
        return by_rank, by_node, by_expert, in_rank, EventOverlap(event)

    def _dispatch_anew(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor | None,
        weights: torch.Tensor | None,
        tensors: LayoutTensors,
        capacity: int,
        config: Config | None,
        started: tuple[EventHandle | None, bool, bool],
    ) -> tuple[expertd.Group, expertd.TokenRows, EventHandle | None]:
        with self._lock:
            route = self._windows.prefill_on(rows.device)
            group, gpu, _ = route or self._first_route(rows, ids, weights, tensors, config)
            sms, order = self._prefill_sms(gpu, config), gpu.order if gpu else None
            exact = ids is not None and not capacity
            brief = exact and group.nodes == 1 and rows.nbytes <= (gpu.brief_bytes if gpu else 0)
            with expertd.turn(order, *started, brief) as turn:
                # Once the counts have come, the device has done with the ids and with the layout.
                turn.hold((rows, scales, weights))
                got = None
                inputs: tuple[torch.Tensor | None, ...] = ()
                if ids is not None and not capacity:
                    got = _dispatch_by_ids(group, rows, scales, ids, weights, tensors, sms, turn)
                if got is None:
                    layout, _ = _checked(rows, ids, weights, tensors, group.ranks)
                    turn.switch()
                    got = _by_layout.dispatch(
                        group, rows, scales, ids, weights, layout, capacity, sms
                    )
                    inputs = ids, *layout
                memory = got.handle.memory
                return group, got, turn.finish((*inputs, memory), (*got[:4], memory))

    def _first_route(
        self,
        rows: torch.Tensor,
        ids: torch.Tensor | None,
        weights: torch.Tensor | None,
        tensors: LayoutTensors,
        config: Config | None,
    ) -> Route:
        layout, topk = _checked(rows, ids, weights, tensors, self.group_size)
        sms = self._prefill_sms(self._gpus[rows.device], config)
        return self._windows.for_prefill(
            rows.device, rows.shape[1], len(layout.by_expert), topk, sms
        )

    def _redispatch(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        handle: PrefillHandle,
        config: Config | None,
        previous: EventHandle | None,
        async_finish: bool,
        allocate_on_comm_stream: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventHandle | None]:
        with self._lock:
            order, sms, group, routing = self._resume(handle, config)
            with expertd.turn(order, previous, async_finish, allocate_on_comm_stream) as turn:
                got = group.redispatch(rows, routing, scales=scales, sms=sms, stream=turn.stream)
                return got.x, got.scales, turn.finish((rows, scales, routing.memory), got[:2])

    def _resume(
        self, handle: PrefillHandle, config: Config | None
    ) -> tuple[expertd.StreamOrder | None, int, expertd.Group, expertd.Handle]:
        """What a call with `handle` runs on. It may be the first call of this Buffer."""
        routing = self._own(handle, PrefillHandle, "dispatch").routing
        device = routing.memory.device
        gpu = self._gpus[device]
        sms = self._prefill_sms(gpu, config)
        route = self._windows.prefill_on(device) or self._windows.for_prefill(
            device, routing.hidden, routing.experts, routing.topk, sms
        )
        return gpu.order if gpu else None, sms, route.group, routing

    def _prefill_sms(self, gpu: Gpu | None, config: Config | None) -> int:
        if gpu is None:
            return 0
        wanted = self.num_sms if config is None else config.num_sms
        return (wanted or 1) if wanted < gpu.max_sms else gpu.max_sms


def _checked(
    rows: torch.Tensor,
    ids: torch.Tensor | None,
    weights: torch.Tensor | None,
    tensors: LayoutTensors,
    ranks: int,
) -> tuple[Layout, int]:
    """Returns the layout and the top-k of a dispatch, and refuses what is wrong with them."""
    layout = Layout.given(*tensors, rows, ranks)
    if ids is None:
        return layout, MAX_TOPK
    topk = ids.shape[1] if ids.dim() == 2 else 0
    if not 1 <= topk <= MAX_TOPK:
        raise refusal("topk_idx", ids, f"[tokens, 1 to {MAX_TOPK}]")
    id_type = torch.int32 if ids.dtype is torch.int32 else torch.int64
    require("topk_idx", ids, id_type, (rows.shape[0], topk), rows.device)
    require("topk_weights", weights, torch.float32, ids.shape, rows.device)
    return layout, topk


def _dispatch_by_ids(
    group: expertd.Group,
    rows: torch.Tensor,
    scales: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    tensors: LayoutTensors,
    sms: int,
    turn: expertd.Turn,
) -> expertd.TokenRows | None:
    """The usual way. It returns None on all ranks if any has a layout that is not its ids'.

    The device decides that, since the host cannot see every write to a tensor, and must not wait.
    """
    by_rank, by_expert, in_rank = tensors
    if by_rank is None or by_expert is None or in_rank is None:
        return None
    experts, tally = by_expert.numel(), (by_rank, by_expert, in_rank)
    require_even(experts, group.ranks)
    try:
        return group.dispatch(
            rows,
            ids,
            experts,
            weights=weights,
            scales=scales,
            tally=tally,
            choose_stream=turn.choose_stream,
            sms=sms,
            stream=turn.stream,
        )
    except expertd.ArgumentError:
        # The binding checks all that this does, which has DeepEP's words for it.
        _checked(rows, ids, weights, tensors, group.ranks)
        raise
    except expertd.OperationError as error:
        # An id that the caller gave out of range fails the other way too.
        if error.operation == "count" and _wording.is_about_an_id(error):
            return None
        raise


def _received(rows: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype) -> Rows:
    if rows.dtype is not dtype:
        rows = as_type(rows, dtype)
    return rows if scales is None else (rows, scales)
