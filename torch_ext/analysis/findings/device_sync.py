from collections.abc import Iterator

from ...events.tree import inside
from ..evidence import REPEATS, Evidence, times
from ..finding import Check, Finding

_WAITS_FOR_DEVICE = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")


def _look(events: Evidence) -> Iterator[Finding]:
    waits = events.on_mps & events.name.among(*(f"aten::{name}" for name in _WAITS_FOR_DEVICE))
    waits |= events.copies("to_host") & events.blocking
    for rows in events.sites(waits & ~inside(events.parent, waits), events.name.codes):
        if len(rows) >= REPEATS:
            name = str(events.name.at(rows[0]))
            call = {"aten::_local_scalar_dense": ".item()", "aten::copy_": ".cpu()"}.get(name, name)
            yield events.finding(
                "device_sync",
                rows,
                f"{call} synchronized with the device {times(len(rows))}",
                "Keep the values on the device, and read them once after the loop.",
            )


CHECK = Check(
    f"One place waits for mps {REPEATS} times or more, as .item(), .cpu() and nonzero do.",
    _look,
    needs_mps=True,
)
