"""Runs post-processing callbacks, ours and the user's alike."""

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


def run_callbacks(events: pa.Table, callbacks: Iterable[Callback]) -> tuple[pa.Table, list[str]]:
    """Passes a nested table through each callback. One that fails is skipped, and named in the list."""
    failures = []
    for callback in callbacks:
        try:
            result = callback(events)
            # Ours keep to the schema and move no row, and checking costs more than most of them do.
            if str(getattr(callback, "__module__", "")).startswith(f"{__package__}."):
                events = result
            elif result is not events:
                result = schema.conform(result)
                unmoved = all(_same(result[name], events[name]) for name in _DECIDE_NESTING)
                events = result if unmoved else nest(result)
        except Exception as error:
            name = getattr(callback, "__qualname__", None) or repr(callback)
            failures.append(f"The post_process callback {name} was skipped: {type(error).__name__}: {error}")
    return events, failures


def _same(one: pa.ChunkedArray, other: pa.ChunkedArray) -> bool:
    def place(column: pa.ChunkedArray) -> tuple[int, ...]:
        array = column.chunk(0)
        return (len(array), array.offset, *(buffer.address if buffer else 0 for buffer in array.buffers()))

    shares_memory = not pa.types.is_dictionary(one.type) and place(one) == place(other)
    return shares_memory or bool(one.equals(other))
