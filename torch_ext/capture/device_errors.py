"""Raises a GPU error that one of our waits has consumed. csrc/probes/device_errors.cpp keeps it."""

import contextlib
from collections.abc import Iterator

from .. import _native
from .._torch import device
from .._torch.patching import Undo, attempt, lasting_problems


def raise_device_error() -> None:
    _native.load("recorder").raise_device_error()


@contextlib.contextmanager
def raised_by_synchronize() -> Iterator[None]:
    """Within it, the job's own synchronization raises the error, as it would have with no profile on."""
    loss = "A GPU error may be raised by the next op, and not by synchronize()"
    with contextlib.closing(Undo(lasting_problems)) as undo:
        for owner, name in device.synchronize_calls():
            attempt(loss, lasting_problems, device.follow_synchronize, undo, owner, name, raise_device_error)
        yield
