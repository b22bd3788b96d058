import pyarrow as pa

from ..utilization import device_times, idleness
from ..view import Section, View

_COLUMNS = pa.schema(
    [("device", pa.string()), ("rank", pa.int64()), ("cause", pa.string())]
    + [(name, pa.int64()) for name in ("idle_ns", "window_ns")]
)


def _by_cause(events: pa.Table) -> pa.Table:
    """Every cause has a row, so that the windows of several captures add up alike."""
    rows = [
        dict(zip(_COLUMNS.names, (times.device, times.rank, cause, ns, times.window_ns), strict=True))
        for times in device_times(events)
        for cause, ns in idleness(events, times).ns.items()
    ]
    return pa.Table.from_pylist(rows, _COLUMNS)


VIEW = View(
    "idle",
    "device, rank and thing that the host was doing while the device was idle",
    _by_cause,
    sort_by="idle_ns",
    keys=("device", "rank", "cause"),
    needs_places=False,
    timings=("measured",),
    section=Section(6, "Idle time, by what the host was doing", "Idle"),
    arrange=lambda totals: totals.filter(totals["idle_ns"].to_numpy() > 0),
    wholes=lambda totals: {"idle_ns": totals["window_ns"].to_numpy()},
)
