"""Which expertd group serves which call, and how large its window is.

A Buffer learns shapes and devices only from its calls, so it joins at the first one. A later shape
that fits no window gets a further group. No group is replaced and a shape never changes groups:
captured graphs hold a window's addresses, and must meet eager peers there. Every choice follows
from values that all ranks share.
"""

from __future__ import annotations

import contextlib

import torch

import expertd
from deep_ep import _arenas
from deep_ep._arenas import ARENAS, Arenas, Sizes
from deep_ep._streams import Gpu, Gpus, engine_sms
from expertd import _library as c
from expertd._membership import Policy

SLOTS_PER_RANK = 4
MOST_TOPK = 32
LEAST_SLOT = 32 << 10
# A prefill batch beyond its slot goes in rounds of about 10 us each.
MOST_PREFILL_SLOT = 64 << 20
ENOUGH_PREFILL_SLOT = 8 << 20
MOST_PREFILL_HINT = 1 << 30
HINTED_PREFILL_TOKENS = 4096


Route = tuple[expertd.Group, Gpu | None, Arenas | None]


def slots_of_window(ranks: int, spans_nodes: bool, masks: bool) -> int:
    """Across nodes each slot has a twin, from which the network sends."""
    scratch = SLOTS_PER_RANK if spans_nodes or masks else 0
    return SLOTS_PER_RANK * ranks * (2 if spans_nodes else 1) + scratch


def decode_hint(max_tokens: int, hidden: int, ranks: int, experts: int) -> int:
    """Enough for any top-k and any number of nodes, neither of which the caller names."""
    slot = expertd.slot_bytes(
        ranks=ranks, hidden=hidden, experts=experts, topk=MOST_TOPK, max_tokens=max_tokens
    )
    return slots_of_window(ranks, True, True) * slot


def prefill_hint(row_bytes: int, ranks: int) -> int:
    routing_and_scales = 1024
    slot = min(HINTED_PREFILL_TOKENS * (row_bytes + routing_and_scales), MOST_PREFILL_SLOT)
    return min(SLOTS_PER_RANK * ranks * slot, MOST_PREFILL_HINT)


def _slot_within(size: int, slots: int) -> int:
    alignment = 256
    return size // slots // alignment * alignment


class Windows:
    """With `masks`, decode has groups of its own: a group that masks cannot take prefill."""

    def __init__(
        self, roster: expertd.Roster, nvl_bytes: int, rdma_bytes: int, decodes: bool, masks: bool
    ) -> None:
        self.groups: list[expertd.Group] = []
        self.routes: dict[object, Route] = {}
        """By device for prefill, and by device and shape for decode."""
        self.gpus = Gpus(roster.gpu_sharers)
        self._arenas: dict[expertd.Group, Arenas] = {}
        self._in_window = _arenas.setting()
        self._roster = roster
        self._masks = masks
        spans = len(roster.node_sizes) > 1
        self._prefill_bytes = nvl_bytes + (rdma_bytes if spans else 0)
        self._decode_bytes = rdma_bytes if decodes else 0
        self._prefill_slots = slots_of_window(roster.ranks, spans, False)
        self._decode_slots = slots_of_window(roster.ranks, spans, masks)
        self._prefill_slot = min(
            _slot_within(self._prefill_bytes, self._prefill_slots), MOST_PREFILL_SLOT
        )
        # Room for the other kind of call is cheaper than a second group, whose engine has its own
        # context. vLLM gives its decode buffer prefill bytes that it never uses, so few are taken.
        self._room_for_prefill = self._room_for_decode = 0
        if not masks:
            room = _slot_within(nvl_bytes, self._prefill_slots)
            self._room_for_prefill = min(room, ENOUGH_PREFILL_SLOT)
            hinted_slots = slots_of_window(roster.ranks, True, True)
            self._room_for_decode = _slot_within(self._decode_bytes, hinted_slots)

    def any_on(self, device: torch.device) -> expertd.Group | None:
        for group in self.groups:
            if group.device == device:
                return group
        return None

    def masking(self) -> list[expertd.Group]:
        return [group for group in self.groups if group.policy == "mask"]

    def for_prefill(self, device: torch.device, sms: int) -> expertd.Group:
        if route := self.routes.get(device):
            return route[0]
        if self._prefill_slot < LEAST_SLOT:
            raise expertd.ArgumentError(
                f"`num_nvl_bytes`, with `num_rdma_bytes` across nodes, is {self._prefill_bytes}; "
                f"dispatch needs at least {self._prefill_slots * LEAST_SLOT}. See "
                "Config.get_nvl_buffer_size_hint"
            )
        slot = max(self._prefill_slot, self._room_for_decode)
        staging = self._prefill_bytes + (0 if self._masks else self._decode_bytes)
        enough = self._room_for_prefill or min(self._prefill_slot, ENOUGH_PREFILL_SLOT)
        group = self._fitting(device, "fail", enough, self._prefill_bytes) or self._join(
            device, "fail", slot, staging, sms
        )
        self.routes[device] = group, self.gpus[device], None
        return group

    def for_decode(
        self,
        device: torch.device,
        hidden: int,
        experts: int,
        topk: int,
        max_tokens: int,
        casts: bool,
        sms: int,
    ) -> Route:
        """Chooses for a shape that is not yet in `routes`."""
        ranks = self._roster.ranks
        shape = {"hidden": hidden, "experts": experts, "topk": topk, "max_tokens": max_tokens}
        slot = expertd.slot_bytes(ranks=ranks, **shape)
        if slot > _slot_within(self._decode_bytes, self._decode_slots):
            raise expertd.ArgumentError(
                f"`num_rdma_bytes` is {self._decode_bytes}, and this shape needs "
                f"{self._decode_slots * slot}. See Buffer.get_low_latency_rdma_size_hint"
            )
        staging = expertd.staging_bytes(ranks=ranks, by_expert=True, **shape)
        policy: Policy = "mask" if self._masks else "fail"
        sizes = Sizes.of(self._in_window, c.Shape(c.EXPERT_LAYOUT, c.BF16, **shape), ranks, casts)
        group = self._fitting(device, policy, slot, staging, sizes.results) or self._join(
            device, policy, max(slot, self._room_for_prefill), staging, sms, sizes
        )
        route = group, self.gpus[device], self._arenas.get(group)
        self.routes[device, hidden, experts, topk, max_tokens] = route
        return route

    def close(self) -> None:
        self.routes.clear()
        self._arenas.clear()
        with contextlib.ExitStack() as closing:
            for group in self.groups:
                closing.callback(_close, group)

    def _fitting(
        self, device: torch.device, policy: Policy, slot: int, staging: int, results: int = 0
    ) -> expertd.Group | None:
        for group in self.groups:
            stages = group.placement == "inline" or group.staging_bytes >= staging
            arenas = self._arenas.get(group)
            if (
                (group.device, group.policy) == (device, policy)
                and group.slot_bytes >= slot
                and stages
                and (arenas.sizes.results if arenas else 0) >= results
            ):
                return group
        return None

    def _join(
        self,
        device: torch.device,
        policy: Policy,
        slot: int,
        staging: int,
        sms: int,
        sizes: Sizes | None = None,
    ) -> expertd.Group:
        gpu = self.gpus[device]
        group = expertd.Group(
            self._roster.renamed(str(len(self.groups))),
            device=device,
            sms=engine_sms(gpu, sms),
            slot_bytes=slot,
            heap_bytes=ARENAS * sum(sizes or ()),
            staging_bytes=staging,
            policy=policy,
        )
        if gpu is not None:
            group._share_order(gpu.order)
        self.groups.append(group)
        if sizes and sizes.results:
            self._arenas[group] = Arenas(group, sizes)
        return group


def _close(group: expertd.Group) -> None:
    try:
        group.close()
    except expertd.Error as error:
        # That this rank was masked, the mask has told its caller.
        if (group.policy, error.code) != ("mask", "ABORTED"):
            raise
