"""The streams and the SMs with which a Buffer's calls run."""

from __future__ import annotations

import torch

import expertd
from deep_ep.events import EventHandle, EventOverlap

# Left to other kernels when a decode call takes the whole GPU.
SPARE_SMS = 4
# On one node a dispatch of so many bytes ends about as soon after its counts as the host, which has
# waited for those, could queue work to overlap with it.
BRIEF_BYTES = 4 << 20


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
        self.brief_bytes = BRIEF_BYTES

    def comm_stream(self) -> torch.cuda.Stream:
        """For the Buffer's caller, who may queue work there that every later call must follow."""
        self.brief_bytes = -1
        return self.order.side_stream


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


def handle_of(event: EventOverlap | EventHandle | None) -> EventHandle | None:
    return event.event if isinstance(event, EventOverlap) else event
