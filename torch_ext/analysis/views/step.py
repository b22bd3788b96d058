import numpy as np
import pyarrow as pa

from ...events.columns import numbers, sum_by, text
from ...events.launches import launched_ns
from ...events.steps import PHASES, step_of_rows
from ..view import Section, View


def _by_step(events: pa.Table) -> pa.Table:
    """A row for each step of each rank. The phases and ``other_ns`` sum to ``total_ns``."""
    kind = text(events, "kind")
    steps = np.flatnonzero(kind.among("step"))
    start, rank, thread = (numbers(events, column) for column in ("start_ns", "rank", "thread"))
    total = numbers(events, "duration_ns")[steps]
    columns = {"step": numbers(events, "step")[steps], "rank": rank[steps], "total_ns": total}
    owner = step_of_rows(events, steps)
    counted = (owner >= 0) & ~kind.among("device") & (numbers(events, "lane") == 0)
    on_own_thread = thread == np.append(thread[steps], 0)[owner]
    phase, left = text(events, "phase"), total
    for name in PHASES:
        # Backward runs on a thread of autograd's for a device, while the step's own thread waits.
        rows = np.flatnonzero(counted & phase.among(name) & (on_own_thread | (name == "backward")))
        spent = np.minimum(sum_by(owner[rows], numbers(events, "self_ns")[rows], len(steps)), left)
        columns[f"{name}_ns"], left = spent, left - spent
    return pa.table(
        columns | {"other_ns": left, "device_ns": launched_ns(events, steps), "start_ns": start[steps]}
    )


VIEW = View(
    "step", "step, split into its phases", _by_step, "start_ns", section=Section(10, "By step", "Steps")
)
