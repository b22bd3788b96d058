from collections.abc import Iterator

from ...events.tree import inside
from ..activities import synchronizations
from ..evidence import REPEATS, Evidence, times
from ..finding import Check, Finding

_CALLS = {"aten::_local_scalar_dense": ".item()", "aten::copy_": ".cpu()"}
_PLAIN_CALLERS = ("aten::item", "aten::is_nonzero", "aten::to", "aten::_to_copy")


def _look(events: Evidence) -> Iterator[Finding]:
    waits = synchronizations(events.table) | (events.copies("to_host") & events.blocking)
    for rows in events.sites(waits & ~inside(events.parent, waits), events.name.codes):
        if len(rows) >= REPEATS:
            yield events.finding(
                "device_sync",
                rows,
                f"{_call(events, rows[0])} synchronized with the device {times(len(rows))}",
                "Keep the values on the device, and read them once after the loop.",
            )


def _call(events: Evidence, row: int) -> str:
    """A wait that is hidden in another op is named with it, since that is the one in the user's code."""
    outer = row
    while events.parent[outer] >= 0 and events.is_op[events.parent[outer]]:
        outer = events.parent[outer]
    name, caller = str(events.name.at(row)), events.name.at(outer)
    call = _CALLS.get(name, name)
    return call if caller in (name, *_PLAIN_CALLERS) else f"{call}, inside {caller},"


CHECK = Check(
    f"One place waits for mps {REPEATS} times or more, as .item(), a boolean mask and synchronize() do.",
    _look,
    needs_mps=True,
)
