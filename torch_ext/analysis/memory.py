"""Peaks of memory, and what was live at a moment."""

import numpy as np
import pyarrow as pa

from ..events.columns import numbers, present
from ..events.memory import histories


def peaks(events: pa.Table) -> dict[str, int]:
    """The most bytes allocated on each device, on the rank that had the most."""
    found: dict[str, int] = {}
    for device, rows, level in histories(events):
        found[device] = max(found.get(device, 0), int(level.max()), level_before(events, rows, level))
    return found


def live_after(events: pa.Table, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The allocations among one device's ``rows`` that the rest do not free, and the bytes left of each."""
    size = numbers(events, "bytes")[rows]
    if len(rows) == 0:
        return rows, size
    if present(events, "address")[rows].all():
        latest_first = numbers(events, "address")[rows][::-1]
        last = np.sort(len(rows) - 1 - np.unique(latest_first, return_index=True)[1])
        last = last[size[last] > 0]
        return rows[last], size[last]
    # Metal gives a counter and no addresses. A free undoes the latest allocation of its size, if any ...
    unpaired = _unpaired_by_size(size)
    rows, size = rows[unpaired], size[unpaired]
    # ... and otherwise takes its bytes from the latest allocations.
    level = np.cumsum(size)
    left = np.minimum.accumulate(level[::-1])[::-1] - (level - size)
    return rows[left > 0], left[left > 0]


def _unpaired_by_size(size: np.ndarray) -> np.ndarray:
    order = np.argsort(np.abs(size), kind="stable")
    change = np.sign(size[order])
    run = np.cumsum(np.diff(np.abs(size[order]), prepend=-1) != 0) * (2 * len(size) + 2)
    count = np.cumsum(change)
    # Offsets keep each size's running minimum apart from the next size's.
    never_freed = np.minimum.accumulate((count + run)[::-1])[::-1] >= count + run
    never_allocated = count - run < np.minimum.accumulate(count - change - run)
    return np.sort(order[np.where(change > 0, never_freed, never_allocated)])


def level_before(events: pa.Table, rows: np.ndarray, level: np.ndarray) -> int:
    return int(level[0] - numbers(events, "bytes")[rows[0]])
