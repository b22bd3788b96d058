"""Totals as plain text."""

import re
import statistics
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from rich.cells import cell_len

from ..analysis.finding import Finding
from ..analysis.memory import peaks
from ..events.columns import numbers, put, tensors_of, text
from ..events.metadata import Metadata
from ..events.units import format_bytes, format_flops, format_time

_WIDEST_LABEL = 72
_WIDEST_PROSE = 100
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_HEADINGS = {"flops": "FLOPs", "flops_per_s": "Rate", "bytes": "Allocated"}
_HIDDEN = ("depth", "start_ns")
_HIDDEN_IF_EMPTY = (
    "calls",
    "backward_ns",
    "device_ns",
    "bytes",
    "flops",
    "flops_per_s",
    "rank",
    "module",
    "line",
)


def printable(value: str) -> str:
    """``value`` with what a terminal would act on written out as escapes."""
    if value.isprintable():
        return value
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), value)


def render_totals(totals: pa.Table, by: str, row_limit: int | None) -> str:
    if len(totals) == 0:
        return f"No events to show by {by}."
    shown = totals if row_limit is None or row_limit < 0 else _limited(totals, by, row_limit)
    if by == "shape":
        totals, shown = totals.drop_columns("dtypes"), _with_typed_shapes(shown)
    columns = []
    for name in totals.column_names:
        if name in _HIDDEN or (name in _HIDDEN_IF_EMPTY and name != by and _is_empty(totals[name])):
            continue
        if name == "kind" and set(totals[name].to_pylist()) == {"op"}:
            continue
        is_text = pa.types.is_string(totals[name].type)
        cells = list(map(_formatter(name, by, is_text), shown[name].to_pylist()))
        columns.append(
            _aligned("Live" if (by, name) == ("memory", "bytes") else _heading(name), cells, is_text)
        )
        if name == "self_ns" and by != "module":
            whole = max(int(totals[name].to_numpy().sum()), 1)
            shares = [f"{value / whole:.1%}" for value in shown[name].to_pylist()]
            columns.append(_aligned("Self %", shares, is_text=False))
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    if hidden := len(totals) - len(shown):
        lines.append(f"... and {hidden:,} more; row_limit=None shows all")
    return "\n".join(lines)


def render_summary(events: pa.Table, metadata: Metadata) -> str:
    """The size of the profile, its steps and its peaks, in one line."""
    parts = [f"{len(events):,} event{'s' * (len(events) != 1)} in {format_time(metadata.duration_ns)}"]
    steps = numbers(events, "duration_ns")[text(events, "kind").among("step")]
    if len(steps):
        median = format_time(statistics.median(steps.tolist()))
        parts.append(f"{len(steps):,} step{'s' * (len(steps) != 1)}, median {median}")
    parts += [f"peak on {printable(device)} {format_bytes(peak)}" for device, peak in peaks(events).items()]
    if unfinished := int(numbers(events, "unfinished").sum()):
        parts.append(f"{unfinished:,} unfinished")
    return "; ".join(parts)


def render_advice(notes: Sequence[str], findings: Sequence[Finding], metadata: Metadata) -> str:
    lines = [_wrapped("Note: ", note) for note in notes]
    if findings:
        lines += ["", "Findings:", *(_wrapped("- ", str(finding)) for finding in findings)]
        if "with_stack" not in metadata.options:
            lines.append("Record with with_stack=True to get the line of each.")
    return "\n".join(lines)


def _wrapped(prefix: str, sentence: str) -> str:
    return textwrap.fill(
        printable(sentence),
        _WIDEST_PROSE,
        initial_indent=prefix,
        subsequent_indent=" " * len(prefix),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _limited(totals: pa.Table, by: str, row_limit: int) -> pa.Table:
    if by != "module":
        return totals.slice(0, row_limit)
    # The heaviest modules, wherever they are in the tree. A parent weighs no less than its child.
    heaviest = np.lexsort((totals["depth"].to_numpy(), -totals["total_ns"].to_numpy()))[:row_limit]
    return totals.take(np.sort(heaviest))


def _with_typed_shapes(totals: pa.Table) -> pa.Table:
    def describe(shapes: str | None, dtypes: str | None) -> str | None:
        try:
            typed = ", ".join(f"{dtype}{shape}" for dtype, shape in tensors_of(shapes, dtypes))
        except (ValueError, TypeError):  # a callback or a foreign trace may have put anything there
            return shapes
        return typed if dtypes else shapes

    described = map(describe, totals["shapes"].to_pylist(), totals["dtypes"].to_pylist())
    return put(totals, shapes=pa.array(list(described), pa.string()))


def _is_empty(column: pa.ChunkedArray) -> bool:
    return not any(column.to_pylist())


def _heading(name: str) -> str:
    return _HEADINGS.get(name) or name.removesuffix("_ns").replace("_", " ").capitalize()


def _formatter(name: str, by: str, is_text: bool) -> Callable[[Any], str]:
    if (name, by) == ("module", "module"):
        return lambda path: "  " * path.count(".") + _label(path.rpartition(".")[2])
    if is_text:
        return lambda value: "" if value is None else _label(value)
    if name in ("step", "rank"):
        return str
    unit: Callable[[float], str] = "{:,}".format
    if name.endswith("_ns"):
        unit = format_time
    elif name.endswith("bytes"):
        unit = format_bytes
    elif name.startswith("flops"):
        suffix = "/s" if name == "flops_per_s" else ""
        return lambda value: format_flops(value) + suffix if value else "-"
    return lambda value: unit(value) if value else "-"


def _label(value: str) -> str:
    shown = printable(value)
    # Both ends are kept: a backward node or a line of source differs from the next at its end.
    return shown if len(shown) <= _WIDEST_LABEL else f"{shown[:20]}...{shown[23 - _WIDEST_LABEL :]}"


def _aligned(heading: str, cells: list[str], is_text: bool) -> list[str]:
    lengths = [len(cell) if cell.isascii() else cell_len(cell) for cell in (heading, *cells)]
    width = max(lengths)
    pad = str.ljust if is_text else str.rjust
    padded = [
        pad(cell, width + len(cell) - length) for cell, length in zip((heading, *cells), lengths, strict=True)
    ]
    padded.insert(1, "-" * width)
    return padded
