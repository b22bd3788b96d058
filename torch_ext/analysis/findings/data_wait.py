from collections.abc import Iterator

import numpy as np

from ...events.columns import numbers
from ...events.steps import LOADER_PREFIX, step_of_rows
from ..evidence import Evidence
from ..finding import Check, Finding


def _look(events: Evidence) -> Iterator[Finding]:
    rows = np.flatnonzero(events.name.starting(LOADER_PREFIX))
    if len(rows) < 3:
        return
    start = numbers(events.table, "start_ns")
    if len(events.steps):
        steps = events.steps[len(events.steps) > 2 :]  # the first also holds the job's start-up
        rows = rows[step_of_rows(events.table, steps)[rows] >= 0]
        whole = int(events.duration[steps].sum())
    else:
        whole = int((start + events.duration).max() - start[rows[0]])
    waited = int(events.duration[rows].sum())
    if len(rows) and waited > 0.25 * whole and np.median(events.duration[rows]) > 1_000_000:
        yield events.finding(
            "data_wait",
            rows,
            f"The job spent {waited / max(whole, waited):.0%} of its time waiting for its DataLoader",
            "Raise num_workers, or make each sample cheaper to load.",
        )


CHECK = Check("A DataLoader takes over a quarter of the time, and over 1 ms a batch.", _look)
