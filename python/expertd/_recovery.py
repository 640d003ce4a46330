"""Going on without a rank, and starting afresh."""

from __future__ import annotations

import ctypes
import math

import torch

from expertd import _library as c
from expertd._member import Member
from expertd.errors import ArgumentError


class RecoveryCalls(Member):
    def masked(self) -> torch.Tensor:
        """int32 [ranks], in the current stream's order: 1 for each rank that this one goes without.

        A rank's own entry tells that it can run nothing until it has been in a `reset`.
        """
        self._require_open()
        return self._membership.masked()

    def mask(self, rank: int) -> None:
        """Makes the whole group go on without `rank`, until a `reset` in which that takes part."""
        self._require_open()
        if not 0 <= rank < self.ranks:
            raise ArgumentError(f"`rank` is {rank}; it must be from 0 to {self.ranks - 1}")
        self._membership.mask(rank)

    def waiting(self) -> int:
        """How many ranks wait for a `reset`, as replacements or as its callers. It costs no RPC."""
        self._require_open()
        ranks = ctypes.c_int32()
        c.succeed(self._library.expertd_waiting(self._membership.group, ctypes.byref(ranks)))
        return ranks.value

    def reset(self, wait: float = 0) -> None:
        """Collective among the living: realigns them, and admits those that wait.

        It waits for the device, and up to `wait` seconds for masked ranks to call it too. Graphs
        and tensors stay valid. Receive halves and failures not yet raised are forgotten.
        """
        if not 0 <= wait < math.inf:
            raise ArgumentError(f"`wait` is {wait}; it must be 0 or more seconds")
        with self._all_lanes():
            self._require_open()
            for lane in self._lanes:
                lane.awaits_receive = False
            self._resets += 1
            self._membership.reset(math.ceil(wait * 1000))
