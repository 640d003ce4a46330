"""How the ranks of a new buffer meet, and check that they have made it alike."""

from __future__ import annotations

import os
import secrets
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist

import expertd
from expertd.roster import AllGather

# With its id, this tells a process from all others, on any host and after a fork.
_PROCESS = secrets.token_hex(8)


class Peers(NamedTuple):
    roster: expertd.Roster
    processes: tuple[str, ...]
    """A handle is good in any buffer of the same processes in the same order."""


def all_gather_over(group: dist.ProcessGroup) -> AllGather:
    def all_gather(mine: object) -> list[Any]:
        everyone: list[Any] = [None] * group.size()
        dist.all_gather_object(everyone, mine, group)
        return everyone

    return all_gather


def agree(all_gather: AllGather, shared: Mapping[str, object]) -> tuple[str, ...]:
    """Collective. Every rank raises if any two differ in `shared`, whose keys name the values.

    Returns the ranks' processes.
    """
    everyone = all_gather((f"{_PROCESS}-{os.getpid()}", dict(shared)))
    for name, value in everyone[0][1].items():
        for rank, (_, theirs) in enumerate(everyone):
            if theirs.get(name) != value:
                raise expertd.ArgumentError(
                    f"ranks disagree: {name} is {value!r} on rank 0, and {theirs.get(name)!r} on "
                    f"rank {rank}"
                )
    return tuple(process for process, _ in everyone)


def meet(rank: int, all_gather: AllGather, shared: Mapping[str, object], purpose: str) -> Peers:
    """Collective. The ranks agree before any of them starts a daemon."""
    processes = agree(all_gather, shared)
    return Peers(expertd.Roster.gathered(rank, all_gather, purpose=purpose), processes)


def warn_of_nvlink_between_nodes(roster: expertd.Roster) -> None:
    """For a caller that has asked for it. One rank tells, so that a log has it once."""
    if roster.rank == 0 and len(roster.node_sizes) > 1:
        warnings.warn(
            "`allow_mnnvl` or `use_fabric` asks for NVLink between hosts, which expertd does not "
            f"use: rows between these {len(roster.node_sizes)} nodes go through their NICs",
            RuntimeWarning,
            stacklevel=3,
        )
