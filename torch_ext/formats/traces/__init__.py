"""Reads Chrome traces: torch.profiler's, our own exports, and those of other tools."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import BinaryIO

import pyarrow as pa

from ..._guest import warn_user
from ...events.metadata import Metadata
from ..files import PathLike, open_input
from .gather import Gathered
from .rows import make_rows
from .scan import Scan
from .source import TOO_DEEP, Source, TraceError

# Is told what fraction of a trace has been read.
on_progress: ContextVar[Callable[[float], None] | None] = ContextVar("on_progress", default=None)


def read_trace(path: PathLike) -> tuple[pa.Table, Metadata]:
    """The raw rows of a trace.

    Raises ValueError, saying what the file seems to be, if it is not a trace or is past a limit.
    """
    with open_input(path) as file:
        return read_stream(file, path)


def read_stream(file: BinaryIO, path: PathLike) -> tuple[pa.Table, Metadata]:
    """``path`` names the file in errors."""
    try:
        source = Source(file, on_progress.get())
        scan, gathered = Scan(source), Gathered()
        for events in scan.batches():
            gathered.add(events)
        rows, metadata = make_rows(gathered, scan.header)
    except TraceError as error:
        raise ValueError(f"{path} {error}") from None
    except RecursionError:
        raise ValueError(f"{path} {TOO_DEEP}") from None
    losses = []
    if scan.truncated or source.cut_short:
        losses.append(f"The trace is truncated: these are the {len(rows):,} events that it still holds.")
    if unreadable := scan.unreadable + gathered.unreadable:
        losses.append(f"The trace has damaged events, which are in no total: {unreadable:,}.")
    metadata.notes += losses
    for loss in losses:
        warn_user(f"{path}: {loss}")
    return rows, metadata
