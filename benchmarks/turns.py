"""Lets two runs of the suite take turns, so that their eager calls meet the same host.

The cores of a virtual machine change speed by half within a second, which would otherwise decide a
ratio. Only the run that has the turn uses the GPU. Each passes it on after every short round.
"""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

import torch.distributed as dist

_links: list[socket.socket] = []


def meet(name: str) -> None:
    """Waits for the other run of this name, and then for the first turn. Ranks inherit the link."""
    address = f"\0expertd-suite-{name}"
    own = socket.socket(socket.AF_UNIX)
    try:
        own.bind(address)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        own.connect(address)
        own.recv(1)
        _links.append(own)
    else:
        with own:
            own.listen()
            _links.append(own.accept()[0])


def pass_turn() -> None:
    """Collective. It returns with the next turn, or at once if there is no other run any more."""
    dist.barrier()
    if _links and dist.get_rank() == 0:
        with contextlib.suppress(ConnectionError):
            _links[0].send(b".")
            _links[0].recv(1)
    dist.barrier()


@contextlib.contextmanager
def on_own_core() -> Iterator[None]:
    """Keeps the calling thread on a core that its rank has in both runs."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[dist.get_rank() * len(cores) // dist.get_world_size() - 1]})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
