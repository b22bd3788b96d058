"""Lets each submodule of ``torch.profiler`` be imported by the same path under ``torch_ext.profiler``."""

import importlib
import importlib.abc
import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_OURS, _THEIRS = "torch_ext.profiler.", "torch.profiler."


class TorchSubmodules(importlib.abc.Loader):
    """Gives torch's own module, where this package has none of that name."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(_OURS):
            return None
        inner = name.removeprefix(_OURS)
        if PathFinder.find_spec(inner.partition(".")[0], [os.path.dirname(__file__)]):
            return None
        return ModuleSpec(name, self) if importlib.util.find_spec(_THEIRS + inner) else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_THEIRS + module.__name__.removeprefix(_OURS))
