"""Keeps vLLM's surviving ranks from waiting out a timeout for one another.

The ranks meet in a gloo all-reduce at each step. When one dies, those that exchange with it fail at
once and stop for recovery, but keep their connections open. With four ranks or more, the rest then
wait for those until --cpu-distributed-timeout-seconds has passed. So a rank that stops hangs up on
its peers here. That costs nothing, since every recovery makes these groups anew.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import importlib
import os
import socket
import stat
import sys
from collections.abc import Iterator
from typing import Any

import torch

from expertd.serving import DROPINS

_UNUSED_TAG = 0x65787064


@contextlib.contextmanager
def _closing_ends_connections() -> Iterator[None]:
    """A socket that is closed meanwhile is shut down too, since a forked worker also holds it."""
    copies: dict[int, int] = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            # The listing's own descriptor is free again, and a copy may have taken its number.
            if descriptor not in copies.values() and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                copies[descriptor] = os.dup(descriptor)
    try:
        yield
    finally:
        for descriptor, copy in copies.items():
            if _same_file(descriptor, copy):
                os.close(copy)
                continue
            with contextlib.suppress(OSError), socket.socket(fileno=copy) as closed:
                closed.shutdown(socket.SHUT_RDWR)


def _same_file(descriptor: int, other: int) -> bool:
    try:
        return os.path.sameopenfile(descriptor, other)
    except OSError:
        return False


def hang_up(group: Any) -> None:
    """Gloo has no call for this, but closes all of a group's connections when a wait times out."""
    with _closing_ends_connections():
        for peer in range(group.size()):
            if peer != group.rank():
                with contextlib.suppress(RuntimeError):
                    nothing = group.recv([torch.zeros(1)], peer, _UNUSED_TAG)
                    nothing.wait(datetime.timedelta(milliseconds=1))


def _hang_up_worker(_: object) -> None:
    hang_up(importlib.import_module("vllm.distributed").get_dp_group().cpu_group)


def install() -> None:
    """vLLM calls this in each of its processes. It acts only under `expertctl run`."""
    if str(DROPINS) not in sys.path:
        return
    try:
        module = importlib.import_module("vllm.v1.fault_tolerance.engine_core_sentinel")
        stop = module.EngineCoreSentinel.on_fault
    except (ImportError, AttributeError):
        # This release has no fault tolerance, or another. Its survivors wait for the timeout.
        return

    @functools.wraps(stop)
    def hang_up_and_stop(sentinel: Any, *arguments: Any, **keywords: Any) -> Any:
        # Whatever fails here, such as a call to a dead worker, the engine must go on to stop.
        with contextlib.suppress(Exception):
            hang_up(sentinel.engine.dp_group)
            limit = sentinel.engine_recovery_timeout_sec
            sentinel.engine.model_executor.collective_rpc(_hang_up_worker, timeout=limit)
        return stop(sentinel, *arguments, **keywords)

    module.EngineCoreSentinel.on_fault = hang_up_and_stop
