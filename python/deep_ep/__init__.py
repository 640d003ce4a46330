"""DeepEP's `Buffer` interface on expertd. Importing loads no native code and starts nothing."""

import torch

from deep_ep.buffer import Buffer
from deep_ep.config import Config
from deep_ep.events import EventHandle, EventOverlap

topk_idx_t = torch.int64

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]
