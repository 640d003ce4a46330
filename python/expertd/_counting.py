"""The count before a dispatch whose outputs must fit exactly."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable

import torch

from expertd import _cuda
from expertd import _library as c
from expertd._member import Member
from expertd.errors import ArgumentError, Error

_NOT_LANDED = -1
_NO_INPUTS = bytes(c.INPUTS.size)


class Landing:
    """Host memory that one lane's counts are written to: by source, then by local expert."""

    def __init__(self, ranks: int, device: torch.device, abandon: Callable[[], None]) -> None:
        """`abandon` is called if a signal handler raises while the host waits for counts."""
        self._abandon = abandon
        size, on_gpu = ranks + c.MOST_EXPERTS, device.type == "cuda"
        self._memory = torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        self.source_counts = self._memory.data_ptr()
        self.expert_counts = self.source_counts + 4 * ranks
        words = (ctypes.c_int32 * size).from_address(self.source_counts)
        self._words = memoryview(words).cast("B").cast("i")
        self._blank = memoryview(_NOT_LANDED.to_bytes(4, "little", signed=True) * size).cast("i")
        self._ranks = ranks
        self.last_tokens = 0

    def clear(self, local_experts: int) -> None:
        size = self._ranks + local_experts
        self._words[:size] = self._blank[:size]

    def read(self, local_experts: int, order: _cuda.StreamOrder | None) -> tuple[int, list[int]]:
        """Returns the tokens that will come, and the count of each local expert.

        A kernel writes each word once, so the host watches the words. That needs no event, and
        does not wait for what is queued behind the count.
        """
        ranks, stream = self._ranks, None if order is None else order.stream
        words = self._words[: ranks + local_experts]
        try:
            if stream is not None and words[0] == _NOT_LANDED:
                query = _cuda.query_of(stream)
                while words[0] == _NOT_LANDED and query() == _cuda.NOT_READY:
                    pass
            counts = words.tolist()
            tokens = sum(counts[:ranks])
            if not tokens or _NOT_LANDED in counts:
                counts = _read_slowly(words, ranks, stream)
                tokens = sum(counts[:ranks])
        except BaseException:
            self._abandon()
            raise
        self.last_tokens = tokens
        return tokens, counts[ranks:]


def _read_slowly(words: memoryview, ranks: int, stream: torch.cuda.Stream | None) -> list[int]:
    if stream is not None:
        query = _cuda.query_of(stream)
        while _NOT_LANDED in words and query() == _cuda.NOT_READY:
            pass
        # A failed count writes zeros, and only the kernel's end puts its failure in sight.
        if _NOT_LANDED in words or not any(words[:ranks]):
            stream.synchronize()
    return [max(count, 0) for count in words]


class CountCalls(Member):
    @functools.cached_property
    def _landings(self) -> list[Landing]:
        return [Landing(self.ranks, self.device, self._membership.abandon) for _ in range(c.LANES)]

    def _queue_count(
        self,
        head: bytes,
        tokens: int,
        inputs: bytes,
        local_experts: int,
        lane: int,
        sms: int,
        stream: torch.cuda.Stream | None,
    ) -> Landing:
        """The caller reads the landing, and then checks for a failure."""
        if self._on_gpu and _cuda.is_capturing(stream):
            raise ArgumentError(
                "a graph cannot capture a dispatch that waits for its counts; state the most rows "
                "in `capacity` (with deep_ep, in `num_worst_tokens`, or pass `do_cpu_sync=False`)"
            )
        landing = self._landings[lane]
        landing.clear(local_experts)
        body = c.BARE_DISPATCH.pack(
            tokens, inputs, 0, landing.expert_counts, landing.source_counts, 0, False
        )
        self._submit(self._library.expertd_count, head, body, lane, c.BOTH, sms, stream, False)
        return landing

    def _forgo_dispatch(
        self, head: bytes, lane: int, sms: int, stream: torch.cuda.Stream | None
    ) -> None:
        """For a call that raises between its count and its dispatch.

        If the count has succeeded, the peers go on to their dispatch, which would meet this rank's
        next call. An empty count meets it instead, so that they fail at once and stay in step.
        """
        body = c.BARE_DISPATCH.pack(0, _NO_INPUTS, 0, 0, 0, 0, True)
        with contextlib.suppress(Error):
            self._submit(self._library.expertd_count, head, body, lane, c.BOTH, sms, stream, False)
        self._forget_failures(lane, stream)

    def _forget_failures(self, lane: int, stream: torch.cuda.Stream | None) -> None:
        """A call that raises has had its say, and its later commands must not be reported again."""
        with contextlib.suppress(Error):
            self.synchronize(stream, lane)
