"""Finds the steps of a job, and which step and phase each event belongs to."""

import numpy as np
import pyarrow as pa

from . import schema
from .columns import Text, nullable, numbers, present, put, text
from .nesting import nearest

PHASES = ("data", "forward", "backward", "optimizer")
BACKWARD_PREFIX = "autograd::engine::evaluate_function"
_OPTIMIZER_STEP = "Optimizer.step#"


def step_name(number: int) -> str:
    return f"ProfilerStep#{number}"


def add_step_spans(events: pa.Table) -> pa.Table:
    """Turns step marks, or else the optimizer's steps, into spans. For one rank's conformed table.

    A mark is an instant of kind ``step``, which ends the step that its ``step`` column numbers.
    """
    kind = text(events, "kind")
    start, thread = numbers(events, "start_ns"), numbers(events, "thread")
    is_step = kind.among("step")
    is_mark = is_step & numbers(events, "instant") if is_step.any() else is_step
    has_spans = (is_step & ~is_mark).any()
    if is_mark.any():
        ends = np.flatnonzero(is_mark)
        ends = ends[np.argsort(start[ends], kind="stable")]
        number = numbers(events, "step")[ends]
    else:
        ends = np.zeros(0, int) if has_spans else _optimizer_steps(events)
        number = np.arange(len(ends))
    if len(ends) == 0:
        return events
    unmarked = schema.take(events, np.flatnonzero(~is_mark)) if is_mark.any() else events
    if has_spans:  # explicit spans say more than marks
        return unmarked
    owner = int(thread[ends[0]])
    begin, end = _fit(events, owner, start[ends] + numbers(events, "duration_ns")[ends])
    spans = pa.table(
        {
            "kind": ["step"] * len(end),
            "name": [step_name(n) for n in number.tolist()],
            "start_ns": begin,
            "duration_ns": end - begin,
            "thread": np.full(len(end), owner),
            "rank": numbers(events, "rank")[ends],
            "step": number,
        }
    )
    return schema.concatenate(schema.conform(spans), unmarked)


def _optimizer_steps(events: pa.Table) -> np.ndarray:
    """The optimizer steps that end an iteration: with nothing else done since one, a second adds none."""
    name, start = text(events, "name"), numbers(events, "start_ns")
    rows = np.flatnonzero(name.where(lambda value: value.startswith(_OPTIMIZER_STEP)))
    if len(rows) == 0:
        return rows
    end = start[rows] + numbers(events, "duration_ns")[rows]
    thread = numbers(events, "thread")[rows]
    chosen = (thread == thread[np.argmin(end)]) & ~numbers(events, "unfinished")[rows]
    order = np.argsort(end[chosen], kind="stable")
    rows, end = rows[chosen][order], end[chosen][order]
    backward = np.sort(start[name.where(lambda value: value.startswith(BACKWARD_PREFIX))])
    if len(backward) == 0:
        return rows
    return rows[np.diff(np.searchsorted(backward, end), append=-1) != 0]


def _fit(events: pa.Table, owner: int, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Steps from one bound to the next, adjusted to nest with the annotations and modules on their thread."""
    start = numbers(events, "start_ns")
    rows = np.flatnonzero(text(events, "kind").among("annotation", "module"))
    rows = rows[numbers(events, "thread")[rows] == owner]
    opens, closes = start[rows], start[rows] + numbers(events, "duration_ns")[rows]
    first, past = np.searchsorted(bounds, opens, "right"), np.searchsorted(bounds, closes, "right")
    end = bounds.copy()
    one = past - first == 1  # a span around one bound belongs to that step
    np.maximum.at(end, first[one], closes[one])
    begin = np.concatenate([[start.min()], end])
    many = past - first > 1  # a span around several, such as an epoch, holds those steps
    np.maximum.at(begin, first[many], opens[many])
    np.maximum.at(begin, past[many], closes[many])
    return np.minimum(begin[:-1], end), end


def assign_steps(events: pa.Table) -> pa.Table:
    """Gives each event of one rank, on any thread, the step in which it started."""
    steps = np.flatnonzero(text(events, "kind").among("step"))
    if len(steps) == 0:
        return events
    start = numbers(events, "start_ns")
    number = np.where(present(events, "step")[steps], numbers(events, "step")[steps], np.arange(len(steps)))
    first = np.searchsorted(start, start[steps])
    until = np.append(first[1:], len(start))
    past = np.minimum(np.searchsorted(start, start[steps] + numbers(events, "duration_ns")[steps]), until)
    # Runs of rows alternate: outside any step, inside one.
    lengths = np.diff(np.column_stack([first, past]).ravel(), prepend=0, append=len(start))
    step = np.repeat(np.append(np.repeat(number, 2), 0), lengths)
    within = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    step[steps], within[steps] = number, True
    return put(events, step=nullable(step, within))


def assign_phases(events: pa.Table) -> pa.Table:
    """Sorts events into data loading, forward, backward and optimizer."""
    name, parent = text(events, "name"), numbers(events, "parent", -1)
    marker = np.array([*map(_phase_begun_by, name.values), -1], np.int8)[name.codes]
    opener = nearest(parent, marker >= 0)
    phase = np.append(marker, np.int8(-1))[opener]
    forward = text(events, "kind").among("module") | text(events, "phase").among("forward")
    # Modules that run for a loader or again in backward stay there; those in an optimizer's closure do not.
    free = (phase < 0) | (phase == PHASES.index("optimizer"))
    phase[free & (nearest(parent, forward) > opener)] = PHASES.index("forward")
    return put(events, phase=Text(phase.astype(np.int32), list(PHASES)))


def _phase_begun_by(name: str) -> int:
    if name.startswith(BACKWARD_PREFIX):
        return PHASES.index("backward")
    if name.startswith((_OPTIMIZER_STEP, "Optimizer.zero_grad#")):
        return PHASES.index("optimizer")
    return PHASES.index("data") if name.startswith("enumerate(DataLoader)") else -1
