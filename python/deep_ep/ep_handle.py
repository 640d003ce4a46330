"""The handle of an ElasticBuffer's dispatch."""

from __future__ import annotations

import functools

import torch

from deep_ep.events import EventHandle
from expertd import ArgumentError, PackedHandle


class EPHandle:
    """A dispatch's routing, for its combine and for further dispatches that go the same way.

    The counts and their sums are views of what the dispatch writes. `recv_src_metadata`, and the
    copy in `topk_idx`, cost kernels of their own, so they are made when they are first read.
    """

    token_metadata_at_forward = None
    channel_linked_list = None
    _copied_late = False
    """Whether `topk_idx` has been made since the last call with this handle."""

    def __init__(
        self,
        processes: tuple[str, ...],
        routing: PackedHandle,
        num_sms: int,
        id_type: torch.dtype,
        num_recv_tokens: int,
        num_expanded_tokens: int,
        num_recv_tokens_per_expert_list: list[int],
    ) -> None:
        self._processes, self._routing, self._id_type = processes, routing, id_type
        self._filled: EventHandle | None = None
        self.do_expand = routing.layout == "expanded"
        self.num_experts = routing.experts
        self.expert_alignment = routing.alignment
        self.num_max_tokens_per_rank = routing.max_tokens
        self.num_sms = num_sms
        # Both are upper bounds after a dispatch that has not waited for its counts.
        self.num_recv_tokens = num_recv_tokens
        self.num_expanded_tokens = num_expanded_tokens
        self.num_recv_tokens_per_expert_list = num_recv_tokens_per_expert_list

    @functools.cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> torch.Tensor:
        """The running sum of the tokens that have come from each rank."""
        return self._routing.source_ends

    @functools.cached_property
    def psum_num_recv_tokens_per_expert(self) -> torch.Tensor:
        """Where each expert's rows end if expanded, else the running sum of the aligned counts."""
        return self._routing.row_ends if self.do_expand else self._routing.padding_ends

    @functools.cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> torch.Tensor:
        return self._routing.expert_counts

    @functools.cached_property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        """For each id, its token's number among those sent to the id's rank, or -1."""
        return self._routing.sent[:, :, 1]

    @functools.cached_property
    def topk_idx(self) -> torch.Tensor:
        self._copied_late = True
        # The caller may write to it in either mode.
        with torch.inference_mode(False):
            return self._dispatched_ids()

    @functools.cached_property
    def recv_src_metadata(self) -> torch.Tensor:
        """For each token that has come: source * max tokens + its index there, the source, and if
        expanded the row of each id. All else is -1."""
        self._await_dispatch()
        count, ends = self.num_recv_tokens, self._routing.source_ends
        tokens, rows = self._routing.arrivals(count)
        numbers = torch.arange(count, dtype=torch.int32, device=ends.device)
        sources = torch.bucketize(numbers, ends, right=True, out_int32=True)
        table = tokens.new_full((count, 2 + self._routing.topk), -1)
        table[:, 0] = sources * self.num_max_tokens_per_rank + tokens
        table[:, 1] = sources
        if rows is not None:
            table[:, 2:] = rows
        return table.masked_fill_((numbers >= ends[-1])[:, None], -1)

    def _cut_routing(self) -> PackedHandle:
        """The routing for a cached dispatch, whose rows the caller may have made fewer."""
        routing, name = (
            self._routing,
            "num_expanded_tokens" if self.do_expand else "num_recv_tokens",
        )
        rows = getattr(self, name)
        if rows == routing.capacity:
            return routing
        if not 0 <= rows < routing.capacity:
            raise ArgumentError(f"`handle.{name}` is {rows}; the most is {routing.capacity}")
        return routing.cut(rows)

    def _changed_ids(self) -> torch.Tensor | None:
        """Returns `topk_idx` if the caller has had it. The host cannot see every write to it."""
        return self.__dict__.get("topk_idx")

    def _dispatched_ids(self) -> torch.Tensor:
        self._await_dispatch()
        return self._routing.sent[:, :, 0].to(self._id_type, copy=True).contiguous()

    def _await_dispatch(self) -> None:
        if self._filled is not None:
            self._filled.current_stream_wait()
