"""The stream on which a Buffer's call runs."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

import expertd
from deep_ep.events import EventHandle, EventOverlap

Tensors = Iterable[torch.Tensor | None]

# Left to other kernels when a decode call takes the whole GPU.
SPARE_SMS = 4


class Gpu:
    """A Buffer's use of one GPU."""

    def __init__(self, device: torch.device, sharers: int) -> None:
        self.device = device
        # One order for both lanes: two kernels that each wait for peers, and that start in
        # different orders on different ranks, could otherwise keep each other off the SMs.
        self.order = expertd.StreamOrder(device)
        sms: int = torch.cuda.get_device_properties(device).multi_processor_count
        # The blocks of all ranks on a GPU must be resident at once.
        self.max_sms = max(sms // sharers, 1)
        self.decode_sms = max((sms - SPARE_SMS) // sharers, 1)
        # A persistent kernel has its SMs to itself, and each rank's doorbell kernel needs another.
        self.max_engine_sms = max((sms - max(SPARE_SMS, sharers)) // sharers, 1)
        self._joining = torch.Event(device)

    @functools.cached_property
    def comm_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device, priority=-1)  # type: ignore[no-untyped-call]

    def fork(self) -> torch.cuda.Stream:
        """Returns the communication stream, behind the current one and the Buffer's last call."""
        self.order.fork(self.comm_stream)
        return self.comm_stream

    def branch(self) -> torch.cuda.Stream:
        """The same behind the current stream alone, for a call that finds its own place."""
        self.comm_stream.wait_stream(torch.cuda.current_stream(self.device))
        return self.comm_stream

    def join(self, stream: torch.cuda.Stream) -> None:
        """Makes `stream` wait for the communication stream."""
        self._joining.record(self.comm_stream)
        self._joining.wait(stream)


class Gpus(dict[torch.device, Gpu | None]):
    """Makes each at its first use. The CPU has None."""

    def __init__(self, sharers: int) -> None:
        self._sharers = sharers

    def __missing__(self, device: torch.device) -> Gpu | None:
        gpu = self[device] = Gpu(device, self._sharers) if device.type == "cuda" else None
        return gpu


def engine_sms(gpu: Gpu | None, sms: int) -> int:
    """What to join with for calls of `sms`. Only the daemon placement uses it."""
    return 0 if gpu is None else min(sms, gpu.max_engine_sms)


class Turn:
    """The span of one prefill call. `stream` is the communication stream, or None for the caller's.

    A call that neither starts at an event nor finishes asynchronously can overlap with nothing,
    so it stays on the caller's stream. `gpu` is None for CPU tensors.
    """

    __slots__ = ("_async", "_caller", "_gpu", "_previous", "_switched", "stream")

    def __init__(
        self,
        gpu: Gpu | None,
        previous_event: EventOverlap | EventHandle | None,
        async_finish: bool,
        allocate_on_comm_stream: bool,
    ) -> None:
        self._gpu = gpu
        self._previous = handle_of(previous_event)
        self._async = async_finish
        self._switched = allocate_on_comm_stream
        self.stream: torch.cuda.Stream | None = None

    def __enter__(self) -> Turn:
        gpu, previous = self._gpu, self._previous
        if gpu is None:
            return self
        if previous is None and not self._async:
            gpu.order.follow()
            return self
        self._caller = gpu.order.current_stream()
        self.stream = stream = gpu.comm_stream
        if previous is None or previous.cuda_event is None:
            gpu.order.fork(stream)
        else:
            previous.cuda_event.wait(stream)
            gpu.order.follow(stream)
        if self._switched:
            torch.accelerator.set_stream(stream)
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if self.stream is None or self._gpu is None:
            return
        if self._switched:
            torch.accelerator.set_stream(self._caller)
        if failure is not None or not self._async:
            self._gpu.join(self._caller)

    def switch(self) -> None:
        """Makes `stream` the current one for the rest of the call, which has torch operations."""
        if self.stream is not None and not self._switched:
            self._switched = True
            torch.accelerator.set_stream(self.stream)

    def finish(self, inputs: Tensors, outputs: Tensors) -> EventOverlap:
        """Keeps the allocator from reusing the call's tensors while another stream needs them."""
        stream = self.stream
        if stream is None:
            return EventOverlap(EventHandle() if self._async else None)
        if self._switched:
            _record(outputs, self._caller)
        elif self._async:
            _record(outputs, stream)
        if not self._async:
            return EventOverlap()
        _record(inputs, stream)
        return EventOverlap(EventHandle(stream))


def handle_of(event: EventOverlap | EventHandle | None) -> EventHandle | None:
    return event if event is None or isinstance(event, EventHandle) else event.event


def _record(tensors: Tensors, stream: torch.cuda.Stream) -> None:
    for tensor in tensors:
        if tensor is not None:
            tensor.record_stream(stream)
