"""The settings of prefill calls."""

from dataclasses import dataclass

from deep_ep import _sizes
from expertd import ArgumentError


@dataclass
class Config:
    """Only `num_sms` has an effect: expertd has no queues for the chunk sizes to tune."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        if self.num_sms < 0:
            raise ArgumentError(f"`num_sms` is {self.num_sms}; it cannot be negative")

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """The `num_nvl_bytes` beyond which prefill with rows of this size gains little."""
        return _sizes.prefill_hint(hidden_bytes, num_ranks)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """What prefill takes besides across nodes. As for DeepEP, up to 8 ranks need none."""
        return 0 if num_ranks <= 8 else _sizes.prefill_hint(hidden_bytes, num_ranks)
