"""How to reach into torch so that a failure costs one feature, and so that every patch can be taken back."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from .._guest import raise_if_the_jobs

Result = TypeVar("Result")

# The notes of features that are off for the whole process. Every profile shows them.
lasting_problems: list[str] = []


def attempt(loss: str, problems: list[str], function: Callable[..., Result], *args: Any) -> Result | None:
    """Calls ``function``. If that fails, a note that starts with ``loss`` is added to ``problems``."""
    try:
        return function(*args)
    except Exception as error:
        raise_if_the_jobs(error)
        if (note := f"{loss} ({type(error).__name__}: {error}).") not in problems:
            problems.append(note)
        return None


def require(holds: object, assumption: str) -> None:
    if not holds:
        raise RuntimeError(f"torch_ext expects that {assumption}")


class Undo(contextlib.ExitStack):
    """An exit stack whose ``close`` can be interrupted by an exception, and finished by a second call.

    So each callback must be safe to run twice, and is added before the change that it takes back.
    """

    def __init__(self, problems: list[str]) -> None:
        super().__init__()
        self._problems = problems
        self._steps: list[Callable[[], object]] = []

    def callback(self, function: Any, /, *args: Any, **options: Any) -> Any:
        self._steps.append(lambda: function(*args, **options))

    def patch(self, owner: object, name: str, replacement: object) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(lambda: delattr(owner, name) if name in vars(owner) else None)
        setattr(owner, name, replacement)

    def close(self) -> None:
        while self._steps:
            attempt("A part of the profiler did not stop cleanly", self._problems, self._steps[-1])
            del self._steps[-1:]
        super().close()
