"""Opens files and folders by what they hold, whatever they are called."""

import io
import os
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from . import formats
from ._guest import raise_if_the_jobs, warn_user
from .analysis.captures import Capture, InMemory, choose_captures
from .analysis.recorded import Recorded
from .events.metadata import Metadata
from .events.tree import is_nested
from .formats import folder, parquet
from .formats.files import PathLike, open_input
from .passes.nesting import nest
from .passes.pipeline import Pipeline
from .result import Profile


def load(path: PathLike) -> Profile:
    """Opens a saved profile, a spool, a ``torch.profiler`` trace, or a folder of ranks. Needs no torch.

    ``path`` may be a pipe, or ``"-"`` for standard input.

    Raises:
        ValueError: the file is damaged, from a newer version, or something else.
    """
    path = os.path.expanduser(os.fspath(path))
    return Profile(_load_folder(path) if os.path.isdir(path) else Recorded([_read(path)]))


def load_together(paths: Sequence[str]) -> Profile:
    """Opens files and folders as the ranks of one job."""
    files = [file for path in paths for file in folder.profiles_at(path)]
    if not files:
        raise ValueError(f"{', '.join(paths)} hold no profile")
    return Profile(Recorded(choose_captures({file: _put_aside(file) for file in files})))


def _load_folder(path: str) -> Recorded:
    files, notes = folder.find_profiles(path)
    captures, failures = {}, []
    for file in files:
        try:
            captures[file] = _put_aside(file)
        except (OSError, ValueError) as error:  # a rank that died while writing loses no other's data
            raise_if_the_jobs(error)
            failures.append(str(error))
    if not captures:
        raise ValueError("; ".join([f"{path} holds no profile that can be read", *failures]))
    for failure in failures:
        notes.append(f"A file was left out: {failure}")
        warn_user(notes[-1])
    return Recorded(choose_captures(captures), notes)


def _read(path: str, packed: bytes | None = None) -> Capture:
    with open_input(path) if packed is None else io.BytesIO(packed) as file:
        found = formats.format_of(file)
        rows = [found.read(file, path)]  # in a list, so that the pipeline can take the only reference
    if found.is_finished:
        events, metadata = rows[0]
        return InMemory(events if is_nested(events) else nest(events), metadata)
    pipeline = Pipeline(rows.pop)
    pipeline.read(placed=False)
    return pipeline


class _PutAside(NamedTuple):
    """One of many captures. It is read again each time, so that they are never all in memory."""

    path: str
    metadata: Metadata
    packed: bytes | None  # what was not a saved profile, as Parquet, so that it is parsed only once

    def read(self, placed: bool = True) -> pa.Table:
        capture = _read(self.path, self.packed)
        if capture.metadata.origin_unix_ns != self.metadata.origin_unix_ns:
            raise ValueError(f"{self.path} has changed since it was loaded: load it again")
        return capture.read()


def _put_aside(path: str) -> Capture:
    if (metadata := folder.saved_metadata(path)) is not None:
        return _PutAside(path, metadata, None)
    capture, packed = _read(path), io.BytesIO()
    parquet.write_profile(capture.read(), capture.metadata, packed)
    return _PutAside(path, capture.metadata, packed.getvalue())
