"""What ranks tell one another through the caller's store before they share a group.

A new rank cannot know whether it founds a group or comes to one that runs. So it says hello under
a random token, and waits for a welcome with that token: from rank 0 once all founders have said
hello, or from the members of a running group. A store may serve for many resizes and keeps what
killed ranks have left there, so each message names the token or the round that it belongs to.
"""

from __future__ import annotations

import enum
import itertools
import pickle
import secrets
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch.distributed import Store as TorchStore  # type: ignore[attr-defined]

import expertd
from expertd.roster import AllGather

# How long a rank waits for others to call connect_ranks, as in NIXL. They may be loading a model.
CONNECT_SECONDS = 300.0
POLL_SECONDS = 0.005


class Step(enum.IntEnum):
    """How far a rank has come that joins a running group."""

    UNHEARD = 0
    JOINING = 1
    STANDS_BY = 2
    ADMITTED = 3
    FAILED = 4


class Founding(NamedTuple):
    """The welcome of rank 0 to a new group."""

    name: str
    ranks: list[int]


class Welcome(NamedTuple):
    """That of a group which runs."""

    invitation: expertd.Invitation
    terms: Mapping[str, object]
    round: int
    """How many times the members have connected to new ranks, this time included."""
    at_once: bool
    """Whether they admit the rank as soon as it has joined."""


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True


class Store:
    """No call blocks inside the store, whose client the server's other threads may share."""

    def __init__(self, store: TorchStore, rank: int) -> None:
        self._store, self._rank = store, rank

    def detached(self) -> Store:
        """One with its own connection, which another thread's wait in the store cannot hold up."""
        return Store(self._store.clone(), self._rank)  # type: ignore[attr-defined]

    # A new rank.

    def say_hello(self, ranks: list[int]) -> Founding | Welcome:
        token, own = secrets.token_hex(8), self._rank
        self._write("hello", own, token)

        def welcomed() -> bool:
            if own == 0 and all(tokens := [self._read("hello", rank) for rank in ranks]):
                for rank, theirs in zip(ranks, tokens, strict=True):
                    self._write("welcome", rank, (theirs, Founding(token, ranks)))
            answer[:] = self._read("welcome", own) or (None, None)
            return bool(answer[0] == token)

        answer: list[Any] = []
        try:
            if not wait_until(welcomed, CONNECT_SECONDS):
                silent = [rank for rank in ranks if not self._read("hello", rank)]
                raise _not_connected(silent or [0], own)
        finally:
            self._erase("hello", own)
        self._erase("welcome", own)
        welcome: Founding | Welcome = answer[1]
        return welcome

    def all_gather_among(self, founding: Founding, seconds: float) -> AllGather:
        turns = itertools.count()

        def all_gather(mine: object) -> list[Any]:
            topic = f"{founding.name}/{next(turns)}"
            self._write(topic, self._rank, mine)
            keys = [_key(topic, rank) for rank in founding.ranks]
            if not wait_until(lambda: self._store.check(keys), seconds):
                late = [r for r in founding.ranks if not self._store.check([_key(topic, r)])]
                message = f"ranks {late} have stopped answering in connect_ranks for {seconds:g} s"
                raise expertd.Error(message, "DEADLINE_EXCEEDED")
            values = [self._read(topic, rank) for rank in founding.ranks]
            # The last reader clears up, since the values hold the secret of private daemons.
            if self._store.add(_key(topic, -1), 1) == len(keys):
                for rank in founding.ranks:
                    self._erase(topic, rank)
            return values

        return all_gather

    def report(self, round: int, step: Step, detail: str = "") -> None:
        self._write("step", self._rank, (round, step, detail))

    def is_called(self, round: int) -> bool:
        return bool(self._read("call", self._rank) == round)

    # The members.

    def welcome(self, ranks: Collection[int], welcome: Welcome, seconds: float) -> dict[int, str]:
        """Waits until the ranks stand by, for `seconds` once all have begun to join.

        Returns what has become of those that do not.
        """

        def have_heard() -> bool:
            unheard[:] = [r for r in ranks if self.step(r, welcome.round)[0] is Step.UNHEARD]
            for rank in unheard:
                if token := self._read("hello", rank):
                    self._write("welcome", rank, (token, welcome))
            return not unheard

        unheard: list[int] = []
        try:
            if not wait_until(have_heard, CONNECT_SECONDS):
                raise _not_connected(unheard, self._rank)
        finally:
            for rank in ranks:
                self._erase("welcome", rank)
        self.await_step(dict.fromkeys(ranks, welcome.round), Step.STANDS_BY, seconds)
        steps = {rank: self.step(rank, welcome.round) for rank in ranks}
        return {
            rank: detail or f"it has not ended its join in {seconds:g} s"
            for rank, (step, detail) in steps.items()
            if step not in (Step.STANDS_BY, Step.ADMITTED)
        }

    def call(self, rounds: Mapping[int, int]) -> None:
        """Tells ranks that stand by that the members wait for them. `rounds` is by rank."""
        for rank, round in rounds.items():
            self._write("call", rank, round)

    def step(self, rank: int, round: int) -> tuple[Step, str]:
        theirs, step, detail = self._read("step", rank) or (None, Step.UNHEARD, "")
        return (step, detail) if theirs == round else (Step.UNHEARD, "")

    def await_step(self, rounds: Mapping[int, int], least: Step, seconds: float) -> None:
        wait_until(lambda: all(self.step(*each)[0] >= least for each in rounds.items()), seconds)

    def _write(self, topic: str, rank: int, value: object) -> None:
        self._store.set(_key(topic, rank), pickle.dumps(value).hex())

    def _read(self, topic: str, rank: int) -> Any:
        key = _key(topic, rank)
        if not self._store.check([key]):
            return None
        return pickle.loads(bytes.fromhex(self._store.get(key).decode()))

    def _erase(self, topic: str, rank: int) -> None:
        """The key stays, or a reader that has just found it would block."""
        self._write(topic, rank, None)


def _key(topic: str, rank: int) -> str:
    return f"expertd/{topic}/{rank}"


def _not_connected(ranks: list[int], own: int) -> expertd.Error:
    return expertd.Error(
        f"ranks {ranks} have not called connect_ranks for rank {own} on this store in "
        f"{CONNECT_SECONDS:g} s",
        "DEADLINE_EXCEEDED",
    )
