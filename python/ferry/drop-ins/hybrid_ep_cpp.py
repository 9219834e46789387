"""What callers take from HybridEP's compiled module."""

from deep_ep.hybrid_ep_buffer import HybridEpConfigInstance

__all__ = ["HybridEpConfigInstance"]
