"""Expert-parallel dispatch and combine for torch tensors, on GPUs or CPUs.

group = ferry.Group()
received = ferry.dispatch(group, x, ids, weights, experts=256)
y = ferry.combine(run_experts(received.x, received.expert_rows), received, weighted=True)
"""

from ._formats import dequantise
from ._library import Error, lib
from ._stats import Stats
from .calls import Received, Route, combine, dispatch
from .group import Group, window_bytes
from .pending import Pending, combine_async, dispatch_async
from .profile import Profile

__all__ = [
    "Error",
    "Group",
    "Pending",
    "Profile",
    "Received",
    "Route",
    "Stats",
    "combine",
    "combine_async",
    "dequantise",
    "dispatch",
    "dispatch_async",
    "window_bytes",
]
__version__: str = lib.ferry_version().decode()
