"""The forms in which ExecuTorch's files are accepted."""

import os
from typing import BinaryIO

from ..formats.files import PathLike

Source = PathLike | bytes | bytearray | memoryview | BinaryIO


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
