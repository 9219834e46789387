"""V1's name for `deep_ep._C`, for a caller that has not imported `deep_ep` yet."""

from deep_ep._C import *  # noqa: F403
