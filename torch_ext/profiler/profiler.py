"""``torch.profiler.profiler``, with our ``profile``."""

import importlib
from typing import Any

from ._profile import profile as profile

_theirs = importlib.import_module("torch.profiler.profiler")

__all__ = list(_theirs.__all__)


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not hasattr(_theirs, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_theirs, name)
