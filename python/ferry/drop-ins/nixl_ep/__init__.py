"""NIXL EP's interface on ferry: DeepEP's low-latency calls, among ranks that come and go."""

from deep_ep import EventOverlap, __version__, topk_idx_t

from .buffer import Buffer

__all__ = ["Buffer", "EventOverlap", "__version__", "topk_idx_t"]
