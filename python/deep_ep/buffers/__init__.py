"""The buffer classes, under the paths that they have in DeepEP 2."""

from deep_ep.buffers import elastic, legacy

__all__ = ["elastic", "legacy"]
