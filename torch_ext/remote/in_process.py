"""``start_trace`` and ``stop_trace``."""

import os
import threading

import pyarrow as pa

from ..capture import identity
from ..capture.options import Options
from ..capture.recording import Recording
from ..events.metadata import Metadata
from ..formats import parquet
from ..formats.files import PathLike
from ..formats.logdir import PROFILE_SUFFIX, XSPACE_SUFFIX, Logdir, Run, process_name
from ..formats.xspace import encode_xspace
from ..passes.pipeline import Pipeline


class _Trace:
    def __init__(self, log_dir: PathLike) -> None:
        self.pid = os.getpid()
        self._logdir = Logdir(log_dir)
        self._capture = Pipeline(Recording(Options(device_spans=identity.has_mps())).start().stop)

    def stop_and_save(self) -> tuple[pa.Table, Metadata, Run]:
        events, metadata = self._capture.read(), self._capture.metadata
        run = self._logdir.run_for(metadata)
        with run.open(process_name(metadata) + PROFILE_SUFFIX) as file:
            parquet.write_profile(events, metadata, file)
        return events, metadata, run


_lock = threading.RLock()  # re-entrant, since a signal handler may call these
_trace: _Trace | None = None


def start_trace(log_dir: PathLike) -> None:
    global _trace
    with _lock:
        _trace = _Trace(log_dir)


def stop_trace() -> str:
    global _trace
    with _lock:
        if _trace is None or _trace.pid != os.getpid():
            raise RuntimeError("No profile started")
        events, metadata, run = _trace.stop_and_save()
        _trace = None
    run.write(process_name(metadata) + XSPACE_SUFFIX, encode_xspace(events, metadata))
    return run.location
