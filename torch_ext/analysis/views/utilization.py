import pyarrow as pa

from ..utilization import device_times
from ..view import Section, View

_TIMES = ("window", "busy", "idle", "compute", "copy", "communication", "exposed_communication")
_COLUMNS = pa.schema(
    [("device", pa.string()), ("rank", pa.int64()), *((f"{name}_ns", pa.int64()) for name in _TIMES)]
)


def _by_device(events: pa.Table) -> pa.Table:
    rows = []
    for times in device_times(events):
        parts = times.busy, times.idle, times.compute, times.copy, times.communication
        exposed = times.working.total() - times.compute.total()
        figures = times.window_ns, *(part.total() for part in parts), exposed
        rows.append(dict(zip(_COLUMNS.names, (times.device, times.rank, *figures), strict=True)))
    return pa.Table.from_pylist(rows, _COLUMNS)


VIEW = View(
    "utilization",
    "device and rank: how long the device was busy, and with what",
    _by_device,
    sort_by="rank",
    keys=("device", "rank"),
    needs_places=False,
    timings=("measured", "waited"),
    section=Section(5, "Utilization", "GPU"),
    headings={"exposed_communication_ns": "Exposed", "exposed_communication_share": "Exposed %"},
    wholes=lambda totals: dict.fromkeys(
        ("busy_ns", "idle_ns", "exposed_communication_ns"), totals["window_ns"].to_numpy()
    ),
)
