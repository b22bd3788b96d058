"""Keeps the profiler's imports apart from the script's, whose folder may hold its own statistics.py."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class OwnImports:
    """Make it before the script's folder goes on sys.path. It is a finder on sys.meta_path while in use."""

    def __init__(self) -> None:
        self._path = list(sys.path)
        self._ours: dict[str, ModuleType] = {}  # those whose names belong to the script's own modules
        self._thread: int | None = None

    def make_way(self) -> None:
        """Takes out of sys.modules what the command has imported under a name that the script has too."""
        names = list(sys.modules)  # in the order of import, so what Python itself loads comes first
        last_of_python = max(names.index(name) for name in ("__main__", "site") if name in names)
        self._ours |= self._remove_shadowed(names[last_of_python + 1 :])

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Within it, this thread imports what it would if there were no script."""
        if self._thread is not None:
            yield
            return
        theirs = self._remove_shadowed(list(sys.modules))
        before = set(sys.modules)
        sys.modules.update(self._ours)
        self._thread = threading.get_ident()
        place = next((place for place, finder in enumerate(sys.meta_path) if finder is PathFinder), 0)
        sys.meta_path = [*sys.meta_path[:place], self, *sys.meta_path[place:]]
        try:
            yield
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._thread = None
            self._ours = self._remove_shadowed([name for name in list(sys.modules) if name not in before])
            sys.modules.update(theirs)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is not None or threading.get_ident() != self._thread:
            return None
        spec = PathFinder.find_spec(name, self._path)
        if spec is None and _origin(name, self._scripts_path()):  # a library asks for an optional module
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return spec

    def _scripts_path(self) -> list[str]:
        """The folders that the script has put ahead of the installed packages."""
        first = next((place for place, folder in enumerate(sys.path) if folder in self._path[1:]), 0)
        return sys.path[:first]

    def _remove_shadowed(self, names: Iterable[str]) -> dict[str, ModuleType]:
        """Removes and gives the modules whose names mean one thing to the script and another to us."""
        names, path = list(names), self._scripts_path()
        shadowed = {
            package
            for package in _names_in(path).intersection(names) - {"__main__", "torch", "torch_ext"}
            if (theirs := _origin(package, path))
            and _origin(package, self._path) not in (None, theirs)
            and getattr(getattr(sys.modules.get(package), "__spec__", None), "has_location", False)
        }
        return {
            name: sys.modules.pop(name) for name in names if shadowed and name.partition(".")[0] in shadowed
        }


def _names_in(path: list[str]) -> set[str]:
    """Those that may be modules. Listing the folders is much quicker than looking for each of ours."""
    names = set()
    for folder in path:
        with contextlib.suppress(OSError, TypeError):
            names |= {name.partition(".")[0] for name in os.listdir(folder or ".")}
    return names


def _origin(name: str, path: list[str]) -> str | None:
    return getattr(PathFinder.find_spec(name, path), "origin", None)
