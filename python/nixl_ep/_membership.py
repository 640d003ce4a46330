"""NIXL's connections and masks, in terms of one expertd group that has room for all ranks.

In NIXL each rank has masks of its own, and the servers change them alike on all ranks. Here a mask
holds for the whole group, and ranks come in by a reset, which all members make at the same call.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping

import expertd
from deep_ep import _peers
from deep_ep._masks import READMISSION_SECONDS
from deep_ep._windows import leave
from nixl_ep import _store
from nixl_ep._standby import Standby
from nixl_ep._store import Founding, Step, Store, Welcome

# For a step of a rank that is in connect_ranks, such as the start of its engine. It is what the
# members lose if that rank is killed there.
JOIN_SECONDS = 30.0

Join = Callable[[expertd.Roster], expertd.Group]


class Membership:
    def __init__(
        self,
        store: Store,
        rank: int,
        ranks: list[int],
        *,
        capacity: int,
        terms: Mapping[str, object],
        timeout: float,
        activate: bool,
        join: Join,
    ) -> None:
        """Founds a group of `ranks`, or joins the one that runs. All ranks have equal `terms`."""
        self._terms, self._timeout = terms, timeout
        self.connected = set(ranks)
        self.standby: Standby | None = None
        self._round = 0
        self._staged: dict[int, int] = {}
        """By rank, the round of those that stand by."""
        self._held: set[int] = set()
        """Those of them that the caller has yet to unmask."""
        self._store = store

        welcome = store.say_hello(ranks)
        if isinstance(welcome, Founding):
            all_gather = store.all_gather_among(welcome, JOIN_SECONDS)
            _peers.agree(all_gather, {**terms, "`remote_ranks`": ranks, "`activate`": activate})
            if ranks != list(range(len(ranks))) or not (activate or ranks == [0]):
                raise expertd.ArgumentError(
                    f"`remote_ranks` is {ranks} and `activate` is {activate}, but a group starts "
                    "with active ranks that are numbered from 0 without a gap"
                )
            self._roster = expertd.Roster.gathered(rank, all_gather, ranks=capacity, purpose="nixl")
            self.group = join(self._roster)
            return

        self._round = welcome.round
        store.report(self._round, Step.JOINING)
        try:
            for name, theirs in welcome.terms.items():
                if terms[name] != theirs:
                    raise expertd.ArgumentError(
                        f"ranks disagree: {name} is {theirs!r} in the running group, and "
                        f"{terms[name]!r} on rank {rank}"
                    )
            self._roster = expertd.Roster.invited(welcome.invitation, rank)
            self.group = join(self._roster)
        except expertd.Error as error:
            store.report(self._round, Step.FAILED, str(error))
            raise
        store.report(self._round, Step.STANDS_BY)
        held = set() if activate else self.connected - {rank}
        self.standby = Standby(self.group, store, self._round, held)
        if welcome.at_once and activate:
            self.settle(_store.CONNECT_SECONDS)

    def settle(self, seconds: float) -> None:
        """Waits until the rank is a member, unless it is to run alone."""
        if self.standby is not None and not self.standby.runs_alone:
            self.standby.await_admission(seconds)
            self.standby = None

    def connect(self, store: Store, ranks: Iterable[int], activate: bool) -> None:
        """Without `activate` it touches neither the group nor the device, so it may run beside
        the calls that move rows."""
        if new := sorted(set(ranks) - self.connected):
            self.settle(self._timeout)
            if self.standby is not None:
                raise expertd.Error("a rank that masks its peers to run alone cannot connect more")
            self._round += 1
            welcome = Welcome(self._roster.invitation(), self._terms, self._round, activate)
            for rank, why in store.welcome(new, welcome, JOIN_SECONDS).items():
                # The members must serve on, and their masks tell the server of the loss.
                warnings.warn(f"rank {rank} stays masked: {why}", RuntimeWarning, stacklevel=3)
            self._store = store
            self._held.update(new)
            self._staged.update(dict.fromkeys(new, self._round))
            self.connected.update(new)
        if activate:
            self._lift(*ranks)

    def disconnect(self, ranks: Iterable[int]) -> None:
        if self._stands_by() is None:
            # A mask takes effect at once, and calls that are queued may still need those ranks.
            self.group.synchronize()
            for rank in ranks:
                self.group.mask(rank)
                self._staged.pop(rank, None)
        self.connected.difference_update(ranks)
        self._lift(*ranks)

    def mask(self, rank: int) -> None:
        if standby := self._stands_by():
            standby.hold(rank)
        elif rank in self._staged:
            self._held.add(rank)
        else:
            self.group.mask(rank)

    def unmask(self, rank: int) -> None:
        if self._stands_by() or rank in self._staged:
            self._lift(rank)
        elif self.group.masked()[rank]:
            raise expertd.Error(
                f"`mask=False` cannot readmit rank {rank}, which has lost count of the calls; all "
                "ranks must call clean_mask_buffer()",
                "UNIMPLEMENTED",
            )

    def clean(self) -> None:
        if self._stands_by():
            self._lift(*self.connected)
        else:
            self.group.admit(self.connected - self._staged.keys(), READMISSION_SECONDS)

    def close(self) -> None:
        if self.standby is not None:
            self.standby.close()
        leave(self.group)

    def _stands_by(self) -> Standby | None:
        if self.standby is not None and self.standby.admitted:
            self.standby = None
        return self.standby

    def _lift(self, *ranks: int) -> None:
        """Ranks that stand by come in together, since each has the others unmasked."""
        if standby := self._stands_by():
            return standby.lift(*ranks)
        self._held.difference_update(ranks)
        if self._held or not self._staged:
            return
        staged, self._staged = self._staged, {}
        self._store.call(staged)
        self.group.admit(staged, self._timeout)
        # A new rank may replay a graph as soon as this one goes on, so its reset must have ended.
        masked = self.group.masked().tolist()
        admitted = {rank: round for rank, round in staged.items() if not masked[rank]}
        self._store.await_step(admitted, Step.ADMITTED, JOIN_SECONDS)
