"""Shows each wait for the mps device as a span. None is an op, so the recorder would not see it."""

import functools
from collections.abc import Callable
from typing import Any

from .._torch import device
from .._torch.patching import Undo, attempt
from .annotations import RuntimeSpan
from .compilation import never_compiled


def show_waits(undo: Undo, problems: list[str]) -> None:
    for span_name, calls in device.waiting_calls().items():
        for owner, name in calls:
            attempt("Some synchronizations are not shown", problems, _show, undo, owner, name, span_name)


def _show(undo: Undo, owner: object, name: str, span_name: str) -> None:
    device.patch_call(undo, owner, name, _in_span(span_name, getattr(owner, name)))


@functools.lru_cache(32)  # a sampled step starts a capture, so that must be cheap
def _in_span(span_name: str, wait: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    def call(*args: Any, **options: Any) -> Any:
        with RuntimeSpan(span_name):
            return wait(*args, **options)

    return call
