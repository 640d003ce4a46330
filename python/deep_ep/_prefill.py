"""A Buffer's high-throughput calls, which use the token layout."""

from __future__ import annotations

import torch
import torch.nn.functional as F

import expertd
from deep_ep import _by_layout, _layout, _wording
from deep_ep._base import Bias, BufferBase, Rows, as_type, list_biases, require_even
from deep_ep._handles import PrefillHandle
from deep_ep._layout import Layout
from deep_ep._sizes import MOST_TOPK
from deep_ep._streams import Gpu, Turn
from deep_ep.config import Config
from deep_ep.events import EventOverlap
from expertd._by_token import Counted
from expertd._tensors import address, refusal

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
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor, EventOverlap]:
        """Returns tokens for each rank, node and expert, is_token_in_rank, and the event.

        On one node the second is None.
        """
        require_even(num_experts, self.group_size)
        device = topk_idx.device
        with self._lock:
            group, gpu = self._windows.any_on(device), self._gpus[device]
            if previous_event is None and not async_finish:
                return *self._tally(group, gpu, topk_idx, num_experts, None), EventOverlap()
            # Without a group, and across nodes, it takes torch operations on the current stream.
            switches = allocate_on_comm_stream or group is None or len(self._node_sizes) > 1
            with Turn(gpu, previous_event, async_finish, switches) as turn:
                tally = self._tally(group, gpu, topk_idx, num_experts, turn.stream)
                return *tally, turn.finish((topk_idx,), tally)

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
        rows, scales = x if isinstance(x, tuple) else (x, None)
        dtype, ids, weights = rows.dtype, topk_idx, topk_weights
        if rows.dim() != 2:
            raise refusal("x", rows, "[tokens, hidden]")
        if scales is None and dtype is not torch.bfloat16:
            rows = as_type(rows, torch.bfloat16)  # A dispatch only copies.
        if ids is None and (weights is not None or (num_worst_tokens > 0 and handle is None)):
            raise expertd.ArgumentError("`topk_weights` and `num_worst_tokens` need `topk_idx`")
        if expert_alignment < 1:
            raise expertd.ArgumentError(f"`expert_alignment` is {expert_alignment}; the least is 1")
        if handle is not None:
            if ids is not None:
                raise expertd.ArgumentError("give `handle` or `topk_idx`, not both")
            started = previous_event, async_finish, allocate_on_comm_stream
            out, out_scales, event = self._redispatch(rows, scales, handle, config, *started)
            return _received(out, out_scales, dtype), None, None, None, None, event
        tensors = num_tokens_per_rank, num_tokens_per_expert, is_token_in_rank
        layout, capacity = Layout.given(*tensors, rows, self.group_size), max(num_worst_tokens, 0)
        topk = MOST_TOPK if ids is None else _check_choices(ids, weights, rows)
        with self._lock:
            gpu = self._gpus[rows.device]
            sms = self._prefill_sms(gpu, config)
            experts = len(layout.by_expert)
            group = self._windows.for_prefill(rows.device, rows.shape[1], experts, topk, sms)
            with Turn(gpu, previous_event, async_finish, allocate_on_comm_stream) as turn:
                got: Counted | expertd.TokenRows | None = None
                if ids is not None and not capacity:
                    got = _dispatch_by_ids(group, rows, scales, ids, weights, layout, sms, turn)
                if got is None:
                    turn.switch()
                    got = _by_layout.dispatch(
                        group, rows, scales, ids, weights, layout, capacity, sms
                    )
                out, out_scales, out_ids, out_weights, counts, routed = got
                event = turn.finish(
                    (rows, scales, ids, weights, *layout, routed.memory),
                    (out, out_scales, out_ids, out_weights, routed.memory),
                )
        if counts is None:
            counts = []
        elif expert_alignment != 1:
            counts = [count + -count % expert_alignment for count in counts]
        handle = PrefillHandle(group, self._processes, routed, layout.in_rank)
        return _received(out, out_scales, dtype), out_ids, out_weights, counts, handle, event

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
            gpu, sms, group, routing = self._resume(handle, config)
            with Turn(gpu, previous_event, async_finish, allocate_on_comm_stream) as turn:
                row_weights, width = topk_weights, routing.shape.topk
                if topk_weights is not None and topk_weights.shape[1:] != (width,):
                    if topk_weights.dim() != 2 or topk_weights.shape[1] > width:
                        raise refusal("topk_weights", topk_weights, f"[{len(x)}, at most {width}]")
                    turn.switch()
                    width = topk_weights.shape[1]
                    row_weights = F.pad(topk_weights.detach(), (0, routing.shape.topk - width))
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
        return out, weights, event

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

    def _tally(
        self,
        group: expertd.Group | None,
        gpu: Gpu | None,
        ids: torch.Tensor,
        experts: int,
        stream: torch.cuda.Stream | None,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]:
        raw = 0 if gpu is None else gpu.order.follow(stream)
        if group is None:
            by_rank, by_expert, in_rank = _layout.tally(ids, experts, self.group_size)
        else:
            by_rank, by_expert, in_rank = group._tally(ids, experts, raw)
        by_node = _layout.by_node(in_rank, self._node_sizes) if len(self._node_sizes) > 1 else None
        return by_rank, by_node, by_expert, in_rank

    def _redispatch(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        handle: PrefillHandle,
        config: Config | None,
        previous_event: EventOverlap | None,
        async_finish: bool,
        allocate_on_comm_stream: bool,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        with self._lock:
            gpu, sms, group, routing = self._resume(handle, config)
            with Turn(gpu, previous_event, async_finish, allocate_on_comm_stream) as turn:
                got = group.redispatch(rows, routing, scales=scales, sms=sms, stream=turn.stream)
                return got.x, got.scales, turn.finish((rows, scales, routing.memory), got[:2])

    def _resume(
        self, handle: PrefillHandle, config: Config | None
    ) -> tuple[Gpu | None, int, expertd.Group, expertd.Handle]:
        """What a call with `handle` runs on. It may be the first call of this Buffer."""
        routing = self._own(handle, PrefillHandle, "dispatch").routing
        shape, device = routing.shape, routing.form.device
        gpu = self._gpus[device]
        sms = self._prefill_sms(gpu, config)
        group = self._windows.for_prefill(device, shape.hidden, shape.experts, shape.topk, sms)
        return gpu, sms, group, routing

    def _prefill_sms(self, gpu: Gpu | None, config: Config | None) -> int:
        if gpu is None:
            return 0
        wanted = self.num_sms if config is None else config.num_sms
        return (wanted or 1) if wanted < gpu.most_sms else gpu.most_sms


def _check_choices(ids: torch.Tensor, weights: torch.Tensor | None, rows: torch.Tensor) -> int:
    """Returns the top-k."""
    topk = ids.shape[1] if ids.dim() == 2 else 0
    if not 1 <= topk <= MOST_TOPK:
        raise refusal("topk_idx", ids, f"[tokens, 1 to {MOST_TOPK}]")
    id_type = torch.int32 if ids.dtype is torch.int32 else torch.int64
    address("topk_idx", ids, id_type, (rows.shape[0], topk), rows.device)
    address("topk_weights", weights, torch.float32, ids.shape, rows.device)
    return topk


def _dispatch_by_ids(
    group: expertd.Group,
    rows: torch.Tensor,
    scales: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    layout: Layout,
    sms: int,
    turn: Turn,
) -> Counted | None:
    """The usual way. It returns None on all ranks if any has a layout that is not its ids'."""
    form = group._token_forms.of(rows, ids, scales, len(layout.by_expert), 0, None, "row")
    ids, lane = _layout.ids_if_alike(group, ids, layout, turn.stream), group._pick(None)
    try:
        return group._dispatch_counted(form, rows, scales, ids, weights, lane, sms, turn.stream)
    except expertd.OperationError as error:
        # An id that the caller gave out of range fails the other way too.
        if error.operation == "count" and _wording.is_about_an_id(error):
            return None
        raise


def _received(rows: torch.Tensor, scales: torch.Tensor | None, dtype: torch.dtype) -> Rows:
    if rows.dtype is not dtype:
        rows = as_type(rows, dtype)
    return rows if scales is None else (rows, scales)
