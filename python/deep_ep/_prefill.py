"""A Buffer's high-throughput calls, which use the token layout."""

from __future__ import annotations

import torch

import expertd
from deep_ep import _layout
from deep_ep._base import Bias, BufferBase, Rows, list_biases, require_even
from deep_ep._handles import PrefillHandle
from deep_ep._streams import Gpu, Turn
from deep_ep.config import Config
from deep_ep.events import EventOverlap
from expertd._by_token import Counted

_Tensor = torch.Tensor | None
_Routing = tuple[PrefillHandle | None, _Tensor, _Tensor, _Tensor, _Tensor]
"""A dispatch's handle, ids, weights, `is_token_in_rank` and `num_tokens_per_expert`."""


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
    ) -> tuple[
        Rows,
        torch.Tensor | None,
        torch.Tensor | None,
        list[int] | None,
        PrefillHandle | None,
        EventOverlap,
    ]:
        """Returns rows, local ids, weights, the count of each local expert, handle and event.

        With `handle` only rows and event are set. With `num_worst_tokens` the outputs have that
        many rows, the list is empty, and the host does not wait.
        """
        rows, scales = x if isinstance(x, tuple) else (x, None)
        dtype = rows.dtype
        if scales is None and dtype is not torch.bfloat16:
            rows = rows.view(torch.bfloat16)  # A dispatch only copies.
        if topk_idx is None and (topk_weights is not None or (num_worst_tokens and handle is None)):
            raise expertd.ArgumentError("`topk_weights` and `num_worst_tokens` need `topk_idx`")
        if expert_alignment < 1:
            raise expertd.ArgumentError(f"`expert_alignment` is {expert_alignment}; the least is 1")
        if handle is not None and topk_idx is not None:
            raise expertd.ArgumentError("give `handle` or `topk_idx`, not both")
        with self._lock:
            gpu = self._gpus[rows.device]
            sms = self._prefill_sms(gpu, config)
            routing = handle, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert
            if previous_event is None and not async_finish:
                group, got = self._dispatch(rows, scales, routing, num_worst_tokens, sms, None)
                event = EventOverlap()
            else:
                # Routing without ids takes torch operations, which run on the current stream.
                switches = allocate_on_comm_stream or (handle is None and topk_idx is None)
                with Turn(gpu, previous_event, async_finish, switches) as turn:
                    stream = turn.stream
                    group, got = self._dispatch(
                        rows, scales, routing, num_worst_tokens, sms, stream
                    )
                    memory = got[5].memory
                    inputs = rows, scales, topk_idx, topk_weights, is_token_in_rank, memory
                    event = turn.finish(inputs, (*got[:4], memory))
        out, out_scales, ids, weights, counts, routed = got
        if rows.dtype is not dtype:
            out = out.view(dtype)
        received = out if out_scales is None else (out, out_scales)
        if handle is not None:
            return received, None, None, None, None, event
        if counts is None:
            counts = []
        elif expert_alignment != 1:
            counts = [count + -count % expert_alignment for count in counts]
        return received, ids, weights, counts, PrefillHandle(group, routed, is_token_in_rank), event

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
            handle = self._own(handle, PrefillHandle, "dispatch")
            gpu = self._gpus[handle.group.device]
            with Turn(gpu, previous_event, async_finish, allocate_on_comm_stream) as turn:
                out, weights, _ = handle.group.combine(
                    x,
                    handle.routing,
                    biases=biases,
                    row_weights=topk_weights,
                    sms=self._prefill_sms(gpu, config),
                    stream=turn.stream,
                )
                event = turn.finish(
                    (x, topk_weights, *biases, handle.routing.memory), (out, weights)
                )
        return out, weights, event

    internode_dispatch = dispatch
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

    def _dispatch(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor | None,
        routing: _Routing,
        capacity: int,
        sms: int,
        stream: torch.cuda.Stream | None,
    ) -> tuple[expertd.Group, Counted | expertd.TokenRows]:
        handle, ids, weights, in_rank, by_expert = routing
        if handle is not None:
            group = self._own(handle, PrefillHandle, "dispatch").group
            return group, group.redispatch(
                rows, handle.routing, scales=scales, sms=sms, stream=stream
            )
        if by_expert is None:
            raise expertd.ArgumentError("give `handle` or `num_tokens_per_expert`")
        experts = by_expert.shape[0]
        require_even(experts, self.group_size)
        group = self._windows.for_prefill(rows.device, sms)
        if ids is None:
            if gpu := self._gpus[group.device]:
                gpu.order.follow(stream)
            return group, _dispatch_without_ids(group, rows, scales, in_rank, by_expert, sms)
        if capacity:
            return group, group.dispatch(
                rows,
                ids,
                experts,
                weights=weights,
                scales=scales,
                capacity=capacity,
                sms=sms,
                stream=stream,
            )
        form, lane = (
            group._token_forms.of(rows, ids, scales, experts, 0, None, "row"),
            group._pick(None),
        )
        return group, group._dispatch_counted(form, rows, scales, ids, weights, lane, sms, stream)

    def _prefill_sms(self, gpu: Gpu | None, config: Config | None) -> int:
        if gpu is None:
            return 0
        wanted = self.num_sms if config is None else config.num_sms
        return (wanted or 1) if wanted < gpu.most_sms else gpu.most_sms


def _dispatch_without_ids(
    group: expertd.Group,
    rows: torch.Tensor,
    scales: torch.Tensor | None,
    is_token_in_rank: torch.Tensor | None,
    num_tokens_per_expert: torch.Tensor,
    sms: int,
) -> expertd.TokenRows:
    if is_token_in_rank is None:
        raise expertd.ArgumentError("give `handle`, `topk_idx` or `is_token_in_rank`")
    ids = _layout.ranks_as_ids(is_token_in_rank, len(rows), group.ranks)
    counts = _layout.sum_over_sources(group, num_tokens_per_expert, sms)
    got = group.dispatch(rows, ids, group.ranks, scales=scales, sms=sms)
    return got._replace(ids=None, counts=counts)
