"""The Buffer."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]
from torch.distributed import Store as TorchStore  # type: ignore[attr-defined]

import expertd
from deep_ep import _settings, _windows
from deep_ep._arguments import Rows
from deep_ep._decode import DecodeCalls, Hook
from deep_ep._handles import DecodeHandle, Shape
from deep_ep._masks import write_mask
from deep_ep._sizes import MAX_EXPERTS, Slots
from deep_ep._streams import Gpus
from deep_ep._windows import Route
from deep_ep.buffer import Buffer as DeepEpBuffer
from deep_ep.events import EventOverlap
from nixl_ep._membership import Membership
from nixl_ep._store import Store

# NIXL's is 30 s, since only a timeout tells it of a death. Here only a rank that lives can be late,
# as one is that compiles its kernels.
DEFAULT_TIMEOUT = 100.0
MAX_RANKS = 1024


class Buffer(DecodeCalls):
    """One rank's end of NIXL's low-latency dispatch and combine, among ranks that come and go.

    Shapes and addresses follow from `update_memory_buffers` alone, so captured graphs outlast
    every change of the ranks.
    """

    num_sms: ClassVar[int] = 20

    def __init__(
        self,
        disable_ll_nvlink: bool = False,
        explicitly_destroy: bool = False,
        rank: int = 0,
        low_latency_mode: bool = True,
        group: dist.ProcessGroup | None = None,
        comm: Any = None,
        tcp_store_group: TorchStore | None = None,
        timeout_ms: int | None = None,
    ) -> None:
        """It involves no peer. Ranks meet in `tcp_store_group`, or else in the store of `group`.

        A rank is masked once it is later than `timeout_ms`, whose default is $EXPERTD_TIMEOUT or
        100 s. `disable_ll_nvlink` chooses among NIXL's transports, and has no effect.
        """
        if not low_latency_mode:
            raise NotImplementedError(
                "`low_latency_mode=False` is not supported: in NIXL it is not elastic either, and "
                "deep_ep.Buffer has the same calls"
            )
        self.rank = _integer("rank", rank, 0, MAX_RANKS - 1)
        given = None if timeout_ms is None else _integer("timeout_ms", timeout_ms, 1, 2**53) / 1000
        self._timeout = expertd.resolve_timeout(given) or DEFAULT_TIMEOUT
        self.timeout_ms = round(self._timeout * 1000)
        self._settings = _settings.read()
        _settings.check(self._settings)
        self._order = _settings.order(self._settings)
        self.low_latency_mode, self.explicitly_destroy = True, explicitly_destroy
        self.group, self.comm, self.tcp_store_group = group, comm, tcp_store_group
        self.group_size = self.num_nvl_bytes = self.num_rdma_bytes = 0
        self._experts_per_rank = self._experts = 0
        self._device = expertd.resolve_device(None)
        self._processes = (f"nixl_ep {id(self)}",)
        self._gpus, self._routes = Gpus(1), {}
        self._lock = threading.RLock()
        self._members: Membership | None = None
        self._destroyed = False

    def destroy(self) -> None:
        """Waits for the device, and leaves the group."""
        with self._lock:
            members, self._members, self._destroyed = self._members, None, True
            self._routes.clear()
            self._latest = None
            if members is not None:
                members.close()

    def check(self) -> None:
        """Raises the first failure since the last report, without waiting. NIXL lacks this."""
        self._connected.group.check()

    # Sizes.

    get_low_latency_buffer_size_hint = staticmethod(DeepEpBuffer.get_low_latency_rdma_size_hint)
    get_rdma_size_hint = staticmethod(DeepEpBuffer.get_low_latency_rdma_size_hint)

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """As in NIXL, it does not cap low-latency calls."""
        Buffer.num_sms = _integer("new_num_sms", new_num_sms, 0, 2**31)

    def update_memory_buffers(
        self, num_ranks: int, num_experts_per_rank: int, num_rdma_bytes: int, num_nvl_bytes: int = 0
    ) -> None:
        """Fixes how far the group can grow. The first `connect_ranks` takes `num_rdma_bytes`."""
        if self.group_size:
            raise expertd.Error("update_memory_buffers can be called only once")
        ranks = _integer("num_ranks", num_ranks, self.rank + 1, MAX_RANKS)
        each = _integer("num_experts_per_rank", num_experts_per_rank, 1, MAX_EXPERTS // ranks)
        self.num_rdma_bytes = _integer("num_rdma_bytes", num_rdma_bytes, 1, 2**62)
        self.num_nvl_bytes = _integer("num_nvl_bytes", num_nvl_bytes, 0, 2**62)
        self.group_size, self._experts_per_rank, self._experts = ranks, each, ranks * each

    # Connections and masks.

    def set_tcp_store_group(self, tcp_store_group: TorchStore | None) -> None:
        """The store of the next `connect_ranks`."""
        self.tcp_store_group = tcp_store_group

    def connect_ranks(self, remote_ranks: Iterable[int], activate: bool = True) -> None:
        """A new rank names all ranks, and each member names the new ones. It waits for them.

        Members that do not `activate` may dispatch and combine meanwhile, in another thread. The
        new ranks then come in once the last of them is unmasked.
        """
        ranks = self._ranks(remote_ranks)
        if self._members is not None and not activate:
            return self._members.connect(self._store(), ranks, False)
        with self._lock:
            if self._members is not None:
                return self._members.connect(self._store(), ranks, True)
            terms = {
                "`num_ranks`": self.group_size,
                "`num_experts_per_rank`": self._experts_per_rank,
                "`num_rdma_bytes`": self.num_rdma_bytes,
            }
            self._members = Membership(
                *(self._store(), self.rank, sorted({self.rank, *ranks})),
                capacity=self.group_size,
                terms=terms | self._settings,
                timeout=self._timeout,
                activate=bool(activate),
                join=self._join,
            )

    def disconnect_ranks(self, remote_ranks: Iterable[int]) -> None:
        """Waits for the device, and masks the ranks until they are connected again."""
        ranks = self._ranks(remote_ranks)
        with self._lock:
            members = self._connected
            if wrong := [r for r in ranks if r == self.rank or r not in members.connected]:
                raise expertd.ArgumentError(
                    f"`remote_ranks` has {wrong}, which are not connected peers of rank {self.rank}"
                )
            members.disconnect(ranks)

    def update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """With `mask`, the whole group goes on without that rank.

        Without it, the call admits a rank that was connected but not activated. A rank that is not
        yet admitted masks and unmasks its peers for itself alone.
        """
        rank = _integer("rank_to_mask", rank_to_mask, 0, self._sized - 1)
        with self._lock:
            members = self._connected
            if rank == self.rank and mask:
                raise expertd.ArgumentError(f"`rank_to_mask` is {rank}; no rank can mask itself")
            if rank in members.connected:
                members.mask(rank) if mask else members.unmask(rank)
            elif not mask:
                raise expertd.ArgumentError(f"`rank_to_mask` is {rank}, which is not connected")

    def query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Writes 1 for each rank that is masked or not connected, in the current stream's order."""
        if not isinstance(mask_status, torch.Tensor):
            raise expertd.ArgumentError("`mask_status` must be a tensor")
        with self._lock:
            write_mask(mask_status, self.group_size, [self._connected.group], self._gpus)

    def clean_mask_buffer(self) -> None:
        """Collective among the living: starts afresh with all connected ranks that call it.

        It waits for the device. Graphs stay valid; handles and hooks do not.
        """
        with self._lock:
            self._connected.clean()

    # Calls that move rows.

    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int | None = None,
        *others: Any,
        **options: Any,
    ) -> tuple[Rows, torch.Tensor, DecodeHandle, EventOverlap, Hook | None]:
        """As deep_ep's. The outputs have room for `num_ranks`, however few `num_experts` are."""
        members = self._members
        if members is None or members.standby is not None:
            self._connected.settle(self._timeout)
        if num_experts != self._experts and num_experts is not None:
            each = self._experts_per_rank
            if num_experts not in range(each, self._experts + 1, each):
                raise expertd.ArgumentError(
                    f"`num_experts` is {num_experts!r}; it must be a multiple of "
                    f"`num_experts_per_rank`, {each}, up to {self._experts}"
                )
        return super().low_latency_dispatch(
            x, topk_idx, num_max_dispatch_tokens_per_rank, self._experts, *others, **options
        )

    dispatch = low_latency_dispatch
    combine = DecodeCalls.low_latency_combine
    get_next_combine_buffer = DecodeCalls.get_next_low_latency_combine_buffer

    def barrier(self) -> None:
        """Queues an operation that ends once all ranks that are not masked have reached it."""
        with self._lock:
            self._connected.settle(self._timeout)
            self._connected.group.barrier()

    def clean_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Queues nothing: no call leaves a window dirty."""

    @property
    def _sized(self) -> int:
        if self._destroyed:
            raise expertd.Error("this Buffer has been destroyed")
        if not self.group_size:
            raise expertd.Error("call update_memory_buffers first")
        return self.group_size

    @property
    def _connected(self) -> Membership:
        if self._members is None:
            raise expertd.Error(f"call connect_ranks first, with any of the {self._sized} ranks")
        return self._members

    def _ranks(self, given: Iterable[int]) -> list[int]:
        last = self._sized - 1
        ranks = list(given) if isinstance(given, Iterable) else []
        if not ranks:
            raise expertd.ArgumentError(f"`remote_ranks` is {given!r}; it must list some ranks")
        return sorted({_integer("remote_ranks", rank, 0, last) for rank in ranks})

    def _store(self) -> Store:
        store = self.tcp_store_group
        if store is None and self.group is not None:
            store = PrefixStore("nixl_ep", self.group.get_group_store())
        if not isinstance(store, TorchStore):
            raise expertd.ArgumentError(
                f"`tcp_store_group` is {store!r}; ranks meet in a torch.distributed.Store"
            )
        return Store(store, self.rank)

    def _join(self, roster: expertd.Roster) -> expertd.Group:
        self._gpus = Gpus(roster.gpu_sharers)
        gpu = self._gpus[self._device]
        # No call can go in rounds and later shapes are unknown, so all the bytes are taken.
        slot = Slots(roster.ranks, len(roster.node_sizes) > 1).within(self.num_rdma_bytes)
        return _windows.join(
            *(roster, self._device, gpu, gpu.decode_sms if gpu else 0),
            slot_bytes=slot,
            policy="mask",
            timeout=self._timeout,
            # SGLang's survivors go on, so only $EXPERTD_REGROUP shortens their wait for each other.
            regroup=self._timeout,
            standby=True,
        )

    def _new_route(self, shape: Shape) -> Route:
        group, decode = self._connected.group, self._checked(shape)
        if decode.slot() > group.slot_bytes:
            raise expertd.ArgumentError(
                f"`num_rdma_bytes` is {self.num_rdma_bytes}, which is too few for a "
                f"`num_max_dispatch_tokens_per_rank` of {decode.max_tokens} at this shape; "
                f"Buffer.get_rdma_size_hint gives {decode.hint()}"
            )
        route = self._routes[shape] = Route(group, self._gpus[group.device], True)
        return route


def _integer(name: str, value: object, least: int, most: int) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise expertd.ArgumentError(
            f"`{name}` has {value!r}; it must be an integer from {least} to {most}"
        )
    return int(value)
