"""A Buffer's low-latency calls, which use the expert layout."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch

import expertd
from deep_ep import _nvfp4, _overlap
from deep_ep._arguments import Rows, refusal, refuse_wrong_types, require, require_even
from deep_ep._base import Calls
from deep_ep._handles import DecodeHandle, Shape
from deep_ep._sizes import MAX_TOKENS, DecodeShape
from deep_ep._statistics import Statistics
from deep_ep._streams import Gpu
from deep_ep._windows import Route
from deep_ep.events import EventHandle, EventOverlap
from expertd.group import Cast, ScaleLayout
from expertd.results import Receive

Hook = Callable[[], None]

# It makes an instance without running Python. An EventOverlap's fields default to None.
_blank = object.__new__


class DecodeCalls(Calls):
    _latest: expertd.Shortcut[DecodeHandle] | None = None
    """Of the last dispatch that had no rare option. A model's layers repeat its shape.

    The host bounds such calls, so they run as little Python as they can. Each is one step of the
    library's, which needs no lock of ours.
    """

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
    ) -> tuple[Rows, torch.Tensor, DecodeHandle, EventOverlap, Hook | None]:
        """Returns rows by expert (with FP8, and column-major scales), counts, handle, event, hook.

        With `return_recv_hook` the call only sends, and the hook fills the outputs. With
        `use_nvfp4` rows and scales are as FlashInfer's masked grouped product takes them.
        """
        cast: Cast | None = ("fp8_pow2" if round_scale else "fp8") if use_fp8 else None
        scale_layout: ScaleLayout = "ue8m0" if use_ue8m0 and use_fp8 else "column"
        max_tokens, stats = num_max_dispatch_tokens_per_rank, cumulative_local_expert_recv_stats
        waits = dispatch_wait_recv_cost_stats
        plain = stats is None and waits is None and not async_finish and not use_nvfp4
        if plain and (latest := self._latest) is not None:
            sent = latest.dispatch(
                x, topk_idx, num_experts, max_tokens, cast, scale_layout, return_recv_hook
            )
            if sent is not None:
                out, scales, counts, handle, receive = sent
                handle.processes, handle.combine_buffer = self._processes, None
                rows = out if scales is None else (out, scales)
                return rows, counts, handle, _blank(EventOverlap), receive
        if use_fp8 and use_ue8m0 and not round_scale:
            raise expertd.ArgumentError("`use_ue8m0` needs `round_scale`")
        statistics, global_scale = None, None
        if use_nvfp4:
            global_scale = _nvfp4.global_scale(x_global_scale, use_fp8)
            cast, scale_layout = "nvfp4", "tiled"
        with self._lock:
            try:
                shape = x.device, x.shape[1], num_experts, topk_idx.shape[1], max_tokens
                route = self._routes.get(shape)
            except (AttributeError, TypeError, IndexError):
                route = None
            if route is None:
                refuse_wrong_types(locals())
                if x.dim() != 2 or topk_idx.dim() != 2:
                    raise expertd.ArgumentError(
                        "`x` must be [tokens, hidden], and `topk_idx` [tokens, topk]"
                    )
                route = self._new_route(shape)
            group, gpu, splits = route
            sms = gpu.decode_sms if gpu else 0
            stream = _fork(gpu, return_recv_hook) if async_finish else None
            if stats is not None or waits is not None:
                refuse_wrong_types(locals())
                local, device = (num_experts // self.group_size,), group.device
                require("cumulative_local_expert_recv_stats", stats, torch.int32, local, device)
                require("dispatch_wait_recv_cost_stats", waits, torch.int64, (group.ranks,), device)
                statistics = Statistics(group, gpu, stream, waits, stats)
            out, scales, counts, routing, receive = got = group.dispatch_by_expert(
                x,
                topk_idx,
                num_experts,
                max_tokens,
                scales=global_scale,
                cast=cast,
                scale_layout=scale_layout,
                split=splits and return_recv_hook,
                sms=sms,
                stream=stream,
            )
            if plain and splits:
                self._latest = group.shortcut(
                    *shape[1:], order=self._order, sms=sms, handle_type=DecodeHandle
                )
            if statistics:
                receive = statistics.after(receive, counts)
            if async_finish:
                event = _event_holding(stream, x, topk_idx, global_scale, got, statistics)
            else:
                event = EventOverlap()
            if return_recv_hook and (statistics or not splits):
                receive = self._hook(gpu, receive)
        if use_nvfp4 and scales is not None:
            out, scales = _nvfp4.with_experts_last(out, scales)
        handle = DecodeHandle.of(routing)
        handle.processes, handle.combine_buffer = self._processes, None
        return out if scales is None else (out, scales), counts, handle, event, receive

    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: DecodeHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        overlap: bool = False,
        packed_recv_count: torch.Tensor | None = None,
        comp_signal: torch.Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int | None = None,
        src_signals: torch.Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum, event and hook.

        `topk_idx` says which of the dispatched experts count, and in what order. The result has a
        row for each of its rows. With `overlap` the down product may still be writing `x` on
        another stream, and the arguments that follow say how it signals its rows.
        """
        if use_logfmt:
            raise NotImplementedError("`use_logfmt` is not supported: rows return as BF16")
        if topk_idx is None or topk_weights is None:
            raise expertd.ArgumentError("`topk_idx` and `topk_weights` cannot be None")
        waits = combine_wait_recv_cost_stats
        if (
            waits is None
            and not (zero_copy or async_finish or overlap)
            and type(handle) is DecodeHandle
            and handle.processes is self._processes
            and (latest := self._latest) is not None
        ):
            sent = latest.combine(x, handle, topk_idx, topk_weights, out, return_recv_hook)
            if sent is not None:
                handle.combine_buffer = None
                return sent[0], _blank(EventOverlap), sent[2]
        statistics = None
        with self._lock:
            self._own(handle, DecodeHandle, "low_latency_dispatch")
            if zero_copy:
                if handle.combine_buffer is None:
                    raise expertd.ArgumentError(
                        "`zero_copy` needs get_next_low_latency_combine_buffer(handle) first"
                    )
                x = handle.combine_buffer
            try:
                # The dispatch may have had another hidden size, and another Buffer.
                hidden = x.shape[2]
            except (AttributeError, IndexError):
                refuse_wrong_types(locals())
                raise refusal("x", x, "[local experts, ranks * most tokens, hidden]") from None
            shape = handle.memory.device, hidden, handle.experts, handle.topk, handle.max_tokens
            group, gpu, splits = self._routes.get(shape) or self._new_route(shape)
            signals = None
            if overlap:
                signals = _overlap.signals_for(
                    handle,
                    gpu,
                    packed_recv_count=packed_recv_count,
                    comp_signal=comp_signal,
                    block_m=block_m,
                    threshold=threshold,
                    num_sms=num_sms,
                    src_signals=src_signals,
                    src_signal_expect_value=src_signal_expect_value,
                )
            stream = _fork(gpu, return_recv_hook, overlap) if async_finish else None
            if waits is not None:
                refuse_wrong_types(locals())
                ranks = (group.ranks,)
                require("combine_wait_recv_cost_stats", waits, torch.int64, ranks, group.device)
                statistics = Statistics(group, gpu, stream, waits)
            out, _, receive = got = group.combine(
                x,
                handle,
                ids=topk_idx,
                weights=topk_weights,
                out=out,
                order=self._order,
                signals=signals,
                split=splits and return_recv_hook,
                sms=gpu.decode_sms if gpu else 0,
                stream=stream,
            )
            if statistics:
                receive = statistics.after(receive)
            inputs = x, topk_idx, topk_weights, handle, signals
            if async_finish:
                event = _event_holding(stream, *inputs, got, statistics)
            else:
                event = EventOverlap()
            # Callers keep a handle for each layer, which must not keep this much memory each.
            handle.combine_buffer = None
            if return_recv_hook and (statistics or not splits):
                receive = self._hook(gpu, receive, *inputs)
        return out, event, receive

    def get_next_low_latency_combine_buffer(self, handle: DecodeHandle) -> torch.Tensor:
        """The rows that the handle's next `zero_copy` combine sends, for the caller to fill."""
        self._own(handle, DecodeHandle, "low_latency_dispatch")
        if handle.combine_buffer is None:
            shape = handle.local_experts, handle.capacity, handle.hidden
            handle.combine_buffer = handle.memory.new_empty(shape, dtype=torch.bfloat16)
        # Another object, since callers empty the tensors that they are done with in place.
        return handle.combine_buffer.detach()

    def _new_route(self, shape: Shape) -> Route:
        """Chooses for a shape that is not in `_routes`, or refuses it."""
        raise NotImplementedError

    def _checked(self, shape: Shape) -> DecodeShape:
        decode = DecodeShape(self.group_size, *map(operator.index, shape[1:]))
        require_even(decode.experts, self.group_size)
        if not 1 <= decode.max_tokens <= MAX_TOKENS:
            raise expertd.ArgumentError(
                f"`num_max_dispatch_tokens_per_rank` is {decode.max_tokens}; it must be from 1 to "
                f"{MAX_TOKENS}"
            )
        return decode

    def _hook(self, gpu: Gpu | None, receive: Receive | None, *inputs: object) -> Hook:
        """For a call whose receive half is not all of its hook. It runs on the stream that sent.

        A call that went in rounds has no such half, and leaves its hook only the wait. Until
        then the hook keeps its `inputs`, whose memory the stream that made them would reuse.
        """
        held = list(inputs)
        sender = None if gpu is None else gpu.order.current_stream()

        def hook() -> None:
            with self._lock:
                if gpu is not None:
                    gpu.order.follow(sender)
                if receive is not None:
                    receive(sender)
                if gpu is not None:
                    gpu.order.follow()
                held.clear()

        return hook


def _fork(
    gpu: Gpu | None, return_recv_hook: bool, overlap: bool = False
) -> torch.cuda.Stream | None:
    """The stream of a call with `async_finish`."""
    if return_recv_hook:
        raise expertd.ArgumentError("give `async_finish` or `return_recv_hook`, not both")
    if gpu is None:
        return None
    stream = gpu.order.side_stream
    if overlap:
        # The stream of the Buffer's last call has the down product by now, which a fork would wait
        # for. The call finds its own place in the order.
        stream.wait_stream(gpu.order.current_stream())
    else:
        gpu.order.fork(stream)
    return stream


def _event_holding(stream: torch.cuda.Stream | None, *held: object) -> EventOverlap:
    """An asynchronous call's event keeps its tensors alive. Recording the stream on them will not
    do, since a capture would never reuse their memory."""
    return EventOverlap(EventHandle(stream), held)
