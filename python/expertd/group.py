"""The Group. Its operations are in one module for each kind."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from expertd import _library as c
from expertd._by_expert import ExpertCalls
from expertd._combine import CombineCalls
from expertd._expanded import ExpandedCalls
from expertd._pipes import PipeCalls
from expertd._recovery import RecoveryCalls
from expertd._tensors import describe_ids
from expertd.errors import ArgumentError
from expertd.results import Tally


class Group(ExpandedCalls, ExpertCalls, CombineCalls, PipeCalls, RecoveryCalls):
    """One rank of a group. Every rank makes the same operations in the same order on each lane.

    On a GPU an operation is one kernel on `stream`, or on the current stream, and its outputs are
    allocated on the current stream. On the CPU it has ended when the call returns. `lane` defaults
    to the lowest that awaits no receive half, and `sms` to the group's.
    """

    def tally(self, ids: Tensor, experts: int, *, stream: torch.cuda.Stream | None = None) -> Tally:
        """Counts this rank's own ids. It involves no peer."""
        return Tally(*self._tally(ids, experts, self._raw_stream(stream)))

    def _tally(self, ids: Tensor, experts: int, stream: int) -> tuple[Tensor, Tensor, Tensor]:
        described = self._describe_tally(ids, experts)
        empty, ranks = self._empty(), self.ranks
        by_rank = empty((ranks,), (1,), torch.int32)
        by_expert = empty((int(experts),), (1,), torch.int32)
        in_rank = empty((described[0], ranks), (ranks, 1), torch.bool)
        outputs = by_rank.data_ptr(), by_expert.data_ptr(), in_rank.data_ptr()
        self._launch_tally(stream, *described, *outputs, 0)
        return by_rank, by_expert, in_rank

    def _ids_if_tallied(self, ids: Tensor, tally: Sequence[Tensor], stream: int) -> Tensor:
        """A copy of `ids`, with one out of range unless `tally` is what `_tally` gives for them."""
        described = self._describe_tally(ids, tally[1].shape[0])
        checked = self._empty()(described[:2], (described[1], 1), ids.dtype)
        if described[0]:
            given = [tensor.data_ptr() for tensor in tally]
            self._launch_tally(stream, *described, *given, checked.data_ptr())
        return checked

    def _describe_tally(self, ids: Tensor, experts: int) -> tuple[int, int, int, int, int]:
        """The fields of expertd_tally_args from `tokens` to `ids`."""
        if self._membership.closed:
            self._require_open()
        tokens, topk, id_type = describe_ids(ids, self.device)
        if not 0 < experts <= c.MOST_EXPERTS:
            raise ArgumentError(f"`experts` is {experts}; it must be from 1 to {c.MOST_EXPERTS}")
        return tokens, topk, experts, id_type, ids.data_ptr()

    def _launch_tally(self, *fields: int) -> None:
        if self._library.expertd_tally(self._membership.group, c.TALLY.pack(c.TALLY.size, *fields)):
            raise c.last_error()
