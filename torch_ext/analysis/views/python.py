from collections import Counter
from itertools import takewhile

import numpy as np
import pyarrow as pa

from ...events import python
from ...events.columns import numbers, text
from ...events.groups import group, sum_by
from ...events.stacks import OURS, USER, file_and_function, owners_of
from ..view import Section, View

_COLUMNS = pa.schema(
    [(name, pa.string()) for name in ("function", "line")]
    + [(name, pa.int64()) for name in ("self_ns", "total_ns", "waiting_ns")]
)


def _by_line(events: pa.Table) -> pa.Table:
    """Self time is that of the innermost frame. Total and waiting time include what a line calls."""
    rows = np.flatnonzero(text(events, "kind").among("python"))
    stack, collects = text(events, "stack").take(rows), python.collections(events)[rows]
    groups, examples = group(stack.codes, collects)
    time = numbers(events, "self_ns")[rows]
    times, waits = (
        sum_by(groups, ns, len(examples)) for ns in (time, time * python.is_waiting(events)[rows])
    )
    own, total, waiting = (Counter[tuple[str, str | None]]() for _ in range(3))
    for example, spent, waited in zip(examples.tolist(), times.tolist(), waits.tolist(), strict=True):
        frames = stack.at(example)
        places: list[tuple[str, str | None]] = [
            (file_and_function(frame)[1], frame)
            for frame in _of_the_job(frames.split("\n") if frames else [])
        ]
        places += [(python.COLLECTION, None)] * bool(collects[example])
        own.update(dict.fromkeys(places[-1:], spent))
        total.update(dict.fromkeys(places, spent))  # a recursive line counts once
        waiting.update(dict.fromkeys(places, waited))
    listed = [(*place, own[place], total[place], waiting[place]) for place in total]
    return pa.Table.from_pylist([dict(zip(_COLUMNS.names, row, strict=True)) for row in listed], _COLUMNS)


def _of_the_job(frames: list[str]) -> list[str]:
    """Without the frames that launched the script, and ours. An import is charged to the line that asks."""
    owners = owners_of(frames)
    first = owners.index(USER) if USER in owners and OURS in owners[: owners.index(USER)] else 0
    asked = takewhile(lambda frame: not frame.startswith("<frozen importlib"), frames[first:])
    return [frame for frame, owner in zip(asked, owners[first:], strict=False) if owner != OURS] or frames[
        -1:
    ]


VIEW = View(
    "python",
    "line of Python that takes time outside ops, estimated from samples",
    _by_line,
    sort_by="self_ns",
    keys=("function", "line"),
    needs="with_python",
    needs_places=False,
    section=Section(15, "Python outside ops, estimated from samples", "Python"),
    headings={"self_ns": "Self (est.)", "total_ns": "Total (est.)", "waiting_ns": "Of that, waiting"},
    wholes=lambda totals: {},
    needs_ops=False,
)
