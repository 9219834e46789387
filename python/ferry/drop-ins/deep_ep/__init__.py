"""DeepEP's interfaces on ferry: V1, V2 and HybridEP. docs/python.md lists the differences."""

from .buffers.elastic import ElasticBuffer
from .buffers.ep import BufferAllocator, EPBuffer
from .buffers.handles import EPHandle
from .buffers.legacy import Buffer
from .buffers.unified import get_logical_domain_size, get_physical_domain_size
from .config import Config, topk_idx_t
from .hybrid_ep_buffer import HybridEPBuffer, HybridEpConfigInstance
from .utils.absent import refusal
from .utils.event import EventHandle, EventOverlap

__all__ = [
    "BucketBuffer",
    "Buffer",
    "BufferAllocator",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EngramBuffer",
    "EventHandle",
    "EventOverlap",
    "HybridEPBuffer",
    "HybridEpConfigInstance",
    "PPBuffer",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]

BucketBuffer, EngramBuffer, PPBuffer = (
    refusal(f"{kind}Buffer", "only dispatch and combine") for kind in ("Bucket", "Engram", "PP")
)

#: The newest release of DeepEP whose interface this has.
__version__ = "2.5.0+ferry"
