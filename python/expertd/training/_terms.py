"""What an op needs to know of its Exchange, as one string.

A tracer keeps a string as a constant, and its caches tell graphs apart by it.
"""

from __future__ import annotations

import functools
import itertools
import json
import weakref
from typing import Any, NamedTuple

from expertd.errors import Error
from expertd.group import Group
from expertd.handle import LAYOUTS, Form, Offsets
from expertd.sizes import Layout

# It stands in where the size of the rows plays no part.
ANY_HIDDEN = 8

_groups: weakref.WeakValueDictionary[int, Group] = weakref.WeakValueDictionary()
_keys: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()
_unused_keys = itertools.count()


def key_of(group: Group) -> int:
    if group not in _keys:
        _keys[group] = next(_unused_keys)
        _groups[_keys[group]] = group
    return _keys[group]


class Terms(NamedTuple):
    key: int
    ranks: int
    local_experts: int
    layout: Layout
    experts: int
    topk: int
    max_tokens: int
    alignment: int
    capacity: int | None
    sms: int

    def __str__(self) -> str:
        return json.dumps(self)

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(text: str) -> Terms:
        return Terms(*json.loads(text))

    @property
    def group(self) -> Group:
        group = _groups.get(self.key)
        if group is None:
            raise Error("the group of this op has been dropped; keep its Exchange until backward")
        return group

    @property
    def expanded(self) -> bool:
        return self.layout == "expanded"

    @property
    def options(self) -> dict[str, Any]:
        """Those that a count and its dispatch share."""
        return {"alignment": self.alignment, "max_tokens": self.max_tokens, "sms": self.sms}

    def form(self, tokens: int, rows: int) -> Form:
        """That of the handle of a dispatch of `tokens` tokens to `rows` rows."""
        shape = LAYOUTS.index(self.layout), ANY_HIDDEN, self.experts, self.topk, self.max_tokens
        return Form(*shape, self.ranks, self.local_experts, tokens, rows, rows, self.alignment, -1)

    def routing_size(self, tokens: int, rows: int) -> int:
        """The size of that handle's memory. It is linear in both, which may be symbols."""
        none, token, row = (Offsets.of(self.form(*sizes)).end for sizes in ((0, 0), (1, 0), (0, 1)))
        return none + tokens * (token - none) + rows * (row - none)

    def row_probs_shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.expanded else (rows, self.topk)
