from collections.abc import Iterator

from ..evidence import Evidence, times
from ..finding import Check, Finding


def _look(events: Evidence) -> Iterator[Finding]:
    if "aten::_to_cpu" not in events.name.values:
        return
    for rows in events.sites(events.falls_back, events.name.codes):
        yield events.finding(
            "cpu_fallback",
            rows,
            f"{events.name.at(rows[0])} has no mps kernel and fell back to the CPU {times(len(rows))}",
            "Use an op that mps has, or move that part of the work to the CPU once.",
        )


CHECK = Check("An mps op runs on the CPU.", _look)
