"""One run of the recorder, from its start to its raw rows."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .. import _native
from .._guest import warn_user
from ..events.metadata import Metadata
from ..formats import spool
from ..formats.spool.decode import decode
from ..formats.spool.raw import Raw
from ..passes import nesting
from . import annotations, identity
from .compilation import CompilationSpans
from .modules import ModulePaths
from .options import Options
from .workers import Workers

_lock = threading.RLock()  # re-entrant, since a signal handler may stop the capture
_current: "Recording | None" = None


class BusyError(RuntimeError):
    """Another capture is on."""


class Recording:
    """Starts at construction. Any thread may start or stop one, and neither waits for a device.

    One made with ``on_displaced`` gives way to one made without: it is abandoned, and the function called.
    """

    def __init__(self, options: Options, on_displaced: Callable[[], None] | None = None) -> None:
        global _current
        self._recorder = _native.load("recorder")
        nesting.compiled_loop = self._recorder.nest_spans
        self._options, self._on_displaced = options, on_displaced
        self._undo = contextlib.ExitStack()
        self._modules: ModulePaths | None = None
        self._workers: Workers | None = None
        self._memory: Any = None
        self._process = Metadata()  # as it was at the end
        self.problems: list[str] = []
        self.spool_errno = 0
        with _lock:
            if _current is not None:
                if on_displaced is not None or _current._on_displaced is None:
                    raise BusyError("Only one profile may be run at a time.")
                displaced, tell = _current, _current._on_displaced
                displaced.abandon()
                tell()
            try:
                _current = self
                self._start()
            except BaseException:
                self.abandon()
                raise

    def _start(self) -> None:
        options = self._options
        metadata = Metadata(options=options.enabled())
        identity.describe_process(metadata)
        if options.mps_mode:
            metadata.extra |= {
                "mps_mode": options.mps_mode,
                "wait_until_completed": options.wait_until_completed,
            }
        metadata.threads = dict(list(metadata.threads.items())[:256])  # the rest are named at the stop
        on_device = options.with_ops and options.with_device and identity.has_mps()
        metadata.extra["device_notes"] = (
            identity.device_notes(options.wait_until_completed) if on_device else []
        )
        if options.wait_until_completed and identity.emulator_is_on():
            self._recorder.use_queue_calls(_native.load("emulator").queue_calls())
        descriptor = self._open_spool(metadata)
        if options.with_ops:
            self._undo.callback(CompilationSpans().close)
        if options.with_workers:
            self._workers = Workers(options)
            self._undo.callback(self._workers.unhook)
        if options.with_modules:
            self._modules = ModulePaths(self._recorder)
            self._undo.callback(self._modules.close)
        sees_memory = self._recorder.start(
            ops=bool(options.with_ops),
            shapes=options.needs_shapes,
            stacks=bool(options.with_stack),
            memory=bool(options.profile_memory),
            device=bool(on_device),
            device_shapes=bool(options.mps_mode),
            wait=bool(options.wait_until_completed),
            max_bytes=options.max_bytes,
            drop_oldest=options.on_full == "drop_oldest",
            spool_fd=descriptor,
            description=metadata.to_json(),
        )
        annotations.active.recorder = self._recorder
        if not sees_memory:
            self.problems.append(
                "CPU memory is not recorded: another library has replaced torch's allocator."
            )

    def _open_spool(self, metadata: Metadata) -> int:
        if self._options.spool is None:
            return -1
        path = Path(self._options.spool)
        try:
            if (metadata.world_size or 1) > 1 and f"rank{metadata.rank}" not in path.name.replace("-", ""):
                path = path.with_name(f"{path.stem}.rank{metadata.rank}{path.suffix}")
            return spool.create_spool(path, until=self._undo)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            self.problems.append(f"Cannot spool to {path} ({cause}). The capture goes on in memory only.")
            warn_user(self.problems[-1])
            return -1

    @property
    def is_on(self) -> bool:
        return _current is self

    def mark_step(self, number: int) -> None:
        if self.is_on:
            self._recorder.mark_step(number % 2**32)

    def note_exception(self, error: BaseException) -> None:
        self._recorder.note_exception(error)

    def halt(self) -> None:
        """Stops recording. What was recorded is kept for :meth:`stop`."""
        global _current
        with _lock:
            if self.is_on:
                annotations.active.recorder = None
                self._memory, _current = self._recorder.stop(), None
                if error := self._recorder.device_error().decode(errors="replace"):
                    self.problems.append(f"Waiting for the device failed, so its times may be short: {error}")
                if skipped := self._recorder.skipped_waits():
                    self.problems.append(
                        f"{skipped:,} waits were left out, around ops that an extension ran from Metal's own "
                        "queue, where waiting would end the process. Those ops show dispatch times."
                    )
                self._undo.close()
                identity.describe_process(self._process)

    def stop(self) -> tuple[pa.Table, Metadata]:
        """Halts, and decodes what was recorded. It can be asked again until :meth:`abandon`."""
        self.halt()
        if self._memory is None:
            raise BusyError("This capture was ended by another.")
        return self._read(self._memory)

    def snapshot(self) -> tuple[pa.Table, Metadata]:
        with _lock:
            if not self.is_on:
                raise RuntimeError("The capture has stopped.")
            memory = self._recorder.copy()
            identity.describe_process(self._process)
        return self._read(memory)

    def abandon(self) -> None:
        self.halt()
        self._memory = None
        if self._workers is not None:
            self._workers.remove_files()

    def _read(self, memory: Any) -> tuple[pa.Table, Metadata]:
        raw = Raw(memory)
        rows, metadata = decode(raw)
        metadata.threads |= self._process.threads
        if metadata.rank is None and self._process.rank is not None:  # it joined its group during the capture
            metadata.rank, metadata.world_size = self._process.rank, self._process.world_size
            rows = rows.append_column("rank", pa.array(np.full(len(rows), metadata.rank, np.int32)))
        if self._modules is not None:
            rows = self._modules.complete(rows, raw, metadata.duration_ns, metadata.rank or 0)
        if self._workers is not None:
            rows = self._workers.merge(rows, metadata)
        metadata.notes += self.problems
        self.spool_errno = raw.spool_errno
        return rows, metadata


def is_busy() -> bool:
    """Whether a capture is on that would not give way."""
    return _current is not None and _current._on_displaced is None


@atexit.register
def _end_any_capture() -> None:
    if _current is not None:
        _current.abandon()


def _after_fork_in_child() -> None:
    global _lock
    _lock = threading.RLock()
    _end_any_capture()


os.register_at_fork(after_in_child=_after_fork_in_child)
