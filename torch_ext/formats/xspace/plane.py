"""An XPlane under construction: its name tables, its stats and its lines."""

import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from . import wire
from .wire import Chunk, Piece, Rows

_BATCH_ROWS = 16_384


class Plane:
    def __init__(self, number: int, name: str) -> None:
        self._head = wire.integer(1, number) + wire.string(2, name)
        self._event_count = 0
        # A plane that knows this stat counts as grouped, and XProf then keeps our steps as they are.
        self._stat_ids = {"group_id": 1}
        self._body: list[Chunk] = []

    def event_names(self, names: pa.Array, shown: pa.Array | None = None) -> pa.Array:
        """Enters names, and what to display for some. Gives the field by which an event takes each."""
        ids = wire.integers(1, np.arange(len(names)) + self._event_count + 1)
        self._event_count += len(names)
        if len(names):
            texts = [wire.strings(2, names), *([] if shown is None else [wire.strings(4, shown)])]
            self._body.append(_entries(4, ids, texts))
        return ids

    def event_name(self, name: str) -> bytes:
        return bytes(self.event_names(pa.array([name]))[0].as_py())

    def stat(self, name: str, value: object) -> bytes:
        """A stat of an event. Text is stored once, in the table of stat names."""
        if type(value) is int and -(2**63) <= value < 2**63:
            encoded = wire.integer(4, value)
        elif isinstance(value, float):
            encoded = wire.double(2, value)
        else:
            encoded = wire.integer(7, self._stat_id(value if isinstance(value, str) else json.dumps(value)))
        return wire.message(4, self._stat_key(name) + encoded)

    def add_own_stat(self, name: str, value: int) -> None:
        self._head += wire.message(6, self._stat_key(name) + wire.integer(3, value))

    def numbers(self, name: str, values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
        """A stat for each value."""
        key = self._stat_key(name) + wire.varint(4 << 3)
        return wire.varints(lambda width: wire.opening(4, len(key) + width) + key, values, valid)

    def texts(self, name: str, values: pa.Array) -> pa.Array:
        """A stat for each value, for text that seldom repeats."""
        return wire.messages(4, [self._stat_key(name), wire.strings(5, values)], keep_nulls=True)

    def number_stat(self, name: str, values: np.ndarray, valid: np.ndarray) -> Piece:
        return lambda rows: self.numbers(name, values[rows], valid[rows])

    def text_stat(self, name: str, values: pa.Array) -> Piece:
        return lambda rows: self.texts(name, values[rows] if isinstance(rows, slice) else values.take(rows))

    def add_lines(
        self, lines: Sequence[tuple[int, str, int]], rows: np.ndarray, pieces: Sequence[Piece]
    ) -> None:
        """Adds lines, each an id, a name and a count of events. ``rows`` holds their events, line by line."""
        batches = [_as_slice(rows[first : first + _BATCH_ROWS]) for first in range(0, len(rows), _BATCH_ROWS)]
        events = pa.chunked_array(
            [wire.messages(4, [piece(batch) for piece in pieces]) for batch in batches], pa.large_binary()
        )
        first = 0
        for number, name, count in lines:
            body = map(wire.contents, events.slice(first, count).chunks)
            self._body += wire.enclosed(3, [wire.integer(1, number) + wire.string(2, name), *body])
            first += count

    def encode(self) -> list[Chunk]:
        """The plane as a field of an XSpace."""
        names = pa.array([name.encode(errors="backslashreplace") for name in self._stat_ids])
        stat_names = _entries(5, wire.integers(1, np.arange(len(names)) + 1), [wire.strings(2, names)])
        return wire.enclosed(1, [self._head, *self._body, stat_names])

    def _stat_id(self, name: str) -> int:
        return self._stat_ids.setdefault(name, len(self._stat_ids) + 1)

    def _stat_key(self, name: str) -> bytes:
        return wire.integer(1, self._stat_id(name))


def _entries(field: int, ids: pa.Array, fields: Sequence[pa.Array]) -> memoryview:
    """A map from ids to messages that begin with their id."""
    return wire.contents(wire.messages(field, [ids, wire.messages(2, [ids, *fields])]))


def _as_slice(rows: np.ndarray) -> Rows:
    is_run = rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows
