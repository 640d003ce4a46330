"""An ElasticBuffer's life, sizes and streams."""

from __future__ import annotations

import contextlib
import threading
import weakref

import torch
import torch.distributed as dist

import expertd
from deep_ep import _peers, _wording
from deep_ep._arguments import naming_wrong_types
from deep_ep._sizes import (
    LEAST_SLOT,
    MAX_EXPERTS,
    MAX_PREFILL_HINT,
    MAX_PREFILL_SLOT,
    MAX_TOPK,
    Slots,
)
from deep_ep._streams import Gpu, engine_sms
from deep_ep.events import EventHandle

# Enough to fill the links while other kernels run beside a call.
OVERLAPPING_SMS = 24

_domains: weakref.WeakKeyDictionary[object, tuple[int, int]] = weakref.WeakKeyDictionary()


def get_physical_domain_size(group: dist.ProcessGroup) -> tuple[int, int]:
    """The nodes, and the ranks on each. Collective, unless `group` has had an ElasticBuffer."""
    if group not in _domains:
        with expertd.Group(group, device="cpu", slot_bytes=LEAST_SLOT) as joined:
            _domains[group] = joined.nodes, joined.local_ranks
    return _domains[group]


def get_logical_domain_size(
    group: dist.ProcessGroup, allow_hybrid_mode: bool = True
) -> tuple[int, int]:
    """One domain of all ranks: a handle counts tokens by source rank, however they travel."""
    return 1, group.size()


class ElasticBase:
    @naming_wrong_types
    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int | None = None,
        explicitly_destroy: bool = False,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        """Collective over `group`. `num_bytes`, or else the shape, sizes the window.

        A batch beyond the window goes in rounds. Results are always deterministic, and the options
        about queue pairs and the hybrid mode have no effect. DeepEP lacks `device`.
        """
        if num_cpu_bytes:
            raise NotImplementedError("`num_cpu_bytes` is for Engram, which is outside expertd")
        # With `num_bytes` the shape gives only a default, which each call checks for itself.
        sized = (num_max_tokens_per_rank, hidden, num_topk) if num_bytes is None else (0, 0, 0)
        shared = {
            "`num_bytes`": num_bytes,
            "`num_max_tokens_per_rank`": sized[0],
            "`hidden`": sized[1],
            "`num_topk`": sized[2],
            "`allow_multiple_reduction`": bool(allow_multiple_reduction),
        }
        all_gather = _peers.all_gather_over(group)
        self._roster, self._processes = _peers.meet(group.rank(), all_gather, shared, "elastic")
        slots = Slots(group.size(), len(self._roster.node_sizes) > 1)
        if num_bytes is None:
            slot = _slot_for_one_round(slots.ranks, *sized, allow_multiple_reduction)
            num_bytes = max(_hint(slots.ranks, slot), _bytes_for(slots, slot))
        self.group, self.rank_idx, self.num_ranks = group, group.rank(), group.size()
        self.num_bytes = num_bytes
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or 1
        self.explicitly_destroy = explicitly_destroy

        self._device, self._timeout = expertd.resolve_device(device), num_gpu_timeout_secs
        on_gpu = self._device.type == "cuda"
        self._gpu = Gpu(self._device, self._roster.gpu_sharers) if on_gpu else None
        joined = expertd.Group(
            self._roster,
            device=self._device,
            sms=engine_sms(self._gpu, self._sms(0)),
            slot_bytes=min(slots.within(num_bytes), MAX_PREFILL_SLOT),
            timeout=self._timeout,
            stream_order=None if self._gpu is None else self._gpu.order,
            detach=True,
            whole_weights=True,
            reword=_wording.for_elastic,
        )
        # The first is for dispatch and combine, and any second for the pipeline.
        self._groups = [joined]
        # Held for a whole call, so that calls from several threads have one order.
        self._lock = threading.RLock()
        self.num_rdma_ranks, self.num_nvlink_ranks = joined.nodes, joined.local_ranks
        _domains[group] = joined.nodes, joined.local_ranks
        self.num_scaleout_ranks, self.num_scaleup_ranks = get_logical_domain_size(group)
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx

    def destroy(self) -> None:
        """Waits for the device, frees the windows, and raises a failure not yet raised."""
        with self._lock, contextlib.ExitStack() as closing:
            groups, self._groups = self._groups, []
            for group in groups:
                closing.callback(group.close)

    def check(self) -> None:
        """Raises the first failure since the last report, without waiting. DeepEP lacks this."""
        with self._lock:
            for group in (self._joined, *self._groups[1:]):
                group.check()

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The `num_bytes` with which such a batch goes in one round, but at most 1 GiB."""
        shape = num_max_tokens_per_rank, hidden, num_topk, allow_multiple_reduction
        return _hint(group.size(), _slot_for_one_round(group.size(), *shape))

    @staticmethod
    def capture() -> EventHandle:
        """An event behind the work queued so far on the current stream."""
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The stream of calls with `previous_event` or `async_with_compute_stream`."""
        if self._gpu is None:
            raise expertd.Error("there is no communication stream without a GPU")
        return self._gpu.comm_stream()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """24 with `prefer_overlap_with_compute`, else the whole GPU. No argument changes that."""
        if self._gpu is None:
            return 1
        whole = self._gpu.decode_sms
        return min(OVERLAPPING_SMS, whole) if self.prefer_overlap_with_compute else whole

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """The daemon owns the queue pairs, so calls ignore the number."""
        return self.num_allocated_qps

    @property
    def _joined(self) -> expertd.Group:
        if not self._groups:
            raise expertd.Error("this ElasticBuffer has been destroyed")
        return self._groups[0]

    def _sms(self, wanted: int) -> int:
        if wanted < 0:
            raise expertd.ArgumentError(f"`num_sms` is {wanted}; it cannot be negative")
        if self._gpu is None:
            return 0
        return min(wanted or self.get_theoretical_num_sms(0, 0), self._gpu.max_sms)


def _slot_for_one_round(
    ranks: int, max_tokens: int, hidden: int, topk: int, sums_parts: bool
) -> int:
    if max_tokens <= 0:
        raise expertd.ArgumentError("give `num_bytes`, or `num_max_tokens_per_rank` and `hidden`")
    try:
        slot = expertd.slot_bytes(
            ranks=ranks,
            hidden=hidden,
            experts=MAX_EXPERTS,
            topk=topk or MAX_TOPK,
            max_tokens=max_tokens,
            layout="token",
            order="biases_first" if sums_parts else "round_once",
        )
    except expertd.ArgumentError as refusal:
        message = _wording.for_elastic(str(refusal)).replace("`topk`", "`num_topk`")
        raise expertd.ArgumentError(message) from None
    return min(slot, MAX_PREFILL_SLOT)


def _bytes_for(slots: Slots, slot: int) -> int:
    return min(slots.window_for(slot), MAX_PREFILL_HINT)


def _hint(ranks: int, slot: int) -> int:
    return max(_bytes_for(Slots(ranks, spans), slot) for spans in (False, True))


def wait_on(stream: torch.cuda.Stream | None, event: EventHandle | None) -> None:
    """None is the current stream."""
    if event is not None:
        with expertd.on_stream(stream):
            event.current_stream_wait()
