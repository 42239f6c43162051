"""Says so when a library is not one that these classes were written against."""

from __future__ import annotations

import importlib.metadata
import re
import warnings
from collections.abc import Collection

# The oldest release of each that is supported. So are later ones with the same first number.
SUPPORTED = {"accelerate": (1, 16), "lightning": (2, 6), "torchtitan": (0, 4), "transformers": (5, 27), "trl": (1, 20)}


def check_version(package: str) -> None:
    version, (major, minor) = importlib.metadata.version(package), SUPPORTED[package]
    if not (major, minor) <= tuple(map(int, re.findall(r"\d+", version)[:2])) < (major + 1, 0):
        warnings.warn(
            f"yafsdp_compile.integrations does not support {package} {version}, and may fail with it. Run "
            f"`pip install '{package}>={major}.{minor},<{major + 1}'`.",
            stacklevel=2,
        )


def require_methods(base: type, names: Collection[str]) -> None:
    """An override that nobody calls would fail silently: each rank might resume from rank 0's shards."""
    package = base.__module__.partition(".")[0]
    check_version(package)
    if missing := [name for name in names if not hasattr(base, name)]:
        raise ImportError(
            f"This version of {package} has no {base.__name__}.{missing[0]}, which yafsdp_compile.integrations "
            f"extends. Install a version that docs/trainers.md lists."
        )
