"""Writes XSpace, the format of XProf and of TensorBoard's profile plugin."""

import dataclasses
import os
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ...events.columns import numbers
from ...events.metadata import Metadata
from ...events.tree import take_with_parents
from ..files import PathLike, atomic_write
from ..logdir import XSPACE_SUFFIX, Logdir, process_name
from .space import encode_xspace

__all__ = ["encode_xspace", "export_xspace"]


def export_xspace(events: pa.Table, metadata: Metadata, logdir: PathLike) -> str:
    """Writes a file for each rank into one run under ``logdir``, and returns the run's folder."""
    zero_ns = int(numbers(events, "start_ns").min(initial=0))
    folder = Logdir(logdir)
    run = None
    for rows, own in _ranks(events, metadata):
        chunks = encode_xspace(rows, own, zero_ns)
        run = run or folder.run_for(metadata)
        run.write(process_name(own) + XSPACE_SUFFIX, chunks)
    assert run is not None
    return run.location


def write_xspace(events: pa.Table, metadata: Metadata, path: PathLike) -> str | None:
    """Writes one file if ``path`` ends in ``.pb``, and otherwise a run under that folder."""
    if not os.fspath(path).lower().endswith(".pb"):
        return export_xspace(events, metadata, path)
    if len(events["rank"].unique()) > 1:
        raise ValueError(f"{path} can hold one rank only: name a folder, which gets a file for each")
    chunks = encode_xspace(events, metadata)
    with atomic_write(path) as file:
        file.writelines(chunks)
    return None


def _ranks(events: pa.Table, metadata: Metadata) -> Iterator[tuple[pa.Table, Metadata]]:
    rank = numbers(events, "rank")
    if len(rank) == 0 or rank.min() == rank.max():
        yield events, metadata
        return
    host_of = metadata.hosts()
    for number in np.unique(rank).tolist():
        own = dataclasses.replace(metadata, rank=number, host=host_of.get(number, metadata.host))
        yield take_with_parents(events, np.flatnonzero(rank == number)), own
