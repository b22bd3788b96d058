"""The forms in which ExecuTorch's files are accepted."""

import os
from typing import BinaryIO

from ..formats.files import PathLike

Source = PathLike | bytes | bytearray | memoryview | BinaryIO

_SIGNATURES = (
    (0, b"PK\x03\x04", "a zip archive, as an ETRecord is"),
    (0, b"\x1f\x8b", "compressed with gzip; unpack it first"),
    (4, b"ET", "a .pte program"),
    (4, b"ED00", "an ETDump"),
    (8, b"ED00", "an ETDump"),
)


def read_source(source: Source, argument: str) -> bytes:
    if isinstance(source, str | os.PathLike):
        with open(os.path.expanduser(source), "rb") as file:
            return file.read()
    data = source.read() if hasattr(source, "read") else source
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"{argument} must be a path, bytes or a binary file, not a {type(source).__name__}")
    return bytes(data)


def label(source: object, argument: str) -> str:
    """How an error names the source."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else f"The {argument} argument"


def what_it_is(head: bytes) -> str:
    """The end of a sentence that says a file is of the wrong kind."""
    if not head:
        return ": it is empty"
    return next((f": it is {kind}" for at, mark, kind in _SIGNATURES if head[at:].startswith(mark)), "")
