"""Brings vLLM's servers through their faults: without a rank that died, and with one that stalled.

The daemon's events say at once which worker has died, also while the servers are idle and notice
nothing. The servers' own status says when they can take an instruction. Ranks here are vLLM's
data-parallel ranks.
"""

from __future__ import annotations

import secrets
import socket
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

from expertd.serving import Failure, note
from expertd.serving.events import Events
from expertd.serving.vllm_api import Server, State, Status

# The time between two looks at the servers while all is well, and during a recovery.
CALM_SECONDS = 0.25
BUSY_SECONDS = 0.02
# A server shows that it has taken up an instruction within this time.
UPTAKE_SECONDS = 1.0
# What the survivors may take to read the lost experts from disk.
RELOAD_SECONDS = 600.0
ATTEMPTS = 3


def _named(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Driver:
    def __init__(
        self,
        servers: Sequence[Server],
        events: Events,
        timeout: float,
        on_loss: Callable[[int], None] = lambda rank: None,
        on_serving: Callable[[Sequence[Server]], None] = lambda servers: None,
    ) -> None:
        """`timeout` is the longest that a rank waits for another.

        `on_serving` gets the servers that take requests, whenever they change.
        """
        self._servers, self._events, self._timeout = servers, events, timeout
        self._on_loss, self._on_serving = on_loss, on_serving
        self._living = set(range(len(servers)))
        # Those that no longer live, and that vLLM still counts on.
        self._lost: set[int] = set()
        self._pool = ThreadPoolExecutor(len(servers))

    def all_answer(self) -> bool:
        return len(self._answering()) == len(self._servers)

    def await_start(self) -> None:
        """Ranks get ready together, so one that is a timeout behind the first is taken for lost."""
        while not self._answering():
            pass
        deadline = time.monotonic() + self._timeout
        while not self.all_answer() and time.monotonic() < deadline:
            pass

    def run(self) -> NoReturn:
        while True:
            self._on_serving([self._servers[rank] for rank in sorted(self._living)])
            while self._calm():
                self._events.wait(CALM_SECONDS)
            self._on_serving([])
            self._recover()

    def _answering(self) -> list[int]:
        time.sleep(CALM_SECONDS)
        mute = (State.GONE, State.SILENT)
        return [rank for rank, status in self._ask().items() if status.state not in mute]

    def _calm(self) -> bool:
        # A server that is merely slow to answer holds up no other.
        fine = all(s.state in (State.RUNNING, State.SILENT) for s in self._look().values())
        return fine and not self._lost

    def _recover(self) -> None:
        began = time.monotonic()
        for _ in range(ATTEMPTS):
            self._stop_all()
            error = self._restart()
            if error is None:
                seconds = time.monotonic() - began
                note(f"serving again after {seconds:.2f} s, with {_named(self._living)}")
                return
            note(f"the recovery has failed: {error}")
        raise Failure(f"giving up after {ATTEMPTS} attempts to recover")

    def _stop_all(self) -> None:
        """Returns once every living rank waits for an instruction."""
        deadline = time.monotonic() + self._timeout + UPTAKE_SECONDS
        while True:
            states = {rank: status.state for rank, status in self._look().items()}
            late = {rank for rank, state in states.items() if state is not State.WAITING}
            if not late:
                return
            self._instruct([rank for rank in late if states[rank] is State.RUNNING], "pause", {})
            if time.monotonic() > deadline:
                # Others may be late only because they wait for those whom the daemon blames.
                culprits = late & self._events.stalled() or late
                self._lose(culprits, f"has been stalled for over {self._timeout:g} s")
                deadline = time.monotonic() + self._timeout + UPTAKE_SECONDS
            self._events.wait(BUSY_SECONDS)

    def _restart(self) -> str | None:
        """One round of vLLM's recovery, in which the ranks succeed or fail together."""
        removed = set(self._lost)
        parameters: dict[str, Any] = {}
        if removed:
            note(f"scaling down by {_named(removed)}")
            # vLLM reads the last two if the rank that held its store is among those removed.
            parameters["removed_dp_ranks"] = sorted(removed)
            parameters["dp_master_ip"] = self._servers[min(self._living)].host
            parameters["dp_store_port"] = _free_port()
        else:
            note("no rank is lost, so all retry")
        request = self._instruct(self._living, "scale_down" if removed else "retry", parameters)
        error = self._outcome(request)
        # That error means that an earlier driver has removed them.
        if error is None or "Invalid removed_dp_ranks" in error:
            self._lost -= removed
        return error

    def _outcome(self, request: str) -> str | None:
        began = time.monotonic()
        while (seconds := time.monotonic() - began) < self._timeout + RELOAD_SECONDS:
            self._events.wait(BUSY_SECONDS)
            statuses = self._look().values()
            for status in statuses:
                if status.failed_request == request:
                    return status.error
            states = {status.state for status in statuses}
            # If all have answered, and none runs or has failed, they have met their next fault.
            moved_on = State.SILENT not in states and seconds > UPTAKE_SECONDS
            if State.RECOVERING not in states and (State.RUNNING in states or moved_on):
                return None
        return f"it has not ended in {seconds:.0f} s"

    def _look(self) -> dict[int, Status]:
        """The status of those that live."""
        self._lose(self._events.dead(), "has lost a worker, as the daemon reports")
        statuses = self._ask()
        gone = [rank for rank, status in statuses.items() if status.state is State.GONE]
        self._lose(gone, "has ended")
        if not self._living:
            raise Failure("no rank is left")
        return {rank: statuses[rank] for rank in self._living}

    def _lose(self, ranks: Iterable[int], reason: str) -> None:
        for rank in sorted(self._living.intersection(ranks)):
            note(f"rank {rank} {reason}")
            self._living.remove(rank)
            self._lost.add(rank)
            self._on_serving([])
            self._on_loss(rank)

    def _ask(self) -> dict[int, Status]:
        ranks = sorted(self._living)
        statuses = self._pool.map(lambda rank: self._servers[rank].status(), ranks)
        return dict(zip(ranks, statuses, strict=True))

    def _instruct(
        self, ranks: Collection[int], instruction: str, parameters: dict[str, Any]
    ) -> str:
        request = f"expertd-{secrets.token_hex(8)}"
        servers = [self._servers[rank] for rank in ranks]
        list(self._pool.map(lambda s: s.instruct(instruction, request, parameters), servers))
        return request
