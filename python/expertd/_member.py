"""The part of a group that moves no rows: its life, its lanes and its errors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from expertd import _cuda, _settings
from expertd import _library as c
from expertd._membership import Membership, Placement, Policy, Terms
from expertd._tensors import empty_on
from expertd.errors import ArgumentError, Error
from expertd.results import Handle, Receive
from expertd.roster import Roster

_Self = TypeVar("_Self", bound="Member")


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self.order = _cuda.StreamOrder(device.index) if device.type == "cuda" else None
        self.awaits_receive = False


class ReceiveHalf:
    __slots__ = ("_buffers", "_member", "_resets", "_submit")

    def __init__(self, member: Member, submit: Receive, buffers: tuple[object, ...]) -> None:
        self._member, self._resets = member, member._resets
        self._submit: Receive | None = submit
        self._buffers = buffers

    def is_due(self) -> bool:
        return self._submit is not None and self._resets == self._member._resets

    def __call__(self, stream: torch.cuda.Stream | None = None) -> None:
        submit, self._submit = self._submit, None
        if submit is None:
            raise Error("the receive half of this call has run already")
        if self._resets != self._member._resets:
            raise Error("the group has been reset since the send half of this call")
        submit(stream)


def resolve_device(device: torch.device | str | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ArgumentError(f"`device` is {device}; it must be the CPU or an available CUDA GPU")
    index: int | None = device.index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


class Member:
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
        rendezvous: str | None = None,
        transport: str | None = None,
    ) -> None:
        """Joins, and waits for all ranks. `peers` as a name needs `rank` and `ranks`.

        The options are those of expertd_join_options, but `timeout` is in seconds. With
        `watch`, a failure on the GPU that no call raises within a second ends the process.
        """
        self.device = resolve_device(device)
        timeout, watch = _settings.timeout(timeout), _settings.watch(watch, policy == "fail")
        if isinstance(peers, str):
            if rank is None or ranks is None:
                raise ArgumentError("a group that is given by name needs `rank` and `ranks`")
            roster = Roster.named(peers, rank, ranks, timeout=timeout)
        elif rank is not None or ranks is not None:
            raise ArgumentError("`rank` and `ranks` go only with a group that is given by name")
        else:
            roster = peers if isinstance(peers, Roster) else Roster.over(peers, timeout=timeout)
        terms = Terms(
            *(placement, policy, sms, slot_bytes, heap_bytes, staging_bytes, pipe_bytes),
            *(pipe_depth, timeout, rendezvous or roster.rendezvous, transport),
        )
        membership = Membership(roster, self.device, terms)
        weakref.finalize(self, membership.close_and_report)
        info = membership.info
        self.name, self.rank, self.ranks = roster.name, roster.rank, roster.ranks
        self.placement, self.policy, self.sms = membership.placement, policy, info.sms
        self.slot_bytes, self.window_bytes = info.slot_bytes, info.window_bytes
        self.staging_bytes = staging_bytes if self.placement == "daemon" else 0
        self.nodes, self.local_ranks = info.nodes, info.local_ranks
        self.first_local_rank = info.first_local_rank
        self.placement_reason, self.transport, self.transport_reason = (
            ctypes.string_at(text).decode()
            for text in (info.placement_reason, info.transport, info.transport_reason)
        )
        self._masks = policy == "mask"
        self._resets = 0
        self._membership = membership
        self._library = c.load()
        self._on_gpu = self.device.type == "cuda"
        self._empty = empty_on(self.device)
        self._lanes = [_Lane(self.device) for _ in range(c.LANES)]
        if watch and self._on_gpu:
            membership.watcher.start()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for the device and leaves. Tensors from `empty` keep the window until they go."""
        with self._all_lanes():
            self._membership.close()

    def local_experts(self, experts: int) -> range:
        """The experts that this rank holds."""
        return c.local_experts(experts, self.rank, self.ranks)

    def empty(self, shape: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """A tensor in the window's heap, where peers and the engine read it in place.

        This is an RPC, and it waits for the device if a tensor has been dropped since the last.
        """
        self._require_open()
        if any(extent < 0 for extent in shape):
            raise ArgumentError(f"`shape` is {list(shape)}; no extent can be negative")
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return torch.empty(tuple(shape), dtype=dtype, device=self.device)
        return self._membership.allocate(size).view(dtype).view(tuple(shape))

    def waited_ns(self) -> torch.Tensor:
        """int64 [ranks]: how long operations have waited for each rank, in the stream's order."""
        self._require_open()
        return self._membership.waited_ns()

    def barrier(self, *, lane: int | None = None, stream: torch.cuda.Stream | None = None) -> None:
        """An operation that ends once every rank has reached it."""
        self._submit(self._library.expertd_barrier, b"", b"", self._pick(lane), c.BOTH, 0, stream)

    def check(self) -> None:
        """Raises the first failure since the last report. It does not wait."""
        if self._membership.closed:
            self._require_open()
        self._membership.watcher.check()

    def synchronize(self, stream: torch.cuda.Stream | None = None) -> None:
        """Waits for `stream`, or the current one, and then does what `check` does."""
        self._require_open()
        raw = ctypes.c_void_p(self._raw_stream(stream))
        self._membership.watcher.ask(self._library.expertd_quiet, raw)

    @contextlib.contextmanager
    def _all_lanes(self) -> Iterator[None]:
        with contextlib.ExitStack() as locks:
            for lane in self._lanes:
                locks.enter_context(lane.lock)
            yield

    def _share_order(self, order: _cuda.StreamOrder) -> None:
        """For an owner that serialises its calls, and orders both lanes with other work."""
        for lane in self._lanes:
            lane.order = order

    def _new_missing(self) -> torch.Tensor | None:
        return self._empty()((self.ranks,), (1,), torch.int32) if self._masks else None

    def _require_open(self) -> None:
        if self._membership.closed:
            raise Error(f'group "{self.name}" is closed')

    def _require_here(self, handle: Handle) -> None:
        if handle.form.device != self.device:
            raise ArgumentError(f"`handle` is on {handle.form.device}, not on {self.device}")

    def _raw_stream(self, stream: torch.cuda.Stream | None) -> int:
        if not self._on_gpu:
            return 0
        return _cuda.raw_stream(self.device.index) if stream is None else stream.cuda_stream

    def _pick(self, lane: int | None) -> int:
        """The default depends on no count of calls, so a graph and eager peers agree on it."""
        if lane is None:
            return 1 if self._lanes[0].awaits_receive else 0
        if lane not in (0, 1):
            raise ArgumentError(f"`lane` is {lane}; it must be 0 or 1")
        return lane

    def _submit(
        self,
        call: Callable[..., int],
        head: bytes,
        body: bytes,
        number: int,
        phase: int,
        sms: int,
        stream: torch.cuda.Stream | None,
        checks: bool = True,
    ) -> None:
        """Queues a command. With `checks`, on the CPU it also raises its failure."""
        lane, membership = self._lanes[number], self._membership
        with lane.lock:
            if membership.closed:
                self._require_open()
            if lane.awaits_receive and phase != c.RECEIVE:
                raise Error(
                    f"lane {number} waits for the receive half of a split call; each of the two "
                    "lanes holds one such call, so call its `receive` or hook first"
                )
            raw = 0 if lane.order is None else lane.order.follow(stream)
            if call(membership.group, head + c.LAUNCH.pack(raw, number, phase, sms) + body):
                error = c.last_error()
                if self._masks and error.code == "ABORTED":
                    membership.note_masked(self.rank)
                raise error
            lane.awaits_receive = phase == c.SEND
        if not self._on_gpu and checks and phase != c.SEND:
            self.check()

    def _send_half(
        self,
        call: Callable[..., int],
        head: bytes,
        body: bytes,
        number: int,
        sms: int,
        stream: torch.cuda.Stream | None,
        buffers: tuple[object, ...],
    ) -> Receive:
        """Returns the other half, which keeps `buffers` alive."""
        self._submit(call, head, body, number, c.SEND, sms, stream)
        half = functools.partial(self._submit, call, head, body, number, c.RECEIVE, sms)
        return ReceiveHalf(self, half, buffers)
