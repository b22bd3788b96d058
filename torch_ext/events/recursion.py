"""Finds the spans that run inside another of their name and kind, as ``aten::sort`` calls ``aten::sort``."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .columns import look_up, numbers, text, with_first, with_last
from .groups import group
from .tree import nearest

_MOST_TRIMS = 12  # stopping early only leaves more rows for the exact search


class Recursion(NamedTuple):
    inner: np.ndarray  # rows
    outermost: np.ndarray  # for each, the row of the call that it is part of

    def left_out_of(self, chosen: np.ndarray) -> np.ndarray:
        chosen = chosen.copy()
        chosen[self.inner] = False
        return chosen


def find_recursion(events: pa.Table) -> Recursion:
    """Other spans may lie between the two. It goes by ``parent``, since an estimate has no times."""
    name, parent = text(events, "name"), numbers(events, "parent", -1)
    may_recur = _on_cycles(name.codes, parent, len(name.values))
    found = [Recursion(*np.zeros((2, 0), np.int64))]
    if (lane := numbers(events, "lane")).any():  # a span in a lane of its own has lost its parent
        is_loose = np.zeros_like(may_recur)
        is_loose[name.codes[(lane > 0) & ~text(events, "kind").among("python")]] = True
        may_recur &= ~is_loose
        if is_loose.any():
            found.append(_by_time(events, name.codes, np.flatnonzero(look_up(is_loose, name.codes))))
    if may_recur.any():
        found.append(_by_parent(events, name.codes, np.flatnonzero(look_up(may_recur, name.codes))))
    return Recursion(*map(np.concatenate, zip(*found, strict=True)))


def _on_cycles(name: np.ndarray, parent: np.ndarray, size: int) -> np.ndarray:
    """For each name, whether a chain of calls may lead back to it. That rules out most rows cheaply."""
    pairs = look_up(with_last(name if size < 2**15 else name.astype(np.int64), size), parent)
    pairs *= size
    pairs += name
    caller, callee = np.divmod(pa.array(pairs).unique().to_numpy(), size)
    for _ in range(_MOST_TRIMS):
        calls, is_called = np.zeros((2, size + 1), bool)
        calls[caller], is_called[callee] = True, True
        if (kept := is_called[caller] & calls[callee]).all():
            break
        caller, callee = caller[kept], callee[kept]
    return calls & is_called


def _by_parent(events: pa.Table, name: np.ndarray, rows: np.ndarray) -> Recursion:
    """Within one tree, a span holds the rows from its own to that of its last descendant."""
    number, place = np.arange(len(rows)), np.full(len(events) + 1, -1, np.int32)
    place[rows] = number
    parent = place[numbers(events, "parent", -1)[rows]]
    last = with_last(number, 0)
    np.maximum.at(last, parent, number)
    last = last[:-1]
    while ((further := last[last]) != last).any():
        last = further
    alike = group(nearest(parent, parent < 0), name[rows], text(events, "kind").codes[rows])[0]
    return _held(rows, alike, number, last + 1)


def _by_time(events: pa.Table, name: np.ndarray, rows: np.ndarray) -> Recursion:
    keys = [numbers(events, column)[rows] for column in ("rank", "thread")]
    keys += [text(events, column).codes[rows] for column in ("kind", "device")]
    start = numbers(events, "start_ns")[rows]
    times = np.append(start, start + numbers(events, "duration_ns")[rows])
    return _held(rows, group(name[rows], *keys)[0], *np.split(np.unique(times, return_inverse=True)[1], 2))


def _held(rows: np.ndarray, alike: np.ndarray, start: np.ndarray, end: np.ndarray) -> Recursion:
    """Where spans of a group overlap in part, they are concurrent tasks, and none is a call of another."""
    order = np.argsort(alike, kind="stable")
    rows, alike = rows[order], alike[order]
    shift = alike * (int(end.max()) + 1)  # lays the groups end to end
    start, end = start[order] + shift, end[order] + shift
    reached = with_first(0, np.maximum.accumulate(end)[:-1])
    is_inner = start < reached
    is_inner &= ~np.isin(alike, alike[is_inner & (end > reached)])
    outermost = np.maximum.accumulate(np.where(is_inner, 0, np.arange(len(rows))))
    return Recursion(rows[is_inner], rows[outermost[is_inner]])
