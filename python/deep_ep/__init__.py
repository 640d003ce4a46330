"""DeepEP's two interfaces on expertd. Importing loads no native code and starts nothing."""

import torch

from deep_ep import buffers, utils
from deep_ep._elastic_base import get_logical_domain_size, get_physical_domain_size
from deep_ep.buffer import Buffer
from deep_ep.config import Config
from deep_ep.elastic import ElasticBuffer
from deep_ep.ep_handle import EPHandle
from deep_ep.events import EventHandle, EventOverlap

# Callers compare it with DeepEP's releases, so it names the one whose interface this is.
__version__ = "2.1.0"

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "buffers",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
    "utils",
]
