"""Which expertd group serves a Buffer's calls, and how large its window is.

A Buffer learns shapes and devices only from its calls, so it joins at the first one. That group
then serves every shape. Captured graphs hold its addresses, so it cannot be replaced, and ranks
that disagree on a shape must meet in it to find that out.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, NamedTuple

import torch

import expertd
from deep_ep import _wording
from deep_ep._sizes import (
    ENOUGH_PREFILL_SLOT,
    MAX_PREFILL_SLOT,
    SPARE_BYTES,
    DecodeShape,
    Slots,
)
from deep_ep._streams import Gpu, Gpus, engine_sms

# A window that is sized by a model's first layer leaves room for layers with this top-k.
ROOM_FOR_TOPK = 8

# After a loss vLLM's ranks stop until they are told to clean the mask, but not all in one step.
REGROUP_SECONDS = 1.0


class Route(NamedTuple):
    """How the calls of one shape go."""

    group: expertd.Group
    gpu: Gpu | None
    splits: bool
    """Whether the shape fits a slot. If not, a call goes in rounds and cannot be split."""


class Windows:
    """One group on each device, or two if decode masks, since such a group cannot take prefill."""

    def __init__(
        self,
        roster: expertd.Roster,
        nvl_bytes: int,
        rdma_bytes: int,
        decodes: bool,
        masks: bool,
    ) -> None:
        self.groups: list[expertd.Group] = []
        self.routes: dict[object, Route] = {}
        """By device and decode shape. Under a device alone is any route that has its tensors."""
        self.gpus = Gpus(roster.gpu_sharers)
        self._joined: dict[tuple[torch.device, bool], Route] = {}
        """By device, and by whether it is for decode. One group may be there under both."""
        self._names = map(str, itertools.count())
        self._roster, self._masks = roster, decodes and masks
        self._slots = Slots(roster.ranks, len(roster.node_sizes) > 1, not decodes)
        self._decode_bytes = rdma_bytes if decodes else 0
        self._prefill_bytes = nvl_bytes
        if self._slots.spans_nodes and not self._masks:
            self._prefill_bytes += rdma_bytes
        self._nvl_bytes = nvl_bytes
        self._shared_bytes = max(self._prefill_bytes, nvl_bytes + self._decode_bytes)

    def masking(self) -> list[expertd.Group]:
        return [group for group in self.groups if group.policy == "mask"]

    def prefill_on(self, device: torch.device) -> Route | None:
        return self._joined.get((device, False))

    def for_prefill(
        self, device: torch.device, hidden: int, experts: int, topk: int, sms: int
    ) -> Route:
        """Joins. The shape tells only how much room to leave for decode."""
        if self._prefill_bytes <= 0:
            raise expertd.ArgumentError(
                f"`num_nvl_bytes` is {self._nvl_bytes}, which leaves no room for dispatch and "
                "combine. See Config.get_nvl_buffer_size_hint"
            )
        slot = anyones = min(self._slots.within(self._prefill_bytes), MAX_PREFILL_SLOT)
        takes_decode = self._decode_bytes > 0 and not self._masks
        if takes_decode:
            room = self._decode_slot(DecodeShape(self._slots.ranks, hidden, experts, topk, 1))
            slot, anyones = max(slot, room), self._whole_slot()
        route = self._joined[device, False] = self._join(device, slot, anyones, False, sms)
        if takes_decode:
            self._joined[device, True] = route
        return route

    def for_decode(self, device: torch.device, shape: DecodeShape, sms: int) -> Route:
        """Chooses for a shape that is not yet in `routes`, and refuses one that is too large."""
        slot = shape.slot()
        needed = min(self._slots.window_for(slot) - SPARE_BYTES, shape.deep_ep_bytes())
        allowed = needed <= self._decode_bytes
        route = self._joined.get((device, True))
        if route is None:
            first = shape if allowed else shape._replace(max_tokens=1)
            slots = self._first_decode_slot(first), self._whole_slot()
            route = self._joined[device, True] = self._join(device, *slots, self._masks, sms)
            if not self._masks and self._prefill_bytes > 0:
                self._joined[device, False] = route
        splits = slot <= route.group.slot_bytes
        if not allowed or (self._masks and not splits):
            _show_to_peers(route.group, shape, sms)
            raise expertd.ArgumentError(
                f"`num_rdma_bytes` is {self._decode_bytes}, which is too few for a "
                f"`num_max_dispatch_tokens_per_rank` of {shape.max_tokens} at this shape; "
                f"Buffer.get_low_latency_rdma_size_hint gives {shape.hint()}"
            )
        route = self.routes[(device, *shape[1:])] = route._replace(splits=splits)
        return route

    def close(self) -> None:
        self.routes.clear()
        self._joined.clear()
        with contextlib.ExitStack() as closing:
            for group in self.groups:
                closing.callback(leave, group)

    def _whole_slot(self) -> int:
        """All that decode may take. It follows from the constructor's arguments alone."""
        return self._slots.within(self._decode_bytes if self._masks else self._shared_bytes)

    def _decode_slot(self, shape: DecodeShape) -> int:
        """Room for every batch of this model that `num_rdma_bytes` allows.

        A size hint allows for any top-k and for several nodes, so a model needs less than its hint.
        Under `masks` no call can go in rounds, and later shapes are unknown, so all is taken.
        """
        size = self._decode_bytes
        shape = shape._replace(topk=max(shape.topk, ROOM_FOR_TOPK))
        hinted = None if self._masks else shape.hinted_by(size)
        most = self._slots.within(size)
        return most if hinted is None else min(hinted.slot(), most)

    def _first_decode_slot(self, shape: DecodeShape) -> int:
        # Under `masks` the choice is between passing the bound and refusing what DeepEP takes.
        needed = shape.slot() if self._masks else min(shape.slot(), self._whole_slot())
        slot = max(self._decode_slot(shape), needed)
        if self._nvl_bytes and not self._masks:
            # vLLM gives its decode buffer prefill bytes that it never uses, so few are taken.
            slot = max(slot, min(self._slots.within(self._nvl_bytes), ENOUGH_PREFILL_SLOT))
        return slot

    def _join(self, device: torch.device, slot: int, anyones: int, masks: bool, sms: int) -> Route:
        """Ranks whose slots differ have made different calls, and the daemon knows only sizes.

        They join again with the slot `anyones`, with which the call itself tells how they differ.
        """
        group = self._group(device, slot, masks, sms) or self._group(device, anyones, masks, sms)
        if group is None:
            raise expertd.ArgumentError(
                "ranks disagree: some have called `low_latency_dispatch`, and others `dispatch`"
            )
        self.groups.append(group)
        route = self.routes[device] = Route(group, self.gpus[device], True)
        return route

    def _group(
        self, device: torch.device, slot: int, masks: bool, sms: int
    ) -> expertd.Group | None:
        """Returns None on all ranks if they ask for different windows."""
        roster, gpu = self._roster.renamed(next(self._names)), self.gpus[device]
        try:
            return join(
                *(roster, device, gpu, sms),
                slot_bytes=slot,
                policy="mask" if masks else "fail",
                regroup=REGROUP_SECONDS if masks else None,
                high_throughput_only=self._slots.high_throughput_only,
            )
        except expertd.Error as error:
            if _wording.is_about_a_window(error):
                return None
            raise


def join(
    roster: expertd.Roster, device: torch.device, gpu: Gpu | None, sms: int, **options: Any
) -> expertd.Group:
    """A group whose calls behave as a Buffer's, and mostly take `sms`."""
    return expertd.Group(
        roster,
        device=device,
        sms=engine_sms(gpu, sms),
        stream_order=None if gpu is None else gpu.order,
        detach=True,
        hooks=True,
        reword=_wording.for_buffer,
        **options,
    )


def _show_to_peers(group: expertd.Group, shape: DecodeShape, sms: int) -> None:
    """Takes the step of a call that must be refused, with an empty count of its shape.

    Peers that have another shape are in that step. They would otherwise wait for this rank, and
    then take its next call for this one.
    """
    if group.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    ids = torch.empty(0, shape.topk, dtype=torch.int32, device=group.device)
    group.count(
        ids, shape.experts, shape.hidden, layout="expert", max_tokens=shape.max_tokens, sms=sms
    )


def leave(group: expertd.Group) -> None:
    try:
        group.close()
    except expertd.Error as error:
        # That this rank was masked, the mask has told its caller.
        if (group.policy, error.code) != ("mask", "ABORTED"):
            raise
