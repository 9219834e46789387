"""Expert-parallel dispatch and combine for torch tensors, on GPUs or CPUs.

group = ferry.Group()
received = ferry.dispatch(group, x, ids, weights, experts=256)
y = ferry.combine(run_experts(received.x, received.expert_rows), received, weighted=True)
"""

from ._formats import dequantise
from ._library import Error, lib
from ._rivals import warn_of_rivals
from .calls import Received, Route, combine, dispatch
from .group import Group, Stats, window_bytes
from .profile import Profile

__all__ = [
    "Error",
    "Group",
    "Profile",
    "Received",
    "Route",
    "Stats",
    "combine",
    "dequantise",
    "dispatch",
    "window_bytes",
]
__version__: str = lib.ferry_version().decode()

warn_of_rivals()
