"""``start_trace`` and ``stop_trace``."""

import os
import threading

from .. import _forks
from ..capture import identity
from ..capture.options import Options
from ..capture.recording import Recording
from ..formats import parquet
from ..formats.files import PathLike
from ..formats.logdir import PROFILE_SUFFIX, XSPACE_SUFFIX, Logdir, process_name
from ..formats.xspace import encode_xspace
from ..passes.pipeline import Pipeline

_lock = threading.RLock()  # re-entrant, since a signal handler may call these
_trace: tuple[int, Logdir, Pipeline] | None = None  # with the process that started it


def start_trace(log_dir: PathLike) -> None:
    global _trace
    with _forks.holding(_lock):
        options = Options(device_spans=identity.has_mps())
        _trace = os.getpid(), Logdir(log_dir), Pipeline(Recording(options).start().stop)


def stop_trace() -> str:
    global _trace
    with _forks.holding(_lock):
        if _trace is None or _trace[0] != os.getpid():
            raise RuntimeError("No profile started")
        _, logdir, capture = _trace
        events, metadata = capture.read(), capture.metadata
        run = logdir.run_for(metadata)
        with run.open(process_name(metadata) + PROFILE_SUFFIX) as file:
            parquet.write_profile(events, metadata, file)
        _trace = None
    run.write(process_name(metadata) + XSPACE_SUFFIX, encode_xspace(events, metadata))
    return run.location


def _renew_lock() -> None:
    """A fork does not wait for the build of the recorder."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
