"""The ElasticBuffer, under the path that it has in DeepEP 2."""

from deep_ep.elastic import ElasticBuffer
from deep_ep.ep_handle import EPHandle

__all__ = ["EPHandle", "ElasticBuffer"]
