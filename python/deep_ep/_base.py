"""What a Buffer's prefill and decode calls share, with each other and with nixl_ep's Buffer."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, TypeVar

import torch
import torch.distributed as dist

import expertd
from deep_ep import _peers, _settings
from deep_ep._arguments import refuse_wrong_types
from deep_ep._handles import DecodeHandle, PrefillHandle
from deep_ep._streams import Gpus
from deep_ep._windows import Route, Windows
from deep_ep.events import EventHandle, EventOverlap

_Handle = TypeVar("_Handle", PrefillHandle, DecodeHandle)


class Calls:
    """What the calls need of a Buffer, however its ranks have met."""

    group_size: int
    num_nvl_bytes: int
    num_rdma_bytes: int
    _processes: tuple[str, ...]
    _order: Literal["round_once", "biases_last"]
    _gpus: Gpus
    _routes: dict[object, Route]
    _lock: threading.RLock
    """Held for a whole call, so that calls from several threads have one order."""

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 is supported."""
        return True

    @staticmethod
    def capture() -> EventOverlap:
        """An event behind the work queued so far on the current stream."""
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The current GPU's stream for calls with `previous_event` or `async_finish`."""
        with self._lock:
            gpu = self._gpus[expertd.resolve_device(None)]
            if gpu is None:
                raise expertd.Error("there is no communication stream without a GPU")
            return gpu.comm_stream()

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """A tensor of the raw buffer's shape that can be written to without effect.

        Callers zero it to recover from a fault, which would break the window's counters. Without
        `size` all its elements share one address, since a server has no memory to spare by then.
        """
        total = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        elements = (total - offset) // dtype.itemsize
        if not 0 <= offset <= total or (size is not None and math.prod(size) > elements):
            raise expertd.ArgumentError(f"`offset` and `size` must lie within {total} bytes")
        device = expertd.resolve_device(None)
        if size is None:
            return torch.zeros(1, dtype=dtype, device=device).expand(elements)
        return torch.zeros(tuple(size), dtype=dtype, device=device)

    def _own(self, handle: object, kind: type[_Handle], maker: str) -> _Handle:
        if not isinstance(handle, kind) or handle.processes != self._processes:
            raise expertd.ArgumentError(
                f"`handle` must be the object that {maker} returned, on this Buffer or on another "
                "of the same ranks"
            )
        return handle


class BufferBase(Calls):
    num_sms: ClassVar[int] = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        """Collective over `group`, or over the mpi4py communicator `comm`.

        The byte sizes bound the memory that the first call takes. The queue-pair
        count, `use_fabric` and the `allow_` options choose among transports, and have no effect.
        Across nodes, `allow_mnnvl` and `use_fabric` draw a warning.
        """
        if group is not None:
            rank, all_gather = group.rank(), _peers.all_gather_over(group)
        elif comm is not None:
            rank, all_gather = comm.Get_rank(), comm.allgather
        else:
            raise expertd.ArgumentError("a Buffer needs `group` or `comm`")
        refuse_wrong_types({"num_nvl_bytes": num_nvl_bytes, "num_rdma_bytes": num_rdma_bytes})
        settings = _settings.read()
        shared = {
            "`low_latency_mode`": bool(low_latency_mode),
            "`enable_shrink`": bool(enable_shrink),
            "`num_nvl_bytes`": num_nvl_bytes,
            "`num_rdma_bytes`": num_rdma_bytes,
        }
        purpose = "decode" if low_latency_mode else "prefill"
        roster, self._processes = _peers.meet(rank, all_gather, shared | settings, purpose)
        _settings.check(settings)
        self._order = _settings.order(settings)
        self.group = comm if group is None else group
        self.rank = roster.rank
        self.group_size = roster.ranks
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        if allow_mnnvl or use_fabric:
            _peers.warn_of_nvlink_between_nodes(roster)
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._open: Windows | None = Windows(
            roster,
            num_nvl_bytes,
            num_rdma_bytes,
            low_latency_mode,
            enable_shrink,
        )
        self._node_sizes = roster.node_sizes
        self._gpus, self._routes = self._open.gpus, self._open.routes
        self._lock = threading.RLock()

    @property
    def _windows(self) -> Windows:
        if self._open is None:
            raise expertd.Error("this Buffer has been destroyed")
        return self._open
