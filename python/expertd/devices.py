"""Which device a group takes, and the order of the streams on a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Protocol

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

    @property
    def side_stream(self) -> torch.cuda.Stream:
        """A stream of high priority, on which a `turn` runs beside the caller's work."""
        return native.side_stream(self._order)

    def follow(self, stream: torch.cuda.Stream | None = None) -> None:
        """Orders `stream`, or the current one, behind the stream of the last call."""
        native.follow(self._order, stream)

    def fork(self, stream: torch.cuda.Stream) -> None:
        """Does what `follow` does, and also orders `stream` behind the current one."""
        native.fork(self._order, stream)

    def current_stream(self) -> torch.cuda.Stream:
        """What torch.cuda.current_stream returns, without the microseconds of a new object."""
        return native.current_stream(self._order)


class Event:
    """Marks the work queued so far on `stream`, or on the current stream."""

    __slots__ = ("__weakref__", "_point")

    def __init__(self, stream: torch.cuda.Stream | None = None) -> None:
        # A process that has not touched CUDA has queued nothing.
        queued = stream is not None or torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._point = native.record_event(stream) if queued else None

    def current_stream_wait(self) -> None:
        if self._point is not None:
            native.await_event(self._point)

    @property
    def cuda_event(self) -> torch.Event | None:
        return None if self._point is None else native.lend_event(self._point)


class Turn(Protocol):
    """The span of one call. It ends with the caller's stream behind the call, unless `finish` has
    left that in the background."""

    @property
    def stream(self) -> torch.cuda.Stream | None:
        """What to give the call: the order's side stream, or None for the caller's."""

    def __enter__(self) -> Turn: ...

    def __exit__(self, kind: object, failure: object, trace: object, /) -> None: ...

    def switch(self) -> None:
        """Makes `stream` the current one for the rest of the turn, for torch operations."""

    def choose_stream(self) -> bool | None:
        """Give it to the dispatch of a `brief` turn. That dispatch's handle is then an input."""

    def hold(self, inputs: Sequence[torch.Tensor | None], /) -> None:
        """Names inputs ahead of `finish`, so that their cost falls into the wait for counts."""

    def finish(
        self, inputs: Sequence[torch.Tensor | None], outputs: Sequence[torch.Tensor | None], /
    ) -> Event | None:
        """Keeps the allocator from reusing the call's tensors while another stream needs them.

        It returns the call's end if the turn is in the `background`.
        """


def turn(
    order: StreamOrder | None,
    previous_event: Event | None = None,
    background: bool = False,
    allocates_there: bool = False,
    brief: bool = False,
) -> Turn:
    """Chooses the stream of a call in a `with` block. `order` is None on the CPU.

    A call that starts at `previous_event`, or that ends in the `background`, runs on the side
    stream. With `allocates_there` that is also the current one. Any other call can overlap with
    nothing, and stays on the caller's stream.

    A `brief` call is a dispatch that waits for its counts and ends soon after, so that a second
    stream costs more than it could hide. It needs the side stream only to start at an event, and
    then holds up the caller's stream if that is idle by the time the counts have come.
    """
    return native.turn(order and order._order, previous_event, background, allocates_there, brief)
