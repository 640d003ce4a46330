"""A Buffer's low-latency calls, which use the expert layout."""

from __future__ import annotations

from collections.abc import Callable

import torch

import expertd
from deep_ep import _nvfp4, _wording
from deep_ep._base import BufferBase, Rows, require_even
from deep_ep._handles import DecodeHandle
from deep_ep._sizes import MOST_TOKENS, DecodeShape
from deep_ep._statistics import Statistics
from deep_ep._streams import Gpu
from deep_ep._windows import Route
from deep_ep.events import EventHandle, EventOverlap
from expertd._payload import Cast, ScaleLayout
from expertd._tensors import address, refusal
from expertd.results import HandleForm, Receive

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
            casts = cast is not None
            group, gpu, arenas, splits = self._route(x, topk_idx, num_experts, max_tokens, casts)
            arena = arenas.next() if arenas else None
            stream = gpu.fork() if async_finish and gpu else None
            if stats is not None or waits is not None:
                local, device = (num_experts // self.group_size,), group.device
                address("cumulative_local_expert_recv_stats", stats, torch.int32, local, device)
                address("dispatch_wait_recv_cost_stats", waits, torch.int64, (group.ranks,), device)
                statistics = Statistics(group, gpu, stream, waits, stats)
            try:
                form = group._expert_forms.of(
                    x, topk_idx, global_scale, num_experts, max_tokens, cast, scale_layout
                )
            except expertd.ArgumentError as error:
                raise _wording.renamed(error, _wording.DECODE_MAXIMUM) from None
            sms, empty = gpu.decode_sms if gpu else 0, arena.empty if arena else None
            got = group._dispatch_by_expert(
                form,
                x,
                global_scale,
                topk_idx,
                splits and return_recv_hook,
                None,
                sms,
                stream,
                empty,
            )
            out, scales, counts, routing, receive, _ = got
            if arenas and arena:
                arenas.advance()
                arena.hold_for(receive)
            handle = DecodeHandle(group, self._processes, routing, arena)
            if statistics:
                receive = statistics.after(receive, counts)
            held = x, topk_idx, global_scale, got, statistics
            event = _event_holding(stream, held) if async_finish else EventOverlap()
            hook = self._hook(gpu, receive) if return_recv_hook else None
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
        """Returns each token's weighted sum, event and hook.

        `topk_idx` says which of the dispatched experts count, and in what order. The result has a
        row for each of its rows.
        """
        self._check_decode(async_finish, return_recv_hook)
        if use_logfmt:
            raise NotImplementedError("`use_logfmt` is not supported: rows return as BF16")
        waits, statistics = combine_wait_recv_cost_stats, None
        ids, weights = topk_idx, topk_weights
        receive: Receive | None
        with self._lock:
            handle = self._own(handle, DecodeHandle, "low_latency_dispatch")
            routing, arena = handle.routing, handle.arena
            if arena:
                handle.require_fresh()
            if zero_copy:
                if handle.combine_buffer is None:
                    raise expertd.ArgumentError(
                        "`zero_copy` needs get_next_low_latency_combine_buffer(handle) first"
                    )
                x = handle.combine_buffer
            group, gpu, _, splits = self._route_back(x, routing.form)
            stream = gpu.fork() if async_finish and gpu else None
            if waits is not None:
                ranks = (group.ranks,)
                address("combine_wait_recv_cost_stats", waits, torch.int64, ranks, group.device)
                statistics = Statistics(group, gpu, stream, waits)
            sms, split = gpu.decode_sms if gpu else 0, splits and return_recv_hook
            try:
                sums = group._combine(
                    x, routing, weights, out, split, None, sms, stream, order=self._sum, ids=ids
                )
            except expertd.ArgumentError as error:
                raise _wording.renamed(error, _wording.DECODE_MAXIMUM) from None
            out, receive, _ = sums
            if arena:
                arena.hold_for(receive)
            if statistics:
                receive = statistics.after(receive)
            held = x, ids, weights, routing, sums, statistics
            event = _event_holding(stream, held) if async_finish else EventOverlap()
            # Callers keep a handle for each layer, which must not keep this much memory each.
            handle.combine_buffer = None
            return out, event, self._hook(gpu, receive) if return_recv_hook else None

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
        return self._new_route(*shape, casts)

    def _route_back(self, x: torch.Tensor, form: HandleForm) -> Route:
        """The dispatch may have had another hidden size, and another Buffer."""
        rows = x.shape
        if len(rows) != 3:
            raise refusal("x", x, "[local experts, ranks * most tokens, hidden]")
        _, _, _, experts, topk, max_tokens, _ = form.shape
        shape = form.device, rows[2], experts, topk, max_tokens
        return self._routes.get(shape) or self._new_route(*shape, False)

    def _new_route(
        self,
        device: torch.device,
        hidden: int,
        experts: int,
        topk: int,
        max_tokens: int,
        casts: bool,
    ) -> Route:
        windows, gpu = self._windows, self._gpus[device]
        require_even(experts, self.group_size)
        if not 1 <= max_tokens <= MOST_TOKENS:
            raise expertd.ArgumentError(
                f"`num_max_dispatch_tokens_per_rank` is {max_tokens}; it must be from 1 to "
                f"{MOST_TOKENS}"
            )
        shape = DecodeShape(self.group_size, hidden, int(experts), topk, int(max_tokens))
        return windows.for_decode(device, shape, casts, gpu.decode_sms if gpu else 0)

    def _hook(self, gpu: Gpu | None, receive: Receive | None) -> Hook:
        """The receive half runs on the stream that sent, and the hook's own stream waits for it.

        A call that went in rounds has no such half, and leaves its hook only the wait.
        """
        half = receive or _nothing
        sender = None if gpu is None else gpu.order.stream

        def hook() -> None:
            with self._lock:
                if gpu is None:
                    half()
                    return
                gpu.order.follow(sender)
                half(sender)
                gpu.order.follow(None)

        return hook


def _nothing(stream: torch.cuda.Stream | None = None) -> None:
    """The receive half of a call that was not split."""


def _event_holding(stream: torch.cuda.Stream | None, held: tuple[object, ...]) -> EventOverlap:
    """An asynchronous call's event keeps its tensors alive. Recording the stream on them will not
    do, since a capture would never reuse their memory."""
    return EventOverlap(EventHandle(stream), held)
