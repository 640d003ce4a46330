"""The part of a group that moves no rows: its life, its lanes and its errors."""

from __future__ import annotations

import contextlib
import copy
import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

import torch
import torch.distributed as dist

from expertd import _cuda, _settings
from expertd import _library as c
from expertd._membership import Membership, Placement, Policy, Terms
from expertd._tensors import empty_on
from expertd._wording import Reword
from expertd.errors import ArgumentError, Error
from expertd.results import Handle, Receive
from expertd.roster import Roster

_Self = TypeVar("_Self", bound="Member")
_Handle = TypeVar("_Handle", bound=Handle)


class _Lane:
    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        """A call holds it until it has taken its own failure, where it waits for one."""
        self.named_by: threading.Thread | None = None
        """The thread of the last call that asked for this lane."""
        self.order = _cuda.StreamOrder(device.index) if device.type == "cuda" else None
        self.awaits_receive = False
        self.held: object = None
        """The tensors of a send half, to which the engine may write although its hook is gone."""
        self.running = False
        """Whether an operation is under way on the CPU. A signal handler then holds `lock` too."""


class ReceiveHalf:
    __slots__ = ("_buffers", "_member", "_resets", "_submit")

    def __init__(self, member: Member, submit: Receive, buffers: tuple[object, ...]) -> None:
        self._member, self._resets = member, member._resets
        self._submit: Receive | None = submit
        self._buffers = buffers

    def is_due(self) -> bool:
        return self._submit is not None and self._resets == self._member._resets

    def follow_with(self, step: Receive) -> None:
        """`step` runs behind the receive half, and gets its stream."""
        submit = self._submit
        assert submit is not None

        def both(stream: torch.cuda.Stream | None) -> None:
            submit(stream)
            step(stream)

        self._submit = both

    def __call__(self, stream: torch.cuda.Stream | None = None) -> None:
        submit, self._submit = self._submit, None
        if submit is None:
            raise Error("the receive half of this call has run already")
        if self._resets != self._member._resets:
            raise Error("the group has been reset since the send half of this call")
        submit(stream)


def _valid(lane: int) -> int:
    if lane not in (0, 1):
        raise ArgumentError(f"`lane` is {lane}; it must be 0 or 1")
    return lane


def _refuse_reentry(lane: _Lane) -> None:
    if lane.running:
        raise Error("a signal handler cannot use the lane whose call it has interrupted")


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
    # deep_ep sets these two on its groups, to behave as DeepEP does.
    _refuses_gradients = True
    _whole_weights = False
    _starts = False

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
        high_throughput_only: bool = False,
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
            *(
                pipe_depth,
                timeout,
                rendezvous or roster.rendezvous,
                transport,
                high_throughput_only,
            ),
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
        """Waits for the device and leaves. Tensors from `empty` keep the window until they go.

        Any thread or signal handler may call it. A call that is under way then raises.
        """
        if self._on_gpu:
            self._membership.close()
            return
        with self._idle_lanes(range(c.LANES)) as idle:
            self._membership.close((None,) if len(idle) == c.LANES else idle)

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

    def check(self, lane: int | None = None) -> None:
        """Raises the first failure since the last report, of `lane` if given. It does not wait.

        Where two threads each name a lane, the default is the caller's lane, and otherwise both.
        """
        if self._membership.closed:
            self._require_open()
        with self._lanes_to_ask(lane) as lanes:
            for each in lanes:
                self._membership.watcher.check(each)

    def synchronize(self, stream: torch.cuda.Stream | None = None, lane: int | None = None) -> None:
        """Waits for `stream`, or the current one, and then does what `check` does."""
        self._require_open()
        raw = self._raw_stream(stream)
        wait = (lambda work: work()) if raw == _cuda.PER_THREAD_STREAM else self._membership.wait
        with self._lanes_to_ask(lane) as lanes:
            for each in lanes:
                self._membership.watcher.quiet(raw, each, wait)

    @property
    def _reword(self) -> Reword:
        """Puts the message of each error that the library reports into the caller's terms."""
        return self._membership.watcher.reword

    @_reword.setter
    def _reword(self, reword: Reword) -> None:
        self._membership.watcher.reword = reword

    def _lanes_to_ask(self, lane: int | None) -> AbstractContextManager[Sequence[int | None]]:
        """The lanes whose failures are the calling thread's to raise. None stands for both."""
        lane = self._own_lane() if lane is None else _valid(lane)
        if self._on_gpu:
            return contextlib.nullcontext((lane,))
        return self._idle_lanes(range(c.LANES) if lane is None else (lane,))

    def _own_lane(self) -> int | None:
        """The lane that this thread names, if another living thread names the other."""
        first, second = self._lanes[0].named_by, self._lanes[1].named_by
        if first is None or second is None or first is second:
            return None
        caller = threading.current_thread()
        if caller is first and second.is_alive():
            return 0
        return 1 if caller is second and first.is_alive() else None

    @contextlib.contextmanager
    def _idle_lanes(self, lanes: Sequence[int]) -> Iterator[list[int]]:
        """Holds those of `lanes` that are in no call. On the CPU a call raises its own failure."""
        idle = [lane for lane in lanes if self._lanes[lane].lock.acquire(blocking=False)]
        try:
            yield [lane for lane in idle if not self._lanes[lane].running]
        finally:
            for lane in idle:
                self._lanes[lane].lock.release()

    @contextlib.contextmanager
    def _all_lanes(self) -> Iterator[None]:
        with contextlib.ExitStack() as locks:
            for lane in self._lanes:
                locks.enter_context(lane.lock)
                _refuse_reentry(lane)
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

    def _fit(self, handle: _Handle) -> _Handle:
        """Refuses a handle on another device. The kernel judges all else, so that all ranks fail.

        It would read beyond a handle of a smaller group, so it gets that one's header alone.
        """
        shape, ranks, _, tokens, room, device, _, _ = handle.form
        if device != self.device:
            raise ArgumentError(f"`handle` is on {device}, not on {self.device}")
        if ranks == self.ranks:
            return handle
        header, handle = handle.memory[: c.HANDLE_HEADER_BYTES], copy.copy(handle)
        handle.memory = header.new_zeros(c.handle_bytes(shape, self.ranks, tokens, room))
        handle.memory[: len(header)] = header
        return handle

    def _refuse_gradients(self, **tensors: torch.Tensor | None) -> None:
        """Callers test `torch.is_grad_enabled()` first, which spares a server this call."""
        for name, tensor in tensors.items():
            if tensor is not None and tensor.requires_grad and self._refuses_gradients:
                raise ArgumentError(
                    f"`{name}` requires gradients, which this call would drop; use "
                    "expertd.training.Exchange, or else torch.no_grad() or detach()"
                )

    def _raw_stream(self, stream: torch.cuda.Stream | None) -> int:
        if not self._on_gpu:
            return 0
        return _cuda.raw_stream(self.device.index) if stream is None else stream.cuda_stream

    def _pick(self, lane: int | None) -> int:
        """The default depends on no count of calls, so a graph and eager peers agree on it."""
        if lane is None:
            return 1 if self._lanes[0].awaits_receive else 0
        self._lanes[_valid(lane)].named_by = threading.current_thread()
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
            command = head + c.LAUNCH.pack(raw, number, phase, sms) + body
            if not self._on_gpu:  # There a call lasts as long as its operation.
                self._run_on_cpu(lane, call, command)
            elif call(membership.group, command):
                raise self._last_error()
            elif membership.closed:  # A close() in another thread may cancel this launch.
                self._require_open()
            lane.awaits_receive = phase in (c.SEND, c.START)
            lane.held = None
            if not self._on_gpu and checks and not lane.awaits_receive:
                membership.watcher.check(number)

    def _run_on_cpu(self, lane: _Lane, call: Callable[..., int], command: bytes) -> None:
        def run() -> None:
            if call(self._membership.group, command):
                raise self._last_error()

        _refuse_reentry(lane)
        try:
            lane.running = True
            self._membership.wait(run)
        finally:
            lane.running = False

    def _last_error(self) -> Error:
        error = c.last_error(self._reword)
        if self._masks and error.code == "ABORTED":
            self._membership.note_masked(self.rank)
        return error

    def _send_half(
        self,
        call: Callable[..., int],
        head: bytes,
        body: bytes,
        number: int,
        sms: int,
        stream: torch.cuda.Stream | None,
        buffers: tuple[object, ...],
        starts: bool = False,
    ) -> ReceiveHalf:
        """Returns the other half, which keeps `buffers` alive."""
        self._submit(call, head, body, number, c.START if starts else c.SEND, sms, stream)
        self._lanes[number].held = buffers
        half = functools.partial(self._submit, call, head, body, number, c.RECEIVE, sms)
        return ReceiveHalf(self, half, buffers)
