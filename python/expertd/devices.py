"""Which device a group takes, and the order of the streams on a GPU."""

from __future__ import annotations

import contextlib

import torch

from expertd._library import native
from expertd.errors import ArgumentError


def resolve_device(device: torch.device | str | None) -> torch.device:
    """The device of a Group with this option: the CPU, or a GPU with its index."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    wrong = f"`device` is {device}; it must be the CPU or an available CUDA GPU"
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError):
        raise ArgumentError(wrong) from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise ArgumentError(wrong)
    index: int | None = device.index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def on_stream(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[object]:
    """As torch.cuda.stream, but for None it does not touch CUDA, which a CPU program may lack."""
    return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)


class StreamOrder:
    """Makes work run on a GPU in the order of the calls, whichever streams it is queued on.

    Groups that are given one follow it in each operation. It costs nothing while the stream stays
    the same. No wait crosses the edge of a graph capture.
    """

    def __init__(self, device: torch.device | str | None = None) -> None:
        self.device = resolve_device(device)
        if self.device.type != "cuda":
            raise ArgumentError(f"`device` is {self.device}; only a GPU has streams")
        self._order = native.create_order(self.device)
        self._streams: dict[int, torch.cuda.Stream] = {}

    def follow(self, stream: torch.cuda.Stream | None = None) -> None:
        """Orders `stream`, or the current one, behind the stream of the last call."""
        native.follow(self._order, stream)

    def fork(self, stream: torch.cuda.Stream) -> None:
        """Does what `follow` does, and also orders `stream` behind the current one."""
        native.fork(self._order, stream)

    def current_stream(self) -> torch.cuda.Stream:
        """What torch.cuda.current_stream returns, without the microseconds of a new object."""
        raw = native.current_stream(self._order)
        if raw not in self._streams:
            self._streams[raw] = torch.cuda.current_stream(self.device)
        return self._streams[raw]
