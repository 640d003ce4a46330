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
        device, spans = topk_idx.device, len(self._node_sizes) > 1
        with self._lock:
            group = self._windows.any_on(device)
            on_comm_stream = allocate_on_comm_stream or group is None or spans
            with Turn(self._gpus[device], previous_event, async_finish, on_comm_stream) as turn:
                if group is None:
                    tally = _layout.tally(topk_idx, num_experts, self.group_size)
                else:
                    tally = group.tally(topk_idx, num_experts, stream=turn.stream)
                by_node = _layout.by_node(tally.token_in_rank, self._node_sizes) if spans else None
                event = turn.finish(topk_idx, by_node, *tally)
        return tally.rank_counts, by_node, tally.expert_counts, tally.token_in_rank, event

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
        # Routing without ids takes torch operations, which run on the current stream.
        on_comm_stream = allocate_on_comm_stream or (handle is None and topk_idx is None)
        counts: list[int] | None = None
        with self._lock:
            device = rows.device
            gpu = self._gpus[device]
            sms = self._prefill_sms(gpu, config)
            with Turn(gpu, previous_event, async_finish, on_comm_stream) as turn:
                if handle is not None:
                    if topk_idx is not None:
                        raise expertd.ArgumentError("give `handle` or `topk_idx`, not both")
                    cached, handle = self._own(handle, PrefillHandle, "dispatch"), None
                    got = cached.group.redispatch(
                        rows, cached.routing, scales=scales, sms=sms, stream=turn.stream
                    )
                else:
                    if num_tokens_per_expert is None:
                        raise expertd.ArgumentError("give `handle` or `num_tokens_per_expert`")
                    experts = num_tokens_per_expert.shape[0]
                    require_even(experts, self.group_size)
                    group = self._windows.for_prefill(device, sms)
                    if topk_idx is not None:
                        got = group.dispatch(
                            rows,
                            topk_idx,
                            experts,
                            weights=topk_weights,
                            scales=scales,
                            capacity=num_worst_tokens or None,
                            sms=sms,
                            stream=turn.stream,
                        )
                    else:
                        got = _dispatch_without_ids(
                            group, rows, scales, is_token_in_rank, num_tokens_per_expert, sms
                        )
                    counts = got.counts or []
                    if expert_alignment != 1:
                        counts = [count + -count % expert_alignment for count in counts]
                    handle = PrefillHandle(group, got.handle, is_token_in_rank)
                out, out_scales, ids, weights, _, routing = got
                inputs = rows, scales, topk_idx, topk_weights, is_token_in_rank
                event = turn.finish(*inputs, out, out_scales, ids, weights, routing.memory)
        if rows.dtype is not dtype:
            out = out.view(dtype)
        return out if out_scales is None else (out, out_scales), ids, weights, counts, handle, event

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
                event = turn.finish(x, topk_weights, *biases, handle.routing.memory, out, weights)
        return out, weights, event

    internode_dispatch = dispatch
    internode_combine = combine

    def _prefill_sms(self, gpu: Gpu | None, config: Config | None) -> int:
        if gpu is None:
            return 0
        wanted = self.num_sms if config is None else config.num_sms
        return max(min(wanted, gpu.most_sms), 1)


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
