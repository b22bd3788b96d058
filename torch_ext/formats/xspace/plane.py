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
        self._event_ids: dict[tuple[str, str], int] = {}
        # A plane that knows this stat counts as grouped, and XProf then keeps our steps as they are.
        self._stat_ids = {"group_id": 1}
        self._lines: list[Chunk] = []

    def event_name(self, name: str, display_name: str = "") -> bytes:
        """The field that names an event."""
        return wire.integer(1, self._event_ids.setdefault((name, display_name), len(self._event_ids) + 1))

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

    def number_stat(self, name: str, values: np.ndarray, valid: np.ndarray) -> Piece:
        key = self._stat_key(name) + wire.varint(4 << 3)
        return lambda rows: wire.varints(
            lambda width: wire.opening(4, len(key) + width) + key, values[rows], valid[rows]
        )

    def text_stat(self, name: str, values: pa.Array) -> Piece:
        """For text that seldom repeats."""
        key = self._stat_key(name)

        def piece(rows: Rows) -> pa.Array:
            chosen = values[rows] if isinstance(rows, slice) else values.take(rows)
            value = wire.messages(5, [chosen.cast(pa.large_binary())], keep_nulls=True)
            return wire.messages(4, [key, value], keep_nulls=True)

        return piece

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
            self._lines += wire.enclosed(3, [wire.integer(1, number) + wire.string(2, name), *body])
            first += count

    def encode(self) -> list[Chunk]:
        """The plane as a field of an XSpace."""
        entries = [
            _entry(4, number, wire.string(2, name) + (wire.string(4, shown) if shown else b""))
            for (name, shown), number in self._event_ids.items()
        ]
        entries += [_entry(5, number, wire.string(2, name)) for name, number in self._stat_ids.items()]
        return wire.enclosed(1, [self._head, *self._lines, b"".join(entries)])

    def _stat_id(self, name: str) -> int:
        return self._stat_ids.setdefault(name, len(self._stat_ids) + 1)

    def _stat_key(self, name: str) -> bytes:
        return wire.integer(1, self._stat_id(name))


def _entry(field: int, number: int, body: bytes) -> bytes:
    key = wire.integer(1, number)
    return wire.message(field, key + wire.message(2, key + body))


def _as_slice(rows: np.ndarray) -> Rows:
    is_run = rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_run else rows
