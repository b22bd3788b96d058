"""Records DataLoader workers. Each spools a capture of its own, which the parent reads at its stop."""

import dataclasses
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
from torch.utils.data import _DatasetKind, get_worker_info
from torch.utils.data._utils import worker

from ..events import schema
from ..events.columns import numbers, put
from ..events.metadata import Metadata
from ..formats.spool import read_spool
from .annotations import annotate
from .options import LEAST_MAX_BYTES, Options


class Workers:
    """Makes each worker that starts from now on record itself, by any of the start methods."""

    def __init__(self, options: Options) -> None:
        self._folder = tempfile.mkdtemp(prefix="torch_ext-workers-")
        self._owner = os.getpid()
        self._loop = worker._worker_loop
        own = Options(
            **dict.fromkeys(options.enabled(), True) | {"with_modules": options.with_modules},  # type: ignore[arg-type]
            max_bytes=max(options.max_bytes // 16, LEAST_MAX_BYTES),
            on_full=options.on_full,
            with_device=False,
        )
        worker._worker_loop = functools.partial(_run_worker, self._folder, own)

    def unhook(self) -> None:
        worker._worker_loop = self._loop

    def remove_files(self) -> None:
        if os.getpid() == self._owner:
            shutil.rmtree(self._folder, ignore_errors=True)

    def merge(self, rows: pa.Table, metadata: Metadata) -> pa.Table:
        tables = [schema.conform(rows)]
        for path in sorted(Path(self._folder).glob("*.spool")):
            try:
                with open(path, "rb") as file:
                    theirs, their_metadata = read_spool(file, path)
            except (OSError, ValueError):
                metadata.notes.append(
                    f"DataLoader worker {path.stem} had only just started, and is left out."
                )
                continue
            theirs = schema.conform(theirs.drop_columns({"sequence"} & {*theirs.column_names}))
            start = numbers(theirs, "start_ns") + their_metadata.origin_unix_ns - metadata.origin_unix_ns
            theirs = put(theirs, start_ns=start).filter(start <= metadata.duration_ns)
            tables.append(schema.conform(theirs))
            metadata.threads[their_metadata.pid] = f"DataLoader worker {path.stem.partition('-')[0]}"
            metadata.dropped += their_metadata.dropped
        return schema.concatenate(*tables)


def _run_worker(folder: str, options: Options, *args: Any) -> None:
    from .recording import Recording

    create_fetcher = _DatasetKind.create_fetcher
    recording: Recording | None = None

    def create_recorded_fetcher(*args: Any) -> Any:
        nonlocal recording
        info = get_worker_info()
        if recording is None and info is not None and os.path.isdir(folder):
            spool = os.path.join(folder, f"{info.id}-{os.getpid()}.spool")
            # A worker's heap is not the job's, so its memory would falsify the peak.
            recording = Recording(dataclasses.replace(options, spool=spool, profile_memory=False))
        fetcher = create_fetcher(*args)
        fetch = fetcher.fetch

        def recorded_fetch(indices: Any) -> Any:
            if recording is not None and not os.path.isdir(
                folder
            ):  # a persistent worker outlives the capture
                recording.abandon()
            with annotate("DataLoader worker: fetch"):
                return fetch(indices)

        fetcher.fetch = recorded_fetch
        return fetcher

    _DatasetKind.create_fetcher = staticmethod(create_recorded_fetcher)  # type: ignore[method-assign]
    worker._worker_loop(*args)
