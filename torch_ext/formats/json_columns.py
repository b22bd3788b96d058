"""Builds JSON text from columns. Joining Arrow strings is much faster than an encoder called per row."""

import json
import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..events.columns import Text, group

# For a slice of the rows, a piece gives strings to add to each row's text. A null adds nothing.
Piece = Callable[[slice], list[pa.Array | pa.Scalar]]

_MOST_COMBINED_BYTES = 32 << 20
_ESCAPE = re.compile(r'\\(?:(\\)(?=")|.)')
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_encode = json.JSONEncoder(ensure_ascii=False).encode


def encoded(value: object) -> str:
    """JSON as Perfetto needs it: it shows escaped letters as escapes, and fails on a final backslash."""
    text = _encode(value)
    if '\\\\"' in text:
        text = _ESCAPE.sub(lambda escape: escape[0] if escape[1] is None else r"\u005c", text)
    return text if text.isascii() else LONE_SURROGATE.sub("\ufffd", text)


def constant(value: str) -> Piece:
    return lambda _: [_string(value)]


def looked_up(*columns: Text) -> Piece:
    """The columns' values, one after another."""
    columns = tuple(column for column in columns if column.values)
    values = [pa.array(["", *column.values], pa.large_string()) for column in columns]

    def apart(rows: slice | np.ndarray) -> list[pa.Array]:
        return [own.take(column.codes[rows] + 1) for own, column in zip(values, columns, strict=True)]

    if len(columns) < 2:
        return apart
    # Combinations repeat, so each is joined once.
    groups, examples = group(*(column.codes for column in columns))
    if len(examples) * sum(max(map(len, column.values)) for column in columns) > _MOST_COMBINED_BYTES:
        return apart
    combined = pc.binary_join_element_wise(*apart(examples), _string(""))
    return lambda rows: [combined.take(groups[rows])]


def microseconds(nanoseconds: np.ndarray, closing: str) -> Piece:
    """Exact to three decimals. No value may be negative."""
    endings = pa.array([f".{n:03d}{closing}" for n in range(1000)], pa.large_string())

    def piece(rows: slice) -> list[pa.Array]:
        whole = nanoseconds[rows] // 1000
        return [pa.array(whole).cast(pa.large_string()), endings.take(nanoseconds[rows] - whole * 1000)]

    return piece


def field(key: str, values: pa.Array, closing: str = ",") -> Piece:
    """``"key":value`` for each row that has a value, which must be a number or JSON text."""

    def piece(rows: slice) -> list[pa.Array]:
        if values[rows].null_count == len(values[rows]):
            return []
        parts = (_string(f'"{key}":'), values[rows].cast(pa.large_string()), _string(closing))
        return [pc.binary_join_element_wise(*parts, _string(""))]

    return piece


def joined(pieces: Sequence[Piece], rows: slice) -> memoryview:
    parts = [part for piece in pieces for part in piece(rows)]
    lines = pc.binary_join_element_wise(*parts, _string(""), null_handling="replace")
    _, offsets, data = lines.buffers()
    return memoryview(data)[: np.frombuffer(offsets, np.int64)[len(lines)]]


def _string(value: str) -> pa.Scalar:
    return pa.scalar(value, pa.large_string())
