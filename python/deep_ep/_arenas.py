"""Decode results in the window, where the `daemon` placement needs no copy of them.

DeepEP documents that its results reuse two buffers, but in fact returns new tensors, and a caller
may rely on that. So results take turns in two arenas only if $EXPERTD_IN_WINDOW asks for it.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

import expertd
from expertd import _library as c
from expertd._member import ReceiveHalf
from expertd._tensors import round_up
from expertd.results import handle_form

ARENAS = 2
_ALIGNMENT = 256


class Sizes(NamedTuple):
    """The bytes of one arena."""

    results: int = 0
    combine: int = 0

    @staticmethod
    def of(chosen: str, shape: c.Shape, ranks: int, casts: bool) -> Sizes:
        if chosen == "none":
            return Sizes()
        local, rows = shape.experts // ranks, ranks * shape.max_tokens
        values = local * rows * shape.hidden
        scales = local * rows * 4 * -(-shape.hidden // c.SCALE_BLOCK)
        handle = handle_form(shape, ranks, local, shape.max_tokens, rows, torch.device("cpu"))
        outputs = (values, scales) if casts else (2 * values,)
        parts = *outputs, handle.ends[-1], 4 * local, 4 * ranks
        results = sum(round_up(part, _ALIGNMENT) for part in parts)
        return Sizes(results, round_up(2 * values, _ALIGNMENT) if chosen == "both" else 0)


class Arena:
    """The results of one dispatch, and the buffer for its combine."""

    def __init__(self, group: expertd.Group, sizes: Sizes) -> None:
        with torch.inference_mode(False):
            self._memory = group.empty((sum(sizes),), torch.uint8)
        self._sizes, self._used = sizes, 0
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        self._halves: list[ReceiveHalf] = []
        self.dispatches = 0

    def empty(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        """What does not fit, as BF16 rows do where FP8 came first, is an ordinary tensor."""
        start, size = self._used, round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT)
        if start + size > self._sizes.results:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self._memory.device)
        self._used += size
        return self._view(start, shape, strides, dtype)

    def combine_buffer(self, shape: tuple[int, int, int]) -> torch.Tensor | None:
        if 2 * math.prod(shape) > self._sizes.combine:
            return None
        strides = shape[1] * shape[2], shape[2], 1
        return self._view(self._sizes.results, shape, strides, torch.bfloat16)

    def is_free(self) -> bool:
        """A hook that has not run will yet write or read the arena."""
        if self._halves:
            self._halves = [half for half in self._halves if half.is_due()]
        return not self._halves

    def rewind(self) -> None:
        """Lays the next outputs over the last. Their handle goes stale with `dispatches`."""
        self._used = 0

    def hold_for(self, receive: object) -> None:
        if isinstance(receive, ReceiveHalf):
            self._halves.append(receive)

    def _view(
        self, start: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        if dtype not in self._typed:
            with torch.inference_mode(False):
                self._typed[dtype] = self._memory.view(dtype)
        return self._typed[dtype].as_strided(shape, strides, start // dtype.itemsize)


class Arenas:
    """Those of one group."""

    def __init__(self, group: expertd.Group, sizes: Sizes) -> None:
        self.sizes = sizes
        self._all = [Arena(group, sizes) for _ in range(ARENAS)]

    def next(self) -> Arena | None:
        """The one that was used longest ago, unless it is held."""
        arena = self._all[0]
        if not arena.is_free():
            return None
        arena.rewind()
        return arena

    def advance(self) -> None:
        """Follows an accepted dispatch into `next`."""
        self._all[0].dispatches += 1
        self._all.reverse()
