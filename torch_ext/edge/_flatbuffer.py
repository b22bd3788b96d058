"""Reads one field of many FlatBuffers tables at once, with every offset checked.

ExecuTorch's own reader converts a file to JSON with flatc and makes Python objects for every event. That is
slow for a long dump, needs torch, and trusts the offsets of a damaged file.
"""

from typing import Any

import numpy as np

from ..events.columns import Text


class DamagedError(ValueError):
    """An offset or a length points outside the file."""


class Tables:
    """Tables of one type. Fields go by their place in the schema, in which a union takes two places."""

    def __init__(self, data: bytes, positions: np.ndarray) -> None:
        self._data, self._positions = data, positions
        self._layouts = positions - self._read(positions, np.int32)

    @classmethod
    def root(cls, data: bytes, start: int = 0) -> "Tables":
        offset = int.from_bytes(data[start : start + 4], "little")
        return cls(data, np.array([start + offset]))

    def __len__(self) -> int:
        return len(self._positions)

    def take(self, rows: Any) -> "Tables":
        return Tables(self._data, self._positions[rows])

    def scalars(self, field: int, dtype: type, default: int = 0) -> np.ndarray:
        rows, places = self._locate(field)
        values = np.full(len(self), default, np.int64)
        values[rows] = self._read(places, dtype)
        return values

    def tables(self, field: int) -> tuple[np.ndarray, "Tables"]:
        """The rows that have the field, and its table for each."""
        rows, places = self._locate(field)
        return rows, Tables(self._data, self._follow(places))

    def table_lists(self, field: int) -> tuple[np.ndarray, "Tables"]:
        """All the tables in a field that is a vector, after the row that holds each."""
        owners, places = self._elements(field, 4)
        return owners, Tables(self._data, self._follow(places))

    def scalar_lists(self, field: int, dtype: type) -> list[list[int]]:
        owners, places = self._elements(field, np.dtype(dtype).itemsize)
        values = self._read(places, dtype).tolist()
        bounds = np.searchsorted(owners, np.arange(len(self) + 1)).tolist()
        return [values[bounds[row] : bounds[row + 1]] for row in range(len(self))]

    def strings(self, field: int) -> Text:
        rows, places = self._locate(field)
        starts, lengths = self._vectors(places, 1)
        codes = np.full(len(self), -1, np.int32)
        values: list[str] = []
        # Strings of one length are compared as fixed-size values, so only the distinct ones are decoded.
        for length in np.unique(lengths[lengths > 0]).tolist():
            chosen = np.flatnonzero(lengths == length)
            distinct_starts, start_of = np.unique(starts[chosen], return_inverse=True)
            self._check(len(distinct_starts) * length <= len(self._data))
            distinct, place = np.unique(self._view(f"S{length}")[distinct_starts], return_inverse=True)
            codes[rows[chosen]] = len(values) + place[start_of]
            values += [value.decode(errors="replace") for value in distinct.tolist()]
        return Text.of(codes, values)

    def _locate(self, field: int) -> tuple[np.ndarray, np.ndarray]:
        slot = 4 + 2 * field
        rows = np.flatnonzero(self._read(self._layouts, np.uint16) > slot)
        offsets = self._read(self._layouts[rows] + slot, np.uint16)
        return rows[offsets > 0], (self._positions[rows] + offsets)[offsets > 0]

    def _follow(self, places: np.ndarray) -> np.ndarray:
        return places + self._read(places, np.uint32)

    def _vectors(self, places: np.ndarray, item_size: int) -> tuple[np.ndarray, np.ndarray]:
        heads = self._follow(places)
        lengths = self._read(heads, np.uint32)
        self._check((heads + 4 + lengths * item_size <= len(self._data)).all())
        return heads + 4, lengths

    def _elements(self, field: int, item_size: int) -> tuple[np.ndarray, np.ndarray]:
        rows, places = self._locate(field)
        starts, lengths = self._vectors(places, item_size)
        self._check(lengths.sum() <= len(self._data))  # vectors that overlap could otherwise fill the memory
        within = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        return np.repeat(rows, lengths), np.repeat(starts, lengths) + within * item_size

    def _read(self, places: np.ndarray, dtype: type) -> np.ndarray:
        view = self._view(np.dtype(dtype).newbyteorder("<"))
        self._check(len(places) == 0 or (places.min() >= 0 and places.max() < len(view)))
        return view[places].astype(np.int64)

    def _view(self, dtype: np.dtype | str) -> np.ndarray:
        """The value that starts at each byte."""
        count = max(len(self._data) - np.dtype(dtype).itemsize + 1, 0)
        return np.ndarray(count, dtype, self._data, strides=(1,))

    @staticmethod
    def _check(holds: object) -> None:
        if not holds:
            raise DamagedError("an offset points outside the file")
