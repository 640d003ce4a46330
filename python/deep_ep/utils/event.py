"""The event classes, under the path that they have in DeepEP 2."""

from deep_ep.events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
