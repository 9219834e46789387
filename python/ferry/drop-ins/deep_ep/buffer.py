"""V1's path to `Buffer`."""

from .buffers.legacy import Buffer
from .config import Config
from .utils.event import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap"]
