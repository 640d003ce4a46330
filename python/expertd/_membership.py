"""A rank's place in a group: joining, the window's heap, and leaving."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
import weakref
from typing import Literal, NamedTuple

import torch

from expertd import _cuda
from expertd._library import INFO, JOIN, load, succeed
from expertd._watcher import Watcher
from expertd.errors import ArgumentError, Error, OperationError
from expertd.roster import Roster

Placement = Literal["auto", "inline", "daemon"]
Policy = Literal["fail", "mask"]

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

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


class Membership:
    """Owns the C group. It leaves once it is closed and no tensor lies in its window."""

    def __init__(self, roster: Roster, device: torch.device, terms: Terms) -> None:
        terms.check()
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._roster: Roster | None = roster  # Keeps a private daemon.
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._tensors = 0
        self._heap_used = range(0)
        self._dropped: list[int] = []
        self._masked_on_host: torch.Tensor | None = None
        self.closed = False
        self.group = ctypes.c_void_p()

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
            bool(terms.high_throughput_only),
        )
        with _cuda.beside_captures(device) if self._on_gpu else contextlib.nullcontext():
            succeed(load().expertd_join(options, ctypes.byref(self.group)))
        self.watcher = Watcher(self.group)

        info = ctypes.create_string_buffer(INFO.size.to_bytes(8, sys.byteorder), INFO.size)
        succeed(load().expertd_get_info(self.group, info))
        self.info = Info(*INFO.unpack(info.raw))
        self.placement = _PLACEMENTS[self.info.placement]

    def allocate(self, size: int) -> torch.Tensor:
        """`size` bytes of the heap, which return to it when the last view of them is dropped."""
        with self._lock:
            self._reclaim()
            buffer = ctypes.c_void_p()
            succeed(load().expertd_alloc(self.group, ctypes.c_uint64(size), ctypes.byref(buffer)))
            self._tensors += 1
            address = buffer.value or 0
            used = self._heap_used or range(address, address + size)
            self._heap_used = range(min(used.start, address), max(used.stop, address + size))
        tensor, owner = self._wrap(address, size)
        weakref.finalize(owner, self._drop, address).atexit = False
        return tensor

    def holds(self, address: int) -> bool:
        return address in self._heap_used

    def waited_ns(self) -> torch.Tensor:
        return self._wrap(self.info.waited_ns, 8 * self.info.ranks)[0].view(torch.int64).clone()

    def masked(self) -> torch.Tensor:
        seen = self._masked_in_window
        return seen.clone() if self._masked_on_host is None else seen | self._masked_on_host

    def mask(self, rank: int) -> None:
        succeed(load().expertd_mask(self.group, rank))
        self.note_masked(rank)

    def note_masked(self, rank: int) -> None:
        """Kernels learn of a mask only in their next operation."""
        if self._masked_on_host is None:
            with torch.inference_mode(False):
                self._masked_on_host = torch.zeros_like(self._masked_in_window)
        self._masked_on_host[rank] = 1

    def reset(self, wait_ms: int) -> None:
        if self._masked_on_host is not None:
            self._masked_on_host.zero_()
        self._await_device()
        self.watcher.reset(wait_ms)

    @functools.cached_property
    def _masked_in_window(self) -> torch.Tensor:
        return self._wrap(self.info.masked, 4 * self.info.ranks)[0].view(torch.int32)

    def _wrap(self, address: int, size: int) -> tuple[torch.Tensor, object]:
        """Bytes of the window as a tensor, and an object that lives as long as any view of it."""
        if self._on_gpu:
            foreign = _DeviceBytes(address, size)
            return torch.as_tensor(foreign, device=self._device), foreign
        memory = (ctypes.c_uint8 * size).from_address(address)
        return torch.frombuffer(memory, dtype=torch.uint8), memory

    def close(self) -> None:
        """Waits for the device, and raises a failure that has not been raised yet."""
        with self._lock:
            if self.closed or os.getpid() != self._pid:
                return
            self.closed = True
            self.watcher.stop()
            try:
                self._await_device()
                self.watcher.check()
            except Error as error:
                if isinstance(error, OperationError):  # A lost daemon alone spoils no result.
                    raise
            finally:
                self._leave_if_unused()

    def close_and_report(self) -> None:
        """For a finalizer, which has nobody to raise to."""
        try:
            self.close()
        except Error as error:
            print(f"expertd: {error}", file=sys.stderr)

    def _await_device(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._device)

    def _drop(self, address: int) -> None:
        # Kernels may still use the memory, and a finalizer cannot wait: it may run in a capture.
        with self._lock:
            self._dropped.append(address)
            self._tensors -= 1
            self._leave_if_unused()

    def _reclaim(self) -> None:
        dropped, self._dropped = self._dropped, []
        if dropped:
            self._await_device()
        for address in dropped:
            succeed(load().expertd_free(self.group, ctypes.c_void_p(address)))

    def _leave_if_unused(self) -> None:
        if self.closed and self._tensors == 0 and self._roster and os.getpid() == self._pid:
            # The memory is freed whatever this returns, even if the daemon has gone.
            load().expertd_leave(self.group)
            self.group.value = None
            self._roster = None
