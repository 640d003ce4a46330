"""What a Buffer's prefill and decode calls share."""

from __future__ import annotations

import threading
from typing import Any, ClassVar, Literal, TypeVar

import torch.distributed as dist

import expertd
from deep_ep import _peers, _settings
from deep_ep._arguments import refuse_wrong_types
from deep_ep._handles import DecodeHandle, PrefillHandle
from deep_ep._windows import Windows

_Handle = TypeVar("_Handle", PrefillHandle, DecodeHandle)


class BufferBase:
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
        roster, self._processes = _peers.meet(rank, all_gather, shared | settings)
        _settings.check(settings)
        self._order: Literal["round_once", "biases_last"] = (
            "round_once" if settings[_settings.ROUND_ONCE] == "1" else "biases_last"
        )
        self.group = comm if group is None else group
        self.rank = roster.rank
        self.group_size = roster.ranks
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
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
        # Held for a whole call, so that calls from several threads have one order.
        self._lock = threading.RLock()

    @property
    def _windows(self) -> Windows:
        if self._open is None:
            raise expertd.Error("this Buffer has been destroyed")
        return self._open

    def _own(self, handle: object, kind: type[_Handle], maker: str) -> _Handle:
        if not isinstance(handle, kind) or handle.processes != self._processes:
            raise expertd.ArgumentError(
                f"`handle` must be the object that {maker} returned, on this Buffer or on another "
                "of the same ranks"
            )
        return handle
