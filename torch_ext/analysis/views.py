"""The choices of ``by`` and ``sort_by``."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from ..events.metadata import Metadata
from . import memory, modules, steps, totals


class View(NamedTuple):
    compute: Callable[[pa.Table], pa.Table]
    sort_by: str
    option: str | None = None  # what the capture needs to have had on


def _by_rank(events: pa.Table) -> pa.Table:
    from .ranks import by_rank

    return by_rank(events)


VIEWS = {
    "op": View(totals.by_op, "self_ns"),
    "module": View(modules.by_module, "total_ns", "with_modules"),
    "shape": View(totals.by_shape, "self_ns", "record_shapes"),
    "line": View(totals.by_line, "self_ns", "with_stack"),
    "step": View(steps.by_step, "start_ns"),
    "memory": View(memory.live_at_peak, "bytes", "profile_memory"),
    "device": View(totals.by_device, "self_ns"),
    "rank": View(_by_rank, "rank"),
}

_ASCENDING = ("step", "rank", "start_ns", "depth")
_NEEDS = {"flops": "with_flops", "flops_per_s": "with_flops", "bytes": "profile_memory"}
# torch.profiler's names, so that a ported call keeps working.
_ALIASES = {
    "self_cpu_time_total": "self_ns",
    "cpu_time_total": "total_ns",
    "cpu_time": "mean_ns",
    "count": "calls",
    "self_device_time_total": "device_ns",
    "self_cpu_memory_usage": "bytes",
}


def find_view(by: str, metadata: Metadata) -> View:
    if not isinstance(by, str) or by not in VIEWS:
        raise ValueError(f"by={by!r} is not a view. The choices are: {', '.join(VIEWS)}")
    require(VIEWS[by].option, metadata, f"by={by!r}")
    return VIEWS[by]


def require(option: str | None, metadata: Metadata, what: str) -> None:
    if option is not None and option not in metadata.options:
        raise ValueError(f"{what} needs a profile recorded with {option}=True")


def ordered(table: pa.Table, by: str, sort_by: str | None, metadata: Metadata) -> pa.Table:
    """A view's totals in order: text and numbering ascend, quantities descend."""
    asked = VIEWS[by].sort_by if sort_by is None else sort_by
    spellings = (asked, f"{asked}_ns", _ALIASES.get(str(asked)))
    column = next((name for name in spellings if name in table.column_names), None)
    if column is None:
        choices = ", ".join(table.column_names)
        raise ValueError(f"sort_by={sort_by!r} is not a column of by={by!r}. The choices are: {choices}")
    require(_NEEDS.get(column), metadata, f"sort_by={sort_by!r}")
    labels = [field.name for field in table.schema if pa.types.is_string(field.type)]
    direction = "ascending" if column in (*labels, *_ASCENDING) else "descending"
    if direction == "ascending" or not _falls(table[column].to_pylist()):
        table = table.sort_by(
            [(column, direction), *((label, "ascending") for label in labels if label != column)]
        )
    return modules.in_tree_order(table) if by == "module" else table


def _falls(values: list[float]) -> bool:
    """Arrow's sort is slow to start, which a job that samples single steps would pay each time."""
    return None not in values and all(map(operator.gt, values, values[1:]))
