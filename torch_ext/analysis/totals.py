"""Totals by op, shape, line and device event."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ..events.columns import Text, group, has_any, numbers, present, sum_by, text
from ..events.nesting import inside


def by_op(events: pa.Table) -> pa.Table:
    return _by_name(events, ("op", "annotation", "runtime"), ())


def by_shape(events: pa.Table) -> pa.Table:
    return _by_name(events, ("op",), ("shapes", "dtypes"))


def by_device(events: pa.Table) -> pa.Table:
    rows = np.flatnonzero(text(events, "kind").among("device"))
    keys = {column: text(events, column).take(rows) for column in ("name", "device")}
    groups, examples = group(*(key.codes for key in keys.values()))
    instant = numbers(events, "instant")[rows]
    spans, instants = (sum_by(groups, chosen, len(examples)) for chosen in (~instant, instant))
    self_ns, total_ns = (sum_by(groups, numbers(events, c)[rows], len(examples)) for c in _TIMES)
    return pa.table(_labels(keys, examples) | _times(np.maximum(spans, instants), self_ns, total_ns))


def by_line(events: pa.Table) -> pa.Table:
    kind, line = text(events, "kind"), text(events, "line")
    is_op = kind.among("op")
    rows = np.flatnonzero(kind.among("op", "device", "memory") & (line.codes >= 0))
    groups, examples = group(line.codes[rows])
    sums = Sums(events, rows, groups, len(examples))
    outermost = is_op & ~inside(numbers(events, "parent", -1), is_op)
    backward = text(events, "phase").among("backward")
    self_ns, backward_ns = sums.of("self_ns", is_op), sums.of("self_ns", is_op & backward)
    times = {"forward_ns": self_ns - backward_ns, "backward_ns": backward_ns, "self_ns": self_ns}
    labels = _labels({"line": line.take(rows)}, examples)
    return pa.table(labels | {"calls": sums.count(outermost)} | times | with_rate(sums.costs(kind)))


class Sums:
    """Sums columns over some rows of the events, by group."""

    def __init__(self, events: pa.Table, rows: np.ndarray, groups: np.ndarray, size: int) -> None:
        self._events, self._rows, self._groups, self._size = events, rows, groups, size

    def count(self, chosen: np.ndarray) -> np.ndarray:
        return np.bincount(self._groups[chosen[self._rows]], minlength=self._size)

    def of(self, column: str, chosen: np.ndarray) -> np.ndarray:
        kept = chosen[self._rows]
        rows, groups = (self._rows, self._groups) if kept.all() else (self._rows[kept], self._groups[kept])
        return sum_by(groups, numbers(self._events, column)[rows], self._size)

    def costs(self, kind: Text) -> dict[str, np.ndarray]:
        """Device time, bytes allocated, FLOPs, and the time of the ops that did those FLOPs."""
        costs = dict.fromkeys(("device_ns", "bytes", "flops", "flops_ns"), np.zeros(self._size, np.int64))
        if "device" in kind.values:
            costs["device_ns"] = self.of("self_ns", kind.among("device"))
        if has_any(self._events, "bytes"):
            costs["bytes"] = self.of("bytes", kind.among("memory") & (numbers(self._events, "bytes") > 0))
        if has_any(self._events, "flops"):
            counted = present(self._events, "flops")
            costs["flops"], costs["flops_ns"] = self.of("flops", counted), self.of("duration_ns", counted)
        return costs


def with_rate(costs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    rest = {name: values for name, values in costs.items() if name != "flops_ns"}
    return rest | {"flops_per_s": costs["flops"] * 1e9 / np.maximum(costs["flops_ns"], 1)}


_TIMES = ("self_ns", "duration_ns")


def _by_name(events: pa.Table, kinds: Sequence[str], more_keys: Sequence[str]) -> pa.Table:
    kind, name = text(events, "kind"), text(events, "name")
    listed = kind.among(*kinds)
    included, shown_kind = listed, kind
    if has_any(events, "op"):  # device and memory rows join the op that they are charged to
        op = text(events, "op")
        joins = kind.among("device", *(() if more_keys else ("memory",))) & (op.codes >= 0)
        charged = np.flatnonzero(joins)
        name = name.overlaid(charged, op.take(charged))
        shown_kind = kind.overlaid(charged, Text(np.zeros(len(charged), np.int32), ["op"]))
        included = listed | joins
    rows = np.flatnonzero(included)
    keys = {"name": name, "kind": shown_kind} | {column: text(events, column) for column in more_keys}
    keys = {column: key.take(rows) for column, key in keys.items()}
    groups, examples = group(*(key.codes for key in keys.values()))
    sums = Sums(events, rows, groups, len(examples))
    calls = sums.count(listed)
    times = _times(calls, *(sums.of(column, listed) for column in _TIMES))
    return pa.table(_labels(keys, examples) | times | with_rate(sums.costs(kind))).filter(calls > 0)


def _labels(keys: dict[str, Text], examples: np.ndarray) -> dict[str, pa.Array]:
    return {column: key.take(examples).to_arrow().cast(pa.string()) for column, key in keys.items()}


def _times(calls: np.ndarray, self_ns: np.ndarray, total_ns: np.ndarray) -> dict[str, np.ndarray]:
    mean_ns = total_ns // np.maximum(calls, 1)
    return {"calls": calls, "self_ns": self_ns, "total_ns": total_ns, "mean_ns": mean_ns}
