"""The memory rows of the event table, as one history for each device."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from .columns import group, has_any, numbers, present, text


def histories(events: pa.Table) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """For each device of each rank: its name, its memory rows, and the bytes allocated after each."""
    if not has_any(events, "bytes"):
        return
    rows = np.flatnonzero(text(events, "kind").among("memory") & present(events, "bytes"))
    device, size = text(events, "device"), numbers(events, "bytes")
    known, total = present(events, "allocated_bytes"), numbers(events, "allocated_bytes")
    groups, examples = group(numbers(events, "rank")[rows], device.codes[rows])
    for number, example in enumerate(rows[examples]):
        own = rows[groups == number]
        yield device.at(example) or "cpu", own, total[own] if known[own].all() else np.cumsum(size[own])
