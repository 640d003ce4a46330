"""The Buffer."""

from __future__ import annotations

import expertd
from deep_ep._decode import DecodeCalls
from deep_ep._handles import Shape
from deep_ep._masks import MaskCalls
from deep_ep._prefill import PrefillCalls
from deep_ep._sizes import MAX_TOPK, DecodeShape
from deep_ep._windows import Route
from deep_ep.config import Config


class Buffer(PrefillCalls, DecodeCalls, MaskCalls):
    """One rank's end of DeepEP's dispatch and combine, for CUDA or CPU tensors."""

    def destroy(self) -> None:
        """Waits for the device, frees the windows, and raises a failure not yet raised."""
        with self._lock:
            windows, self._open, self._latest = self._open, None, None
            if windows is not None:
                windows.close()

    def check(self) -> None:
        """Raises the first failure since the last report, without waiting. DeepEP lacks this."""
        with self._lock:
            for group in self._windows.groups:
                group.check()

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the SMs of prefill calls without a Config. It does not cap low-latency calls."""
        if new_num_sms < 0:
            raise expertd.ArgumentError(f"`new_num_sms` is {new_num_sms}; it cannot be negative")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """The `num_rdma_bytes` that allows this shape. The window takes what its top-k needs."""
        max_tokens = num_max_dispatch_tokens_per_rank
        return DecodeShape(num_ranks, hidden, num_experts, MAX_TOPK, max_tokens).hint()

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Queues nothing: expertd's flags only count up, so no call leaves a window dirty."""
        self._require_low_latency()

    def _require_low_latency(self) -> None:
        if not self.low_latency_mode:
            raise expertd.ArgumentError("low-latency calls need a Buffer with `low_latency_mode`")

    def _new_route(self, shape: Shape) -> Route:
        self._require_low_latency()
        device, windows = shape[0], self._windows
        gpu = self._gpus[device]
        return windows.for_decode(device, self._checked(shape), gpu.decode_sms if gpu else 0)
