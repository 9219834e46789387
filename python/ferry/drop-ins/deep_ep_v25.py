"""SGLang's name for DeepEP 2.5."""

from deep_ep import *  # noqa: F403
from deep_ep import __version__ as __version__
