"""An ElasticBuffer's dispatch and combine."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

import expertd
from deep_ep import _changed_ids
from deep_ep._arguments import (
    Bias,
    Rows,
    as_type,
    list_biases,
    naming_wrong_types,
    require,
    require_even,
)
from deep_ep._elastic_base import ElasticBase, wait_on
from deep_ep._sizes import MAX_TOKENS, round_up
from deep_ep._statistics import add_to
from deep_ep._streams import handle_of
from deep_ep.ep_handle import EPHandle
from deep_ep.events import EventHandle, EventOverlap


class _Delivery(NamedTuple):
    x: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor | None
    weights: torch.Tensor | None

    @staticmethod
    def of(got: expertd.TokenRows | expertd.ExpandedRows) -> _Delivery:
        ids = got.ids if isinstance(got, expertd.TokenRows) else None
        return _Delivery(got.x, got.scales, ids, got.weights)


class ElasticRows(ElasticBase):
    @naming_wrong_types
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
        rows, scales = x if isinstance(x, tuple) else (x, None)
        is_plain = rows.dtype is torch.bfloat16 and scales is None
        payload = rows if is_plain else as_type(rows, torch.uint8)
        columns = use_tma_aligned_col_major_sf and scales is not None
        stats = cumulative_local_expert_recv_stats
        given = num_experts, num_max_tokens_per_rank, expert_alignment
        started = previous_event, async_with_compute_stream, allocate_on_comm_stream
        with self._lock, self._turn(handle, *started) as turn:
            wait_on(turn.stream, previous_event_before_epilogue)
            # The options that all of a Group's dispatches take.
            options: dict[str, Any] = {
                "weights": topk_weights,
                "scales": scales,
                "scale_layout": "aligned_column" if columns else "row",
                "sms": self._sms(num_sms),
                "stream": turn.stream,
            }
            if do_zero_padding:
                options["padding"] = "zero"
            if handle is None:
                if topk_idx is None or num_experts is None:
                    raise expertd.ArgumentError("give `handle`, or `topk_idx` and `num_experts`")
                syncs = do_cpu_sync is None or bool(do_cpu_sync)
                out, result = self._route(
                    payload, topk_idx, stats, do_expand, syncs, num_experts, *given[1:], options
                )
                if not do_handle_copy:
                    result.topk_idx = topk_idx
            else:
                if topk_idx is not None or stats is not None or do_cpu_sync:
                    raise expertd.ArgumentError(
                        "`handle` excludes `topk_idx`, `cumulative_local_expert_recv_stats` and "
                        "`do_cpu_sync`"
                    )
                result = self._own(handle)
                _require_same(result, True if do_expand else None, *given)
                topk_idx = result._changed_ids()
                out = self._reroute(payload, result, topk_idx, do_expand, turn, options)
            memory = result._routing.memory
            event = turn.finish(
                (rows, scales, topk_idx, topk_weights, stats, memory), (*out, memory)
            )
        if handle is None:
            result._filled = event
        delivered = out.x if out.x.dtype is rows.dtype else as_type(out.x, rows.dtype)
        received = delivered if out.scales is None else (delivered, out.scales)
        return received, out.ids, out.weights, result, EventOverlap(event)

    @naming_wrong_types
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
        started = previous_event, async_with_compute_stream, allocate_on_comm_stream
        with self._lock, self._turn(handle, *started) as turn:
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
        return out, weights, EventOverlap(event)

    def _turn(
        self, handle: object, previous: EventHandle | None, is_async: bool, allocates_there: bool
    ) -> expertd.Turn:
        started, order = handle_of(previous), self._gpu.order if self._gpu else None
        if order and isinstance(handle, EPHandle) and handle._copied_late:
            # DeepEP's dispatch makes that copy, so `previous` need not be behind it.
            handle._copied_late = False
            order.follow()
        # Behind an event, memory from the caller's stream could still be in use.
        return expertd.turn(order, started, is_async, allocates_there or started is not None)

    def _own(self, handle: object) -> EPHandle:
        if not isinstance(handle, EPHandle) or handle._processes != self._processes:
            raise expertd.ArgumentError(
                "`handle` must come from a dispatch of this ElasticBuffer, or of another of the "
                "same ranks"
            )
        return handle

    def _route(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        stats: torch.Tensor | None,
        expands: bool,
        syncs: bool,
        experts: int,
        max_tokens: int | None,
        alignment: int | None,
        options: dict[str, Any],
    ) -> tuple[_Delivery, EPHandle]:
        require_even(experts, self.num_ranks)
        max_tokens = self.num_max_tokens_per_rank if max_tokens is None else max_tokens
        if not 0 < max_tokens <= MAX_TOKENS:
            raise expertd.ArgumentError(
                f"`num_max_tokens_per_rank` is {max_tokens}; give one from 1 to {MAX_TOKENS}, "
                "here or to the constructor"
            )
        group, local = self._joined, experts // self.num_ranks
        step = 1 if alignment is None else alignment
        require("cumulative_local_expert_recv_stats", stats, torch.int32, (local,), group.device)
        tokens = self.num_ranks * max_tokens
        topk = ids.shape[1] if ids.dim() == 2 else 0
        rows = round_up(tokens * min(topk, local) + (step - 1) * local, max(step, 1))
        capacity = None if syncs else rows if expands else tokens
        got = (group.dispatch_expanded if expands else group.dispatch)(
            x, ids, experts, max_tokens=max_tokens, alignment=step, capacity=capacity, **options
        )
        routing, counts = got.handle, [round_up(count, step) for count in got.counts or ()]
        assert isinstance(routing, expertd.PackedHandle)
        if syncs:
            tokens, rows = routing.received, sum(counts)
        if stats is not None:
            with expertd.on_stream(options["stream"]):
                add_to(stats, routing.expert_counts)
        handle = EPHandle(self._processes, routing, options["sms"], ids.dtype, tokens, rows, counts)
        return _Delivery.of(got), handle

    def _reroute(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        changed_ids: torch.Tensor | None,
        expands: bool,
        turn: expertd.Turn,
        options: dict[str, Any],
    ) -> _Delivery:
        group, routing = self._joined, handle._cut_routing()
        if handle.do_expand and not expands:
            # One row for each token of an expanded dispatch. Its ids route them anew.
            turn.switch()
            # Aligned columns of scales need a multiple of 4 rows.
            tokens = handle.num_recv_tokens
            options |= {"max_tokens": routing.max_tokens, "capacity": round_up(tokens, 4)}
            ids = handle._dispatched_ids()
            got = _Delivery.of(group.dispatch(x, ids, routing.experts, **options))
            return _Delivery(
                got.x[:tokens], *(None if part is None else part[:tokens] for part in got[1:])
            )
        if changed_ids is not None:
            turn.switch()
            routing = _changed_ids.for_dispatch(routing, changed_ids)
        if expands:
            return _Delivery.of(group.redispatch_expanded(x, routing, **options))
        return _Delivery.of(group.redispatch(x, routing, id_type=handle._id_type, **options))


def _require_same(handle: EPHandle, *given: int | None) -> None:
    names = "do_expand", "num_experts", "num_max_tokens_per_rank", "expert_alignment"
    for name, value in zip(names, given, strict=True):
        if value is not None and value != getattr(handle, name):
            raise expertd.ArgumentError(
                f"`{name}` is {value}, and was {getattr(handle, name)} in the handle's dispatch"
            )
