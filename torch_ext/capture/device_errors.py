"""Raises a GPU error that one of our waits has consumed. csrc/probes/device_errors.cpp keeps it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from .. import _native
from .._torch import releases


def raise_device_error() -> None:
    _native.load("recorder").raise_device_error()


@contextlib.contextmanager
def raised_by_synchronize() -> Iterator[None]:
    """Within it, the job's own synchronization raises the error, as it would have with no profile on."""

    def checked(synchronize: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(synchronize)
        def call(*args: Any) -> None:
            synchronize(*args)
            raise_device_error()

        return call

    with contextlib.ExitStack() as undo:
        for owner, name in releases.synchronize_calls():
            original = getattr(owner, name)
            undo.callback(setattr, owner, name, original)
            setattr(owner, name, checked(original))
        yield
