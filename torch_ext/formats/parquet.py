"""The saved profile: the event table as Parquet, with a version and the metadata in its footer."""

import json
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..events import schema
from ..events.columns import numbers
from ..events.metadata import Metadata
from ..passes.nesting import nest
from .files import PathLike

FORMAT_VERSION = 1
MAGIC = b"PAR1"
_KEY = b"torch_ext"
_RISING = ("start_ns", "parent", "step", "sequence")
_SCATTERED = ("duration_ns", "self_ns")


def write_profile(events: pa.Table, metadata: Metadata, file: BinaryIO) -> None:
    footer = json.dumps({"format_version": FORMAT_VERSION, **metadata.to_dict()})
    encodings = dict.fromkeys(_RISING, "DELTA_BINARY_PACKED")
    pq.write_table(
        events.replace_schema_metadata({_KEY: footer}),
        file,
        compression="zstd",
        use_dictionary=[name for name in events.column_names if name not in (*_RISING, *_SCATTERED)],
        column_encoding=encodings,
        write_page_checksum=True,
    )


def read_metadata(path: PathLike) -> Metadata:
    """Reads the footer alone."""
    with open(path, "rb") as file:
        return _metadata(_open(file, path), path)


def read_profile(path: PathLike) -> tuple[pa.Table, Metadata]:
    with open(path, "rb") as file:
        return read_stream(file, path)


def read_stream(file: BinaryIO, path: PathLike) -> tuple[pa.Table, Metadata]:
    """``path`` names the file in errors."""
    parquet = _open(file, path)
    metadata = _metadata(parquet, path)
    try:
        table = parquet.read(use_threads=False)
        table.validate(full=True)
        if len(table) != parquet.metadata.num_rows:
            raise ValueError("rows are missing")
        events = schema.conform(table)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise _damaged(path, error) from None
    start = numbers(events, "start_ns")
    parent = numbers(events, "parent", -1)
    # Another tool may have filtered or reordered the rows and kept the footer.
    in_order = (start[1:] >= start[:-1]).all() and ((parent >= -1) & (parent < np.arange(len(parent)))).all()
    roots_ns = numbers(events, "duration_ns")[parent < 0].sum()
    return events if in_order and roots_ns == numbers(events, "self_ns").sum() else nest(events), metadata


def _open(file: BinaryIO, path: PathLike) -> pq.ParquetFile:
    try:
        # Reading ahead leaves Arrow's threads holding the Python file, which can abort the process at exit.
        return pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise _damaged(path, error) from None


def _metadata(parquet: pq.ParquetFile, path: PathLike) -> Metadata:
    footer = (parquet.metadata.metadata or {}).get(_KEY)
    if footer is None:
        raise ValueError(f"{path} is a Parquet file, but not a profile that torch_ext saved")
    try:
        fields = json.loads(footer)
        version = int(fields["format_version"])
        if version <= FORMAT_VERSION:
            return Metadata.from_dict(fields)
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from None
    raise ValueError(
        f"{path} has format version {version}, and this torch_ext reads up to {FORMAT_VERSION}. "
        "Upgrade torch_ext to open it."
    )


def _damaged(path: PathLike, error: Exception) -> ValueError:
    return ValueError(f"{path} is a damaged or truncated profile: {error}")
