"""The statistics tensors of the low-latency calls."""

from __future__ import annotations

import torch

import expertd
from deep_ep._streams import Gpu
from expertd.results import Receive


def add_to(totals: torch.Tensor, more: torch.Tensor) -> None:
    """A tensor that was made in inference mode can be written to only in that mode."""
    if not totals.is_inference():
        totals.add_(more)
        return
    with torch.inference_mode():
        totals.add_(more)


class Statistics:
    """Adds one call's waits and received rows to the caller's totals. Make it before the call."""

    def __init__(
        self,
        group: expertd.Group,
        gpu: Gpu | None,
        stream: torch.cuda.Stream | None,
        waits: torch.Tensor | None,
        rows: torch.Tensor | None = None,
    ) -> None:
        self._group, self._stream, self._waits, self._rows = group, stream, waits, rows
        if gpu is not None:
            gpu.order.follow(stream)
        self._before = self._waited(stream)

    def after(self, receive: Receive | None, counts: torch.Tensor | None = None) -> Receive | None:
        """Adds now if the call was whole. Otherwise returns its receive half, which then adds."""
        if receive is None:
            self._add(self._stream, counts)
            return None

        def receive_and_add(stream: torch.cuda.Stream | None = None) -> None:
            # A send half never waits, and the waits of calls in between are not this one's.
            self._before = self._waited(stream)
            receive(stream)
            self._add(stream, counts)

        return receive_and_add

    def _waited(self, stream: torch.cuda.Stream | None) -> torch.Tensor | None:
        if self._waits is None:
            return None
        with expertd.on_stream(stream):
            return self._group.waited_ns()

    def _add(self, stream: torch.cuda.Stream | None, counts: torch.Tensor | None) -> None:
        with expertd.on_stream(stream):
            if self._waits is not None and self._before is not None:
                add_to(self._waits, self._group.waited_ns() - self._before)
            if self._rows is not None and counts is not None:
                add_to(self._rows, counts)
