"""An ElasticBuffer's dispatch and combine."""

from __future__ import annotations

import torch

import expertd
from deep_ep import _changed_ids
from deep_ep._base import Bias, Rows, as_type, list_biases, require_even
from deep_ep._elastic_base import ElasticBase, wait_on
from deep_ep._statistics import add_to
from deep_ep.ep_handle import EPHandle
from deep_ep.events import EventHandle, EventOverlap
from expertd import _library as c
from expertd._by_token import Outputs, Source
from expertd._cuda import on
from expertd._expanded import Launch, Packing, Padding
from expertd._payload import ScaleLayout, describe_payload
from expertd._tensors import address, describe_ids, round_up


class ElasticRows(ElasticBase):
    def dispatch(
        self,
        x: Rows,
        topk_idx: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, torch.Tensor | None, torch.Tensor | None, EPHandle, EventOverlap]:
        """Returns rows, local ids (None if expanded), weights, handle and event.

        Rows of any type travel as they are, with any scales. Without `do_cpu_sync` the outputs
        have room for the worst routing. With `handle` they lie as that dispatch's did.
        """
        if do_zero_padding and not do_expand:
            raise expertd.ArgumentError("`do_zero_padding` needs `do_expand`")
        padding: Padding = "zero" if do_zero_padding else "none"
        rows, scales = x if isinstance(x, tuple) else (x, None)
        columns = use_tma_aligned_col_major_sf and scales is not None
        stats = cumulative_local_expert_recv_stats
        given = num_experts, num_max_tokens_per_rank, expert_alignment
        switched = allocate_on_comm_stream
        with self._lock, self._turn(previous_event, async_with_compute_stream, switched) as turn:
            wait_on(turn.stream, previous_event_before_epilogue)
            launch = Launch(None, self._sms(num_sms), turn.stream)
            if handle is None:
                if topk_idx is None or num_experts is None:
                    raise expertd.ArgumentError("give `handle`, or `topk_idx` and `num_experts`")
                source = self._source(rows, scales, len(topk_idx), columns)
                packing = self._packing(do_expand, num_experts, *given[1:])
                packing = packing._replace(padding=padding, aligns_columns=columns)
                syncs = do_cpu_sync is None or bool(do_cpu_sync)
                out, result = self._route(
                    source, topk_idx, topk_weights, stats, packing, syncs, launch
                )
                if not do_handle_copy:
                    result.topk_idx = result._watch(topk_idx)
            else:
                if topk_idx is not None or stats is not None or do_cpu_sync:
                    raise expertd.ArgumentError(
                        "`handle` excludes `topk_idx`, `cumulative_local_expert_recv_stats` and "
                        "`do_cpu_sync`"
                    )
                result = self._own(handle)
                _require_same(result, True if do_expand else None, *given)
                routing, ids_as = result._cut_routing(), result._id_type
                source = self._source(rows, scales, routing.tokens, columns)
                if result.do_expand and not do_expand:
                    turn.switch()
                    out = self._unexpanded(source, result, topk_weights, columns, launch)
                else:
                    if (topk_idx := result._changed_ids()) is not None:
                        turn.switch()
                        routing = _changed_ids.for_dispatch(routing, topk_idx)
                    out = self._joined._repack(
                        source, routing, topk_weights, padding, launch, ids_as, columns
                    )
            memory = result._routing.memory
            event = turn.finish(
                (rows, scales, topk_idx, topk_weights, stats, memory), (*out, memory)
            )
        if handle is None:
            result._filled = event.event
        delivered = out.x if out.x.dtype is rows.dtype else as_type(out.x, rows.dtype)
        received = delivered if out.scales is None else (delivered, out.scales)
        return received, out.ids, out.weights, result, event

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: torch.Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, torch.Tensor | None, EventOverlap]:
        """Returns each token's unweighted sum plus biases, `topk_weights` by token, and event."""
        biases = list_biases(bias)
        switched = allocate_on_comm_stream
        with self._lock, self._turn(previous_event, async_with_compute_stream, switched) as turn:
            wait_on(turn.stream, previous_event_before_epilogue)
            routing = self._own(handle)._routing
            if handle.do_expand and x.dim() == 2 and x.shape[0] > routing.capacity:
                # No row of the dispatch lies further back.
                x = x[: routing.capacity]
                topk_weights = None if topk_weights is None else topk_weights[: routing.capacity]
            ids, factors, sums_parts = handle._changed_ids(), None, self.allow_multiple_reduction
            if ids is not None:
                turn.switch()
                routing, factors = _changed_ids.for_combine(routing, ids, sums_parts)
            out, weights, _ = self._joined.combine(
                x,
                routing,
                weights=factors,
                biases=biases,
                row_weights=topk_weights,
                order="biases_first" if sums_parts else "round_once",
                sms=self._sms(num_sms or handle.num_sms),
                stream=turn.stream,
            )
            if ids is not None and weights is not None:
                weights.masked_fill_(ids < 0, 0)
            inputs = x, topk_weights, ids, *biases, handle._routing.memory
            event = turn.finish(inputs, (out, weights))
        return out, weights, event

    def _unexpanded(
        self,
        source: Source,
        handle: EPHandle,
        weights: torch.Tensor | None,
        columns: bool,
        launch: Launch,
    ) -> Outputs:
        """One row for each token of an expanded dispatch. Its ids route them anew."""
        packing = self._packing(False, handle.num_experts, handle.num_max_tokens_per_rank, None)
        packing = packing._replace(aligns_columns=columns)
        ids = handle._dispatched_ids()
        return self._joined._pack(source, ids, weights, packing, handle.num_recv_tokens, launch)[0]

    def _own(self, handle: object) -> EPHandle:
        if not isinstance(handle, EPHandle) or handle._processes != self._processes:
            raise expertd.ArgumentError(
                "`handle` must come from a dispatch of this ElasticBuffer, or of another of the "
                "same ranks"
            )
        return handle

    def _source(
        self, rows: torch.Tensor, scales: torch.Tensor | None, tokens: int, columns: bool
    ) -> Source:
        if rows.dtype is not torch.bfloat16 or scales is not None:
            rows = as_type(rows, torch.uint8)
        layout: ScaleLayout = "column" if columns else "row"
        payload = describe_payload(rows, scales, None, layout, tokens, self._device)
        return Source(rows, scales, payload)

    def _packing(
        self, expands: bool, experts: int, max_tokens: int | None, alignment: int | None
    ) -> Packing:
        require_even(experts, self.num_ranks)
        max_tokens = self.num_max_tokens_per_rank if max_tokens is None else max_tokens
        if max_tokens <= 0:
            raise expertd.ArgumentError(
                f"`num_max_tokens_per_rank` is {max_tokens}; give it here or to the constructor"
            )
        layout = c.EXPANDED_LAYOUT if expands else c.TOKEN_LAYOUT
        return Packing(layout, experts, max_tokens, 1 if alignment is None else alignment)

    def _route(
        self,
        source: Source,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        stats: torch.Tensor | None,
        packing: Packing,
        syncs: bool,
        launch: Launch,
    ) -> tuple[Outputs, EPHandle]:
        group, local, step = self._joined, packing.experts // self.num_ranks, packing.alignment
        address("cumulative_local_expert_recv_stats", stats, torch.int32, (local,), group.device)
        tokens = self.num_ranks * packing.max_tokens
        rows = tokens * min(describe_ids(ids, group.device)[1], local) + (step - 1) * local
        rows = round_up(rows, max(step, 1))
        worst = tokens if packing.layout == c.TOKEN_LAYOUT else rows
        capacity = None if syncs else worst
        out, routing, counts, came = group._pack(source, ids, weights, packing, capacity, launch)
        counts = [round_up(count, step) for count in counts or ()]
        if came is not None:
            tokens, rows = came, sum(counts)
        if stats is not None:
            with on(launch.stream):
                add_to(stats, routing.expert_counts)
        return out, EPHandle(self._processes, routing, launch.sms, ids.dtype, tokens, rows, counts)


def _require_same(handle: EPHandle, *given: int | None) -> None:
    names = "do_expand", "num_experts", "num_max_tokens_per_rank", "expert_alignment"
    for name, value in zip(names, given, strict=True):
        if value is not None and value != getattr(handle, name):
            raise expertd.ArgumentError(
                f"`{name}` is {value}, and was {getattr(handle, name)} in the handle's dispatch"
            )
