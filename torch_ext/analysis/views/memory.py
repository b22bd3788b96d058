import numpy as np
import pyarrow as pa

from ...events.columns import group, numbers, sum_by, text
from ...events.memory import histories
from ..memory import level_before, live_after
from ..view import Section, View

_LIVE = pa.schema(
    [
        *((name, pa.string()) for name in ("device", "module", "line")),
        ("rank", pa.int32()),
        *((name, pa.int64()) for name in ("blocks", "bytes")),
    ]
)


def _live_at_peak(events: pa.Table) -> pa.Table:
    """What each device held at its peak, by the module and the line that allocated it."""
    found = []
    module, line = text(events, "module"), text(events, "line")
    for device, rows, level in histories(events):
        before = level_before(events, rows, level)
        until = int(level.argmax()) + 1 if level.max() >= before else 0
        blocks, size = live_after(events, rows[:until])
        groups, examples = group(module.codes[blocks], line.codes[blocks])
        counts, sums = np.bincount(groups).tolist(), sum_by(groups, size, len(examples)).tolist()
        place = {"device": device, "rank": int(numbers(events, "rank")[rows[0]])}
        for row, count, total in zip(blocks[examples], counts, sums, strict=True):
            found.append(
                place | {"module": module.at(row), "line": line.at(row), "blocks": count, "bytes": total}
            )
        if (older := max(int(level.max()), before) - int(size.sum())) > 0:
            found.append(place | {"module": "(allocated before the capture)", "bytes": older})
    return pa.Table.from_pylist(found, _LIVE)


VIEW = View(
    "memory",
    "module and line that held memory at a device's peak",
    _live_at_peak,
    sort_by="bytes",
    needs="profile_memory",
    section=Section(50, "Live at the peak of memory", "Memory"),
    headings={"bytes": "Live"},
)
