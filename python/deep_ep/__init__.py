"""DeepEP's interface, V1 and V2, on ferry. ferry's docs/python.md lists the differences."""

from .buffers.elastic import ElasticBuffer, get_logical_domain_size, get_physical_domain_size
from .buffers.handles import EPHandle
from .buffers.legacy import Buffer
from .config import Config, topk_idx_t
from .utils.event import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
]

#: The release of DeepEP whose interface this is.
__version__ = "2.1.0+ferry"
