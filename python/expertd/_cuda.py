"""Streams and graph captures."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

NOT_READY = 600
PER_THREAD_STREAM = 2
"""cudaStreamPerThread, which names another stream in each thread."""

# torch.cuda.Event without its wrappers, which take as long as the driver does.
Event: Any = getattr(torch._C, "_CudaEventBase", None)

# The public call builds a Stream object, which costs microseconds on every operation.
raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def current_stream(index: int) -> torch.cuda.Stream:
    """What torch.cuda.current_stream returns, without making an object each time."""
    key = index, raw_stream(index)
    if key not in _streams:
        _streams[key] = torch.cuda.current_stream(index)
    return _streams[key]


def is_capturing(stream: torch.cuda.Stream | None) -> bool:
    """None is the current stream."""
    if stream is None:
        return torch.cuda.is_current_stream_capturing()
    # Torch tells only of the current stream. The default stream cannot be captured.
    raw, status = stream.cuda_stream, ctypes.c_int()
    if raw:
        _driver().cuStreamIsCapturing(ctypes.c_void_p(raw), ctypes.byref(status))
    return status.value != 0


def query_of(stream: torch.cuda.Stream) -> Callable[[], int]:
    """Returns a call that gives NOT_READY while `stream` has work, and lets other threads run."""
    return functools.partial(_driver().cuStreamQuery, ctypes.c_void_p(stream.cuda_stream))


def on(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    """Makes `stream` the current one, unless it is None."""
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


def copy_on(stream: torch.cuda.Stream | None, to: torch.Tensor, source: torch.Tensor) -> None:
    """None is the current stream. `source` may be dropped at once."""
    if stream is None or not source.is_cuda:
        to.copy_(source)
        return
    with torch.cuda.stream(stream):
        to.copy_(source)
    source.record_stream(stream)


class StreamOrder:
    """Makes work run on the device in the order of the calls, whichever streams it comes from.

    It costs nothing while the stream stays the same. Callers serialise their use of it.
    """

    def __init__(self, index: int) -> None:
        self.stream: torch.cuda.Stream | None = None
        self._index = index
        self._raw = -1
        self._event = Event()

    def follow(self, stream: torch.cuda.Stream | None) -> int:
        """Orders `stream`, or the current one, behind the last. Returns its cudaStream_t."""
        raw = raw_stream(self._index) if stream is None else stream.cuda_stream
        if raw != self._raw:
            if stream is None:
                stream = current_stream(self._index)
            # No dependency can cross the edge of a capture. A replay is ordered by its stream.
            if self.stream is not None and is_capturing(self.stream) == is_capturing(stream):
                self.wait(stream, self.stream)
            self.stream, self._raw = stream, raw
        return raw

    def fork(self, stream: torch.cuda.Stream, caller: torch.cuda.Stream) -> None:
        """Does what `follow` does, and also orders `stream` behind `caller`."""
        self.wait(stream, caller)
        if self._raw == caller.cuda_stream:
            self.stream, self._raw = stream, stream.cuda_stream
        self.follow(stream)

    def wait(self, stream: torch.cuda.Stream, other: torch.cuda.Stream) -> None:
        """Does what `stream.wait_stream(other)` does, without making an event each time."""
        self._event.record(other)
        self._event.wait(stream)


@contextlib.contextmanager
def beside_captures(device: torch.device) -> Iterator[None]:
    """Lets this thread map and pin memory on `device` while any thread captures a graph."""
    relaxed = 2
    exchange = _driver().cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(relaxed)
    with torch.cuda.device(device):
        exchanged = exchange(ctypes.byref(mode)) == 0
        try:
            yield
        finally:
            if exchanged:
                exchange(ctypes.byref(mode))
