"""Who the ranks are and where they meet."""

from __future__ import annotations

import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist

from expertd import _settings
from expertd._daemon import Daemon
from expertd.errors import Error


@dataclass(frozen=True)
class Roster:
    """The ranks of a group to be, with their daemon. It takes no memory and no GPU."""

    name: str
    rank: int
    ranks: int
    daemon: Daemon
    gpu_sharers: int = 1
    """Ranks whose current GPU is this rank's, itself included. A named roster cannot know."""

    @staticmethod
    def named(
        name: str, rank: int, ranks: int, *, socket: str | None = None, timeout: float | None = None
    ) -> Roster:
        """For ranks that know only a name, which no other group of the daemon may have."""
        return Roster(name, rank, ranks, Daemon(socket, name, _settings.timeout(timeout)))

    @staticmethod
    def over(
        group: dist.ProcessGroup, *, socket: str | None = None, timeout: float | None = None
    ) -> Roster:
        """Collective over a gloo or NCCL process group, which is not used afterwards."""

        def all_gather(mine: object) -> list[Any]:
            everyone: list[Any] = [None] * group.size()
            dist.all_gather_object(everyone, mine, group)
            return everyone

        return Roster.gathered(group.rank(), all_gather, socket=socket, timeout=timeout)

    @staticmethod
    def gathered(
        rank: int,
        all_gather: Callable[[object], list[Any]],
        *,
        socket: str | None = None,
        timeout: float | None = None,
    ) -> Roster:
        """Collective over any all-gather of Python objects, such as mpi4py's."""
        timeout = _settings.timeout(timeout)
        names, gpus = zip(*all_gather((f"py-{secrets.token_hex(8)}", _current_gpu())), strict=True)
        try:
            daemon = Daemon(socket, names[0], timeout)
            found = _describe(daemon)
        except (Error, OSError) as error:
            # The peers are in the same exchange, and would otherwise wait for this rank.
            all_gather(Error(f"rank {rank}: {error}", getattr(error, "code", "UNAVAILABLE")))
            raise
        _require_one_daemon(all_gather(found))
        return Roster(names[0], rank, len(names), daemon, gpus.count(gpus[rank]))

    def renamed(self, suffix: str) -> Roster:
        """The same ranks and daemon, for a further group. It involves no peer."""
        return replace(self, name=f"{self.name}-{suffix}")


def _current_gpu() -> str | None:
    if not torch.cuda.is_available():
        return None
    index = torch.cuda.current_device()
    return str(getattr(torch.cuda.get_device_properties(index), "uuid", index))


def _describe(daemon: Daemon) -> tuple[object, str]:
    return daemon.identity(), f"{daemon.socket} on {socket.gethostname()}"


def _require_one_daemon(found: list[Error | tuple[object, str]]) -> None:
    daemons = []
    for entry in found:
        if isinstance(entry, Error):
            raise entry
        daemons.append(entry)
    first_identity, first_place = daemons[0]
    for rank, (identity, place) in enumerate(daemons):
        if identity != first_identity:
            raise Error(
                f"rank 0 uses the daemon at {first_place}, and rank {rank} another at {place}; a "
                "group cannot span hosts or daemons, so give all ranks one host and EXPERTD_SOCKET",
                "UNIMPLEMENTED",
            )
