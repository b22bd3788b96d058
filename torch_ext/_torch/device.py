"""What we use of torch's insides to find the mps device, and to see the job wait for it."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import releases
from .patching import Undo


def has_mps() -> bool:
    """The public function keeps its first answer, which the emulator may change later."""
    return bool(torch._C._has_mps and torch._C._mps_is_available())


def synchronize_calls() -> list[tuple[object, str]]:
    """The owner and the name of each call through which Python waits for the device and gets its errors."""
    calls: list[tuple[object, str]] = [
        (torch._C, "_mps_deviceSynchronize"),
        (torch._C, "_accelerator_synchronizeDevice"),
    ]
    return [*calls, (releases.stream_class(), "synchronize")] if releases.has_streams() else calls


def follow_synchronize(undo: Undo, owner: object, name: str, then: Callable[[], None]) -> None:
    synchronize = getattr(owner, name)

    @functools.wraps(synchronize)
    def call(*args: Any, **options: Any) -> Any:
        result = synchronize(*args, **options)
        then()
        return result

    undo.patch(owner, name, call)
