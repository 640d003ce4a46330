"""Who the ranks are and where they meet."""

from __future__ import annotations

import itertools
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from expertd import _daemon, _hosts, _settings
from expertd._daemon import Daemon, Peering
from expertd.errors import Error

_Value = TypeVar("_Value")
AllGather = Callable[[object], list[Any]]


@dataclass(frozen=True)
class Roster:
    """The ranks of a group to be, with their daemon. It takes no memory and no GPU."""

    name: str
    rank: int
    ranks: int
    daemon: Daemon
    gpu_sharers: int = 1
    """Ranks whose current GPU is this rank's, itself included. A named roster cannot know."""
    rendezvous: str | None = None
    """Where the daemons meet, if there are several."""
    node_sizes: tuple[int, ...] = ()
    """The ranks of each node, in order. A named roster cannot know."""

    @staticmethod
    def named(
        name: str,
        rank: int,
        ranks: int,
        *,
        socket: str | None = None,
        timeout: float | None = None,
        rendezvous: str | None = None,
    ) -> Roster:
        """For ranks that know only a name, which no other group of the daemon may have."""
        daemon = Daemon(_daemon.shared_socket(socket), name, _settings.timeout(timeout))
        return Roster(name, rank, ranks, daemon, rendezvous=rendezvous)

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
        all_gather: AllGather,
        *,
        socket: str | None = None,
        timeout: float | None = None,
    ) -> Roster:
        """Collective over any all-gather of Python objects, such as mpi4py's."""
        timeout = _settings.timeout(timeout)
        everyone = _gather(rank, all_gather, lambda: _introduce(socket, timeout))
        mine, first = everyone[rank], everyone[0]
        sizes = tuple(len(list(run)) for _, run in itertools.groupby(p.node for p in everyone))
        spans = len(sizes) > 1
        if spans:
            _require_one_kind(everyone)
        daemons: list[Daemon] = []

        def start() -> str:
            peering = None
            if spans and mine.socket is None:
                remote = any(other.host != mine.host for other in everyone)
                peering = Peering(_hosts.peer_host(remote), first.secret)
            daemons.append(Daemon(mine.socket, first.name, timeout, peering))
            leads = rank == 0 or everyone[rank - 1].node != mine.node
            return _peer_address(daemons[0], mine) if spans and leads else ""

        rendezvous = _gather(rank, all_gather, start)[0] or None
        sharers = sum(other.gpu == mine.gpu for other in everyone)
        return Roster(first.name, rank, len(everyone), daemons[0], sharers, rendezvous, sizes)

    def renamed(self, suffix: str) -> Roster:
        """The same ranks and daemon, for a further group. It involves no peer."""
        return replace(self, name=f"{self.name}-{suffix}")


class _Introduction(NamedTuple):
    """The group takes the name and the secret of rank 0."""

    name: str
    secret: str
    gpu: str | None
    host: str
    hostname: str
    node: object
    socket: str | None
    """That of a shared daemon."""

    def describe_daemon(self) -> str:
        kind = "a private daemon" if self.socket is None else f"the daemon at {self.socket}"
        return f"{kind} on {self.hostname}"


def _introduce(given_socket: str | None, timeout: float | None) -> _Introduction:
    path = _daemon.shared_socket(given_socket)
    node = _daemon.private_identity() if path is None else Daemon(path, "", timeout).identity()
    name, secret = f"py-{secrets.token_hex(8)}", secrets.token_hex(32)
    host = _hosts.boot_id(), socket.gethostname()
    return _Introduction(name, secret, _current_gpu(), *host, node, path)


def _gather(rank: int, all_gather: AllGather, produce: Callable[[], _Value]) -> list[_Value]:
    """If any rank fails to produce its value, all raise."""
    try:
        mine = produce()
    except (Error, OSError) as error:
        # The peers are in the same exchange, and would otherwise wait for this rank.
        all_gather(Error(f"rank {rank}: {error}", getattr(error, "code", "UNAVAILABLE")))
        raise
    values = all_gather(mine)
    for value in values:
        if isinstance(value, Error):
            raise value
    return values


def _current_gpu() -> str | None:
    if not torch.cuda.is_available():
        return None
    return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)


def _peer_address(daemon: Daemon, mine: _Introduction) -> str:
    if address := daemon.peer_address():
        return address
    raise Error(
        f"the ranks use several daemons, and {mine.describe_daemon()} does not listen for others; "
        "start each with --peer-listen and the same --peer-secret-file"
    )


def _require_one_kind(everyone: list[_Introduction]) -> None:
    first = everyone[0]
    for rank, other in enumerate(everyone):
        if (other.socket is None) != (first.socket is None):
            raise Error(
                f"rank 0 uses {first.describe_daemon()}, and rank {rank} "
                f"{other.describe_daemon()}; a private daemon trusts only its like, so set "
                "EXPERTD_SOCKET on all ranks or none"
            )
