"""Makes annotations nest where torch's way of opening and closing them keeps them from it."""

import numpy as np
import pyarrow as pa

from ..events import schema
from ..events.columns import Text, numbers, put, text
from .nesting import nest

_DISPATCH_MODE = "PythonDispatchMode"


def fit_annotations(events: pa.Table) -> pa.Table:
    """Trims each ``record_function`` range to what lies between the two calls that open and close it.

    Those calls are ops, so under a dispatch mode each runs inside a span of that mode. The range would
    overlap both spans in part, move to a lane of its own, and lose its children.
    """
    name, kind = text(events, "name"), text(events, "kind")
    if _DISPATCH_MODE not in name.values:
        return events
    ranges = np.flatnonzero(kind.among("annotation", "step") & ~numbers(events, "instant"))
    if len(ranges) == 0:
        return events
    start = numbers(events, "start_ns")
    end = start + numbers(events, "duration_ns")
    modes = np.flatnonzero(name.among(_DISPATCH_MODE) & kind.among("op"))
    rows = np.concatenate([ranges, ranges, modes])
    first = np.concatenate([start[ranges], end[ranges], start[modes]])
    last = np.concatenate([start[ranges], end[ranges], end[modes]])
    around = _spans_around(numbers(events, "thread")[rows], first, last)

    # Each mode on the stack has a span, and one is inside the other.
    new_start, new_end = start.copy(), end.copy()
    opener, closer = around[: len(ranges)], around[len(ranges) : 2 * len(ranges)]
    while (crosses := (opener >= 0) & (last[opener] < end[ranges])).any():
        new_start[ranges[crosses]] = last[opener[crosses]]
        opener = np.where(crosses, around[opener], -1)
    while (crosses := (closer >= 0) & (first[closer] > start[ranges])).any():
        new_end[ranges[crosses]] = first[closer[crosses]]
        closer = np.where(crosses, around[closer], -1)
    return put(events, start_ns=new_start, duration_ns=(new_end - new_start).clip(0))


def _spans_around(thread: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """For each span or moment, the innermost span around it, or -1."""
    constant = Text.repeated("op", len(start)).to_arrow()
    columns = {"thread": thread, "start_ns": start, "duration_ns": end - start, "row": np.arange(len(start))}
    nested = nest(schema.conform(pa.table(columns | {"kind": constant, "name": constant})))
    row, parent = numbers(nested, "row"), numbers(nested, "parent", -1)
    around = np.empty(len(row), np.int64)
    around[row] = np.where(parent >= 0, row[parent], -1)
    return around
