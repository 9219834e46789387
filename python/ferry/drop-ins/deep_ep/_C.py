"""What callers take from DeepEP's compiled module."""

from .buffers.legacy import Buffer
from .config import Config, topk_idx_t
from .utils.event import EventHandle

__all__ = [
    "Config",
    "EventHandle",
    "get_low_latency_rdma_size_hint",
    "is_sm90_compiled",
    "topk_idx_t",
]

get_low_latency_rdma_size_hint = Buffer.get_low_latency_rdma_size_hint
is_sm90_compiled = Buffer.is_sm90_compiled
