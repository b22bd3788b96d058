"""The names of steps and phases, and which step each event is in."""

import numpy as np
import pyarrow as pa

from .columns import numbers

PHASES = ("data", "forward", "backward", "optimizer")
# How torch's own events begin.
BACKWARD_PREFIX = "autograd::engine::evaluate_function"
OPTIMIZER_PREFIX = "Optimizer.step#"
LOADER_PREFIX = "enumerate(DataLoader)"


def step_name(number: int) -> str:
    return f"ProfilerStep#{number}"


def step_of_rows(events: pa.Table, steps: np.ndarray) -> np.ndarray:
    """For each row, the place in ``steps`` of the step of its rank in which it started, or -1."""
    start, duration, rank = (numbers(events, name) for name in ("start_ns", "duration_ns", "rank"))
    owner = np.full(len(events), -1, np.int32)
    for number in np.unique(rank[steps]):
        own = np.flatnonzero(rank[steps] == number)
        first = np.searchsorted(start, start[steps[own]])
        past = np.searchsorted(start, start[steps[own]] + duration[steps[own]])
        past = np.minimum(past, np.append(first[1:], len(start)))
        # The rows are in order of start, so they form runs that alternate: outside any step, inside one.
        lengths = np.diff(np.column_stack([first, past]).ravel(), prepend=0, append=len(start))
        places = np.full(len(lengths), -1, np.int32)
        places[1::2] = own
        np.copyto(owner, np.repeat(places, lengths), where=rank == number)
    owner[steps] = np.arange(len(steps))
    return owner
