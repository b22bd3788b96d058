"""Profile: a thin face over the events, their analysis and the file formats."""

import html
import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ._guest import warn_user
from .analysis import findings, memory, views
from .analysis.finding import Finding
from .events.metadata import Metadata
from .formats import chrome, stacks
from .formats.files import PathLike, atomic_write
from .passes import pipeline
from .passes.callbacks import Callback, run_callbacks
from .passes.nesting import nest
from .report import text


class Profile:
    """The events of one capture, with their tables and exports.

    :class:`profile`, :func:`load` and the other profilers make these. Printing one shows its table.
    """

    _events: pa.Table
    _unplaced: pa.Table | None = None  # the same table, for as long as pipeline.PLACING has yet to run on it
    _metadata: Metadata

    def __init__(self) -> None:
        raise TypeError("a Profile comes from torch_ext.profile() or torch_ext.load()")

    @staticmethod
    def _of(events: pa.Table, metadata: Metadata) -> "Profile":
        """For a table that is finished already."""
        profile = Profile.__new__(Profile)
        profile._events, profile._metadata = events, metadata
        return profile

    def _finish(
        self,
        rows: pa.Table,
        metadata: Metadata,
        first: Sequence[Callback] = (),
        last: Sequence[Callback] = (),
        lazily: bool = False,
    ) -> "Profile":
        """Takes a source's raw rows through its own callbacks, ours, and then the user's.

        ``lazily`` puts off a quarter of the work, which the table by op does not need, until it is needed.
        """
        rows = pipeline.with_steps(rows)  # frees the raw rows, unless the caller holds on to them
        # Stored first, so that neither Ctrl-C in a callback nor a warning made an error loses the capture.
        self._metadata, self._events, self._unplaced = metadata, nest(rows), None
        del rows
        callbacks = [*first, *pipeline.costing(metadata)]
        if lazily and not last:
            self._apply(self._events, callbacks)
            self._unplaced = self._events
        else:
            self._apply(self._events, [*callbacks, *pipeline.PLACING, *last])
        return self

    def _apply(self, events: pa.Table, callbacks: Sequence[Callback]) -> None:
        self._events, failures = run_callbacks(events, callbacks)
        self._unplaced = None
        self._metadata.notes += failures
        for failure in failures:
            warn_user(failure)

    @staticmethod
    def _from_rows(
        rows: pa.Table, metadata: Metadata, first: Sequence[Callback] = (), last: Sequence[Callback] = ()
    ) -> "Profile":
        return Profile.__new__(Profile)._finish(rows, metadata, first, last)

    @property
    def events(self) -> pa.Table:
        """Every event, one a row, in order of start. :doc:`/events` lists the columns."""
        _ = self._events  # a capture that has not been read yet is decoded here
        if (unplaced := self._unplaced) is not None:
            self._apply(unplaced, pipeline.PLACING)
        return self._events

    @property
    def metadata(self) -> dict[str, Any]:
        """A copy of what is known of the capture: host, rank, wall-clock origin, options, notes."""
        return self._metadata.to_dict()

    @property
    def dropped(self) -> int:
        """The number of events lost to a limit."""
        return self._metadata.dropped

    def totals(self, by: str = "op", sort_by: str | None = None) -> pa.Table:
        """The figures of :meth:`table`, whole and unrounded, as an Arrow table."""
        view = views.find_view(by, self._metadata)
        events = self._events if by == "op" else self.events
        return views.ordered(view.compute(events), by, sort_by, self._metadata)

    def table(self, by: str = "op", sort_by: str | None = None, row_limit: int | None = 30) -> str:
        """Totals as text, followed by notes and findings.

        Args:
            by: ``"op"``, ``"module"``, ``"shape"``, ``"line"``, ``"step"``, ``"memory"`` (what was live at
                the peak), ``"device"`` or ``"rank"``.
            sort_by: a column of :meth:`totals`.
            row_limit: the most rows to show. None or -1 shows all.
        """
        if not isinstance(row_limit, int | None):
            raise TypeError(f"row_limit must be an int or None, not {row_limit!r}")
        body = text.render_totals(self.totals(by, sort_by), by, row_limit)
        advice = text.render_advice(self._metadata.all_notes(), self.findings(), self._metadata)
        return "\n".join(filter(None, (body, self._summary(), advice)))

    def _summary(self) -> str:
        return text.render_summary(self._events, self._metadata)

    def findings(self) -> list[Finding]:
        """Likely problems, the costliest first."""
        return findings.find(self._events, self._metadata, lambda: self.events)

    def peak_memory(self) -> dict[str, int]:
        """The most bytes allocated at once, by device. Needs ``profile_memory``."""
        views.require("profile_memory", self._metadata, "peak_memory()")
        return memory.peaks(self._events)

    def save(self, path: PathLike) -> None:
        """Writes one Parquet file, atomically. :func:`load` reads it back.

        Given a folder, it names the file by host, rank and time, so that ranks can share one.
        """
        from .formats import logdir, parquet

        events = self.events
        if os.path.isdir(os.path.expanduser(path)) or os.fspath(path).endswith("/"):
            logdir.save_in_folder(events, self._metadata, path)
            return
        with atomic_write(path) as file:
            parquet.write_profile(events, self._metadata, file)

    def export_chrome_trace(self, path: PathLike) -> None:
        """Writes a timeline for Perfetto, gzipped if ``path`` ends in ``.gz``."""
        chrome.export_chrome_trace(self.events, self._metadata, path)

    def export_stacks(self, path: PathLike) -> None:
        """Writes folded stacks for a flame graph, weighted in nanoseconds. Needs ``with_stack``."""
        views.require("with_stack", self._metadata, "export_stacks()")
        stacks.export_stacks(self.events, path)

    def export_xspace(self, logdir: PathLike) -> str:
        """Writes the profile under ``logdir`` for XProf and TensorBoard, and returns where."""
        from .formats.xspace import export_xspace

        return export_xspace(self.events, self._metadata, logdir)

    def export_html(self, path: PathLike) -> None:
        """Writes a report: one page that works offline."""
        from .report.html import export_html

        export_html(self, path)

    def __repr__(self) -> str:
        return self.table()

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"
