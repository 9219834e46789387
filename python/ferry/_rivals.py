"""Says so if another distribution also provides `deep_ep`."""

import importlib.metadata
import importlib.util
import warnings
from pathlib import Path


def warn_of_rivals() -> None:
    """Two distributions write to one folder, so the files there may be either's, or a mixture."""
    for name in "deep_ep", "sgl-deep-ep":
        try:
            rival = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        spec = importlib.util.find_spec("deep_ep")
        origin = Path(spec.origin) if spec and spec.origin else None
        ours = origin is not None and "ferry" in origin.read_text(errors="replace")
        warnings.warn(
            f"DeepEP is installed beside ferry, as {name} {rival.version}, and both provide "
            f"deep_ep. `import deep_ep` gives {'ferry' if ours else 'DeepEP'} ({origin}). "
            f"To use ferry, uninstall {name} and then reinstall ferry-ep.",
            RuntimeWarning,
            stacklevel=3,
        )
