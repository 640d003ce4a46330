"""The event classes, under the path from which trainers import them."""

from deep_ep.utils import envs, event
from deep_ep.utils.event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap", "envs", "event"]
