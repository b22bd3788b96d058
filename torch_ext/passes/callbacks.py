"""The user's ``post_process`` callbacks."""

from collections.abc import Callable, Iterable

import pyarrow as pa

from ..events import schema
from .nesting import nest

Callback = Callable[[pa.Table], pa.Table]

_DECIDE_NESTING = ("start_ns", "duration_ns", "self_ns", "parent", "lane", "kind", "thread", "rank", "device")


def checked_callbacks(post_process: Callback | Iterable[Callback] | None) -> list[Callback]:
    """The ``post_process`` argument as a list. Raises TypeError before any capture starts."""
    if post_process is None:
        return []
    given: list[Callback] = list(post_process) if isinstance(post_process, Iterable) else [post_process]
    for callback in given:
        if not callable(callback):
            raise TypeError(f"post_process takes a list of functions, and {callback!r} is not one")
    return given


def run_callback(callback: Callback, events: pa.Table) -> pa.Table:
    """Raises ValueError if what the callback returns is no event table."""
    result = callback(events)
    if result is events:
        return events
    result = schema.conform(result)
    return result if all(result[name].equals(events[name]) for name in _DECIDE_NESTING) else nest(result)
