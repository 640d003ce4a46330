"""Who the ranks are and where they meet."""

from __future__ import annotations

import itertools
import secrets
import socket
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from expertd import _daemon, _hosts, _settings
from expertd._daemon import Daemon, Peering
from expertd.errors import ArgumentError, Error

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
    initial_ranks: int = 0
    """How many the group starts with, or 0 for all."""
    node_ranks: int = 0
    """With `initial_ranks`: how many ranks a node is to hold."""
    _secret: str = field(default="", repr=False)
    _key: str = field(default="", repr=False)
    """With these two, later ranks find the private daemons or start ones that those trust."""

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
        ranks: int | None = None,
        node_ranks: int = 0,
        purpose: str = "",
    ) -> Roster:
        """Collective over any all-gather of Python objects, such as mpi4py's.

        The name is rank 0's program, its `purpose` and a random part, as in "vllm-decode-3fa2c1d0".

        With more `ranks` than take part in that, the others start absent, and come in later by an
        `invitation`. `node_ranks` says how many a node is to hold then.
        """
        timeout = _settings.timeout(timeout)
        everyone = _gather(
            rank, all_gather, lambda: _introduce(socket, timeout, ranks, node_ranks, purpose)
        )
        mine, first = everyone[rank], everyone[0]
        sizes = tuple(len(list(run)) for _, run in itertools.groupby(p.node for p in everyone))
        present, ranks = len(everyone), first.ranks or len(everyone)
        if ranks < present:
            raise ArgumentError(f"`ranks` is {ranks}, but {present} ranks have met")
        node_ranks = first.node_ranks_for(sizes) if present < ranks else 0
        sizes = _with_absent(sizes, ranks - present, node_ranks)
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
        if present < ranks and mine.gpu and len({other.gpu for other in everyone}) < present:
            # Graphs hold their share of a GPU, so it must leave room for the ranks to come.
            sharers = max(sizes)
        return Roster(
            *(first.name, rank, ranks, daemons[0], sharers, rendezvous, sizes),
            initial_ranks=present if present < ranks else 0,
            node_ranks=node_ranks,
            _secret=first.secret,
            _key=first.name,
        )

    def invitation(self) -> Invitation:
        """What a later rank needs to find the group. Any member of a gathered roster can give it.

        It can be pickled. It holds the secret of private daemons, so keep it within the job.
        """
        if not self.node_sizes:
            raise Error("a named roster needs no invitation: a later rank gives the same name")
        terms = {name: value for name, value in vars(self).items() if name not in _OWN}
        # The first rendezvous may be gone by now, and any member's daemon serves as one.
        rendezvous = self.daemon.peer_address() if self.rendezvous else None
        return Invitation(terms, rendezvous, _hosts.boot_id(), self.daemon.identity())

    @staticmethod
    def invited(
        invitation: Invitation,
        rank: int,
        *,
        socket: str | None = None,
        timeout: float | None = None,
    ) -> Roster:
        """For a rank that starts absent, or that replaces another. It involves no peer."""
        terms, timeout = invitation.terms, _settings.timeout(timeout)
        if rank not in range(terms["ranks"]):
            raise ArgumentError(f"`rank` is {rank!r}; it must be from 0 to {terms['ranks'] - 1}")
        path, key, peering = _daemon.shared_socket(socket), terms["_key"], None
        if invitation.rendezvous and path is None:
            remote = invitation.host != _hosts.boot_id()
            peering = Peering(_hosts.peer_host(remote), terms["_secret"])
            # A daemon holds one of the later nodes, so each has its own, on whichever host.
            ends = itertools.accumulate(terms["node_sizes"], initial=0)
            first = max(end for end in ends if end <= rank)
            if 0 < terms["initial_ranks"] <= first:
                key += f"/{first}"
        daemon = Daemon(path, key, timeout, peering)
        if not invitation.rendezvous and daemon.identity() != invitation.node:
            raise Error(
                f"rank {rank} uses another daemon than its group, which was laid out for one node; "
                "start the first ranks with EXPERTD_NODE_RANKS set to the ranks that a node holds"
            )
        return Roster(rank=rank, daemon=daemon, rendezvous=invitation.rendezvous, **terms)

    def renamed(self, suffix: str) -> Roster:
        """The same ranks and daemon, for a further group. It involves no peer."""
        return replace(self, name=f"{self.name}-{suffix}")


_OWN = "rank", "daemon", "rendezvous"


@dataclass(frozen=True, repr=False)
class Invitation:
    """See `Roster.invitation`. Its fields are no part of the interface."""

    terms: dict[str, Any]
    rendezvous: str | None
    host: str
    node: object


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
    ranks: int | None
    node_ranks: int
    gpus: int
    """Of its host, if the ranks need more and its daemon can meet others. Otherwise 0."""

    def node_ranks_for(self, sizes: tuple[int, ...]) -> int:
        """Servers tell how far they may grow, but not where to. A rank most likely has a GPU."""
        if self.node_ranks or len(sizes) > 1:
            return self.node_ranks or max(sizes)
        return self.gpus if self.gpus >= sizes[0] else self.ranks or 0

    def describe_daemon(self) -> str:
        kind = "a private daemon" if self.socket is None else f"the daemon at {self.socket}"
        return f"{kind} on {self.hostname}"


def _with_absent(sizes: tuple[int, ...], absent: int, each: int) -> tuple[int, ...]:
    """The nodes' sizes once `absent` ranks have come, as the daemon lays them out."""
    if absent == 0:
        return sizes
    last = max(min(sizes[-1] + absent, each), sizes[-1])
    whole, rest = divmod(absent - (last - sizes[-1]), each)
    return *sizes[:-1], last, *[each] * whole, *([rest] if rest else [])


def _introduce(
    given_socket: str | None,
    timeout: float | None,
    ranks: int | None,
    node_ranks: int,
    purpose: str,
) -> _Introduction:
    path = _daemon.shared_socket(given_socket)
    shared = None if path is None else Daemon(path, "", timeout)
    node = _daemon.private_identity() if shared is None else shared.identity()
    gpu, gpus = _current_gpu(), _hosts.gpus()
    outgrows = gpu and gpus < (ranks or 0) and (shared is None or shared.peer_address())
    room = _settings.node_ranks(node_ranks), gpus if outgrows else 0
    name = "-".join(filter(None, [_settings.group_name(), purpose, secrets.token_hex(4)]))
    secret = secrets.token_hex(32)
    host = _hosts.boot_id(), socket.gethostname()
    return _Introduction(name, secret, gpu, *host, node, path, ranks, *room)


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
