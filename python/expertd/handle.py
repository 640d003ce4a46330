"""A dispatch's routing, and the tables in it that a caller may read."""

from __future__ import annotations

import copy
import functools
import math
from typing import NamedTuple, TypeVar

import torch

from expertd._library import native
from expertd.errors import ArgumentError
from expertd.sizes import Layout

LAYOUTS: tuple[Layout, ...] = ("token", "expert", "expanded")

_Handle = TypeVar("_Handle", bound="Handle")


class Form(NamedTuple):
    """The binding's HandleForm, which has the meaning of each field."""

    layout: int
    hidden: int
    experts: int
    topk: int
    max_tokens: int
    ranks: int
    local_experts: int
    tokens: int
    room: int
    capacity: int
    alignment: int
    received: int


class Offsets(NamedTuple):
    """Of the tables in a handle's memory, and of its end, in its elements of int32."""

    starts: int
    sent: int
    received: int
    source_tokens: int
    source_counts: int
    expert_counts: int
    expert_ends: int
    end: int

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(form: tuple[int, ...]) -> Offsets:
        return Offsets(*(offset // 4 for offset in native.handle_offsets(form)))


class _Field:
    """A number of a handle's form, as an attribute."""

    def __set_name__(self, _: type, name: str) -> None:
        self._index = Form._fields.index(name)

    def __get__(self, handle: Handle | None, _: type) -> int:
        return self._index if handle is None else handle._form[self._index]


class Handle:
    """A dispatch's routing, for its combine. It is ordinary memory: keep any number of them."""

    __slots__ = ("_form", "memory")

    hidden = _Field()
    experts = _Field()
    topk = _Field()
    max_tokens = _Field()
    ranks = _Field()
    local_experts = _Field()
    tokens = _Field()
    capacity = _Field()
    """The rows of the dispatch's outputs, or in the expert layout those of each local expert."""
    received = _Field()
    """The tokens that have come, or -1 if the dispatch has not waited for its counts."""

    def __init__(self, memory: torch.Tensor, form: tuple[int, ...]) -> None:
        self.memory, self._form = memory, form

    @classmethod
    def of(cls: type[_Handle], other: Handle) -> _Handle:
        """The same routing, for a class that is derived from this one."""
        return cls(other.memory, other._form)

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self._form[0]]

    @property
    def source_tokens(self) -> torch.Tensor:
        """For each delivered row, its index among its source's tokens."""
        return self._by_expert(self._offsets.source_tokens, self.capacity)

    @property
    def source_counts(self) -> torch.Tensor:
        """Rows from each rank: [ranks], or [local experts, ranks] in the expert layout."""
        return self._by_expert(self._offsets.source_counts, self.ranks)

    @property
    def expert_counts(self) -> torch.Tensor:
        """Each local expert's rows, or in the token layout how often it is in the delivered ids."""
        if self.layout == "expert":
            return self.source_counts.sum(1, dtype=torch.int32)
        return self._table(self._offsets.expert_counts, self.local_experts)

    @property
    def source_ends(self) -> torch.Tensor:
        """[ranks]: the running sum of the tokens that have come from each rank."""
        return self._table(self._offsets.starts, self.ranks + 1)[1:]

    @property
    def sent(self) -> torch.Tensor:
        """[tokens, topk, 2]: each id, and its token's number among those sent to that id's rank."""
        return self._table(self._offsets.sent, self.tokens, self.topk, 2)

    def arrivals(self, count: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """For the first `count` tokens that came: each one's index at its source, and unless this
        is the token layout the row of each of its ids, or -1. Those that did not come are junk."""
        if self.layout == "token":
            return self._table(self._offsets.received, count), None
        pairs = self._table(self._offsets.received, count, self.topk, 2)
        return pairs[:, 0, 0], pairs[:, :, 1]

    def cut(self: _Handle, rows: int) -> _Handle:
        """The same routing, with which a redispatch has only `rows` rows."""
        if not 0 <= rows <= self.capacity or self.layout == "expert":
            raise ArgumentError(f"`rows` is {rows}; this handle can have 0 to {self.capacity}")
        return type(self)(self.memory, Form(*self._form)._replace(capacity=int(rows)))

    def spoiled_if(self: _Handle, wrong: torch.Tensor) -> _Handle:
        """A copy with which a call fails on all ranks if `wrong` holds, which the device reads."""
        spoiled = copy.copy(self)
        spoiled.memory = self.memory.clone()
        spoiled._table(0, 1).masked_fill_(wrong, 0)
        return spoiled

    @property
    def _offsets(self) -> Offsets:
        return Offsets.of(self._form)

    def _table(self, offset: int, *shape: int) -> torch.Tensor:
        return self.memory[offset : offset + math.prod(shape)].view(shape)

    def _by_expert(self, offset: int, width: int) -> torch.Tensor:
        lists = (self.local_experts,) if self.layout == "expert" else ()
        return self._table(offset, *lists, width)


class PackedHandle(Handle):
    """Of a dispatch with an `alignment`. It also tells where each local expert's rows are."""

    __slots__ = ()

    alignment = _Field()

    @property
    def row_ends(self) -> torch.Tensor:
        """[local experts]: where each expert's rows end."""
        return self._table(self._offsets.expert_ends, 2, self.local_experts)[0]

    @property
    def padding_ends(self) -> torch.Tensor:
        """[local experts]: where each expert's padding ends, and the next expert's rows begin."""
        return self._table(self._offsets.expert_ends, 2, self.local_experts)[1]
