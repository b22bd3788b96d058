"""Looks for the usual causes of a slow or growing job. docs/source/layers.rst gives the thresholds."""

import json
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from .._torch.graph_ops import graph_ops
from ..events.columns import Text, group, has_any, look_up, numbers, sum_by, text
from ..events.metadata import Metadata
from ..events.steps import step_of_rows
from ..events.tree import inside, nearest
from ..events.units import format_bytes, format_time
from .finding import Finding
from .memory import histories, live_after

_REPEATS = 8  # from this many on, something happens in a loop
_SHAPES_OF_ONE_CALL = 10
_TINY_NS = 10_000
_TINY_OPS = 2_000
_WAITS_FOR_DEVICE = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")
_MOST_OF_A_KIND = 3


class _Events:
    """Columns that several checks need, each read once."""

    def __init__(self, table: pa.Table, metadata: Metadata, placed: Callable[[], pa.Table]) -> None:
        self.table, self.placed = table, placed
        self.torch_version = metadata.extra.get("torch")
        self.name, self.kind = text(table, "name"), text(table, "kind")
        self.duration, self.parent = numbers(table, "duration_ns"), numbers(table, "parent", -1)
        self.is_op = self.kind.among("op")
        self.steps = np.flatnonzero(self.kind.among("step"))

    @cached_property
    def on_mps(self) -> np.ndarray:
        return self.is_op & text(self.table, "device").among("mps")

    @cached_property
    def line(self) -> Text:
        return text(self.placed(), "line")

    @cached_property
    def module(self) -> Text:
        return text(self.placed(), "module")

    @cached_property
    def falls_back(self) -> np.ndarray:
        marked = np.zeros(len(self.table) + 1, bool)
        marked[self.parent[self.name.among("aten::_to_cpu")]] = True
        return marked[:-1] & self.is_op

    def copies(self, direction: str) -> np.ndarray:
        """Copies between host and device that the user asked for."""
        found = text(self.table, "attributes").where(lambda value: f'"copy": "{direction}"' in value)
        return found & self.on_mps & ~inside(self.parent, self.falls_back) if found.any() else found

    def sites(self, chosen: np.ndarray, *keys: np.ndarray) -> list[np.ndarray]:
        """The chosen rows, grouped by line (or else by module) and by ``keys``."""
        rows = np.flatnonzero(chosen)
        if len(rows) == 0:
            return []
        place = self.line if has_any(self.placed(), "line") else self.module
        groups, _ = group(place.codes[rows], *(key[rows] for key in keys))
        return np.split(rows[np.argsort(groups, kind="stable")], np.cumsum(np.bincount(groups))[:-1])

    def finding(self, kind: str, rows: np.ndarray, what: str, remedy: str) -> Finding:
        cost = int(self.duration[rows].sum())
        line, module = self.place(rows, self.duration[rows])
        return Finding(kind, f"{what}, which took {format_time(cost)}.", remedy, cost, 0, line, module)

    def place(self, rows: np.ndarray, weight: np.ndarray) -> tuple[str | None, str | None]:
        """The line and the module that weigh most among ``rows``."""
        groups, examples = group(self.line.codes[rows], self.module.codes[rows])
        heaviest = rows[examples[sum_by(groups, weight, len(examples)).argmax()]]
        return self.line.at(heaviest), self.module.at(heaviest)


def find(table: pa.Table, metadata: Metadata, placed: Callable[[], pa.Table]) -> list[Finding]:
    """Every finding, the costliest first. ``placed`` gives the table with its modules, lines and phases."""
    events = _Events(table, metadata, placed)
    checks = [_fallbacks, _growing_memory, _waiting_for_data, _tiny_ops]
    if has_any(table, "device") and events.on_mps.any():
        checks += [_synchronizations, _copies, _changing_shapes]
    found = [finding for check in checks for finding in _by_cost(check(events))[:_MOST_OF_A_KIND]]
    if numbers(table, "rank").any():
        from .ranks import find_stragglers

        found += find_stragglers(placed(), metadata)
    return _by_cost(iter(found))


def _by_cost(findings: Iterator[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (-finding.cost_ns, -finding.cost_bytes))


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _fallbacks(events: _Events) -> Iterator[Finding]:
    if "aten::_to_cpu" not in events.name.values:
        return
    for rows in events.sites(events.falls_back, events.name.codes):
        yield events.finding(
            "cpu_fallback",
            rows,
            f"{events.name.at(rows[0])} has no mps kernel and fell back to the CPU {_times(len(rows))}",
            "Use an op that mps has, or move that part of the work to the CPU once.",
        )


def _synchronizations(events: _Events) -> Iterator[Finding]:
    waits = events.on_mps & events.name.among(*(f"aten::{name}" for name in _WAITS_FOR_DEVICE))
    blocking = text(events.table, "attributes").where(lambda value: '"non_blocking": false' in value)
    waits |= events.copies("to_host") & blocking
    for rows in events.sites(waits & ~inside(events.parent, waits), events.name.codes):
        if len(rows) >= _REPEATS:
            name = str(events.name.at(rows[0]))
            call = {"aten::_local_scalar_dense": ".item()", "aten::copy_": ".cpu()"}.get(name, name)
            yield events.finding(
                "device_sync",
                rows,
                f"{call} synchronized with the device {_times(len(rows))}",
                "Keep the values on the device, and read them once after the loop.",
            )


def _copies(events: _Events) -> Iterator[Finding]:
    moves_weights = text(events.placed(), "stack").where(lambda s: "): _apply" in s or "load_state_dict" in s)
    blocking = text(events.table, "attributes").where(lambda value: '"non_blocking": false' in value)
    # A blocking download is a synchronization, and is reported as one.
    copies = (events.copies("to_device") | (events.copies("to_host") & ~blocking)) & ~moves_weights
    for rows in events.sites(copies):
        if len(rows) >= _REPEATS and len(rows) > 4 * len(events.steps):  # a batch is a few tensors a step
            yield events.finding(
                "repeated_copies",
                rows,
                f"Tensors were copied between host and device {_times(len(rows))}",
                "Create them on the device, copy them once before the loop, or batch them into one copy.",
            )


def _changing_shapes(events: _Events) -> Iterator[Finding]:
    shapes = text(events.table, "shapes")
    builds = _graph_builds(events, shapes)
    if len(builds) < _SHAPES_OF_ONE_CALL:
        return
    outermost = events.is_op & ~inside(events.parent, events.is_op)
    callers = nearest(events.parent, outermost)[builds]
    chosen = outermost & (shapes.codes >= 0) & ~text(events.placed(), "phase").among("optimizer")
    changing = []
    for rows in events.sites(chosen & events.on_mps, events.name.codes, events.module.codes):
        # Layers of different widths repeat their shapes; here new ones keep coming, in the later half too.
        firsts = np.unique(shapes.codes[rows], return_index=True)[1]
        if len(firsts) >= _SHAPES_OF_ONE_CALL:
            firsts = firsts[np.isin(rows[firsts], callers)]
        if len(firsts) >= _SHAPES_OF_ONE_CALL and (firsts >= len(rows) / 2).sum() >= len(firsts) / 4:
            changing.append(rows[firsts])
    if changing:
        worst = max(changing, key=lambda rows: events.duration[builds[np.isin(callers, rows)]].sum())
        first, last = (json.loads(str(shapes.at(row)))[0] for row in (worst.min(), worst.max()))
        costly = builds[np.isin(callers, np.concatenate(changing))]
        yield events.finding(
            "changing_shapes",
            costly,
            f"{events.name.at(worst[0])} ran with {len(worst):,} different shapes, from {first} to {last}, "
            "and Metal compiles and keeps a graph for each. In all, "
            f"{len(costly):,} calls built a new graph and ran it",
            "Pad inputs to a few fixed sizes.",
        )


def _graph_builds(events: _Events, shapes: Text) -> np.ndarray:
    """The rows of the calls that make Metal compile. A process keeps each graph for all its later calls."""
    has_graph = events.on_mps & events.name.among(*graph_ops(events.torch_version))
    rows = np.flatnonzero(has_graph & ~inside(events.parent, has_graph))
    if len(rows) == 0:
        return rows
    keys = numbers(events.table, "rank"), events.name.codes, shapes.codes, text(events.table, "dtypes").codes
    return rows[group(*(key[rows] for key in keys))[1]]


def _growing_memory(events: _Events) -> Iterator[Finding]:
    if len(events.steps) < 4 or not has_any(events.table, "bytes"):
        return
    start, rank = numbers(events.table, "start_ns"), numbers(events.table, "rank")
    for device, rows, level in histories(events.table):
        steps = events.steps[rank[events.steps] == rank[rows[0]]]
        until = np.searchsorted(start[rows], start[steps] + events.duration[steps])
        after = np.append(0, level)[until]
        growth = np.diff(after)  # the first step, which makes the optimizer's state, is the baseline
        if len(growth) < 3 or (growth > 0).mean() < 0.9 or np.median(growth) < 1024:
            continue
        blocks, size = live_after(events.table, rows[: until[-1]])
        kept = (blocks >= rows[until[0]]) & (blocks < rows[min(until[-2], len(rows) - 1)])
        line, module = events.place(blocks[kept], size[kept]) if kept.any() else (None, None)
        total = int(after[-1] - after[0])
        yield Finding(
            "memory_growth",
            f"Memory on {device} grows by {format_bytes(total / len(growth))} a step, "
            f"{format_bytes(total)} over {len(growth)} steps.",
            "Something keeps tensors from earlier steps: store loss.item() or a detached summary instead.",
            0,
            total,
            line,
            module,
        )


def _waiting_for_data(events: _Events) -> Iterator[Finding]:
    rows = np.flatnonzero(events.name.starting("enumerate(DataLoader)"))
    if len(rows) < 3:
        return
    start = numbers(events.table, "start_ns")
    if len(events.steps):
        rows = rows[step_of_rows(events.table, events.steps)[rows] >= 0]
        whole = int(events.duration[events.steps].sum())
    else:
        whole = int((start + events.duration).max() - start[rows[0]])
    waited = int(events.duration[rows].sum())
    if len(rows) and waited > 0.25 * whole and np.median(events.duration[rows]) > 1_000_000:
        yield events.finding(
            "data_wait",
            rows,
            f"The job spent {waited / max(whole, waited):.0%} of its time waiting for its DataLoader",
            "Raise num_workers, or make each sample cheaper to load.",
        )


def _tiny_ops(events: _Events) -> Iterator[Finding]:
    outermost = events.is_op & ~look_up(np.append(events.is_op, False), events.parent)
    rows = np.flatnonzero(outermost)
    duration = events.duration[rows]
    tiny = duration < _TINY_NS
    if tiny.sum() >= _TINY_OPS * max(1, len(events.steps)) and duration[tiny].sum() > duration.sum() / 2:
        yield events.finding(
            "tiny_ops",
            rows[tiny],
            f"Most op time went to {tiny.sum():,} tiny ops of under {format_time(_TINY_NS)} each",
            "Replace the Python loop with one op over a batch, or use torch.compile.",
        )
