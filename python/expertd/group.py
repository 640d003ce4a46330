"""The Group. The binding checks the arguments, allocates the outputs and calls the library."""

from __future__ import annotations

import functools
import math
import numbers
import operator
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from expertd import _given_ids, _settings
from expertd._library import native
from expertd._wording import Reword
from expertd.devices import StreamOrder, resolve_device
from expertd.errors import ArgumentError, Error
from expertd.handle import Handle, PackedHandle
from expertd.results import Combined, Counts, ExpandedRows, ExpertRows, Receive, Tally, TokenRows
from expertd.roster import Roster
from expertd.signals import Signals
from expertd.sizes import Layout, Order

if TYPE_CHECKING:
    from expertd._binding import Member

Placement = Literal["auto", "inline", "daemon"]
Policy = Literal["fail", "mask"]
Cast = Literal["fp8", "fp8_pow2", "nvfp4"]
ScaleLayout = Literal["row", "column", "aligned_column", "ue8m0", "tiled"]
Padding = Literal["none", "zero", "zero_all"]

_Self = TypeVar("_Self", bound="Group")
_Handle_co = TypeVar("_Handle_co", bound=Handle, covariant=True)


class Shortcut(Protocol[_Handle_co]):
    """A group's calls in the expert layout for one shape, which run no Python.

    They take the current stream and the free lane, and their results are plain tuples of the usual
    fields. For another shape, and in place of an ArgumentError, they do nothing and return None.
    """

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        experts: int,
        max_tokens: int,
        cast: Cast | None,
        scale_layout: ScaleLayout,
        split: bool,
        /,
    ) -> tuple[Tensor, Tensor | None, Tensor, _Handle_co, Receive | None] | None: ...

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        ids: Tensor,
        weights: Tensor,
        out: Tensor | None,
        split: bool,
        /,
    ) -> tuple[Tensor, None, Receive | None] | None: ...


class Group:
    """One rank of a group. Every rank makes the same operations in the same order on each lane.

    On a GPU an operation is one kernel on `stream`, or on the current stream, and its outputs are
    allocated on the current stream. On the CPU it has ended when the call returns. `lane` defaults
    to the lowest that awaits no receive half, and `sms` to the group's.
    """

    def __init__(
        self,
        peers: dist.ProcessGroup | Roster | str,
        rank: int | None = None,
        ranks: int | None = None,
        *,
        device: torch.device | str | None = None,
        placement: Placement = "auto",
        sms: int = 0,
        slot_bytes: int = 0,
        heap_bytes: int = 0,
        staging_bytes: int = 0,
        timeout: float | None = None,
        watch: bool | None = None,
        pipe_bytes: int = 0,
        pipe_depth: int = 0,
        policy: Policy = "fail",
        regroup: float | None = None,
        rendezvous: str | None = None,
        transport: str | None = None,
        high_throughput_only: bool = False,
        stream_order: StreamOrder | None = None,
        detach: bool = False,
        whole_weights: bool = False,
        hooks: bool = False,
        reword: Reword | None = None,
        initial_ranks: int | None = None,
        node_ranks: int | None = None,
        standby: bool = False,
    ) -> None:
        """Joins, and waits for all ranks. `peers` as a name needs `rank` and `ranks`.

        The options are those of expertd_join_options, but `timeout` and `regroup` are in seconds.
        With `watch`, a failure on the GPU that no call raises within a second ends the process.
        """
        self.device = resolve_device(device)
        if stream_order is not None and getattr(stream_order, "device", None) != self.device:
            raise ArgumentError(f"`stream_order` must be a StreamOrder of {self.device}")
        if hooks and stream_order is None and self.device.type == "cuda":
            raise ArgumentError("on a GPU, `hooks` needs a `stream_order`")
        timeout, watch = _settings.timeout(timeout), _settings.watch(watch, policy == "fail")
        regroup = _settings.regroup(regroup)
        roster = _roster_of(peers, rank, ranks, timeout)
        self.name, self.rank, self.ranks = roster.name, roster.rank, roster.ranks
        window = {
            "ranks": roster.ranks,
            "slot_bytes": slot_bytes,
            "heap_bytes": heap_bytes,
            "pipe_bytes": pipe_bytes,
            "pipe_depth": pipe_depth,
            "high_throughput_only": high_throughput_only,
        }
        joined = native.join(
            *(self.device, os.fsencode(roster.daemon.socket), roster.name, roster.rank, window),
            *(placement, policy, sms, math.ceil((timeout or 0) * 1000)),
            math.ceil(regroup * 1000),
            *(rendezvous or roster.rendezvous, transport, roster.daemon),
            *(stream_order and stream_order._order, watch, reword, detach, whole_weights),
            *(hooks, staging_bytes),
            roster.initial_ranks if initial_ranks is None else initial_ranks,
            roster.node_ranks if node_ranks is None else node_ranks,
            *(standby, self),
        )
        self._member, self.placement, self.placement_reason, self.sms = joined[:4]
        weakref.finalize(self, _close_and_report, self._member)
        self.slot_bytes, self.window_bytes, self.nodes = joined[4:7]
        self.first_local_rank, self.local_ranks, self.transport, self.transport_reason = joined[
            7:11
        ]
        if warning := joined[11]:
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        self.policy = policy
        self.staging_bytes = staging_bytes if self.placement == "daemon" else 0
        self._masked_on_host: Tensor | None = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for the device and leaves. Tensors from `empty` keep the window until they go.

        Any thread or signal handler may call it. A call that is under way then raises.
        """
        native.close(self._member)

    def check(self, lane: int | None = None) -> None:
        """Raises the first failure since the last report, of `lane` if given. It does not wait.

        Where two threads each name a lane, the default is the caller's lane, and otherwise both.
        """
        native.check(self._member, lane)

    def synchronize(self, stream: torch.cuda.Stream | None = None, lane: int | None = None) -> None:
        """Waits for `stream`, or the current one, and then does what `check` does."""
        native.synchronize(self._member, stream, lane)

    def local_experts(self, experts: int) -> range:
        """The experts that this rank holds."""
        return range(*native.local_experts(self.rank, self.ranks, experts))

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """A tensor in the window's heap, where peers and the engine read it in place.

        This is an RPC, and it waits for the device if a tensor has been dropped since the last.
        """
        if not isinstance(dtype, torch.dtype):
            raise ArgumentError(f"`dtype` is {dtype!r}; it must be a torch.dtype")
        try:
            extents = tuple(map(operator.index, shape))
        except TypeError:
            raise ArgumentError(f"`shape` is {shape!r}; it must be a sequence of ints") from None
        if any(extent < 0 for extent in extents):
            raise ArgumentError(f"`shape` is {list(extents)}; no extent can be negative")
        if 0 in extents:
            return torch.empty(extents, dtype=dtype, device=self.device)
        memory = native.allocate(self._member, math.prod(extents) * dtype.itemsize)
        return memory.view(dtype).view(extents)

    def waited_ns(self) -> Tensor:
        """int64 [ranks]: how long operations have waited for each rank, in the stream's order."""
        return native.waited_ns(self._member).clone()

    def barrier(self, *, lane: int | None = None, stream: torch.cuda.Stream | None = None) -> None:
        """An operation that ends once every rank has reached it."""
        native.barrier(self._member, lane, stream)

    def tally(self, ids: Tensor, experts: int, *, stream: torch.cuda.Stream | None = None) -> Tally:
        """Counts this rank's own ids, into parts of one allocation. It involves no peer.

        With `stream`, small tallies also share that allocation with one another, unless captured.
        """
        return native.tally(self._member, ids, experts, stream)

    def count(
        self,
        ids: Tensor,
        experts: int,
        hidden: int,
        *,
        layout: Layout = "token",
        alignment: int = 1,
        max_tokens: int = 0,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> Counts:
        """An operation that tells what a dispatch of `ids` would deliver. The host waits for it."""
        shape = experts, max_tokens, hidden, alignment
        return native.count(self._member, layout, ids, *shape, lane, sms, stream)

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        experts: int,
        *,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        capacity: int | None = None,
        out: Tensor | None = None,
        max_tokens: int = 0,
        alignment: int | None = None,
        tally: tuple[Tensor, Tensor, Tensor] | None = None,
        choose_stream: Callable[[], object] | None = None,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> TokenRows:
        """Sends each token once to each rank that holds any of its experts.

        With `capacity` or `out` the outputs have that many rows. Otherwise the ranks first trade
        counts, the host waits for them, and the outputs fit exactly. All ranks do the same.

        `max_tokens`, unless it is 0, bounds every rank's batch. The policy mask needs it, and has a
        default `capacity` of ranks * max_tokens: counts would not outlast the loss of a rank.

        With `alignment` the handle is a PackedHandle. With `tally` the call fails on all ranks, as
        for an id out of range, unless that is what `tally` gives for `ids`.

        A dispatch that waits for its counts calls `choose_stream` meanwhile, and if that returns
        true it guesses and allocates its outputs at once, on the stream that is then current. If it
        has to allocate them once the counts have come, it calls `choose_stream` again first.
        """
        return native.dispatch(
            self._member, "token", x, ids, experts, max_tokens, weights, scales, cast, scale_layout,
            alignment, "none", capacity, out, tally, choose_stream, lane, sms, stream,
        )  # fmt: skip

    def redispatch(
        self,
        x: Tensor,
        handle: Handle,
        *,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        id_type: torch.dtype | None = None,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> TokenRows:
        """Sends other rows the way that an earlier `dispatch` went. The host waits for nothing.

        With `id_type` the ids are delivered again.
        """
        return native.redispatch(
            self._member, "token", x, handle, weights, scales, cast, scale_layout, "none", id_type,
            lane, sms, stream,
        )  # fmt: skip

    def dispatch_by_expert(
        self,
        x: Tensor,
        ids: Tensor,
        experts: int,
        max_tokens: int,
        *,
        scales: Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        split: bool = False,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> ExpertRows:
        """Delivers each local expert's rows together. No rank sends more than `max_tokens`.

        With `split` the call only sends, and the result's `receive` fills the outputs.
        """
        return native.dispatch_by_expert(
            self._member, x, ids, experts, max_tokens, scales, cast, scale_layout, split, lane, sms,
            stream,
        )  # fmt: skip

    def dispatch_expanded(
        self,
        x: Tensor,
        ids: Tensor,
        experts: int,
        *,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        alignment: int = 1,
        padding: Padding = "none",
        capacity: int | None = None,
        max_tokens: int = 0,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> ExpandedRows:
        """Delivers each local expert's rows together, from the next multiple of `alignment` on.

        `padding` says which unused rows are cleared. `capacity` is as in `dispatch`, and includes
        the padding. `max_tokens`, unless it is 0, bounds every rank's batch.
        """
        return native.dispatch(
            self._member, "expanded", x, ids, experts, max_tokens, weights, scales, cast,
            scale_layout, alignment, padding, capacity, None, None, None, lane, sms, stream,
        )  # fmt: skip

    def redispatch_expanded(
        self,
        x: Tensor,
        handle: PackedHandle,
        *,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        cast: Cast | None = None,
        scale_layout: ScaleLayout = "row",
        padding: Padding = "none",
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> ExpandedRows:
        """Sends other rows the way that `dispatch_expanded` went. The host waits for nothing."""
        return native.redispatch(
            self._member, "expanded", x, handle, weights, scales, cast, scale_layout, padding, None,
            lane, sms, stream,
        )  # fmt: skip

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        *,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        biases: Sequence[Tensor] = (),
        row_weights: Tensor | None = None,
        out: Tensor | None = None,
        order: Order = "biases_last",
        signals: Signals | None = None,
        split: bool = False,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> Combined:
        """Returns the rows of `x`, laid out as the dispatch delivered them, and sums each token's.

        `weights` are the tokens' own, [tokens, topk]. Up to two `biases` are added. In the token
        layout, `row_weights` are [rows, topk] values that travel back too and are summed; in the
        expanded layout they are [rows], and each id gets its row's. `order` is an expertd_sum.

        In the expert layout, `ids` name the experts that `weights` belong to: any of those that
        the token was dispatched to, in any order, or -1. The result has a row for each of theirs.
        With `signals` a kernel on another stream may still be writing `x`.
        """
        got = native.combine(
            self._member, x, handle, ids, weights, biases, row_weights, out, order, signals, split,
            lane, sms, stream,
        )  # fmt: skip
        if not isinstance(got, int):
            return got
        assert ids is not None
        run = functools.partial(
            self.combine, x, handle, order=order, signals=signals, lane=lane, sms=sms
        )
        return _given_ids.combine(
            self, run, got, x, handle, ids, weights, biases, out, split, stream
        )

    def shortcut(
        self,
        hidden: int,
        experts: int,
        topk: int,
        max_tokens: int,
        *,
        order: Order = "biases_last",
        sms: int = 0,
        handle_type: type[Handle] = Handle,
    ) -> Shortcut[Any]:
        """For a caller that repeats `dispatch_by_expert` and `combine`. Keep the group too.

        Its handles are of the class `handle_type`, whose `__init__` is not called.
        """
        shape = hidden, experts, topk, max_tokens
        return native.shortcut(self._member, *shape, order, sms, handle_type)

    def send(
        self,
        tensor: Tensor,
        peer: int,
        *,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """Sends up to the group's `pipe_bytes` to one rank, which receives in the order sent.

        It waits only if `pipe_depth` earlier messages to that rank have not been received.
        """
        native.send(self._member, tensor, peer, lane, sms, stream)

    def receive(
        self,
        tensor: Tensor,
        peer: int,
        *,
        lane: int | None = None,
        sms: int = 0,
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        """Fills `tensor` with the next message from `peer`, which must have as many bytes."""
        native.receive(self._member, tensor, peer, lane, sms, stream)

    def masked(self) -> Tensor:
        """int32 [ranks], in the current stream's order: 1 for each rank that this one goes without.

        A rank's own entry tells that it can run nothing until it has been in a `reset`.
        """
        seen, was_refused = native.masked(self._member)
        if was_refused:
            self._note_masked(self.rank)
        return seen.clone() if self._masked_on_host is None else seen | self._masked_on_host

    def mask(self, rank: int) -> None:
        """Makes the whole group go on without `rank`, until a `reset` in which that takes part."""
        native.mask(self._member, rank)
        self._note_masked(rank)

    def waiting(self) -> int:
        """How many ranks wait for a `reset`, as replacements or as its callers. It costs no RPC."""
        return native.waiting(self._member)

    def reset(self, wait: float = 0) -> None:
        """Collective among the living: realigns them, and admits those that wait.

        It waits for the device, and up to `wait` seconds for masked ranks to call it too. Graphs
        and tensors stay valid. Receive halves and failures not yet raised are forgotten.
        """
        native.reset(self._member, self._before_reset(wait))

    def admit(self, ranks: Iterable[int], wait: float = 0) -> None:
        """A `reset` that, of the ranks that the group goes without, waits for and admits only
        these. Any others that wait go on waiting."""
        wanted = tuple(ranks) if isinstance(ranks, Iterable) else None
        if wanted is None or any(rank not in range(self.ranks) for rank in wanted):
            raise ArgumentError(f"`ranks` is {ranks!r}; it must hold ranks below {self.ranks}")
        native.admit(self._member, tuple(set(wanted)), self._before_reset(wait))

    def _before_reset(self, wait: float) -> int:
        """Returns `wait` in milliseconds."""
        if not isinstance(wait, numbers.Real) or not 0 <= wait < 2**53:
            raise ArgumentError(f"`wait` is {wait!r}; it must be 0 or more seconds")
        if self._masked_on_host is not None:
            self._masked_on_host.zero_()
        return math.ceil(wait * 1000)

    def _note_masked(self, rank: int) -> None:
        """Kernels learn of a mask only in their next operation."""
        if self._masked_on_host is None:
            with torch.inference_mode(False):
                self._masked_on_host = torch.zeros(self.ranks, device=self.device).int()
        self._masked_on_host[rank] = 1


def _roster_of(
    peers: dist.ProcessGroup | Roster | str,
    rank: int | None,
    ranks: int | None,
    timeout: float | None,
) -> Roster:
    if isinstance(peers, str):
        if rank is None or ranks is None:
            raise ArgumentError("a group that is given by name needs `rank` and `ranks`")
        return Roster.named(peers, rank, ranks, timeout=timeout)
    if rank is not None or ranks is not None:
        raise ArgumentError("`rank` and `ranks` go only with a group that is given by name")
    if isinstance(peers, Roster):
        return peers
    if not hasattr(peers, "size"):
        raise ArgumentError(f"`peers` is {peers!r}; it must be a process group, a Roster or a name")
    return Roster.over(peers, timeout=timeout)


def _close_and_report(member: Member) -> None:
    """For a finalizer, which has nobody to raise to."""
    try:
        native.close(member)
    except Error as error:
        print(f"expertd: {error}", file=sys.stderr)
