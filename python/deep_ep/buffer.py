"""The Buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

import expertd
from deep_ep._decode import DecodeCalls
from deep_ep._masks import MaskCalls
from deep_ep._prefill import PrefillCalls
from deep_ep._sizes import MOST_TOPK, DecodeShape
from deep_ep.config import Config
from deep_ep.events import EventHandle, EventOverlap


class Buffer(PrefillCalls, DecodeCalls, MaskCalls):
    """One rank's end of DeepEP's dispatch and combine, for CUDA or CPU tensors."""

    def destroy(self) -> None:
        """Waits for the device, frees the windows, and raises a failure not yet raised."""
        with self._lock:
            windows, self._open = self._open, None
            if windows is not None:
                windows.close()

    def check(self) -> None:
        """Raises the first failure since the last report, without waiting. DeepEP lacks this."""
        with self._lock:
            for group in self._windows.groups:
                group.check()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 is supported."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the SMs of prefill calls without a Config. It does not cap low-latency calls."""
        if new_num_sms < 0:
            raise expertd.ArgumentError(f"`new_num_sms` is {new_num_sms}; it cannot be negative")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        """An event behind the work queued so far on the current stream."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that allows this shape. The window takes what its top-k needs."""
        max_tokens = num_max_dispatch_tokens_per_rank
        return DecodeShape(num_ranks, hidden, num_experts, MOST_TOPK, max_tokens).hint()

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_comm_stream(self) -> torch.cuda.Stream:
        """The current GPU's stream for calls with `previous_event` or `async_finish`."""
        with self._lock:
            gpu = self._gpus[self._current_device()]
            if gpu is None:
                raise expertd.Error("there is no communication stream without a GPU")
            return gpu.comm_stream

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
        device = self._current_device()
        if size is None:
            return torch.zeros(1, dtype=dtype, device=device).expand(elements)
        return torch.zeros(tuple(size), dtype=dtype, device=device)

    @staticmethod
    def _current_device() -> torch.device:
        if torch.cuda.is_available():
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")
