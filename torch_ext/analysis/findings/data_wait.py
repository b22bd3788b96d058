from collections.abc import Iterator

import numpy as np

from ...events import python
from ...events.columns import numbers
from ...events.intervals import Intervals
from ...events.steps import LOADER_PREFIX
from ...events.tree import inside
from ..evidence import Evidence
from ..finding import Check, Finding

LEAST_SHARE = 0.25


def _look(events: Evidence) -> Iterator[Finding]:
    fetches = events.name.starting(LOADER_PREFIX)
    if not fetches.any():
        return
    rows = np.flatnonzero(fetches & ~inside(events.parent, fetches))  # a dataset may read another loader
    if len(rows) < 3 or np.median(events.duration[rows]) <= 1_000_000:
        return
    rows = rows[events.in_run[rows] & events.on_main_thread[rows]]
    cost = int(events.duration[rows].sum())
    if cost <= LEAST_SHARE * events.runs.whole_ns:
        return
    in_workers = events.in_workers()
    if "MultiProcessing" not in str(events.name.at(rows[events.duration[rows].argmax()])):
        remedy = "Set num_workers, so that loading runs beside the model, or make each sample cheaper."
    elif in_workers.any():
        remedy = "Raise num_workers, or make each sample cheaper."
    else:
        remedy = "Raise num_workers, or make each sample cheaper: with_workers=True shows what they do."
    # The best line is that of the work: in the workers if they are recorded, or else within the fetches.
    fetching = Intervals.of_rows(events.table, rows).contains(numbers(events.table, "start_ns"))
    has_line = (events.is_op | python.samples(events.table)) & (events.line.codes >= 0)
    choices = (np.flatnonzero(has_line & own) for own in (in_workers, fetching & events.on_main_thread))
    inner = next(filter(len, choices), rows)
    message = f"The job spends {events.share(cost)}, waiting for its DataLoader."
    place = events.place(inner, numbers(events.table, "self_ns")[inner])
    yield Finding("data_wait", message, remedy, cost, 0, *place)


CHECK = Check(
    f"A DataLoader takes over {LEAST_SHARE:.0%} of the run, and over 1 ms a batch.",
    _look,
    in_verdict=True,
    least_share=LEAST_SHARE,
)
