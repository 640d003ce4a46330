"""The Buffer, under the path that it has in DeepEP 2."""

from deep_ep.buffer import Buffer
from deep_ep.config import Config

__all__ = ["Buffer", "Config"]
