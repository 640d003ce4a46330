"""A Buffer's low-latency calls, which use the expert layout."""

from __future__ import annotations

from collections.abc import Callable

import torch

import expertd
from deep_ep import _nvfp4
from deep_ep._base import BufferBase, Rows, require_even
from deep_ep._handles import DecodeHandle
from deep_ep._statistics import Statistics
from deep_ep._streams import Gpu
from deep_ep._windows import Route
from deep_ep.events import EventHandle, EventOverlap
from expertd._payload import Cast, ScaleLayout
from expertd._tensors import address, describe_ids
from expertd.results import Receive

Hook = Callable[[], None]


class DecodeCalls(BufferBase):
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
        self._check_decode(async_finish, return_recv_hook)
        if use_fp8 and use_ue8m0 and not round_scale:
            raise expertd.ArgumentError("`use_ue8m0` needs `round_scale`")
        max_tokens, stats = num_max_dispatch_tokens_per_rank, cumulative_local_expert_recv_stats
        waits, statistics = dispatch_wait_recv_cost_stats, None
        cast: Cast | None = ("fp8_pow2" if round_scale else "fp8") if use_fp8 else None
        scale_layout: ScaleLayout = "ue8m0" if use_fp8 and use_ue8m0 else "column"
        global_scale = None
        if use_nvfp4:
            global_scale = _nvfp4.global_scale(x_global_scale, use_fp8)
            cast, scale_layout = "nvfp4", "tiled"
        with self._lock:
            group, gpu, arenas = self._route(x, topk_idx, num_experts, max_tokens, cast is not None)
            arena = arenas.next() if arenas else None
            stream = gpu.fork() if async_finish and gpu else None
            if stats is not None or waits is not None:
                local, device = (num_experts // self.group_size,), group.device
                address("cumulative_local_expert_recv_stats", stats, torch.int32, local, device)
                address("dispatch_wait_recv_cost_stats", waits, torch.int64, (group.ranks,), device)
                statistics = Statistics(group, gpu, stream, waits, stats)
            form = group._expert_forms.of(
                x, topk_idx, global_scale, num_experts, max_tokens, cast, scale_layout
            )
            sms, empty = self._decode_sms(gpu), arena.empty if arena else None
            got = group._dispatch_by_expert(
                form, x, global_scale, topk_idx, return_recv_hook, None, sms, stream, empty
            )
            out, scales, counts, routing, receive, _ = got
            if arenas and arena:
                arenas.advance()
                arena.hold_for(receive)
            handle = DecodeHandle(group, routing, arena)
            if statistics:
                receive = statistics.after(receive, counts)
            held = x, topk_idx, global_scale, got, statistics
            event = _event_holding(stream, held) if async_finish else EventOverlap()
            hook = receive and self._hook(gpu, receive)
        if use_nvfp4 and scales is not None:
            out, scales = _nvfp4.with_experts_last(out, scales)
        received = out if scales is None else (out, scales)
        return received, counts, handle, event, hook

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
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum, event and hook. The routing is the dispatch's."""
        self._check_decode(async_finish, return_recv_hook)
        if use_logfmt:
            raise NotImplementedError("`use_logfmt` is not supported: rows return as BF16")
        waits, statistics = combine_wait_recv_cost_stats, None
        with self._lock:
            handle = self._own(handle, DecodeHandle, "low_latency_dispatch")
            group, routing, arena = handle.group, handle.routing, handle.arena
            if arena:
                handle.require_fresh()
            if topk_idx.shape != (routing.form.tokens, routing.form.shape.topk):
                raise expertd.ArgumentError("`topk_idx` must be the one that was dispatched")
            if zero_copy:
                if handle.combine_buffer is None:
                    raise expertd.ArgumentError(
                        "`zero_copy` needs get_next_low_latency_combine_buffer(handle) first"
                    )
                x = handle.combine_buffer
            gpu = self._gpus[group.device]
            stream = gpu.fork() if async_finish and gpu else None
            if waits is not None:
                ranks = (group.ranks,)
                address("combine_wait_recv_cost_stats", waits, torch.int64, ranks, group.device)
                statistics = Statistics(group, gpu, stream, waits)
            sms = self._decode_sms(gpu)
            sums = group._combine(
                x, routing, topk_weights, out, return_recv_hook, None, sms, stream
            )
            out, receive, _ = sums
            if arena:
                arena.hold_for(receive)
            if statistics:
                receive = statistics.after(receive)
            held = x, topk_weights, routing, sums, statistics
            event = _event_holding(stream, held) if async_finish else EventOverlap()
            # Callers keep a handle for each layer, which must not keep this much memory each.
            handle.combine_buffer = None
            return out, event, receive and self._hook(gpu, receive)

    def get_next_low_latency_combine_buffer(self, handle: DecodeHandle) -> torch.Tensor:
        """The rows that the handle's next `zero_copy` combine sends, for the caller to fill."""
        handle = self._own(handle, DecodeHandle, "low_latency_dispatch")
        handle.require_fresh()
        shape = handle.routing.local_experts, handle.routing.capacity, handle.hidden
        if handle.combine_buffer is None and handle.arena:
            handle.combine_buffer = handle.arena.combine_buffer(shape)
        if handle.combine_buffer is None:
            device = handle.group.device
            handle.combine_buffer = torch.empty(shape, dtype=torch.bfloat16, device=device)
        # Another object, since callers empty the tensors that they are done with in place.
        return handle.combine_buffer.detach()

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Queues nothing: expertd's flags only count up, so no call leaves a window dirty."""
        self._check_decode(False, False)

    def _check_decode(self, async_finish: bool, return_recv_hook: bool) -> None:
        if not self.low_latency_mode:
            raise expertd.ArgumentError("low-latency calls need a Buffer with `low_latency_mode`")
        if async_finish and return_recv_hook:
            raise expertd.ArgumentError("give `async_finish` or `return_recv_hook`, not both")

    def _route(
        self, x: torch.Tensor, ids: torch.Tensor, experts: int, max_tokens: int, casts: bool
    ) -> Route:
        device, rows, choices = x.device, x.shape, ids.shape
        if len(rows) != 2 or len(choices) != 2:
            raise expertd.ArgumentError(
                "`x` must be [tokens, hidden], and `topk_idx` [tokens, topk]"
            )
        shape = device, rows[1], experts, choices[1], max_tokens
        if route := self._routes.get(shape):
            return route
        windows = self._windows
        require_even(experts, self.group_size)
        describe_ids(ids, device)
        return windows.for_decode(*shape, casts, self._decode_sms(self._gpus[device]))

    def _decode_sms(self, gpu: Gpu | None) -> int:
        if gpu is None:
            return 0
        if not self._num_sms_was_set:
            return gpu.decode_sms
        return (self.num_sms or 1) if self.num_sms < gpu.most_sms else gpu.most_sms

    def _hook(self, gpu: Gpu | None, receive: Receive) -> Hook:
        """The receive half runs on the stream that sent, and the hook's own stream waits for it."""
        sender = None if gpu is None else gpu.order.stream

        def hook() -> None:
            with self._lock:
                if gpu is None:
                    receive()
                    return
                gpu.order.follow(sender)
                receive(sender)
                gpu.order.follow(None)

        return hook


def _event_holding(stream: torch.cuda.Stream | None, held: tuple[object, ...]) -> EventOverlap:
    """An asynchronous call's event keeps its tensors alive. Recording the stream on them will not
    do, since a capture would never reuse their memory."""
    return EventOverlap(EventHandle(stream), held)
