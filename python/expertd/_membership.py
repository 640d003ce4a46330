"""A rank's place in a group: joining, the window's heap, and leaving."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import torch

from expertd import _cuda
from expertd._library import INFO, JOIN, load, succeed
from expertd._waits import interruptibly
from expertd._watcher import Watcher
from expertd.errors import ArgumentError, Error, OperationError
from expertd.roster import Roster

Placement = Literal["auto", "inline", "daemon"]
Policy = Literal["fail", "mask"]

_Result = TypeVar("_Result")

_PLACEMENTS: tuple[Placement, ...] = ("auto", "inline", "daemon")
_POLICIES: tuple[Policy, ...] = ("fail", "mask")


class Terms(NamedTuple):
    """What a rank asks for."""

    placement: Placement
    policy: Policy
    sms: int
    slot_bytes: int
    heap_bytes: int
    staging_bytes: int
    pipe_bytes: int
    pipe_depth: int
    timeout: float | None
    rendezvous: str | None
    transport: str | None
    high_throughput_only: bool

    def check(self) -> None:
        for name, choices in (("placement", _PLACEMENTS), ("policy", _POLICIES)):
            if (value := getattr(self, name)) not in choices:
                raise ArgumentError(f"`{name}` is {value!r}; it must be one of {choices}")
        for name in ("slot_bytes", "heap_bytes", "staging_bytes", "pipe_bytes"):
            if (value := getattr(self, name)) < 0:
                raise ArgumentError(f"`{name}` is {value}; it cannot be negative")


class Info(NamedTuple):
    """expertd_group_info, whose strings and arrays are addresses."""

    size: int
    rank: int
    ranks: int
    placement: int
    sms: int
    placement_reason: int
    slot_bytes: int
    heap_bytes: int
    window_bytes: int
    waited_ns: int
    masked: int
    policy: int
    nodes: int
    first_local_rank: int
    local_ranks: int
    transport: int
    transport_reason: int


class _DeviceBytes:
    """What torch takes as foreign GPU memory. A tensor keeps the object alive."""

    def __init__(self, address: int, size: int, window: _Window) -> None:
        self._window = window
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class _Window:
    """Owns the C group, and so the mapping. Each tensor in the window refers to it."""

    def __init__(self, options: bytes, interrupt: ctypes.c_int32) -> None:
        self.group = ctypes.c_void_p()
        succeed(load().expertd_join(options, ctypes.byref(self.group)))
        # Not at exit, when other finalizers may still read those tensors.
        weakref.finalize(self, _leave, self.group, interrupt).atexit = False


def _leave(group: ctypes.c_void_p, _interrupt: ctypes.c_int32) -> None:
    """The memory is freed whatever the call returns. The library reads `_interrupt` until then."""
    load().expertd_leave(group)


class Membership:
    """A rank in its group. Any method may race with `close`, also in a signal handler.

    `close` therefore takes no lock that a call holds. The library refuses calls that come late.
    """

    def __init__(self, roster: Roster, device: torch.device, terms: Terms) -> None:
        terms.check()
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._roster: Roster | None = roster  # Keeps a private daemon.
        self._pid = os.getpid()
        self._heap_lock = threading.RLock()
        self._heap_used = range(0)
        self._dropped: collections.deque[int] = collections.deque()
        self._masked_in_window: torch.Tensor | None = None
        self._masked_on_host: torch.Tensor | None = None
        self._interrupt = ctypes.c_int32()
        self._closing = threading.Lock()
        self.closed = False
        self.group = ctypes.c_void_p()

        window = interruptibly(lambda: self._join(roster, terms), self.abandon, finish=True)
        self._window: _Window | None = window
        self.watcher = Watcher(window.group)
        self.group = window.group

        info = ctypes.create_string_buffer(INFO.size.to_bytes(8, sys.byteorder), INFO.size)
        succeed(load().expertd_get_info(self.group, info))
        self.info = Info(*INFO.unpack(info.raw))
        self.placement = _PLACEMENTS[self.info.placement]

    def _join(self, roster: Roster, terms: Terms) -> _Window:
        texts = [
            None if text is None else ctypes.create_string_buffer(text.encode())
            for text in (roster.name, terms.rendezvous, terms.transport)
        ]
        name, rendezvous, transport = (0 if t is None else ctypes.addressof(t) for t in texts)
        socket = ctypes.create_string_buffer(os.fsencode(roster.daemon.socket))
        doorbell = park_after_us = first_sequence = 0
        options = JOIN.pack(
            *(JOIN.size, ctypes.addressof(socket), name, roster.rank, roster.ranks, self._on_gpu),
            *(_PLACEMENTS.index(terms.placement), doorbell, terms.sms),
            *(terms.slot_bytes, terms.heap_bytes, math.ceil((terms.timeout or 0) * 1000)),
            *(park_after_us, first_sequence, terms.staging_bytes, _POLICIES.index(terms.policy)),
            *(terms.pipe_depth, terms.pipe_bytes, rendezvous, transport),
            *(bool(terms.high_throughput_only), ctypes.addressof(self._interrupt)),
        )
        with _cuda.beside_captures(self._device) if self._on_gpu else contextlib.nullcontext():
            return _Window(options, self._interrupt)

    def wait(self, work: Callable[[], _Result]) -> _Result:
        """Runs a call that may wait. If a signal handler raises meanwhile, the rank leaves.

        On the CPU the call must then end first, since it writes to its caller's memory. On a GPU it
        may wait for other work on the device, which leaving does not end.
        """
        return interruptibly(work, self.abandon, finish=not self._on_gpu)

    def abandon(self) -> None:
        """Ends this rank's waits, and tells its peers, in well under a second."""
        self.closed, self._interrupt.value = True, 1
        if self.group:
            self.watcher.stop()
            load().expertd_cancel(self.group)

    def allocate(self, size: int) -> torch.Tensor:
        """`size` bytes of the heap, which return to it when the last view of them is dropped."""
        with self._heap_lock:
            self._reclaim()
            buffer, alloc = ctypes.c_void_p(), load().expertd_alloc
            self.wait(
                lambda: succeed(alloc(self.group, ctypes.c_uint64(size), ctypes.byref(buffer)))
            )
            address = buffer.value or 0
            used = self._heap_used or range(address, address + size)
            self._heap_used = range(min(used.start, address), max(used.stop, address + size))
        tensor, owner = self._wrap(address, size)
        # Kernels may still use the memory, and a finalizer cannot wait: it may run in a capture.
        weakref.finalize(owner, self._dropped.append, address).atexit = False
        return tensor

    def holds(self, address: int) -> bool:
        return address in self._heap_used

    def waited_ns(self) -> torch.Tensor:
        return self._wrap(self.info.waited_ns, 8 * self.info.ranks)[0].view(torch.int64).clone()

    def masked(self) -> torch.Tensor:
        seen = self._masks_seen()
        return seen.clone() if self._masked_on_host is None else seen | self._masked_on_host

    def mask(self, rank: int) -> None:
        self.wait(lambda: succeed(load().expertd_mask(self.group, rank)))
        self.note_masked(rank)

    def note_masked(self, rank: int) -> None:
        """Kernels learn of a mask only in their next operation."""
        if self._masked_on_host is None:
            with torch.inference_mode(False):
                self._masked_on_host = torch.zeros(
                    self.info.ranks, dtype=torch.int32, device=self._device
                )
        self._masked_on_host[rank] = 1

    def reset(self, wait_ms: int) -> None:
        if self._masked_on_host is not None:
            self._masked_on_host.zero_()
        self._await_device()
        self.watcher.reset(wait_ms, self.wait)

    def _masks_seen(self) -> torch.Tensor:
        seen = self._masked_in_window
        if seen is None:
            seen = self._wrap(self.info.masked, 4 * self.info.ranks)[0].view(torch.int32)
            self._masked_in_window = seen
            if self.closed:
                self._masked_in_window = None
        return seen

    def _wrap(self, address: int, size: int) -> tuple[torch.Tensor, object]:
        """Bytes of the window as a tensor, and an object that lives as long as any view of it."""
        window = self._window
        if window is None or os.getpid() != self._pid:
            raise Error("the group is closed, or belongs to the process that forked this one")
        if self._on_gpu:
            foreign = _DeviceBytes(address, size, window)
            return torch.as_tensor(foreign, device=self._device), foreign
        memory = (ctypes.c_uint8 * size).from_address(address)
        vars(memory)["window"] = window
        return torch.frombuffer(memory, dtype=torch.uint8), memory

    def close(self, lanes: Sequence[int | None] = (None,)) -> None:
        """Waits for the device, leaves, and raises a failure of `lanes` not yet raised."""
        if os.getpid() != self._pid or self._roster is None:
            return
        if not self._closing.acquire(blocking=False):
            self._await_device()  # The process may exit next, before the first caller is done.
            return
        self.closed = True
        self.watcher.stop()
        try:
            if not self._interrupt:
                self._await_device()
                for lane in lanes:
                    self.watcher.check(lane)
        except Error as error:
            if isinstance(error, OperationError):  # A lost daemon alone spoils no result.
                raise
        finally:
            self.wait(self._leave)

    def _leave(self) -> None:
        load().expertd_cancel(self.group)
        if self._interrupt and self._on_gpu:
            # Under MPS, a process that exits beside its running kernels faults all other clients.
            torch.cuda.synchronize(self._device)
        self._window = self._masked_in_window = self._roster = None

    def close_and_report(self) -> None:
        """For a finalizer, which has nobody to raise to."""
        try:
            self.close()
        except Error as error:
            print(f"expertd: {error}", file=sys.stderr)

    def _await_device(self) -> None:
        if self._on_gpu:
            self.wait(lambda: torch.cuda.synchronize(self._device))

    def _reclaim(self) -> None:
        dropped = [self._dropped.popleft() for _ in range(len(self._dropped))]
        if dropped:
            self._await_device()
            self.wait(lambda: self._free(dropped))

    def _free(self, addresses: list[int]) -> None:
        for address in addresses:
            succeed(load().expertd_free(self.group, ctypes.c_void_p(address)))
