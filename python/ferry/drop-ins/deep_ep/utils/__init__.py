"""V1's path to the events."""

from .event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
