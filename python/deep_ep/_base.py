"""What a Buffer's prefill and decode calls share."""

from __future__ import annotations

import threading
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

import expertd
from deep_ep._handles import DecodeHandle, PrefillHandle
from deep_ep._windows import Windows

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Bias = torch.Tensor | tuple[torch.Tensor | None, torch.Tensor | None] | None

_Handle = TypeVar("_Handle", PrefillHandle, DecodeHandle)


class BufferBase:
    num_sms: ClassVar[int] = 20
    _num_sms_was_set: ClassVar[bool] = False

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
    ) -> None:
        """Collective over `group`, or over the mpi4py communicator `comm`.

        The byte sizes bound the memory that the first call of each shape takes. The queue-pair
        count, `use_fabric` and the `allow_` options choose among transports, and have no effect.
        """
        if group is not None:
            roster = expertd.Roster.over(group)
        elif comm is not None:
            roster = expertd.Roster.gathered(comm.Get_rank(), comm.allgather)
        else:
            raise expertd.ArgumentError("a Buffer needs `group` or `comm`")
        self.group = comm if group is None else group
        self.rank = roster.rank
        self.group_size = roster.ranks
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink
        self._open: Windows | None = Windows(
            roster, num_nvl_bytes, num_rdma_bytes, low_latency_mode, enable_shrink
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
        if not isinstance(handle, kind) or handle.group not in self._windows.groups:
            raise expertd.ArgumentError(f"`handle` must come from this Buffer's {maker}")
        return handle


def list_biases(bias: Bias) -> list[torch.Tensor]:
    if isinstance(bias, tuple):
        return [each for each in bias if each is not None]
    return [] if bias is None else [bias]


def require_even(experts: int, ranks: int) -> None:
    if experts <= 0 or experts % ranks:
        raise expertd.ArgumentError(
            f"`num_experts` is {experts}; it must be a multiple of the {ranks} ranks"
        )
