"""Protobuf's wire format, for one value or for a whole column.

The protobuf library makes a Python object for each message, and holds the GIL while it serializes.
"""

import struct
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Chunk = bytes | memoryview
Rows = slice | np.ndarray
# Gives the encoded field of each of some rows. Null adds nothing.
Piece = Callable[[Rows], pa.Array]

_ONE_BYTE = [bytes([value]) for value in range(0x80)]
_NOTHING = pa.scalar(b"", pa.large_binary())


def varint(value: int) -> bytes:
    if 0 <= value <= 0x7F:
        return _ONE_BYTE[value]
    value &= 2**64 - 1
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes(encoded) + bytes([value])


def integer(field: int, value: int) -> bytes:
    return varint(field << 3) + varint(value)


def double(field: int, value: float) -> bytes:
    return varint(field << 3 | 1) + struct.pack("<d", value)


def opening(field: int, size: int) -> bytes:
    return varint(field << 3 | 2) + varint(size)


def message(field: int, body: bytes) -> bytes:
    return opening(field, len(body)) + body


def string(field: int, value: str) -> bytes:
    return message(field, value.encode(errors="backslashreplace"))


def enclosed(field: int, body: Sequence[Chunk]) -> list[Chunk]:
    """Like ``message``, without copying the body."""
    return [opening(field, sum(map(len, body))), *body]


def looked_up(codes: np.ndarray, encoded: Sequence[bytes] | pa.Array) -> Piece:
    """A field that takes one of a few values. Code -1 leaves it out."""
    values = pa.concat_arrays([pa.array([b""], pa.large_binary()), pa.array(encoded, pa.large_binary())])
    return lambda rows: values.take(codes[rows] + 1)


def varints(prefix: Callable[[int], bytes], values: np.ndarray, valid: np.ndarray | None = None) -> pa.Array:
    """Each value after ``prefix(width)``."""
    digits = _digits(values)
    return _side_by_side([*prefix(len(digits)), *digits], len(values), valid)


def integers(field: int, values: np.ndarray) -> pa.Array:
    return integer_fields({field: values})


def integer_fields(fields: dict[int, np.ndarray]) -> pa.Array:
    """Several fields as one part, since joining parts is what costs most."""
    columns: list[np.ndarray | int] = []
    for field, values in fields.items():
        columns += [*varint(field << 3), *_digits(values)]
    return _side_by_side(columns, len(values))


def _digits(values: np.ndarray) -> list[np.ndarray]:
    """The bytes of the varints, place by place. All are padded to one width, which the format allows."""
    rest, digits = values.astype(np.uint64), []
    for _ in varint(int(rest.max(initial=0))):
        digits.append(rest.astype(np.uint8) | 0x80)
        rest >>= np.uint64(7)
    digits[-1] &= 0x7F
    return digits


def _side_by_side(
    columns: Sequence[np.ndarray | int], rows: int, valid: np.ndarray | None = None
) -> pa.Array:
    matrix = np.empty((rows, len(columns)), np.uint8)
    for place, column in enumerate(columns):
        matrix[:, place] = column
    validity = None if valid is None else pa.py_buffer(np.packbits(valid, bitorder="little"))
    offsets = np.arange(0, matrix.size + 1, len(columns), dtype=np.int64)
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(matrix)]
    return pa.Array.from_buffers(pa.large_binary(), rows, buffers)


def strings(field: int, values: pa.Array) -> pa.Array:
    return messages(field, [values.cast(pa.large_binary())], keep_nulls=True)


def messages(field: int, parts: Sequence[pa.Array | bytes], keep_nulls: bool = False) -> pa.Array:
    """A message for each row, of its parts. With ``keep_nulls``, a null part leaves the message out."""
    sizes = sum(len(part) if isinstance(part, bytes) else _sizes(part) for part in parts)
    openings = varints(lambda _: varint(field << 3 | 2), np.asarray(sizes))
    return joined([openings, *parts], keep_nulls)


def joined(parts: Sequence[pa.Array | bytes], keep_nulls: bool = False) -> pa.Array:
    columns = [pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part for part in parts]
    handling = "emit_null" if keep_nulls else "replace"
    return pc.binary_join_element_wise(*columns, _NOTHING, null_handling=handling)


def contents(array: pa.Array) -> memoryview:
    """The rows of a column that ``messages`` made, end to end."""
    offsets = np.frombuffer(array.buffers()[1], np.int64)[array.offset :]
    return memoryview(array.buffers()[2])[offsets[0] : offsets[len(array)]]


def _sizes(array: pa.Array) -> np.ndarray:
    sizes = pc.binary_length(array)
    return (sizes.fill_null(0) if sizes.null_count else sizes).to_numpy()
