"""NIXL's expert-parallel Buffer on expertd, for servers that lose ranks, shrink and grow.

It is on the path only where that was asked for, so it never hides an installed NIXL. Importing
loads no native code and starts nothing.
"""

from deep_ep import Config, EventOverlap, topk_idx_t
from nixl_ep.buffer import Buffer

__all__ = ["Buffer", "Config", "EventOverlap", "topk_idx_t"]
